"""Finds a vendor's shared library."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

import torch


def _on_windows(name: str) -> str:
    """AMD's files have the release of ROCm in their names."""
    if name == "libcuda.so.1":
        return "nvcuda.dll"
    major, minor = map(int, str(torch.version.hip).split(".")[:2])
    names = {"libamdhip64.so": f"amdhip64_{major}", "libhiprtc.so": f"hiprtc{major:02}{minor:02}"}
    return f"{names[name]}.dll"


def load(name: str) -> ctypes.CDLL:
    """Open a library, preferring the copy that PyTorch has loaded: a second has its own state.

    `name` is that of its file on Linux.
    """
    if sys.platform == "win32":  # It prefers a loaded library of that name by itself.
        return ctypes.CDLL(_on_windows(name))
    maps = Path("/proc/self/maps")
    lines = maps.read_text("utf-8", "surrogateescape").splitlines() if maps.exists() else []
    paths = [line.split(maxsplit=5)[-1] for line in lines]
    return ctypes.CDLL(next((path for path in paths if Path(path).name.startswith(name)), name))
