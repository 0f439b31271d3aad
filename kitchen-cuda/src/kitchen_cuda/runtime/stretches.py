"""How the kernels on runs of eight elements share out rows: `Stretch` in csrc/runs.cuh."""

from __future__ import annotations

from typing import NamedTuple

from kitchen_cuda.runtime.access import LANES
from kitchen_cuda.runtime.program import WARP, divide_up

#: A thread takes about so many runs of a row.
STEPS = 4


class Stretches(NamedTuple):
    rows: int
    width: int
    in_row: int
    team_bits: int
    steps: int

    @property
    def team(self) -> int:
        return 1 << self.team_bits

    @property
    def threads(self) -> int:
        return self.rows * self.in_row * self.team


def stretches(rows: int, width: int, team: int = WARP, most: int | None = None) -> Stretches:
    """Cut each row into at most `most` stretches, for teams of at most `team` threads."""
    runs = max(1, divide_up(width, LANES))
    team_bits = (min(team, divide_up(runs, STEPS)) - 1).bit_length()
    turns = divide_up(runs, 1 << team_bits)
    in_row = min(divide_up(turns, STEPS), most or turns)
    return Stretches(rows, width, in_row, team_bits, divide_up(turns, in_row))
