"""The launches on a GPU that serve one call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from kitchen.backend import Call, TensorMeta, View
from kitchen.backend import Program as Launches
from kitchen_cuda.runtime.access import LANES
from kitchen_cuda.runtime.function import ANY, Entry, Function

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


class Program(Launches):
    def __init__(self, call: Call, device: Device) -> None:
        super().__init__(call)
        self.device = device
        self._where = call.device

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> View:
        """Return memory for the length of a call. PyTorch's allocator keeps it to the stream."""
        allocate = functools.partial(torch.empty, shape, dtype=dtype, device=self._where)
        return self.made(lambda tensors: (allocate(),), TensorMeta.contiguous(shape, dtype))[0]

    def sorted(self, ids: View) -> list[View]:
        """Return the elements of an argument in ascending order, and where each came from."""
        metas = [TensorMeta.contiguous([ids.as_column().rows], d) for d in (ids.dtype, torch.int64)]
        return self.made(lambda tensors: tensors[ids.slot].reshape(-1).sort(stable=True), *metas)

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
            self.append(launch, parameters)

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
