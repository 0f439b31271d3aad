"""Rotary tables, and the offsets of packed sequences: csrc/positions.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from kitchen.backend import View, inverse_frequencies
from kitchen_ascend.families.tiling import NUMBERED, Tiling, divide_up, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program

_MOST_FREQUENCIES = 128


class Tables(NamedTuple):
    positions: View
    inv_freq: View | None
    cos: View
    sin: View
    tiling: Tiling
    scaling: float
    frequencies: Annotated[Sequence[float], _MOST_FREQUENCIES]


class Offsets(NamedTuple):
    starts: View
    totals: View | None
    out: View | None
    tokens: int
    longest: int


_TABLES = Function("positions.h", "rotary_tables", Tables)
_CHECK_OFFSETS = Function("positions.h", "check_offsets", Offsets)
_POSITIONS = Function("positions.h", "varlen_positions", Offsets)


def rotary_tables(program: Program) -> None:
    given = program.given
    positions, inv_freq, pairs = given["positions"], given["inv_freq"], program.results[0].width
    default = () if inv_freq else inverse_frequencies(given["dim"], given["theta"])
    for first in range(0, pairs, _MOST_FREQUENCIES):
        count = min(_MOST_FREQUENCIES, pairs - first)
        tables = (table.narrow(-1, first, count) for table in program.results)
        column, cos, sin = together(positions.shape, positions.as_column(), *tables)
        own, tiling = inv_freq and inv_freq.narrow(-1, first, count), Tiling.by_rows(program, cos)
        call = Tables(column, own, cos, sin, tiling, given["scaling"], default[first:][:count])
        program.launch(_TABLES, call, tiling.bands)


def check_offsets(program: Program, starts: View, tokens: int, longest: int | None = None) -> None:
    call = Offsets(starts, None, None, tokens, tokens if longest is None else min(longest, tokens))
    program.launch(_CHECK_OFFSETS, call, divide_up(starts.width, NUMBERED))


def varlen_positions(program: Program) -> None:
    starts, totals, tokens = program.given.values()
    check_offsets(program, starts, tokens)
    call = Offsets(starts, totals, program.results[0], tokens, tokens)
    program.launch(_POSITIONS, call, starts.width - 1)
