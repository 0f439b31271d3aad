"""Tensors as a launch sees them: metadata, and where to find the address."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class View(NamedTuple):
    """A part of the tensor in a slot of a `Program`, which starts `byte_offset` into it."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    alignment: int
    byte_offset: int = 0

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def adjacent(self) -> bool:
        """Do the elements of a row lie side by side?"""
        return self.width <= 1 or self.strides[-1] == 1

    def laid_out(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(self.slot, tuple(shape), tuple(strides), *self[3:])

    def expand(self, shape: Sequence[int]) -> View:
        """Broadcast to a shape. An axis that is too long for it is cut."""
        own = [0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True)]
        return self.laid_out(shape, ([0] * len(shape) + own)[len(own) :])

    def take(self, axes: Sequence[int | None]) -> View:
        """Keep these axes, in this order. Others are left at index 0, and None adds one."""
        shape = [1 if axis is None else self.shape[axis] for axis in axes]
        return self.laid_out(shape, [0 if axis is None else self.strides[axis] for axis in axes])

    def transposed(self) -> View:
        return self.take([*range(len(self.shape) - 2), -1, -2])

    def as_column(self) -> View:
        """Make each element a row."""
        return self.take([*range(len(self.shape)), None])

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = [*self.shape], [*self.strides]
        skipped = start * strides[axis] * self.dtype.itemsize
        shape[axis], strides[axis] = length, strides[axis] * step
        alignment, offset = math.gcd(self.alignment, skipped), self.byte_offset + skipped
        return View(self.slot, (*shape,), (*strides,), self.dtype, alignment, offset)

    def joined(self) -> View | None:
        """Make one axis of the last two, if their strides allow it."""
        *leading, outer, inner = self.shape
        if outer > 1 and self.strides[-2] != inner * self.strides[-1]:
            return None
        return self.laid_out((*leading, outer * inner), (*self.strides[:-2], self.strides[-1]))

    def memory_order(self) -> list[int]:
        """Return the axes from the outermost to the innermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def flat_rows(self) -> View:
        """Merge the leading axes where the strides allow, which saves a kernel divisions."""
        return View.merged([self], keep=1)[0]

    @staticmethod
    def merged(views: Sequence[View], keep: int = 0) -> list[View]:
        """Merge the axes that all these views step through as one.

        The last `keep` axes stay as they are. The others must have one shape in all the views.
        """
        full = views[0].shape
        shape: list[int] = []
        axes: list[int | None] = []
        inner = -1
        for axis in range(len(full) - keep):
            size = full[axis]
            if size == 1:
                continue
            if shape and all(view.strides[inner] == view.strides[axis] * size for view in views):
                size *= shape.pop()
                axes.pop()
            shape.append(size)
            axes.append(inner := axis)
        taken = [view.take([*(axes or [None]), *range(-keep, 0)]) for view in views]
        leading = shape or [1]
        return [v.laid_out((*leading, *v.shape[len(leading) :]), v.strides) for v in taken]
