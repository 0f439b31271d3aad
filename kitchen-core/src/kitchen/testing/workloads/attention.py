"""Attention with Qwen3-8B's heads. A shape ends with the head size."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kitchen
from kitchen.testing.benchmark import MemoryWorkload, Shape, Tensors, Workload, targets
from kitchen.testing.benchmark.case import Case, tensors_in
from kitchen.testing.benchmark.matrix_units import MATRIX, STOCK
from kitchen.testing.benchmark.peers import FP32
from kitchen.testing.workloads.models import HEAD_SIZE, KEY_HEADS, QUERY_HEADS

Function = Callable[..., Any]

_HEADS = (QUERY_HEADS, KEY_HEADS, KEY_HEADS)
_GROUP = QUERY_HEADS // KEY_HEADS

# Spellings


def _grouped(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    # PyTorch aligns its mask top-left, so it would hide all but the first key from a single query.
    return sdpa(q, k, v, is_causal=causal and q.shape[2] > 1, enable_gqa=True)


def _repeated(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return sdpa(q, k.repeat_interleave(_GROUP, 1), v.repeat_interleave(_GROUP, 1), is_causal=causal)


def _folded(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """For one query: the heads of a group become the queries of their keys, which are read once."""
    return sdpa(q.reshape(len(q), KEY_HEADS, _GROUP, -1), k, v).reshape(q.shape)


def _folded_products(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    queries = q.reshape(len(q), KEY_HEADS, _GROUP, -1) * q.shape[-1] ** -0.5
    return ((queries @ k.mT).softmax(-1) @ v).reshape(q.shape)


def _each_sequence(
    q: Tensor, k: Tensor, v: Tensor, cu_q_lens: Tensor, cu_kv_lens: Tensor, causal: bool
) -> Tensor:
    lengths = cu_q_lens.diff().tolist()
    pieces = (tensor[None].transpose(1, 2).split(lengths, 2) for tensor in (q, k, v))
    results = [_grouped(q, k, v, causal) for q, k, v in zip(*pieces, strict=True)]
    return torch.cat([result[0].transpose(0, 1) for result in results])


def _seen(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def _joined(
    q: Tensor, k_prefix: Tensor, v_prefix: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Tensor:
    keys, values = (
        torch.cat([prefix.expand(q.shape[1], -1, -1, -1), own[0]], 2)
        for prefix, own in ((k_prefix, k), (v_prefix, v))
    )
    mask = _seen(q.shape[3], keys.shape[2], q.device)
    return sdpa(q[0], keys, values, mask, enable_gqa=True)[None]


def _shared_products(
    q: Tensor, k_prefix: Tensor, v_prefix: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Tensor:
    """All responses and all heads of a group meet the prefix in one product, with no copy of it."""
    _, responses, _, queries, size = q.shape
    rows = (q[0] * size**-0.5).reshape(responses, KEY_HEADS, -1, size).transpose(0, 1)
    shared = (rows.flatten(1, 2) @ k_prefix[0].mT).unflatten(1, (responses, -1))
    seen = _seen(queries, k.shape[3], q.device).repeat(_GROUP, 1)
    own = (rows @ k[0].transpose(0, 1).mT).where(seen, -torch.inf)
    shared, own = torch.cat([shared, own], -1).softmax(-1).tensor_split([shared.shape[-1]], -1)
    out = (shared.flatten(1, 2) @ v_prefix[0]).unflatten(1, (responses, -1))
    return (out + own @ v[0].transpose(0, 1)).transpose(0, 1).reshape(q.shape)


# Rows


def _sequence(make: Tensors, shape: Shape) -> list[Tensor]:
    """The layout that a model's projections give."""
    tokens, size = shape
    return [make.normal(1, tokens, heads, size).transpose(1, 2) for heads in _HEADS]


def _one_query(make: Tensors, shape: Shape) -> list[Tensor]:
    cache = [make.normal(1, KEY_HEADS, *shape) for _ in "kv"]
    return [make.normal(1, QUERY_HEADS, 1, shape[-1]), *cache]


def _packed(make: Tensors, shape: Shape) -> list[Tensor]:
    """The sequences have from half to one and a half times the mean length."""
    sequences, mean, size = shape
    lengths = [mean // 2 + mean * index // (sequences - 1) for index in range(sequences)]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    tensors = [make.normal(sum(lengths), heads, size) for heads in _HEADS]
    return [*tensors, offsets.to(make.device), offsets.to(make.device)]


def _responses(decoding: bool) -> Callable[[Tensors, Shape], list[Tensor]]:
    def arguments(make: Tensors, shape: Shape) -> list[Tensor]:
        prefix, own, size = shape
        return [
            make.normal(1, 8, QUERY_HEADS, 1 if decoding else own, size),
            *(make.normal(1, KEY_HEADS, prefix, size) for _ in "kv"),
            *(make.normal(1, 8, KEY_HEADS, own, size) for _ in "kv"),
        ]

    return arguments


def _row(*given: Any, kind: type[Workload] = Workload, **more: Any) -> Workload:
    more = {"peers": (STOCK, FP32, MATRIX), "with_peak": True, **more}
    return kind(*given, options={"causal": True}, **more)


def _causal(tokens: int, gradients: tuple[int, ...]) -> Workload:
    """Longer rows keep only the spelling and the dtype that the target needs."""
    brief = tokens <= 1024
    return _row(
        kitchen.attention,
        f"causal {tokens}",
        (tokens, HEAD_SIZE),
        _sequence,
        {"grouped": _grouped, "repeated": _repeated} if brief else {"grouped": _grouped},
        gradients=gradients,
        target=targets.ATTENTION,
        peers=(STOCK, FP32, MATRIX) if brief and not gradients else (FP32, MATRIX),
        long=True,
    )


def _inputs_in_fp32(case: Case) -> int:
    """This is linear in the length. At 8192 tokens, the fp32 scores of one head are more."""
    return 4 * sum(tensor.numel() for tensor in tensors_in(case.arguments))


_QKV = ((), (0, 1, 2))
_SHARED: dict[str, Function] = {"joined": _joined, "shared": _shared_products}

WORKLOADS = [
    *(_causal(tokens, wanted) for wanted in _QKV for tokens in (1024, 2048, 4096, 8192)),
    _row(
        kitchen.attention,
        "decode 4096",
        (4096, HEAD_SIZE),
        _one_query,
        {"grouped": _grouped, "folded": _folded, "products": _folded_products},
        target=targets.ONE_QUERY,
        headline=True,
    ),
    *(
        _row(
            kitchen.attention_varlen,
            "8x256",
            (8, 256, HEAD_SIZE),
            _packed,
            {"each": _each_sequence},
            gradients=wanted,
            target=targets.OTHER_ATTENTION,
            long=bool(wanted),
        )
        for wanted in _QKV
    ),
    *(
        _row(
            kitchen.prefix_shared_attention,
            f"1024+8x{own}{' decode' * decoding}",
            (1024, own, HEAD_SIZE),
            _responses(decoding),
            _SHARED if decoding else {"joined": _joined},
            gradients=wanted,
            target=targets.OTHER_ATTENTION,
            long=not decoding,
        )
        for own, decoding, wanted in ((64, True, ()), (64, False, ()), (64, False, (0, 1, 2, 3, 4)))
    ),
    *(
        _row(
            kitchen.attention,
            "causal 8192",
            (8192, HEAD_SIZE),
            _sequence,
            kind=MemoryWorkload,
            gradients=wanted,
            target=targets.ATTENTION_MEMORY,
            peers=(),
            allowed=_inputs_in_fp32,
        )
        for wanted in _QKV
    ),
]
