"""The launches that serve one call. They are worked out once, and a call adds only addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from kitchen.backend import TensorMeta
from kitchen_cuda.runtime.function import ANY, Entry, Function
from kitchen_cuda.runtime.parameters import pack
from kitchen_cuda.runtime.view import LANES, View

WARP = 32
_MOST_BLOCKS = 2**31 - 1

#: Takes the address of an array that holds one pointer, to the parameters. It copies them.
Launch = Callable[[int], None]


class Device(Protocol):
    """What runs kernels."""

    #: The most dynamic shared memory that a block can have.
    shared_bytes: int
    multiprocessors: int

    def bind(self, entry: Entry, blocks: int, threads: int, shared_bytes: int) -> Launch:
        """Compile and load a kernel if need be, and return a function that queues it."""
        ...


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def lanes(variant: str) -> int:
    return 1 if variant == ANY else LANES


class Program:
    """Collects launches. Its slots hold the call's tensors, and then those that it makes itself."""

    def __init__(self, device: Device, where: torch.device) -> None:
        self.device = device
        self._where = where
        self._slots = 0
        self._makers: list[Callable[[tuple[Any, ...]], tuple[Tensor, ...]]] = []
        self._launches: list[tuple[Launch, Any, list[tuple[int, int]]]] = []

    def argument(self, meta: TensorMeta | None) -> View | None:
        """Take the next slot."""
        self._slots += 1
        if meta is None:
            return None
        shape, aligned = tuple(meta.shape), meta.alignment >= 16
        return View(self._slots - 1, shape, tuple(meta.strides), meta.dtype, aligned)

    def _made(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        view = self.argument(TensorMeta.contiguous(shape, dtype))
        assert view is not None
        return view

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> View:
        """Return memory for the length of a call. PyTorch's allocator keeps it to the stream."""
        allocate = functools.partial(torch.empty, shape, dtype=dtype, device=self._where)
        self._makers.append(lambda tensors: (allocate(),))
        return self._made(shape, dtype)

    def sorted(self, ids: View) -> tuple[View, View]:
        """Return the elements of an argument in ascending order, and where each came from."""
        self._makers.append(lambda tensors: tuple(tensors[ids.slot].reshape(-1).sort(stable=True)))
        count = ids.as_column().rows
        return self._made([count], ids.dtype), self._made([count], torch.int64)

    def launch_blocks(
        self,
        function: Function,
        variant: tuple[str, ...],
        parameters: tuple[Any, ...],
        blocks: int,
        threads: int | None = None,
        shared_bytes: int = 0,
    ) -> None:
        assert type(parameters) is function.parameters
        if blocks > _MOST_BLOCKS:
            raise ValueError(f"the call needs {blocks} blocks, but a grid holds {_MOST_BLOCKS}")
        if blocks > 0:
            entry = function.entries[variant]
            launch = self.device.bind(entry, blocks, threads or function.threads, shared_bytes)
            words, addresses = pack(parameters)
            words.append(0)
            self._launches.append((launch, words, addresses))

    def launch(
        self,
        function: Function,
        variant: tuple[str, ...],
        parameters: tuple[Any, ...],
        threads: int,
    ) -> None:
        """Launch at least so many threads in all, in whole warps."""
        size = min(function.threads, divide_up(max(threads, 1), WARP) * WARP)
        self.launch_blocks(function, variant, parameters, divide_up(threads, size), size)

    def __call__(self, *tensors: Any) -> None:
        for make in self._makers:
            tensors += make(tensors)
        for launch, template, addresses in self._launches:
            words = template[:]  # Other threads may be running this program too.
            for word, slot in addresses:
                words[word] += tensors[slot].data_ptr()
            words[-1], count = words.buffer_info()
            launch(words[-1] + 8 * (count - 1))
