"""One GPU: loads kernels, and queues them on PyTorch's current stream for it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from ctypes import c_void_p

import torch

from kitchen_cuda.runtime import hiprtc, nvrtc
from kitchen_cuda.runtime.compiler import Compiler, compiled
from kitchen_cuda.runtime.driver import Amd, Driver, Nvidia
from kitchen_cuda.runtime.function import Entry
from kitchen_cuda.runtime.program import Launch

_SHARED_BYTES_UNASKED = 48 * 1024


class Gpu:
    """`stream` takes the device's index, and returns the handle of this thread's stream."""

    def __init__(
        self,
        driver: Driver,
        index: int,
        multiprocessors: int,
        code: Callable[[Entry], bytes],
        stream: Callable[[int], int],
    ) -> None:
        self.shared_bytes = driver.shared_bytes(index)
        self.multiprocessors = multiprocessors
        self._driver = driver
        self._index = index
        self._context = driver.context(index)
        self._code = code
        self._stream = stream
        self._functions: dict[str, int] = {}
        self._loaded: list[bytes] = []  # AMD's runtime may go on reading the code.
        self._lock = threading.Lock()

    def _function(self, entry: Entry) -> int:
        with self._lock:
            if entry.name not in self._functions:
                self._loaded.append(code := self._code(entry))
                with self._driver.entered(self._context):
                    self._functions[entry.name] = self._driver.load(code, entry.name)
            return self._functions[entry.name]

    def bind(self, entry: Entry, blocks: int, threads: int, shared_bytes: int) -> Launch:
        driver, context, index, stream = self._driver, self._context, self._index, self._stream
        function = self._functions.get(entry.name) or self._function(entry)
        if shared_bytes > _SHARED_BYTES_UNASKED:
            with driver.entered(context):  # All there is, so that no launch lowers another's limit.
                driver.allow_shared(function, self.shared_bytes)
        queue = functools.partial(
            driver.launch, c_void_p(function), blocks, 1, 1, threads, 1, 1, shared_bytes
        )
        current = driver.current

        def launch(parameters: int) -> None:
            if current() == context:
                status = queue(c_void_p(stream(index)), c_void_p(parameters), None)
            else:
                with driver.entered(context):
                    status = queue(c_void_p(stream(index)), c_void_p(parameters), None)
            if status:  # It may stem from an earlier kernel, since those run later.
                raise RuntimeError(f"launching {entry.name} failed with {driver.describe(status)}")

        return launch


def compiler() -> Compiler:
    return hiprtc if torch.version.hip else nvrtc


@functools.cache
def driver() -> Driver:
    return Amd() if torch.version.hip else Nvidia()


def architecture(device: torch.device) -> str:
    found = torch.cuda.get_device_properties(device)
    return found.gcnArchName if torch.version.hip else f"sm_{found.major}{found.minor}"


@functools.cache
def of(device: torch.device) -> Gpu:
    """Return the GPU that a tensor on this device lives on."""
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    code = functools.partial(compiled, compiler(), architecture(device))
    return Gpu(driver(), device.index, multiprocessors, code, torch._C._cuda_getCurrentRawStream)
