"""The launches on an NPU that serve one call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from kitchen.backend import Call, TensorMeta, View
from kitchen.backend import Program as Launches
from kitchen_ascend.runtime.arenas import Pool
from kitchen_ascend.runtime.function import Function


class Device(Protocol):
    """What runs kernels."""

    vector_cores: int
    cube_cores: int

    def bind(self, function: Function, blocks: int) -> Callable[[int], None]:
        """Compile and load a kernel if need be, and return a function that queues it."""
        ...

    def current(self) -> AbstractContextManager[None]:
        """Make it the device that this thread launches on."""
        ...

    def private_format(self, tensor: Tensor) -> str | None:
        """Name the tensor's storage format, unless its strides say where its elements lie."""
        ...

    def pool(self) -> Pool:
        """Return the scratch memory for a call on the current stream."""
        ...


def _take(
    device: Device, where: torch.device, sizes: dict[str, int], arena: str, tensors: object
) -> tuple[Tensor]:
    return (device.pool().arena(arena, sizes[arena], where),)


class Program(Launches):
    """`given` has the arguments by name and `results` the results, with views for tensors."""

    def __init__(self, call: Call, device: Device) -> None:
        super().__init__(call)
        self.device = device
        tensors = self._arguments = len(call.tensors)
        values = (*self.views[:tensors], *call.scalars)
        self.given: dict[str, Any] = dict(zip(call.op.signature.names, values, strict=True))
        self.results: list[Any] = self.views[tensors:]
        self._where = call.device
        self._arenas: dict[str, View] = {}
        self._sizes: dict[str, int] = {}

    def scratch(self, arena: str, *shape: int, dtype: torch.dtype = torch.float32) -> View:
        """Return memory for the length of a call. Asking for an arena again gives the same."""
        meta = TensorMeta.contiguous(shape, dtype)
        self._sizes[arena] = max(self._sizes.get(arena, 0), math.prod(shape) * dtype.itemsize)
        if arena not in self._arenas:
            take = functools.partial(_take, self.device, self._where, self._sizes, arena)
            (self._arenas[arena],) = self.made(take, meta)
        return self._arenas[arena].laid_out(shape, meta.strides)._replace(dtype=dtype)

    def launch(self, function: Function, parameters: tuple[Any, ...], tasks: int) -> None:
        """Share so many tasks among the cores."""
        assert type(parameters) is function.parameters
        cores = self.device.cube_cores if function.cube else self.device.vector_cores
        if tasks > 0:
            self.append(self.device.bind(function, min(cores, tasks)), parameters)

    def __call__(self, *tensors: Tensor | None) -> None:
        for name, tensor in zip(self.given, tensors[: self._arguments], strict=False):
            if tensor is not None and (found := self.device.private_format(tensor)):
                raise ValueError(
                    f"`{name}` is stored as {found}, but the Ascend C kernels need the format ND:"
                    " convert it with torch_npu.npu_format_cast(tensor, 2)"
                )
        with self.device.current(), self.device.pool().lock if self._sizes else nullcontext():
            super().__call__(*tensors)
