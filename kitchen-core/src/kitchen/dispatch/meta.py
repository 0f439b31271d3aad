"""What a spec or a predicate may know about a tensor: everything but its data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

MAX_ALIGNMENT = 64

#: An address modulo MAX_ALIGNMENT -> the largest power of two that divides the address.
ALIGNMENT = tuple(low & -low or MAX_ALIGNMENT for low in range(MAX_ALIGNMENT))

SHORT_DTYPE_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


def dtype_name(dtype: torch.dtype) -> str:
    """Return the short name of a dtype, such as `bf16` or `int64`."""
    return SHORT_DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def is_one(size: int) -> bool:
    """Is this size 1? One that depends on data, in a compiled graph, is taken not to be."""
    if type(size) is int:
        return size == 1
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 1)


class TensorMeta(NamedTuple):
    """A tensor without its data.

    Strides count elements. `alignment` is the largest power of two, up to 64, that divides the
    address of the first element.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int = MAX_ALIGNMENT

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorMeta:
        """Describe a tensor. One that has no memory of its own is taken to be aligned."""
        plain = type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter
        address = tensor.data_ptr() if plain else 0
        alignment = ALIGNMENT[address % MAX_ALIGNMENT]
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, alignment)

    @classmethod
    def contiguous(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
    ) -> TensorMeta:
        """Describe a fresh row-major tensor, on a device that need not be present."""
        strides = _dense_strides(shape, range(len(shape) - 1, -1, -1))
        return cls(tuple(shape), strides, dtype, torch.device(device))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def dense(self) -> TensorMeta:
        """Describe a fresh tensor of this shape and dtype, with no gaps and this axis order."""
        shape, strides, dtype, device, alignment = self
        expected = 1
        axis = len(shape)
        while axis:
            axis -= 1
            if strides[axis] != expected:
                if not _is_dense(shape, strides):
                    strides = _dense_strides(shape, _inner_to_outer(shape, strides))
                    return TensorMeta(shape, strides, dtype, device)
                break
            expected *= shape[axis]
        return self if alignment == MAX_ALIGNMENT else TensorMeta(shape, strides, dtype, device)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Do the elements fill a block of memory, in any order of the axes?"""
    expected = 1
    for stride, size in sorted(zip(strides, shape)):  # noqa: B905
        if type(size) is not int:
            return False
        if size != 1:
            if stride != expected or size == 0:
                return False
            expected *= size
    return True


def _dense_strides(shape: Sequence[int], inner_to_outer: Sequence[int]) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step = 1
    for axis in inner_to_outer:
        strides[axis], size = step, shape[axis]
        step = step * ((size or 1) if type(size) is int else torch.sym_max(size, 1))
    return tuple(strides)


def _inner_to_outer(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Order the axes by stride. Expanded axes and those of size 1 have no say, and stay put."""
    order = list(range(len(shape) - 1, -1, -1))
    slots = [
        slot for slot, axis in enumerate(order) if not is_one(shape[axis]) and strides[axis] != 0
    ]
    by_stride = sorted([order[slot] for slot in slots], key=strides.__getitem__)
    for slot, axis in zip(slots, by_stride, strict=True):
        order[slot] = axis
    return order
