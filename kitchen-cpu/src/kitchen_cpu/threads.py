"""Hands PyTorch's thread pool to the native library."""

import ctypes
import sys
from pathlib import Path

import torch

from kitchen_cpu import _native

_LIBRARY_NAMES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}


def share_torch_threads() -> None:
    """Find two functions of PyTorch's stable C interface, in the library that is already loaded."""
    name = _LIBRARY_NAMES.get(sys.platform, "libtorch_cpu.so")
    bundled = Path(torch.__file__).parent / "lib" / name
    library = ctypes.CDLL(str(bundled) if bundled.exists() else name)
    functions = (library.torch_parallel_for, library.torch_get_num_threads)
    _native.use_thread_pool(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))
