"""Views that put a tensor's axes in the order in which they lie in memory.

The vendor's operators copy an input that is not row-major, and give row-major results. Kitchen's
results have the axis order of their input. So an operator gets the view, and its result is viewed
back: a transposed tensor then costs no copy on the way in or out.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kitchen.backend import TensorMeta

#: The most axes that the vendor's operators take.
MAX_RANK = 8


class Order(NamedTuple):
    """A permutation of axes, and its inverse."""

    axes: tuple[int, ...]
    inverse: tuple[int, ...]

    def apply(self, tensor: Tensor) -> Tensor:
        return tensor if self.axes == _identity(len(self.axes)) else tensor.permute(self.axes)

    def undo(self, tensor: Tensor) -> Tensor:
        return tensor if self.axes == _identity(len(self.axes)) else tensor.permute(self.inverse)


@functools.cache
def _identity(rank: int) -> tuple[int, ...]:
    return tuple(range(rank))


@functools.lru_cache(maxsize=1024)
def memory_order(shape: Sequence[int], strides: Sequence[int], keep_last: bool = True) -> Order:
    """Order the axes from the outermost in memory. With `keep_last`, rows stay rows."""
    meta = TensorMeta(tuple(shape), tuple(strides), torch.float32, torch.device("meta"))
    dense = meta.dense().strides
    # An axis of size 1 lies anywhere, so it stays where it is.
    slots = [axis for axis in range(len(shape) - keep_last) if shape[axis] != 1]
    moved = dict(zip(slots, sorted(slots, key=lambda axis: -dense[axis]), strict=True))
    axes = tuple(moved.get(axis, axis) for axis in range(len(shape)))
    return Order(axes, tuple(map(axes.index, range(len(axes)))))


def order_of(tensor: Tensor, *, keep_last: bool = True) -> Order:
    return memory_order(tensor.shape, tensor.stride(), keep_last)
