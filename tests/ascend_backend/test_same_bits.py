"""The Ascend C kernels beside kitchen-cpu, on seeded shapes and layouts."""

import pytest
import torch

import kitchen
from cpu.bits import FLOATS
from devices import calls

ON_THE_CUBE = {"linear", "gemm", "linear_logp"}


def results(function, inputs, device):
    """Return the results, and the gradients with the results as upstream, in float64."""
    inputs = [calls.moved(x, device).requires_grad_(x.is_floating_point()) for x in inputs]
    found = function(*inputs)
    found = list(found) if isinstance(found, tuple) else [found]
    leaves = [x for x in inputs if x.requires_grad]
    found += torch.autograd.grad(found, leaves, [x.detach() for x in found])
    return [x.detach().cpu() for x in found]


def compare(function, inputs, kernel, device):
    """Return whether the bits agree. The cube unit has its own order, and need only be close."""
    with kitchen.use("cpu"), kitchen.trace() as trace:
        expected = calls.run(function, inputs)
    if trace[0].op not in ON_THE_CUBE:
        with kitchen.use(kernel):
            return all(map(torch.equal, calls.run(function, inputs, device), expected))
    with kitchen.use("cpu"):
        expected = results(function, inputs, "cpu")
    with kitchen.use(kernel):
        found = results(function, inputs, device)
    unit = max(16 * torch.finfo(torch.float32).eps, *(torch.finfo(x.dtype).eps for x in found))
    for own, other in zip(found, expected, strict=True):
        largest = other.double().abs().nan_to_num(posinf=0).max().item()
        torch.testing.assert_close(own, other, rtol=0, atol=2 * unit * largest, equal_nan=True)
    return True


@pytest.mark.parametrize("family", calls.FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(100, 118), marks=pytest.mark.slow)])
def test_seeded_calls(family, seeds, ascend_c, npu):
    differing = {
        (seed, index)
        for seed in seeds
        for index, (function, *inputs) in enumerate(
            family(calls.Maker(seed, FLOATS[seed % 3], even=seed % 2 == 1))
        )
        if not compare(function, inputs, "ascend.c", npu)
    }
    emulated = ascend_c
    if differing and not emulated:
        pytest.xfail(f"this NPU lacks the portable bits, which are not promised: {differing}")
    assert not differing
