"""Offsets past 2^31 elements, in the emulator: there such memory is reserved and hardly touched."""

import pytest
import torch

import kitchen
from cpu import test_large_offsets as on_the_cpu
from devices.far_apart import CALLS


@pytest.mark.parametrize("name", CALLS)
def test_each_axis_of_each_input_may_reach_past_the_limit(name, emulated):
    function, *shapes = CALLS[name]
    with emulated.Emulator().used():
        on_the_cpu.check_every_axis(function, shapes)


def test_a_sum_too_long_for_32_bits_is_declined(emulated):
    x = torch.ones(1, 1).expand(1, 2**30)
    with emulated.Emulator().used(), pytest.raises(kitchen.NoKernelError, match=r"below 2\^30"):
        kitchen.linear(x, x)
