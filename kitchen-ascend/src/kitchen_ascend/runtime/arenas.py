"""Scratch memory, kept between calls. Each stream has its own, as arenas with names.

Work on one stream runs in order, so a call may take over the memory of the call before. Two
buffers that one call needs at once have different names, and so never overlap.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable

import torch
from torch import Tensor


class Pool:
    """Hold `lock` from taking an arena until the last launch that uses it has been queued."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._arenas: dict[str, Tensor] = {}

    def arena(self, name: str, size: int, device: torch.device) -> Tensor:
        """Return at least so many bytes. PyTorch's allocator keeps outgrown ones to the stream."""
        if name not in self._arenas or self._arenas[name].numel() < size:
            self._arenas.pop(name, None)
            # With room to spare, since sequences grow by a token at a time.
            self._arenas[name] = torch.empty(size + size // 8, dtype=torch.uint8, device=device)
        return self._arenas[name]

    def clear(self) -> None:
        with self.lock:
            self._arenas.clear()


_pools: dict[Hashable, Pool] = {}


def pool_of(stream: Hashable) -> Pool:
    return _pools.get(stream) or _pools.setdefault(stream, Pool())


def clear() -> None:
    for pool in list(_pools.values()):
        pool.clear()
