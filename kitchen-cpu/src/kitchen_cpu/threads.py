"""Hands PyTorch's thread pool to the native library."""

import ctypes
import sys
from pathlib import Path

import torch

from kitchen_cpu import _native

_LIBRARY_NAMES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}
#: `at::get_num_threads()`, as C++ compilers spell it.
_THREAD_COUNT = (
    "?get_num_threads@at@@YAHXZ" if sys.platform == "win32" else "_ZN2at15get_num_threadsEv"
)


def _loaded(name: str) -> ctypes.CDLL:
    """Open a library that PyTorch has loaded already."""
    bundled = Path(torch.__file__).parent / "lib" / name
    return ctypes.CDLL(str(bundled) if bundled.exists() else name)


def _addresses(library: ctypes.CDLL, *names: str) -> list[int]:
    """A function that the library lacks gets 0."""
    return [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0 for name in names]


def share_torch_threads() -> str | None:
    """Use PyTorch's stable C interface, or else its OpenMP runtime. Say why not, if neither."""
    library = _loaded(_LIBRARY_NAMES.get(sys.platform, "libtorch_cpu.so"))
    if _use_stable_interface(library) or _use_openmp(library):
        return None
    return (
        f"this build of torch {torch.__version__} has neither a C interface to its threads nor"
        " OpenMP; install torch 2.10 or later"
    )


def _use_stable_interface(library: ctypes.CDLL) -> bool:
    functions = _addresses(library, "torch_parallel_for", "torch_get_num_threads")
    if all(functions):
        _native.use_thread_pool(*functions)
    return all(functions)


def _use_openmp(library: ctypes.CDLL) -> bool:
    if not torch.backends.openmp.is_available():
        return False
    # Elsewhere, a library also answers for those that it links to.
    runtime = _loaded("libiomp5md.dll") if sys.platform == "win32" else library
    team = _addresses(library, _THREAD_COUNT)
    team += _addresses(runtime, "omp_get_num_threads", "omp_get_thread_num")
    forks = _addresses(runtime, "GOMP_parallel", "__kmpc_fork_call")
    if found := all(team) and any(forks):
        _native.use_openmp(*team, *forks)
    return found
