"""The emulator as a module that a child process can import, with a wrong sign in one kernel."""

import functools

from cuda_backend.emulator.device import Emulator
from kitchen.backend import Backend, hookimpl
from kitchen_cuda import kernels

KITCHEN_API = 1

# Only sums over many rows reach this line.
_BUG = ("column_sums.cuh", "return leaves[slot * width];", "return -leaves[slot * width];")


@hookimpl
def kitchen_backend():
    emulator = Emulator(edits=[_BUG])
    table = functools.partial(kernels.table, lambda device: emulator, untested=True)
    return Backend("planted", devices=("cpu",), priority=-10, kernels=table)
