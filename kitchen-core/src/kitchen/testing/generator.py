"""Test data that is the same on every machine and with every version of PyTorch.

`torch.randn` promises neither. These numbers are integers from the SHAKE-128 stream of a label,
and become floats by exact arithmetic.
"""

import functools
import hashlib

import torch
from torch import Tensor


def _words(label: str, count: int) -> Tensor:
    """Return the first signed 32-bit words of a label's stream, as int64."""
    stream = hashlib.shake_128(label.encode()).digest(4 * max(count, 1))
    return torch.frombuffer(bytearray(stream), dtype=torch.int32)[:count].long()


def integers(label: str, count: int, below: int) -> Tensor:
    """Return int64 numbers from 0 up to `below`."""
    return _words(label, count) % below


@functools.lru_cache(maxsize=16)
def bell(label: str, count: int) -> Tensor:
    """Return float64 numbers within 3 of 0, with variance 1. The result is shared: only read it."""
    first, second, third = _words(label, 3 * count).view(3, count)
    return (first + second + third).double() * 2.0**-31
