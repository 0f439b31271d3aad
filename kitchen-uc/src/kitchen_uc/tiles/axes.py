"""Tensors as the kernels take them: a pointer, and a stride or a table for each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kitchen.backend import View
from kitchen_uc.tiles.program import Program, divide_up
from kitchen_uc.tiles.source.addressing import tabulate

# So many 16-bit elements make the widest load.
WIDE = 8
_TABLE_BLOCK = 512


class Axis(NamedTuple):
    """One or more axes of a tensor, which a kernel steps through as one."""

    sizes: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @classmethod
    def of(cls, view: View, start: int, stop: int | None) -> Axis:
        """Take a slice of the view's axes, and merge those that allow it."""
        part = view.laid_out(view.shape[start:stop], view.strides[start:stop])
        merged = View.merged([part])[0]
        return cls(merged.shape, merged.strides) if math.prod(merged.shape) else cls((0,), (0,))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def argument(self, program: Program, unit: int) -> int | View:
        """Return its stride, or add the launches that make its table."""
        if len(self.sizes) < 2:
            return sum(self.strides)
        outer: int | View = self.strides[0] // unit
        count = self.sizes[0]
        for size, stride in zip(self.sizes[1:], self.strides[1:], strict=True):
            count *= size
            table = program.scratch(count, dtype=torch.int64)
            arguments = {"table": table, "count": count, "outer": outer, "size": size}
            arguments |= {"stride": stride // unit, "BLOCK": _TABLE_BLOCK}
            program.launch(tabulate, divide_up(count, _TABLE_BLOCK), arguments)
            outer = table
        return outer


def table_options(program: Program, *axes: Axis) -> dict[str, Any]:
    """Return the largest unit in which the tables of these axes may count, and how to load."""
    strides = [stride for axis in axes if len(axis.sizes) > 1 for stride in axis.strides]
    return {"UNIT": math.gcd(WIDE, *strides), "UNMASKED": bool(strides) and program.chip.is_npu}


def described(
    program: Program,
    name: str,
    view: View | None,
    labels: Sequence[str],
    axes: Sequence[Axis] = (),
    unit: int = 1,
) -> dict[str, Any]:
    """Return the arguments `name` and `name_label`.

    By default the later labels name the view's last axes, and the first one all that are left.
    """
    if view is None:
        return {name: None, **{f"{name}_{label}": 0 for label in labels}}
    axes = axes or last_axes(view, len(labels))
    pairs = zip(labels, axes, strict=True)
    return {name: view, **{f"{name}_{label}": ax.argument(program, unit) for label, ax in pairs}}


def last_axes(view: View, count: int) -> list[Axis]:
    """Return `count` axes, of which the first stands for all the view's leading ones."""
    split = len(view.shape) - count + 1
    return [
        Axis.of(view, 0, split),
        *(Axis.of(view, at, at + 1) for at in range(split, split + count - 1)),
    ]
