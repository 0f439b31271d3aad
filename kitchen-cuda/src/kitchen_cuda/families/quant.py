"""To int8 and fp8 and back: csrc/quant_elements.cuh and quant_rows.cuh."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import WARP, Program, divide_up
from kitchen_cuda.runtime.stretches import Stretches, stretches


class ToFp8(NamedTuple):
    x: View
    scale: View | None
    noise: View | None
    out: View
    stretches: Stretches


class FromBytes(NamedTuple):
    codes: View
    scale: View
    out: View
    stretches: Stretches


class Largest(NamedTuple):
    x: View
    out: View
    stretches: Stretches


class ToInt8(NamedTuple):
    x: View
    scale: View | None
    out: View
    scale_out: View | None
    stretches: Stretches
    seed: int
    fixed_scale: float


class Experts(NamedTuple):
    counts: View
    ends: View
    rows: int


class RowsToInt8(NamedTuple):
    x: View
    smooth: View | None
    ends: View | None
    means: View | None
    out: View
    scales: View
    stretches: Stretches
    seed: int


_TO_FP8 = Function("quant_elements.cuh", "quantize_fp8", ToFp8, blocks=4)
_FROM_BYTES = Function("quant_elements.cuh", "dequantize_bytes", FromBytes, blocks=4)
_TENSOR_SCALE = Function("quant_elements.cuh", "tensor_scale", Largest, blocks=4)
_TO_INT8 = Function("quant_elements.cuh", "quantize_int8", ToInt8, blocks=4)
_EXPERT_ENDS = Function("quant_rows.cuh", "expert_ends", Experts, threads=WARP)
_ROWS_TO_INT8 = Function("quant_rows.cuh", "dynamic_quant", RowsToInt8, blocks=4)

#: The shared memory of `largest_in_block`.
SIZES_BYTES = 32


def _in_memory_order(first: View, *others: View | None) -> list[Any]:
    """Broadcast views to the first, and merge their axes in the order in which that one lies."""
    views, order = (first, *others), first.memory_order()
    flat = iter(View.merged([view.expand(first.shape).take(order) for view in views if view]))
    return [view and next(flat) for view in views]


def _to_fp8(program: Program, x: View, scale: View | None, noise: View | None, out: View) -> None:
    out, x, noise = _in_memory_order(out, x, noise)
    cut = stretches(x.rows, x.width)
    program.launch(_TO_FP8, (), ToFp8(x, scale, noise, out, cut), cut.threads)


def quantize_fp8(program: Program, x: View, scale: View, out: View, dtype: torch.dtype) -> None:
    _to_fp8(program, x, scale, None, out)


def round_to_fp8(program: Program, x: View, rng: View, out: View, dtype: torch.dtype) -> None:
    _to_fp8(program, x, None, rng, out)


def dequantize(program: Program, codes: View, scale: View, out: View, *dtype: torch.dtype) -> None:
    out, codes, scale = _in_memory_order(out, codes, scale)
    cut = stretches(out.rows, out.width)
    program.launch(_FROM_BYTES, (), FromBytes(codes, scale, out, cut), cut.threads)


def _find_scale(program: Program, x: View, scale: View) -> None:
    (x,) = _in_memory_order(x)
    # No more threads than the GPU holds at once, if the rows allow: then one more block ends it.
    threads = _TENSOR_SCALE.threads
    most = max(1, 4 * program.device.multiprocessors // max(1, x.rows))
    cut = stretches(x.rows, x.width, threads, most)
    if (blocks := divide_up(cut.threads, threads)) > 1:
        sizes = program.scratch(blocks)
        program.launch_blocks(_TENSOR_SCALE, (), Largest(x, sizes, cut), blocks, None, SIZES_BYTES)
        x, cut = sizes, stretches(1, blocks, threads, 1)
    program.launch_blocks(_TENSOR_SCALE, (), Largest(x, scale, cut), 1, None, SIZES_BYTES)


def quantize_int8_tensorwise(
    program: Program,
    x: View,
    scale: View | None,
    out: View,
    scale_out: View | None,
    fixed_scale: float | None,
    seed: int,
) -> None:
    if scale_out and not scale and fixed_scale is None:
        _find_scale(program, x, scale_out)
        scale, scale_out = scale_out, None
    if seed and x.shape:  # The noise follows the logical rows and columns.
        out, x = View.merged([out, x], keep=1)
    else:
        out, x = _in_memory_order(out, x)
    cut = stretches(x.rows, x.width)
    call = ToInt8(x, scale, out, scale_out, cut, seed, fixed_scale or 0.0)
    program.launch(_TO_INT8, (), call, max(1, cut.threads))


def rows_to_int8(
    program: Program,
    x: View,
    out: View,
    scales: View,
    *,
    smooth: View | None = None,
    ends: View | None = None,
    means: View | None = None,
    seed: int = 0,
) -> None:
    cut = stretches(x.rows, x.width, _ROWS_TO_INT8.threads, 1)
    call = RowsToInt8(x.flat_rows(), smooth, ends, means, out.flat_rows(), scales, cut, seed)
    if cut.team > WARP:
        program.launch_blocks(_ROWS_TO_INT8, (), call, x.rows, cut.team, SIZES_BYTES)
    else:
        program.launch(_ROWS_TO_INT8, (), call, cut.threads)


def dynamic_quant(
    program: Program,
    x: View,
    smooth: View | None,
    token_counts: View | None,
    out: View,
    scales: View,
    seed: int,
) -> None:
    ends = None
    if token_counts:
        ends = program.scratch(token_counts.width, dtype=torch.int64)
        program.launch_blocks(_EXPERT_ENDS, (), Experts(token_counts, ends, x.rows), 1)
    rows_to_int8(program, x, out, scales, smooth=smooth, ends=ends, seed=seed)
