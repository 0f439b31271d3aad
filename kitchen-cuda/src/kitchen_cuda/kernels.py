"""The table of kernels. Each op has a function that adds its launches to a `Program`.

Such a function takes the program, a `View` or None for each tensor argument and each result, and
then the scalars, all in the spec's order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from kitchen.backend import BELOW_TORCH, DESCRIBABLE, PORTABLE, Call, Kernel, Op, Predicate, ops
from kitchen_cuda.families import (
    activation,
    attention,
    attention_cached,
    attention_int8,
    binned,
    cache,
    convrot,
    embedding,
    linear_logp,
    logp,
    norm,
    positions,
    product,
    quant,
    quant_blocks,
    rope,
    softmax,
    sums,
)
from kitchen_cuda.runtime.program import Device, Program

_Plan = Callable[..., None]

# The inner loops of products and attention count in 32 bits. Offsets have 64.
_LONGEST = 2**30


def _decline_on_amd(call: Call) -> str | None:
    """A grid there has under 2^32 threads. A kernel may take one an element, or 256 a row.

    No grid grows with a cache.
    """
    caches = ("k", "v") if call.op is ops.decode_attention else ("k_cache", "v_cache")
    named = zip(call.op.signature.names, call.tensors, strict=False)
    for meta in (*(meta for name, meta in named if name not in caches), *call.outputs):
        if meta is not None and (meta.numel > 4 * 10**9 or math.prod(meta.shape[:-1]) >= 2**24):
            return f"{meta} has too many elements or rows for one launch on ROCm"
    return None


def _short(description: str, length: Callable[[Call], int]) -> Predicate:
    def decline(call: Call) -> str | None:
        found = length(call)
        return None if found < _LONGEST else f"{description} is {found}, not below 2^30"

    return DESCRIBABLE & Predicate(f"{description} below 2^30", decline)


def _tokens(call: Call) -> int:
    """Bound the keys of a sequence, and the queries of all its heads."""
    q, axis = call["q"], 0 if "varlen" in call.op.name else -2
    names = ("k_prefix", "k") if "prefix" in call.op.name else ("k",)
    queries = math.prod(q.shape[-3:-1])
    if call.op is ops.paged_attention:
        return int(max(queries, call["block_table"].shape[1] * call["k_cache"].shape[1]))
    return max(queries, sum(call[name].shape[axis] for name in names if call[name]))


_FITS_AMD = Predicate("4e9 elements at most, in fewer than 2^24 rows", _decline_on_amd)
_SHORT_SUM = _short("K", lambda call: call[call.op.signature.names[0]].shape[-1])
_FEW_TOKENS = _short("the number of tokens", lambda call: math.prod(call["x"].shape[:-1]))
_SHORT_SUMS = _short(
    "the longest sum", lambda call: max(call["targets"].numel, *call["weight"].shape)
)
_SHORT_SEQUENCE = _short("the number of keys, or of queries times heads,", _tokens)

_BOUND_BY_MEMORY: dict[Op, _Plan] = {
    ops.silu: activation.silu,
    ops.gelu: activation.gelu,
    ops.swiglu: activation.swiglu,
    ops.geglu: activation.geglu,
    ops.add: activation.add,
    ops.silu_backward: activation.silu_backward,
    ops.gelu_backward: activation.gelu_backward,
    ops.swiglu_backward: activation.swiglu_backward,
    ops.geglu_backward: activation.geglu_backward,
    ops.broadcast_backward: sums.broadcast_backward,
    ops.rms_norm: norm.rms_norm,
    ops.layer_norm: norm.layer_norm,
    ops.add_rms_norm: norm.add_rms_norm,
    ops.add_layer_norm: norm.add_layer_norm,
    ops.adaln: functools.partial(norm.adaptive, centred=True),
    ops.rms_adaln: functools.partial(norm.adaptive, centred=False),
    ops.rms_norm_backward: norm.rms_norm_backward,
    ops.layer_norm_backward: norm.layer_norm_backward,
    ops.adaln_backward: functools.partial(norm.adaptive_backward, centred=True),
    ops.rms_adaln_backward: functools.partial(norm.adaptive_backward, centred=False),
    ops.rope: rope.rope,
    ops.rope_: rope.rope,
    ops.rms_rope: rope.rms_rope,
    ops.rms_rope_: rope.rms_rope,
    ops.rotary: rope.rotary,
    ops.rotary_: rope.rotary,
    ops.rms_rope_backward: rope.rms_rope_backward,
    ops.rope_table_backward: rope.table_backward,
    ops.rotary_tables: positions.rotary_tables,
    ops.varlen_positions: positions.varlen_positions,
    ops.causal_softmax: softmax.causal_softmax,
    ops.causal_softmax_backward: softmax.causal_softmax_backward,
    ops.embedding: embedding.embedding,
    ops.embedding_backward: embedding.embedding_backward,
    ops.logp: logp.logp,
    ops.logp_backward: logp.logp_backward,
    ops.logp_shard: logp.logp_shard,
    ops.logp_join: logp.logp_join,
    ops.logp_shard_gradient: logp.logp_shard_gradient,
    ops.binned_add_: binned.binned_add,
    ops.binned_total: binned.binned_total,
    ops.store_kv_: cache.store_kv,
    ops.dynamic_quant: quant.dynamic_quant,
    ops.quantize_int8_tensorwise: quant.quantize_int8_tensorwise,
    ops.dequantize_int8_simple: quant.dequantize,
    ops.quantize_per_tensor_fp8: quant.quantize_fp8,
    ops.dequantize_per_tensor_fp8: quant.dequantize,
    ops.stochastic_rounding_fp8: quant.round_to_fp8,
    ops.quantize_nvfp4: quant_blocks.quantize_nvfp4,
    ops.dequantize_nvfp4: quant_blocks.dequantize_nvfp4,
    ops.quantize_mxfp8: quant_blocks.quantize_mxfp8,
    ops.dequantize_mxfp8: quant_blocks.dequantize_mxfp8,
    ops.quantize_convrot_w4a4_weight: convrot.quantize,
    ops.dequantize_convrot_w4a4_weight: convrot.dequantize,
}

# cuBLAS and PyTorch's attention use tensor cores, which cannot be portable, so these rank below.
_BOUND_BY_ARITHMETIC: dict[Op, tuple[_Plan, Predicate]] = {
    ops.linear: (product.linear, _SHORT_SUM),
    ops.gemm: (product.gemm, _SHORT_SUM),
    ops.det_gemm: (product.det_gemm, _SHORT_SUM),
    ops.linear_weight_backward: (product.linear_weight_backward, _FEW_TOKENS),
    ops.linear_logp: (linear_logp.linear_logp, _SHORT_SUMS),
    ops.linear_logp_backward: (linear_logp.linear_logp_backward, _SHORT_SUMS),
    ops.attention: (attention.batched, _SHORT_SEQUENCE),
    ops.attention_varlen: (attention.packed, _SHORT_SEQUENCE),
    ops.prefix_shared_attention: (attention.shared, _SHORT_SEQUENCE),
    ops.attention_backward: (attention.batched_backward, _SHORT_SEQUENCE),
    ops.attention_varlen_backward: (attention.packed_backward, _SHORT_SEQUENCE),
    ops.prefix_shared_attention_backward: (attention.shared_backward, _SHORT_SEQUENCE),
    ops.decode_attention: (attention_cached.decode, _SHORT_SEQUENCE),
    ops.paged_attention: (attention_cached.paged, _SHORT_SEQUENCE),
    ops.int8_attention: (attention_int8.int8_attention, _SHORT_SEQUENCE),
}


def _prepare(plan: _Plan, device_of: Callable[[torch.device], Device], call: Call) -> Program:
    program = Program(call, device_of(call.device))
    plan(program, *program.views, *call.scalars)
    return program


def table(device_of: Callable[[torch.device], Device], *, untested: bool) -> list[Kernel]:
    """Return the kernels. `device_of` finds what runs them for the tensors of a call."""

    def kernel(op: Op, plan: _Plan, accepts: Predicate, priority: int | None = None) -> Kernel:
        prepare = functools.partial(_prepare, plan, device_of)
        return Kernel(
            op,
            prepare=prepare,
            accepts=accepts & _FITS_AMD if torch.version.hip else accepts,
            guarantee=PORTABLE,
            priority=priority,
            untested=untested,
        )

    return [
        *(kernel(op, plan, DESCRIBABLE) for op, plan in _BOUND_BY_MEMORY.items()),
        *(kernel(op, *row, BELOW_TORCH) for op, row in _BOUND_BY_ARITHMETIC.items()),
    ]
