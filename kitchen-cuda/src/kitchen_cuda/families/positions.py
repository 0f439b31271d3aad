"""Rotary tables, and the offsets of packed sequences: csrc/positions.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from kitchen.backend import View, inverse_frequencies
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import Program

_MOST_FREQUENCIES = 128


class Tables(NamedTuple):
    positions: View
    inv_freq: View | None
    cos: View
    sin: View
    rows: int
    scaling: float
    frequencies: Annotated[Sequence[float], _MOST_FREQUENCIES]


class Offsets(NamedTuple):
    starts: View
    totals: View | None
    out: View | None
    tokens: int
    longest: int


_TABLES = Function("positions.cuh", "rotary_tables", Tables)
_CHECK_OFFSETS = Function("positions.cuh", "check_offsets", Offsets)
_POSITIONS = Function("positions.cuh", "varlen_positions", Offsets)


def rotary_tables(
    program: Program,
    positions: View,
    inv_freq: View | None,
    cos: View,
    sin: View,
    dim: int,
    theta: float,
    scaling: float,
) -> None:
    column = positions.as_column().flat_rows()
    frequencies = () if inv_freq else inverse_frequencies(dim, theta)
    step = cos.width if inv_freq else _MOST_FREQUENCIES
    for first in range(0, cos.width, step):
        width = min(step, cos.width - first)
        cosines, sines = (table.narrow(-1, first, width).flat_rows() for table in (cos, sin))
        own = frequencies[first : first + width]
        call = Tables(column, inv_freq, cosines, sines, cos.rows, scaling, own)
        program.launch(_TABLES, (), call, cos.rows * width)


def check_offsets(
    program: Program,
    starts: View,
    tokens: int,
    longest: int | None = None,
    totals: View | None = None,
) -> None:
    longest = tokens if longest is None else min(longest, tokens)
    program.launch(_CHECK_OFFSETS, (), Offsets(starts, totals, None, tokens, longest), starts.width)


def varlen_positions(
    program: Program, starts: View, totals: View | None, out: View, total: int
) -> None:
    check_offsets(program, starts, total, totals=totals)
    program.launch(_POSITIONS, (), Offsets(starts, totals, out, total, total), total)
