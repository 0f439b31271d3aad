"""Sums in 8 parts, and the launch that joins the parts: csrc/sums.h."""

from __future__ import annotations

import math
from typing import NamedTuple

from kitchen.backend import View
from kitchen_ascend.families.tiling import Tiling, divide_up, elementwise, padded, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program

PARTS = 8
# Each row is an instruction of its own, so narrower tiles would cost more, and wider ones leave
# cores idle.
_COLUMNS_IN_TASK = 512


class ColumnSums(NamedTuple):
    a: View
    b: View | None
    moments: View | None
    parts: View
    groups: int
    terms: int
    pitch: int


class Join(NamedTuple):
    first_part: View
    c: View | None
    out: View
    tiling: Tiling
    parts: int
    part_stride: int
    terms: int
    alpha: float
    beta: float


class RowSums(NamedTuple):
    x: View
    out: View
    tiling: Tiling
    factor: float


_SUM_PARTS = Function("sums.h", "sum_parts", ColumnSums)
_JOIN_PARTS = Function("sums.h", "join_parts", Join)
_SUM_ROWS = Function("sums.h", "sum_rows", RowSums)


def join(
    program: Program,
    parts: View,
    terms: int,
    out: View,
    alpha: float = 1.0,
    c: View | None = None,
    beta: float = 1.0,
) -> None:
    """`parts` has the shape of `out`, after an axis for the parts of a sum of so many terms."""
    first = parts.take(range(1, len(parts.shape)))
    (first, c, out), tiling = elementwise(program, out, first, c, out)
    call = Join(first, c, out, tiling, parts.shape[0], parts.strides[0], terms, alpha, beta)
    program.launch(_JOIN_PARTS, call, tiling.tiles)


def sum_to(
    program: Program,
    out: View,
    a: View,
    b: View | None = None,
    moments: View | None = None,
    factor: float = 1.0,
) -> None:
    """Sum `a`, or `a * b`, down to the shape of `out`. With `moments`, b is normalised first."""
    a = a if a.shape else a.as_column()
    out = out.expand(((1,) * len(a.shape) + out.shape)[-len(a.shape) :])
    order = sorted(range(len(a.shape) - 1), key=lambda axis: out.shape[axis] == 1)
    groups = out.rows
    terms = math.prod(a.shape[axis] for axis in order if out.shape[axis] == 1)
    operands = (view and view.take([*order, -1]) for view in (a, b, moments))
    a, b, moments = together([a.shape[axis] for axis in order], *operands)

    parts, pitch = program.scratch("parts", PARTS, groups, a.width), padded(a.width)
    pitch = min(pitch, _COLUMNS_IN_TASK)
    call = ColumnSums(a, b, moments, parts, groups, terms, pitch)
    program.launch(_SUM_PARTS, call, PARTS * groups * divide_up(a.width, pitch))

    out = out.flat_rows()
    parts = program.scratch("parts", PARTS, *out.shape[:-1], a.width)
    if out.width == a.width:
        join(program, parts, terms, out, factor)
        return
    columns = program.scratch("columns", *parts.shape[1:])
    join(program, parts, terms, columns)
    tiling = Tiling.by_rows(program, columns)
    program.launch(_SUM_ROWS, RowSums(columns, out, tiling, factor), tiling.bands)


def broadcast_backward(program: Program) -> None:
    sum_to(program, program.results[0], program.given["grad"], factor=program.given["alpha"])
