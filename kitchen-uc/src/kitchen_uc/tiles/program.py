"""The launches that serve one call. They are worked out once, and a call adds only addresses."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import OutOfResources, driver

from kitchen.backend import Call, TensorMeta, View
from kitchen_uc.tiles.chips import Tile, chip_of

_Slots = Sequence[Any]
_COMPILER_TRIES = 4


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _as_tensor(view: View, slots: _Slots) -> Tensor:
    """Return a tensor with the view's address and dtype, which is all that Triton reads."""
    tensor: Tensor = slots[view.slot]
    if view.byte_offset and tensor.numel():
        start = tensor.storage_offset() + view.byte_offset // tensor.element_size()
        tensor = tensor.as_strided((1,), (1,), start)
    return tensor.view(torch.int8) if tensor.dtype == torch.bool else tensor


def _despite_crashes(jit: Callable[[], Any]) -> Any:
    """Compile and launch. If a signal killed the compiler, nothing ran, so try again.

    triton-ascend 3.2.0 crashes now and then on a kernel that it otherwise compiles.
    """
    for _ in range(_COMPILER_TRIES - 1):
        try:
            return jit()
        except Exception as error:
            tool = error.__context__
            if not (isinstance(tool, subprocess.CalledProcessError) and tool.returncode < 0):
                raise
    return jit()


class _Launch:
    """The first run goes through Triton's JIT. On a GPU, later ones go straight to its kernel.

    What the JIT specialises on cannot change, since a call's metadata includes its alignment.
    """

    def __init__(
        self, kernel: Any, count: int, arguments: list[Any], options: dict[str, Any], direct: bool
    ) -> None:
        self._kernel = kernel
        self._grid = (count, 1, 1)
        self._arguments = arguments
        self._views = [(at, view) for at, view in enumerate(arguments) if type(view) is View]
        self._options = options
        self._direct = direct
        self._compiled: Callable[..., None] | None = None

    def __call__(self, slots: _Slots) -> None:
        arguments = self._arguments[:]  # Other threads may be running this launch too.
        if self._compiled is not None:
            for at, view in self._views:
                arguments[at] = slots[view.slot].data_ptr() + view.byte_offset
            self._compiled(*arguments)
            return
        for at, view in self._views:
            arguments[at] = _as_tensor(view, slots)
        compiled = self._through_jit(arguments, self._options)
        if self._direct and compiled is not None:  # The interpreter compiles nothing.
            self._compiled = compiled[self._grid]

    def _through_jit(self, arguments: list[Any], options: dict[str, Any]) -> Any:
        """A GPU with less shared memory loads fewer blocks ahead, which changes no bit."""
        try:
            return _despite_crashes(lambda: self._kernel[self._grid](*arguments, **options))
        except OutOfResources:
            if options.get("num_stages", 1) == 1:
                raise
        return self._through_jit(arguments, {**options, "num_stages": options["num_stages"] - 1})


class Program:
    """A list of launches, which `prepare` returns.

    Its slots hold the call's tensors, and then its scratch. `views` has a `View` or None for each
    tensor argument and each result.
    """

    def __init__(self, call: Call) -> None:
        self._device = call.device
        self._module = torch.get_device_module(call.device)
        self._slots = 0
        self._makers: list[Callable[[], Tensor]] = []
        self._steps: list[Callable[[_Slots], object]] = []
        self._passing: dict[tuple[int, ...], View] = {}
        self.views = [self._take_slot(meta) for meta in call.tensors + call.outputs]
        with self._on_device():
            target = driver.active.get_current_target()
        self.chip = chip_of(target.backend, target.arch)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the current device, and on that device's current stream."""
        index = self._device.index
        if index is None or index == self._module.current_device():
            return contextlib.nullcontext()
        return self._module.device(index)

    def _take_slot(self, meta: TensorMeta | None) -> View | None:
        self._slots += 1
        if meta is None:
            return None
        shape, strides = tuple(meta.shape), tuple(meta.strides)
        return View(self._slots - 1, shape, strides, meta.dtype, meta.alignment)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> View:
        """Add a contiguous tensor, which each call takes from torch's allocator."""
        size = (math.prod(shape),)
        self._makers.append(functools.partial(torch.empty, size, dtype=dtype, device=self._device))
        view = self._take_slot(TensorMeta.contiguous(shape, dtype, self._device))
        assert view is not None
        return view

    def passing_scratch(self, *shape: int) -> View:
        """Return fp32 scratch that holds its values only until this shape is asked for again."""
        if shape not in self._passing:
            self._passing[shape] = self.scratch(*shape)
        return self._passing[shape]

    def loadable(self, whole: View) -> View:
        """Return an argument, or on an NPU its copy if the elements of its rows lie apart.

        There each such element would take 32 bytes of a core's memory, and long rows would not fit.
        """
        if whole.adjacent or not self.chip.is_npu:
            return whole
        copy = self.scratch(*whole.shape, dtype=whole.dtype)
        self._steps.append(lambda slots: slots[copy.slot].view(copy.shape).copy_(slots[whole.slot]))
        return copy

    def fill(self, whole: View, value: float) -> None:
        self._steps.append(lambda slots: slots[whole.slot].fill_(value))

    def launch(
        self,
        kernel: Any,
        programs: int,
        arguments: Mapping[str, Any],
        tile: Tile | None = None,
        *,
        asserts: bool = False,
        crowded: bool = False,
    ) -> None:
        """Add a launch. The kernel takes those of `arguments` that it names."""
        if self.chip.is_npu:
            # There an assert writes to a buffer that Triton's launcher passes only on request.
            asserts &= os.environ.get("TRITON_DEVICE_PRINT", "").lower() in ("true", "1")
        options: dict[str, Any] = {"debug": asserts, "sanitize_overflow": False}
        if not self.chip.is_npu:
            options |= {"enable_fp_fusion": False, **dict(self.chip.options)}
            options |= dict(self.chip.crowded_options if crowded else ())
            if tile is not None:
                options |= {"num_warps": tile.warps, "num_stages": tile.stages}
        values = [arguments[name] for name in kernel.arg_names[1:]]
        most, direct = self.chip.most_programs, not self.chip.is_npu
        for first in range(0, programs, most):
            count = min(most, programs - first)
            self._steps.append(_Launch(kernel, count, [first, *values], options, direct))

    def __call__(self, *tensors: Tensor | None) -> None:
        slots = [*tensors, *[make() for make in self._makers]]
        with self._on_device():
            for step in self._steps:
                step(slots)
