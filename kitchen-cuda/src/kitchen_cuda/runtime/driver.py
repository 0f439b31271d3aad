"""The few calls of NVIDIA's driver and of AMD's runtime that a launch needs.

Both are called through ctypes, since they have the same shape. A context is a number: the address
of a device's primary context on NVIDIA, which is the one that PyTorch uses, and its index on AMD.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

from kitchen_cuda.runtime import libraries

_CAPTURE_MODE_RELAXED = 2
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


class Driver(abc.ABC):
    _MODULE: str

    def __init__(self, library: ctypes.CDLL, prefix: str, launch: str) -> None:
        self._library = library
        self._prefix = prefix
        #: Takes a function, a grid, a block, shared bytes, a stream, parameters and extras.
        #: Give each pointer as a `c_void_p`: with `argtypes`, the call would take twice as long.
        self.launch = getattr(library, launch)

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            raise RuntimeError(f"{self._prefix}{name} failed with {self.describe(status)}")

    def _number(self, name: str, *arguments: Any, kind: Any = c_int) -> int:
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def version(self) -> str:
        """Return the level of its interface and, where Linux tells it, the driver's release."""
        level = str(self._number("DriverGetVersion"))
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                release = Path("/sys/module", self._MODULE, "version").read_text("utf-8")
                return f"{level} ({release.strip()})"
        return level

    @contextlib.contextmanager
    def entered(self, context: int) -> Iterator[None]:
        """The thread may be on another device, or be a new one that has no context yet."""
        before = self.current()
        self.make_current(context)
        try:
            yield
        finally:
            self.make_current(before)

    def load(self, code: bytes, name: str) -> int:
        """Load a kernel into the current context, for good: a captured graph may refer to it."""
        # Loading allocates, which a capture on any thread forbids by default. It is no part of one.
        mode = c_int(_CAPTURE_MODE_RELAXED)
        self.call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            module = c_void_p(self._number("ModuleLoadData", code, kind=c_void_p))
            return self._number("ModuleGetFunction", module, name.encode(), kind=c_void_p)
        finally:
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))

    @abc.abstractmethod
    def describe(self, status: int) -> str: ...

    @abc.abstractmethod
    def context(self, index: int) -> int: ...

    @abc.abstractmethod
    def current(self) -> int: ...

    @abc.abstractmethod
    def make_current(self, context: int) -> None: ...

    @abc.abstractmethod
    def shared_bytes(self, index: int) -> int: ...

    @abc.abstractmethod
    def allow_shared(self, function: int, size: int) -> None:
        """Let a kernel have more than 48 KiB of dynamic shared memory."""


class Nvidia(Driver):
    _MODULE = "nvidia"

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        super().__init__(library or libraries.load("libcuda.so.1"), "cu", "cuLaunchKernel")
        self._get_current = self._library.cuCtxGetCurrent
        self.call("Init", 0)

    def describe(self, status: int) -> str:
        name, text = c_char_p(), c_char_p()
        self._library.cuGetErrorName(status, byref(name))
        self._library.cuGetErrorString(status, byref(text))
        return (
            f"{name.value.decode()}: {(text.value or b'').decode()}" if name.value else f"{status}"
        )

    def context(self, index: int) -> int:
        device = self._number("DeviceGet", index)
        return self._number("DevicePrimaryCtxRetain", device, kind=c_void_p)

    def current(self) -> int:
        # It is part of every launch. If it fails, so does `make_current`, which then follows.
        context = c_void_p()
        self._get_current(byref(context))
        return context.value or 0

    def make_current(self, context: int) -> None:
        self.call("CtxSetCurrent", c_void_p(context))

    def shared_bytes(self, index: int) -> int:
        device = self._number("DeviceGet", index)
        return self._number("DeviceGetAttribute", _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)

    def allow_shared(self, function: int, size: int) -> None:
        self.call("FuncSetAttribute", c_void_p(function), _MAX_DYNAMIC_SHARED_SIZE_BYTES, size)


class Amd(Driver):
    _MODULE = "amdgpu"

    def __init__(self, library: ctypes.CDLL | None = None) -> None:
        library = library or libraries.load("libamdhip64.so")
        super().__init__(library, "hip", "hipModuleLaunchKernel")
        library.hipGetErrorName.restype = library.hipGetErrorString.restype = c_char_p

    def describe(self, status: int) -> str:
        name, text = self._library.hipGetErrorName(status), self._library.hipGetErrorString(status)
        return f"{name.decode()}: {text.decode()}"

    def context(self, index: int) -> int:
        return index

    def current(self) -> int:
        return self._number("GetDevice")

    def make_current(self, context: int) -> None:
        self.call("SetDevice", context)

    def shared_bytes(self, index: int) -> int:
        return 64 * 1024  # Every architecture that ROCm serves has at least this.

    def allow_shared(self, function: int, size: int) -> None:
        """There is nothing to ask for."""
