"""A small call of each family, whose axes a test can spread past 2^31 elements."""

import mmap

import torch

import kitchen
from cpu import test_large_offsets as on_the_cpu

CALLS = {
    **on_the_cpu.CALLS,
    "linear, decoding": (kitchen.linear, (3, 64), (9, 64)),
    "swiglu": (kitchen.swiglu, (3, 5, 16), (3, 5, 16)),
    "add": (kitchen.add, (3, 5, 16), (5, 16)),
    "rms_norm": (kitchen.rms_norm, (3, 5, 16), (16,)),
    "adaln": (kitchen.adaln, (3, 3, 264), (3, 1, 264), (264,)),
    "rms_rope": (kitchen.rms_rope1, (1, 5, 3, 16), (3, 8, 2, 2), (16,)),
    "rotary": (lambda *given: torch.cat(kitchen.rotary(*given)), *[(5, 3, 16)] * 2, *[(3, 8)] * 2),
    "rotary_tables": (lambda positions: kitchen.rotary_tables(positions, 8)[0], (3, 5)),
}

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


def spread(tensor, axis):
    """Return the same values, with the last index of this axis past 2^31 elements.

    The memory is only mapped, since for 64-bit indices it is more than most machines would reserve.
    """
    dense = tensor.movedim(axis, 0).contiguous()
    step = -(-on_the_cpu.LIMIT // (len(dense) - 1) // 8) * 8 + dense[0].numel()
    size = len(dense) * step * dense.element_size()
    mapped = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    memory = torch.frombuffer(mapped, dtype=dense.dtype)
    return memory.as_strided(dense.shape, (step, *dense.stride()[1:])).copy_(dense).movedim(0, axis)
