"""The launches that serve one call. They are worked out once, and a call adds only addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import TensorMeta
from kitchen.native import structs
from kitchen.native.view import View


class Program:
    """A list of launches, which `prepare` can return. A backend's subclass says how they are made.

    Its slots hold the call's tensors, and then those that it makes itself. `views` has a `View` or
    None for each tensor argument and each result. Those of an in-place op are what it overwrites.
    """

    def __init__(self, call: Call) -> None:
        self._slots = 0
        self._makers: list[Callable[[tuple[Any, ...]], Sequence[Tensor]]] = []
        self._launches: list[tuple[Callable[[int], None], Any, list[tuple[int, int]]]] = []
        self.views = [self._take_slot(meta) for meta in call.tensors + call.outputs]
        self.views += [self.views[index] for index in call.op.signature.written]

    @staticmethod
    def layout(struct: type) -> tuple[int, dict[str, int]]:
        """Return the size of a parameter struct and the offset of each field, in bytes."""
        fields, packer = structs.layout(struct)
        return packer.size, {field.path: field.offset for field in fields}

    def _take_slot(self, meta: TensorMeta | None) -> View | None:
        self._slots += 1
        if meta is None:
            return None
        shape, strides = tuple(meta.shape), tuple(meta.strides)
        return View(self._slots - 1, shape, strides, meta.dtype, meta.alignment)

    def made(
        self, make: Callable[[tuple[Any, ...]], Sequence[Tensor]], *metas: TensorMeta
    ) -> list[View]:
        """Add tensors that `make` returns before each call's launches, given the earlier slots."""
        self._makers.append(make)
        return [view for view in map(self._take_slot, metas) if view]

    def joined(self, view: View) -> View:
        """Return `view.joined()` of a whole argument, or else of a copy."""
        meta = TensorMeta.contiguous((*view.shape[:-2], math.prod(view.shape[-2:])), view.dtype)

        def copy(tensors: tuple[Any, ...]) -> tuple[Tensor]:
            return (tensors[view.slot].flatten(-2).clone(memory_format=torch.contiguous_format),)

        return view.joined() or self.made(copy, meta)[0]

    def append(self, launch: Callable[[int], None], parameters: tuple[Any, ...]) -> None:
        """Add a launch. It gets the address of a pointer to the struct, which it must copy."""
        words, addresses = structs.pack(parameters)
        words.append(0)
        self._launches.append((launch, words, addresses))

    def __call__(self, *tensors: Any) -> None:
        for make in self._makers:
            tensors += tuple(make(tensors))
        for launch, template, addresses in self._launches:
            words = template[:]  # Other threads may be running this program too.
            for word, slot in addresses:
                words[word] += tensors[slot].data_ptr()
            words[-1], count = words.buffer_info()
            launch(words[-1] + 8 * (count - 1))
