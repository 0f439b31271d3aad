"""Finds a vendor's shared library."""

from __future__ import annotations

import ctypes
from pathlib import Path


def load(name: str) -> ctypes.CDLL:
    """Open a library, preferring the copy that PyTorch has loaded: a second has its own state."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    paths = [line.split(maxsplit=5)[-1] for line in lines]
    return ctypes.CDLL(next((path for path in paths if Path(path).name.startswith(name)), name))
