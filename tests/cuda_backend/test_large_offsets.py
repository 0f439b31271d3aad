"""Offsets past 2^31 elements, in the emulator: there such memory is reserved and hardly touched."""

import pytest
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


@pytest.mark.parametrize("name", CALLS)
def test_each_axis_of_each_input_may_reach_past_the_limit(name, emulated):
    function, *shapes = CALLS[name]
    with emulated.Emulator().used():
        on_the_cpu.check_every_axis(function, shapes)


def test_a_sum_too_long_for_32_bits_is_declined(emulated):
    x = torch.ones(1, 1).expand(1, 2**30)
    with emulated.Emulator().used(), pytest.raises(kitchen.NoKernelError, match=r"below 2\^30"):
        kitchen.linear(x, x)
