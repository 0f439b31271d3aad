"""The store into a paged cache, with Qwen3-8B's heads. A shape is (tokens, head size)."""

import functools

from torch import Tensor

import kitchen
from kitchen.testing.benchmark import Shape, Tensors, Workload
from kitchen.testing.benchmark.peers import COMPILE, EAGER
from kitchen.testing.workloads.models import HEAD_SIZE, KEY_HEADS, TOKENS

_BLOCK_SIZE = 16


def pages(make: Tensors, blocks: int, block_size: int, size: int, head_major: bool) -> Tensor:
    if head_major:
        return make.normal(blocks, KEY_HEADS, block_size, size).transpose(1, 2)
    return make.normal(blocks, block_size, KEY_HEADS, size)


def _arguments(head_major: bool, make: Tensors, shape: Shape) -> list[Tensor]:
    tokens, size = shape
    blocks = -(-tokens // _BLOCK_SIZE)
    return [
        *(make.normal(tokens, KEY_HEADS, size) for _ in "kv"),
        *(pages(make, blocks, _BLOCK_SIZE, size, head_major) for _ in "kv"),
        make.indices(2**30, tokens).argsort(),
    ]


def _indexed(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    places = slots // _BLOCK_SIZE, slots % _BLOCK_SIZE
    k_cache[places], v_cache[places] = k, v


def _copied(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    k_cache.flatten(0, 1).index_copy_(0, slots, k)
    v_cache.flatten(0, 1).index_copy_(0, slots, v)


WORKLOADS = [
    Workload(
        kitchen.store_kv_,
        f"{tokens}{' head-major' * head_major}",
        (tokens, HEAD_SIZE),
        functools.partial(_arguments, head_major),
        {"indexed": _indexed} if head_major else {"indexed": _indexed, "copied": _copied},
        peers=(EAGER, COMPILE),
        small=(5, 8),
    )
    for tokens in TOKENS
    for head_major in (False, True)
]
