"""Offsets past 2^31 elements, in the emulator: there such memory is reserved and hardly touched."""

import pytest
import torch

import kitchen
from cpu import test_large_offsets as on_the_cpu
from devices import calls, inference_calls
from devices.far_apart import CALLS, spread


@pytest.mark.parametrize("name", CALLS)
def test_each_axis_of_each_input_may_reach_past_the_limit(name, emulated):
    function, *shapes = CALLS[name]
    with emulated.Emulator().used():
        on_the_cpu.check_every_axis(function, shapes)


@pytest.mark.parametrize("family", inference_calls.FAMILIES, ids=lambda family: family.__name__)
def test_so_may_those_of_the_quantized_and_serving_ops(family, emulated):
    tried = set()
    with emulated.Emulator().used():
        for function, *inputs in family(calls.Maker(2, torch.bfloat16, even=True)):
            with kitchen.trace() as trace:
                expected = calls.run(function, inputs)
            if (form := (trace[0].op, len(inputs))) in tried:
                continue
            tried.add(form)
            for index, tensor in enumerate(inputs):
                for axis in (axis for axis, size in enumerate(tensor.shape) if size > 1):
                    given = [calls.moved(other, "cpu") for other in inputs]
                    given[index] = spread(tensor, axis)
                    found = function(*given)
                    found = calls.as_bytes(found if isinstance(found, tuple) else [found])
                    assert all(map(torch.equal, found, expected)), (form, index, axis)


def test_a_sum_too_long_for_32_bits_is_declined(emulated):
    x = torch.ones(1, 1).expand(1, 2**30)
    with emulated.Emulator().used(), pytest.raises(kitchen.NoKernelError, match=r"below 2\^30"):
        kitchen.linear(x, x)
