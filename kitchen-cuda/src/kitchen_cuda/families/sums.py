"""Sums over the axes along which an operand was broadcast: csrc/column_sums.cuh."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.runtime.function import TYPE_NAMES, Function
from kitchen_cuda.runtime.program import WARP, Program, divide_up

PARTS = 8
LEAF = 256


class ColumnSum(NamedTuple):
    a: View
    b: View | None
    statistics: View | None
    out: View
    leaves: View | None
    groups: int
    terms: int
    factor: float


class RowSum(NamedTuple):
    columns: View
    out: View
    rows: int
    factor: float


_NO_FACTOR = "NoFactor"
_VARIANTS = dict.fromkeys(
    pair for b in TYPE_NAMES.values() for pair in ((b, _NO_FACTOR), (b, b), ("float", b))
)
_COLUMN_SUM = Function("column_sums.cuh", "column_sum", ColumnSum, _VARIANTS, threads=128, blocks=6)
_JOIN_LEAVES = Function("column_sums.cuh", "join_leaves", ColumnSum, threads=128)
_ROW_SUM = Function("column_sums.cuh", "row_sum", RowSum)

# With fewer terms, writing the leaves out would cost more than reading the terms.
_FEWEST_TO_SHARE = 64
_THREADS_IN_MULTIPROCESSOR = 2048


def leaf_slots(terms: int) -> int:
    return PARTS * max(1, divide_up(terms, PARTS * LEAF))


def sum_to(
    program: Program,
    out: View,
    a: View,
    b: View | None = None,
    statistics: View | None = None,
    factor: float = 1.0,
) -> None:
    """Sum `a`, or `a * b`, down to the shape of `out`. With `statistics`, b is normalised first."""
    a = a if a.shape else a.as_column()
    shape = ((1,) * len(a.shape) + out.shape)[-len(a.shape) :]
    out = out.expand(shape)
    kept = [axis for axis, size in enumerate(shape[:-1]) if size != 1]
    summed = [axis for axis, size in enumerate(shape[:-1]) if size == 1]
    groups, terms = (math.prod(a.shape[axis] for axis in axes) for axes in (kept, summed))
    operands = [view.take([*kept, *summed, -1]) for view in (a, b, statistics) if view]
    first, second, third = [*View.merged(operands, keep=1), None, None][:3]
    assert first is not None

    columns = out = out.flat_rows()
    if out.width != a.width:
        columns = program.scratch(groups, a.width)
    threads, slots, leaves = groups * a.width, leaf_slots(terms), None
    filling = program.device.multiprocessors * _THREADS_IN_MULTIPROCESSOR
    if terms > _FEWEST_TO_SHARE and 0 < threads < filling:
        leaves = program.scratch(groups, slots, a.width)
    own_factor = factor if columns is out else 1.0
    call = ColumnSum(first, second, third, columns, leaves, groups, terms, own_factor)
    variant = (TYPE_NAMES[a.dtype], TYPE_NAMES[b.dtype] if b else _NO_FACTOR)
    program.launch(_COLUMN_SUM, variant, call, threads * (slots if leaves else 1))
    if leaves:
        program.launch(_JOIN_LEAVES, (), call, threads)
    if columns is not out:
        program.launch(_ROW_SUM, (), RowSum(columns, out, groups, factor), groups * WARP)


def broadcast_backward(
    program: Program,
    grad: View,
    out: View,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    alpha: float,
) -> None:
    sum_to(program, out, grad, factor=alpha)
