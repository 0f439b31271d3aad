"""Compiles kernels for AMD GPUs, with the hipRTC that PyTorch's ROCm build brings."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from kitchen_cuda.runtime import libraries
from kitchen_cuda.runtime.function import headers

#: The portable order: nothing is fused, flushed to zero or approximated.
_OPTIONS = (
    "-std=c++20",
    "-O3",
    "-ffp-contract=off",
    "-fno-gpu-flush-denormals-to-zero",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
)


@functools.cache
def _library() -> ctypes.CDLL:
    library = libraries.load("libhiprtc.so")
    library.hiprtcGetErrorString.restype = c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with {_library().hiprtcGetErrorString(status).decode()}")


def _read(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _call(f"hiprtcGet{what}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    if size.value:
        _call(f"hiprtcGet{what}", program, buffer)
    return buffer.raw[: size.value]


def _texts(texts: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


@functools.cache
def version() -> str:
    import torch

    major, minor = c_int(), c_int()
    _call("hiprtcVersion", byref(major), byref(minor))
    # hipRTC keeps its own number from one release of ROCm to the next.
    return f"hipRTC {major.value}.{minor.value} of HIP {torch.version.hip}"


def options(architecture: str) -> tuple[str, ...]:
    return (f"--offload-arch={architecture}", *_OPTIONS)


def build(source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """Return the code for the driver, and the compiler's log."""
    program, names, texts = c_void_p(), _texts([*headers()]), _texts([*headers().values()])
    text = source.encode()
    _call("hiprtcCreateProgram", byref(program), text, b"kernel.hip", len(names), texts, names)
    try:
        try:
            _call("hiprtcCompileProgram", program, len(options), _texts(options))
        except RuntimeError as error:
            raise RuntimeError(f"{error}:\n{_log(program)}") from None
        return _read(program, "Code"), _log(program)
    finally:
        _call("hiprtcDestroyProgram", byref(program))


def _log(program: c_void_p) -> str:
    return _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
