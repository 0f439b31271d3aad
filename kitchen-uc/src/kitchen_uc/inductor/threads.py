"""Keeps small calls on one thread. Code for any size would wake every thread for each."""

from __future__ import annotations

import ctypes

import torch

from kitchen_uc.inductor.code import Function

# The OpenMP that PyTorch has loaded. Unlike `torch.set_num_threads`, this affects one thread only.
_set_threads = getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", None)


def alone(function: Function) -> Function:
    """Return a function that does the same on the caller's thread alone."""
    if (set_threads := _set_threads) is None:
        return function

    def call(arguments: list[object]) -> None:
        before = torch.get_num_threads()
        set_threads(1)
        try:
            function(arguments)
        finally:
            set_threads(before)

    return call
