"""Compiles kernels for NVIDIA GPUs, with the NVRTC that PyTorch's CUDA build brings."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from kitchen_cuda.runtime.function import headers

_LANGUAGE = ("--std=c++20", "--device-as-default-execution-space")
#: The portable order: nothing is fused, flushed to zero or approximated.
_ARITHMETIC = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


def _call(name: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results


def _read(program: Any, what: str) -> bytes:
    buffer = bytearray(*_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


@functools.cache
def version() -> str:
    return "NVRTC {}.{}".format(*_call("nvrtcVersion"))


def options(architecture: str) -> tuple[str, ...]:
    """A GPU that is newer than NVRTC gets PTX, which its driver compiles."""
    (known,) = _call("nvrtcGetSupportedArchs")
    number = int(architecture.removeprefix("sm_"))
    if number < min(known):
        raise RuntimeError(f"the GPU is {architecture}, but {version()} needs sm_{min(known)}")
    if number not in known:
        architecture = f"compute_{max(older for older in known if older < number)}"
    return (f"--gpu-architecture={architecture}", *_LANGUAGE, *_ARITHMETIC)


def build(source: str, options: Sequence[str]) -> tuple[bytes, str]:
    """Return the code for the driver, and the compiler's log."""
    names, texts = ([text.encode() for text in side] for side in (headers(), headers().values()))
    (program,) = _call(
        "nvrtcCreateProgram", source.encode(), b"kernel.cu", len(names), texts, names
    )
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), [o.encode() for o in options])
        except RuntimeError as error:
            raise RuntimeError(f"{error}:\n{_log(program)}") from None
        return _read(program, "PTX" if "=compute_" in options[0] else "CUBIN"), _log(program)
    finally:
        _call("nvrtcDestroyProgram", program)


def _log(program: Any) -> str:
    return _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
