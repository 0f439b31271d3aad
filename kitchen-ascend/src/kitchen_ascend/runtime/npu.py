"""Launches on a real NPU, through the libraries that bisheng builds."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kitchen_ascend.runtime import arenas, bisheng
from kitchen_ascend.runtime.function import Function

# Atlas A2 and A3, as CANN names their chips.
_CHIPS = ("Ascend910B", "Ascend910_93")
_THREAD_LEVEL = 0
# NCHW, NHWC, ND and NCDHW. The others keep a tensor's shape and strides, but move its elements.
_PLAIN_FORMATS = (0, 1, 2, 30)


def _module() -> Any:
    return torch.get_device_module("npu")


def obstacle() -> str | None:
    """Return why the Ascend C kernels cannot run on this machine, or None."""
    name = _module().get_device_name(0)  # Without an index, this would start the device.
    # The first 910 has a model of this very name.
    if not name.startswith(_CHIPS) or name == _CHIPS[0]:
        return f"the Ascend C kernels are written for the 910B and 910C, and this is {name}"
    return None if bisheng.path() else bisheng.MISSING


@functools.cache
def _runtime() -> ctypes.CDLL:
    library = ctypes.CDLL("libascendcl.so")
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return library


class Npu:
    def __init__(self, index: int) -> None:
        self._index = index
        self._npu = _module()
        properties = self._npu.get_device_properties(index)
        self.vector_cores: int = properties.vector_core_num
        self.cube_cores: int = properties.cube_core_num
        if min(self.vector_cores, self.cube_cores) < 1:
            raise RuntimeError(f"torch_npu reports no cores for npu:{index}: {properties}")

    def _stream(self) -> int:
        """Reading `npu_stream` drains torch_npu's task queue, so no launch overtakes its inputs."""
        return self._npu.current_stream(self._index).npu_stream

    def bind(self, function: Function, blocks: int) -> Callable[[int], None]:
        launcher = bisheng.library(function.header)[f"launch_{function.name}"]
        launcher.argtypes = [ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p]
        launcher.restype = None
        last_error = _runtime().aclrtGetLastError

        def launch(parameters: int) -> None:
            stream = self._stream()
            # A launch returns nothing. It sets the thread's last error, as may any earlier call.
            last_error(_THREAD_LEVEL)
            launcher(blocks, stream, parameters)
            if code := last_error(_THREAD_LEVEL):
                message = (_runtime().aclGetRecentErrMsg() or b"").decode(errors="replace")
                raise RuntimeError(f"launching {function.name} failed with error {code}: {message}")

        return launch

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        # It is set even if it seems current, since a new thread has no context before that.
        previous = self._npu.current_device()
        self._npu.set_device(self._index)
        try:
            yield
        finally:
            if previous != self._index:
                self._npu.set_device(previous)

    def private_format(self, tensor: torch.Tensor) -> str | None:
        import torch_npu

        found = torch_npu.get_npu_format(tensor)
        return None if found in _PLAIN_FORMATS else str(found)

    def pool(self) -> arenas.Pool:
        if self._npu.is_current_stream_capturing():
            return arenas.Pool()  # A graph must own its memory: an arena may be outgrown.
        return arenas.pool_of((self._index, self._stream()))


_of_index = functools.cache(Npu)


def of(device: torch.device) -> Npu:
    return _of_index(_module().current_device() if device.index is None else device.index)
