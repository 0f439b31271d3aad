"""Attention over a cache, with Qwen3-8B's heads, against `attention` on a dense copy of the keys.

A shape is (sequences, queries, keys, block size, head size).
"""

import functools
from typing import Any

import torch
from torch import Tensor

import kitchen
from kitchen.testing.benchmark import Peer, Shape, Target, Tensors, Workload, at_most, targets
from kitchen.testing.benchmark.case import Case
from kitchen.testing.benchmark.timing import Run
from kitchen.testing.workloads.cache import pages
from kitchen.testing.workloads.models import HEAD_SIZE, KEY_HEADS, QUERY_HEADS

CACHED = Target(
    "Attention over a cache",
    (at_most(1.1, "dense"),),
    deterministic="portable",
    after=targets.OTHER_ATTENTION,
)


def _paged(head_major: bool, make: Tensors, shape: Shape) -> list[Tensor]:
    sequences, queries, keys, block_size, size = shape
    blocks = sequences * -(-keys // block_size)
    caches = [pages(make, blocks, block_size, size, head_major) for _ in "kv"]
    table = make.indices(2**30, blocks).argsort().int().view(sequences, -1)
    lengths = torch.full((sequences,), keys, dtype=torch.int32, device=make.device)
    return [make.normal(sequences * queries, QUERY_HEADS, size), *caches, table, lengths]


def _packing(make: Tensors, shape: Shape) -> dict[str, Any]:
    sequences, queries = shape[:2]
    offsets = torch.arange(sequences + 1, dtype=torch.int32, device=make.device) * queries
    return {"causal": True, **({"cu_q_lens": offsets, "max_q_len": queries} if queries > 1 else {})}


def _half_full(make: Tensors, shape: Shape) -> list[Tensor]:
    sequences, queries, keys, _, size = shape
    caches = [make.normal(sequences, KEY_HEADS, 2 * keys, size) for _ in "kv"]
    lengths = torch.full((sequences,), keys, dtype=torch.int32, device=make.device)
    return [make.normal(sequences, QUERY_HEADS, queries, size), *caches, lengths]


def _dense(case: Case) -> Run:
    sequences, _, keys = case.shape[:3]
    q, k, v = case.arguments[:3]
    paged = case.function is kitchen.paged_attention
    if paged:
        q = q.unflatten(0, (sequences, -1)).transpose(1, 2)
        k, v = (cache[case.arguments[3]].flatten(1, 2).transpose(1, 2) for cache in (k, v))
    k, v = (tensor[:, :, :keys].contiguous() for tensor in (k, v))
    run = functools.partial(kitchen.attention, q, k, v, causal=True)
    return (lambda: run().transpose(1, 2).flatten(0, 1)) if paged else run


DENSE = Peer(
    "dense",
    "its own attention on the same keys, copied beforehand to one run of memory for each head",
    lambda case: {"": functools.partial(_dense, case)},
)
_FIELDS: dict[str, Any] = {"target": CACHED, "peers": (DENSE,)}

WORKLOADS = [
    *(
        Workload(
            kitchen.paged_attention,
            f"{label} by {block_size}{' head-major' * head_major}",
            (*sizes, block_size, HEAD_SIZE),
            functools.partial(_paged, head_major),
            options=_packing,
            small=(2, min(sizes[1], 3), 9, 4, 8),
            **_FIELDS,
        )
        for label, sizes in (
            ("decode 4096", (1, 1, 4096)),
            ("decode 8x1024", (8, 1, 1024)),
            ("chunk 64 of 2048", (1, 64, 2048)),
        )
        for block_size in (16, 100)
        for head_major in (False, True)
    ),
    Workload(
        kitchen.decode_attention,
        "8x1024",
        (8, 1, 1024, 1, HEAD_SIZE),
        _half_full,
        small=(2, 1, 9, 1, 8),
        **_FIELDS,
    ),
]
