"""Calls to compile. Between them they launch every kernel, and take each of its branches.

Their tensors are never read, so they are left unwritten.
"""

import functools
import importlib
import pkgutil

import torch
from triton.runtime import JITFunction

import kitchen
from kitchen import quant
from kitchen_uc.tiles import source

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ON_MATRIX_UNITS = {"product", "attention", "of_queries", "of_keys", "int8_product"}


def every_kernel():
    names = (f"{source.__name__}.{found.name}" for found in pkgutil.iter_modules(source.__path__))
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    jitted = [value for value in values if isinstance(value, JITFunction)]
    return {kernel.__name__ for kernel in jitted if kernel.arg_names[:1] == ["first_program"]}


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def both_ways(function, *arguments, **options):
    results = function(*arguments, **options)
    results = results if isinstance(results, tuple) else (results,)
    leaves = [tensor for tensor in (*arguments, *options.values()) if _is_wanted(tensor)]
    torch.autograd.grad(results, leaves, [torch.empty_like(result) for result in results])


def _is_wanted(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.requires_grad


def linear(rows=2048, columns=4096, dtype=BF16):
    both_ways(kitchen.linear, empty(rows, 1024, dtype=dtype), empty(columns, 1024, dtype=dtype))


def attention(size=128, dtype=BF16, queries=512, heads=8, causal=True, **options):
    q, k = empty(2, heads, queries, size, dtype=dtype), empty(2, 2, 512, size, dtype=dtype)
    both_ways(
        kitchen.attention, q, k, torch.empty_like(k).requires_grad_(), causal=causal, **options
    )


def _tables():
    """No stride steps through these rows, tokens or batch entries."""
    both_ways(kitchen.linear, empty(4, 65, 256)[:, :64], empty(512, 256))
    a, b = empty(2, 96, 3, 64).transpose(1, 2), empty(2, 1, 64, 40)
    with torch.no_grad():
        kitchen.gemm(a, b, empty(3, 1, 40), alpha=0.5)


def _ones():
    """Triton turns an argument that equals 1 into a constant."""
    both_ways(kitchen.linear, empty(1, 1), empty(1, 1))
    both_ways(kitchen.logp, empty(1, 1), zeros(1))
    both_ways(kitchen.attention, *(empty(1, 1, 1, 1) for _ in "qkv"), causal=True)


def _logp():
    options = {"temperature": 0.7, "return_entropy": True}
    both_ways(kitchen.logp, empty(64, 4096), zeros(64))
    both_ways(kitchen.logp, empty(2, 9, 1003)[:, :8], zeros(2, 9)[:, 1:].int(), **options)
    both_ways(kitchen.logp, empty(5, 3, 40).transpose(0, 1), zeros(3, 5))


def _linear_logp(dtype=BF16):
    matrices = empty(256, 512, dtype=dtype), empty(8192, 512, dtype=dtype)
    head = *matrices, zeros(256), empty(8192, dtype=dtype)
    both_ways(kitchen.linear_logp, *head, return_entropy=True)


def _varlen():
    starts = torch.tensor([0, 100, 512], dtype=torch.int32)
    tensors = empty(512, 8, 128), empty(512, 2, 128), empty(512, 2, 128)
    both_ways(kitchen.attention_varlen, *tensors, starts, starts, causal=True, return_lse=True)


def _prefix():
    prefix, own = ([empty(*lines, 2, 200, 128) for _ in "kv"] for lines in ([2], [2, 3]))
    q = empty(2, 3, 8, 200, 128)
    both_ways(kitchen.prefix_shared_attention, q, *prefix, *own, causal=True)


def _flags(*shape):
    return torch.ones(shape, dtype=torch.bool)


def plain(*shape, dtype=BF16):
    """For the ops without a backward pass."""
    return torch.empty(shape, dtype=dtype)


def _codes(*shape):
    return plain(*shape, dtype=torch.int8)


def int8_linear(rows=2048, depth=4096, dtype=BF16, **options):
    gated = options.get("input_act") in ("swiglu", "situ")
    x, scales = plain(rows, depth * (1 + gated), dtype=dtype), plain(4096, dtype=FP32)
    quant.int8_linear(x, _codes(4096, depth), scales, plain(4096), dtype, **options)


def _w4a4(rows):
    quant.convrot_w4a4_linear(plain(rows, 3072), _codes(4096, 1536), plain(4096, dtype=FP32))


def _int8_tables():
    x, residual = plain(4, 65, 200)[:, :64], plain(64, 4, 40).transpose(0, 1)
    weight = _codes(200, 40).T, plain(1)
    quant.int8_linear(x, *weight, residual=residual, residual_scale=plain(40))
    quant.quant_gemm(_codes(4, 65, 200)[:, :64], weight[0], x[..., 0], weight[1], out_dtype=FP32)


def int8_attention(size=128, dtype=BF16, **options):
    q, k = plain(2, 8, 512, size, dtype=dtype), plain(2, 2, 512, size, dtype=dtype)
    kitchen.int8_attention(q, k, k, **options)


def paged(block_size=16, queries=None, **options):
    cache, table, lengths = plain(9, block_size, 2, 128), zeros(2, 32).int(), zeros(2).int()
    starts = queries and torch.tensor([0, 1, queries], dtype=torch.int32)
    q = plain(queries or 2, 8, 128)
    kitchen.paged_attention(q, cache, cache, table, lengths, cu_q_lens=starts, **options)


def decode():
    cache = plain(2, 2, 512, 128)
    kitchen.decode_attention(plain(2, 8, 1, 128), cache, cache, zeros(2))


def _store(tokens=3, block_size=16, heads=8, size=128):
    new, caches = plain(tokens, heads, size), [plain(tokens, block_size, heads, size) for _ in "kv"]
    kitchen.store_kv_(new, new, *caches, torch.arange(tokens))


def _served_ones():
    one = plain(1, 1, 1, 1)
    _store(1, 1, 1, 1)
    kitchen.paged_attention(one[0], one, one, zeros(1, 1), zeros(1), cu_q_lens=torch.arange(2))
    kitchen.int8_attention(one, one, one, attn_mask=_flags(1, 1))
    quant.int8_linear(one, _codes(1, 1), one, input_act="rms_norm", input_act_weight=plain(1))
    quant.int8_linear(plain(1, 2), _codes(1, 1), one, input_act="swiglu")


def _apart(*shape, dtype=BF16):
    """The elements of its rows are not adjacent."""
    return plain(*shape, 2, dtype=dtype)[..., 0]


def _int8_apart():
    a, weight, line, apart = _codes(2048, 4096), _codes(4096, 4096), plain(4096), _apart(4096)
    for scale, bias in [(plain(1), None), (apart, None), (line, apart)]:
        quant.quant_gemm(a, weight, plain(2048), scale, bias)
    x, residual = _apart(2048, 4096, dtype=FP32), plain(2048, 4096)
    norm = {"input_act": "rms_norm", "input_act_weight": apart}
    quant.int8_linear(x, weight, line, residual=residual, residual_scale=apart, **norm)


def _int8_attention_apart():
    q = _apart(2, 2, 512, 128)
    kitchen.int8_attention(q, q, q, attn_mask=_apart(512, 512))


def _attention_apart():
    q, cache = _apart(2, 2, 512, 128), _apart(9, 16, 2, 128)
    kitchen.attention(q, q, q)
    kitchen.paged_attention(q[:, :, 0], cache, cache, zeros(2, 32), zeros(2))


def _wide_values(size):
    q, keys, values = plain(2, 2, 64, 16), plain(2, 64, 2, 16), plain(2, 64, 2, size)
    return {
        "paged": (kitchen.paged_attention, (q[:, :, 0], keys, values, zeros(2, 1), zeros(2)), {}),
        "padded": (
            kitchen.attention,
            (q, q, values.transpose(1, 2)),
            {"key_padding_mask": _flags(2, 64)},
        ),
    }


#: What models spend their time in.
COMMON = {
    "linear": linear,
    "attention": attention,
    "attention, head size 64": functools.partial(attention, 64),
    "attention_varlen": _varlen,
}

#: What quantized and served models spend their time in.
SERVED = {
    "int8_linear": int8_linear,
    "int8_linear, decoding": functools.partial(int8_linear, 1),
    "int8_attention": int8_attention,
    "paged_attention": paged,
    "decode_attention": decode,
}

OTHERS = {
    "linear, decoding": functools.partial(linear, 1, 512),
    "linear, fp16": functools.partial(linear, dtype=FP16),
    "linear, fp32": functools.partial(linear, dtype=FP32),
    "linear, mixed": lambda: both_ways(kitchen.linear, empty(99, 77), empty(33, 77, dtype=FP32)),
    "tables": _tables,
    "ones": _ones,
    "logp": _logp,
    "linear_logp": _linear_logp,
    "attention, padded": lambda: attention(key_padding_mask=_flags(2, 512), window=99, softcap=9.0),
    "attention, boolean mask": lambda: attention(64, causal=False, attn_mask=_flags(512, 512)),
    "attention, additive mask": lambda: attention(
        attn_mask=empty(512, 512), key_padding_mask=_flags(2, 512)
    ),
    "linear_logp, fp16": functools.partial(_linear_logp, FP16),
    "attention, fp16": lambda: attention(40, FP16, heads=6, causal=False, out_dtype=FP32),
    "attention, fp32": functools.partial(attention, 128, FP32),
    "attention, head size 256": functools.partial(attention, 256),
    "attention, head size 512": functools.partial(attention, 512),
    "attention, fp32 and head size 256": functools.partial(attention, 256, FP32),
    "prefix_shared_attention": _prefix,
    "int8_linear, gelu": lambda: int8_linear(1, 8192, FP16, input_act="gelu_tanh", convrot=True),
    "int8_linear, situ": lambda: int8_linear(1, 2048, input_act="situ"),
    "int8_linear, rms_norm": lambda: int8_linear(
        input_act="rms_norm", input_act_weight=plain(4096)
    ),
    "int8 tables": _int8_tables,
    "convrot_w4a4_linear": lambda: [_w4a4(rows) for rows in (1, 2048)],
    "int8_attention, masked": lambda: int8_attention(64, attn_mask=plain(512, 512)),
    "int8_attention, fp32": lambda: int8_attention(16, FP32, attn_mask=_flags(2, 1, 1, 512)),
    "int8_attention, head size 256": functools.partial(int8_attention, 256),
    "paged_attention, prefill": lambda: paged(100, 300, causal=True, window=99, return_lse=True),
    "int8 products, apart": _int8_apart,
    "int8_attention, apart": _int8_attention_apart,
    "attention, apart": _attention_apart,
    "store_kv_": _store,
    "served ones": _served_ones,
}
#: An NPU declines these.
OF_GPUS = {"int8_attention, head size 512": functools.partial(int8_attention, 512)}
#: Each is a function, its arguments and its options. An NPU takes the first, and not the second.
WITHIN_AN_NPU = _wide_values(256)
BEYOND_AN_NPU = _wide_values(257) | {
    "channels first": (kitchen.attention, [plain(2, 2, 128, 512).mT] * 3, {})
}
ROTATING = {"int8_linear, gelu", "convrot_w4a4_linear"}
