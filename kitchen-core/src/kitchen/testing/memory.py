"""Tensors whose surroundings we own, so that a stray read or write shows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kitchen.testing.layouts import Layout

# Patterns of 16 bits to fill memory with. The first two are NaN in fp16, bf16, fp32 and fp64. They
# differ because arithmetic hands a NaN's bits on: a kernel that ran past the end of an input and
# an output alike would write just what was there.
NAN = -1
POISON = -11
FINITE = 0x3D3D

# A margin holds a whole stray row of a real model, and keeps the alignment of the allocation.
_MARGIN_BYTES = 1 << 15

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_real(dtype: torch.dtype) -> bool:
    """Is this a dtype to compute in? fp8 holds codes, which the kit treats as it does integers."""
    return dtype.is_floating_point and dtype.itemsize > 1


def bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, in which NaN equals itself and the two zeros differ."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


class Region:
    """One allocation, filled with a pattern, and the tensors that lie in it."""

    def __init__(self, size: int, device: torch.device, fill: int, margin: int) -> None:
        words = (size + 7) // 8 * 4 + margin if margin else (size + 1) // 2
        self._words = torch.full((words,), fill, dtype=torch.int16, device=device)
        self._margin = margin
        self._before = self._words
        self.tensors: list[Tensor] = []

    def view(
        self, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype
    ) -> Tensor:
        tensor = self._words.new_empty(0, dtype=dtype)
        start = self._margin // dtype.itemsize + offset
        tensor.set_(self._words.untyped_storage(), start, tuple(shape), tuple(strides))
        self.tensors.append(tensor)
        return tensor

    def remember(self) -> None:
        self._before = self._words.clone()

    def changed(self, *, outside_only: bool) -> bool:
        """Has a byte changed since `remember`? `outside_only` leaves out the tensors' own."""
        now = self._words
        if outside_only:
            now = now.clone()
            for tensor in self.tensors:
                _same_place(now, tensor).copy_(_same_place(self._before, tensor))
        if self._margin:  # Wider integers compare faster.
            return not torch.equal(now.view(torch.int64), self._before.view(torch.int64))
        return not torch.equal(now, self._before)


def _same_place(words: Tensor, tensor: Tensor) -> Tensor:
    """Return the bits that lie in `words` where `tensor` lies in its own region."""
    strides = tensor.stride()
    shape = [size if s else min(size, 1) for size, s in zip(tensor.shape, strides, strict=True)]
    view = words.new_empty(0, dtype=_INTEGERS[tensor.element_size()])
    return view.set_(words.untyped_storage(), tensor.storage_offset(), shape, strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Memory:
    """Makes tensors on a device, and keeps their regions by name.

    Without `margins` an allocation ends with its tensor, so that a sanitizer sees a stray read.
    """

    def __init__(self, device: torch.device | str, fill: int = NAN, *, margins: bool = False):
        self._device = torch.device(device)
        self._fill = fill
        self._margin = _MARGIN_BYTES if margins else 0
        self.regions: dict[str, Region] = {}

    def region(self, name: str, size: int) -> Region:
        self.regions[name] = Region(size, self._device, self._fill, self._margin)
        return self.regions[name]

    def allocate(
        self,
        name: str,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        offset: int = 0,
    ) -> Tensor:
        region = self.region(name, (offset + extent(shape, strides)) * dtype.itemsize)
        return region.view(shape, strides, offset, dtype)

    def place(self, name: str, values: Tensor, layout: Layout) -> Tensor:
        """Return a copy of `values` in a layout. An axis that is expanded stays so."""
        stored = values
        for axis, stride in enumerate(values.stride()):
            if stride == 0 and values.shape[axis] > 1:
                stored = stored.narrow(axis, 0, 1)
        strides, offset = layout(stored.shape)
        tensor = self.allocate(name, stored.shape, strides, values.dtype, offset)
        bits(tensor).copy_(bits(stored))
        return tensor if stored is values else tensor.expand(values.shape)

    def remember(self) -> None:
        for region in self.regions.values():
            region.remember()
