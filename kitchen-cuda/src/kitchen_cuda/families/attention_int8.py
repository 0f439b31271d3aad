"""Attention with scores in int8: csrc/key_means.cuh and attention_int8.cuh."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.families import attention, quant
from kitchen_cuda.families.attention import Attention, five_axes
from kitchen_cuda.runtime.access import LANES
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import Program, divide_up


class KeyMeans(NamedTuple):
    k: View
    mask: View | None
    used: View | None
    parts: View
    counts: View
    means: View
    heads: int


class Int8Attention(NamedTuple):
    attention: Attention
    query_scales: View
    key_scales: View
    factor: float


_MARK_USED = Function("key_means.cuh", "mark_used_keys", KeyMeans)
_SUM_BLOCKS = Function("key_means.cuh", "sum_key_blocks", KeyMeans, threads=128)
_MEANS = Function("key_means.cuh", "key_means", KeyMeans, threads=64)
_ATTEND = Function("attention_int8.cuh", "int8_attention", Int8Attention)

_KEYS_IN_PART = 64
#: The tiles load so many codes at a time.
_FETCHED = 32


def _by_key_head(mask: View, key_heads: int) -> View:
    """Return (batch, key head, sharer, query, key). An axis that repeats shrinks to 1."""
    batches, heads, queries, keys = mask.shape
    batch_step, head_step, query_step, step = mask.strides
    group = heads // key_heads
    shape = (batches, key_heads, group if head_step else 1, queries if query_step else 1, keys)
    return mask.laid_out(shape, (batch_step, group * head_step, head_step, query_step, step))


def _key_means(program: Program, k: View, mask: View | None) -> View:
    batches, key_heads, keys, depth = k.shape
    heads, blocks = batches * key_heads, divide_up(keys, _KEYS_IN_PART)
    parts = program.scratch(heads * blocks, LANES * divide_up(depth, LANES))
    counts, means = program.scratch(heads, blocks, dtype=torch.int32), program.scratch(heads, depth)
    used = mask and program.scratch(heads, keys, dtype=torch.bool)
    call = KeyMeans(k, mask and _by_key_head(mask, key_heads), used, parts, counts, means, heads)
    if mask:
        program.launch(_MARK_USED, (), call, heads * keys)
    program.launch(_SUM_BLOCKS, (), call, parts.rows * parts.width // LANES)
    program.launch(_MEANS, (), call, heads * depth)
    return means


def _quantized(program: Program, x: View, means: View | None = None) -> tuple[View, View]:
    """Return the codes as words of four, whose last ones are filled with zeros, and the scales."""
    leading, width = x.shape[:-1], LANES * divide_up(x.width, LANES)
    codes = program.scratch(*leading, _FETCHED * divide_up(width, _FETCHED), dtype=torch.int8)
    scales = program.scratch(*leading, 1)
    quant.rows_to_int8(program, x, codes.narrow(-1, 0, width), scales, means=means)
    strides = (*(stride // 4 for stride in codes.strides[:-1]), 1)
    return codes.laid_out((*leading, width // 4), strides)._replace(dtype=torch.float32), scales


def int8_attention(
    program: Program, q: View, k: View, v: View, mask: View | None, out: View, scale: float | None
) -> None:
    mask = mask and mask.expand((*q.shape[:3], k.shape[2]))
    q_codes, q_scales = _quantized(program, q)
    k_codes, k_scales = _quantized(program, k, _key_means(program, k, mask))
    problem = attention.problem_of(q, k, v, None, None, False, scale, None, None)
    on_codes = problem._replace(
        q=five_axes(q_codes), k=five_axes(k_codes), mask=mask and five_axes(mask), factor=1.0
    )
    tiles = Attention(on_codes, five_axes(out), None)
    call = Int8Attention(tiles, five_axes(q_scales), five_axes(k_scales), problem.factor)
    program.launch_blocks(_ATTEND, (), call, attention.query_blocks(problem, out.width))
