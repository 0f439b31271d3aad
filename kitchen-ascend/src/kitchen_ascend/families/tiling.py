"""How tensors are cut into tiles: csrc/tiling.h."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kitchen.backend import View
from kitchen_ascend.runtime.program import Program

#: The elements of a tile, its most rows, and what its pitch is a multiple of.
TILE = 2048
MOST_ROWS = 32
LANES = 32
#: The longest row for which a kernel can number the columns.
NUMBERED = 256


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def padded(width: int) -> int:
    return max(1, divide_up(width, LANES)) * LANES


class Tiling(NamedTuple):
    runs: int
    run: int
    width: int
    height: int
    pitch: int

    @classmethod
    def of(cls, program: Program, view: View, height: int, widest: int = TILE) -> Tiling:
        """Take bands of at most `height` rows, and fewer if cores would be idle."""
        runs, run = math.prod(view.shape[:-2]), view.shape[-2]
        height = max(1, min(height, MOST_ROWS, divide_up(view.rows, program.device.vector_cores)))
        height = max(1, divide_up(run, max(1, divide_up(run, height))))  # Bands of one size.
        pitch = min(padded(view.width), widest, TILE // height // LANES * LANES)
        return cls(runs, run, view.width, height, pitch)

    @classmethod
    def by_rows(cls, program: Program, view: View, tiles: int = 1, widest: int = TILE) -> Tiling:
        """Take as many whole rows as fit so many tiles."""
        width = padded(view.width)
        pitch = padded(divide_up(width, tiles))
        return cls.of(program, view, TILE // min(pitch, widest), widest)

    @property
    def bands(self) -> int:
        return self.runs * divide_up(self.run, self.height)

    @property
    def tiles(self) -> int:
        return self.bands * divide_up(self.width, self.pitch)


def together(leading: Sequence[int], *views: View | None, keep: int = 1) -> list[Any]:
    """Broadcast the leading axes of the views that are present, and merge them alike."""
    present = [view.expand((*leading, *view.shape[-keep:])) for view in views if view]
    merged = iter(View.merged(present, keep))
    return [view and next(merged) for view in views]


def alike(shape: Sequence[int], *views: View | None) -> list[Any]:
    """Broadcast the views that are present to one shape, and merge their leading axes alike."""
    return together(shape[:-1], *(view and view.expand(shape) for view in views))


def elementwise(program: Program, out: View, *views: View | None) -> tuple[list[Any], Tiling]:
    """Return the views in the order of a result's memory, and their tiles."""
    order = out.memory_order()
    merged = View.merged([view.expand(out.shape).take(order) for view in views if view])
    matrices = iter(view.take([None, 0]) if len(view.shape) == 1 else view for view in merged)
    arranged = [view and next(matrices) for view in views]
    present = [view for view in arranged if view]
    if any(view.strides[-1] > 1 and view.strides[-2] == 1 for view in present):
        # A transposed operand is read in bursts as long as a tile is high.
        return arranged, Tiling.of(program, present[0], MOST_ROWS)
    return arranged, Tiling.by_rows(program, present[0])
