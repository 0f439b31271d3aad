"""Offsets past 2^31 elements, in the interpreter: such memory is reserved and hardly touched."""

import pytest
import torch

import kitchen
from cpu import test_large_offsets as on_the_cpu
from devices import calls as seeded
from devices import inference_calls
from devices.far_apart import spread
from kitchen import quant
from uc_backend.tiles.interpreter import interpreted
from uc_backend.tiles.stand_in import NAME

CALLS = {
    **{name: on_the_cpu.CALLS[name] for name in ("linear", "logp", "linear_logp")},
    "gemm": (kitchen.gemm, (3, 9, 24), (3, 24, 17), (3, 9, 17)),
    "attention": (on_the_cpu.causal(kitchen.attention), (3, 3, 5, 8), *[(3, 1, 9, 8)] * 2),
    "attention, masks": (on_the_cpu.masked, *[(1, 3, 9, 8)] * 3, (3, 9, 9)),
    "attention_varlen": on_the_cpu.CALLS["attention_varlen"],
    "prefix_shared_attention": (
        on_the_cpu.causal(kitchen.prefix_shared_attention),
        (1, 3, 3, 4, 8),
        *[(1, 3, 9, 8)] * 2,
        *[(1, 3, 3, 4, 8)] * 2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_each_axis_of_each_input_may_reach_past_the_limit(name):
    function, *shapes = CALLS[name]
    with interpreted(), kitchen.use(NAME, "reference"), kitchen.trace() as calls:
        on_the_cpu.check_every_axis(function, shapes)
    assert calls[0].backend == NAME


def _int8_products(make):
    def linear(x, weight, scale, bias, residual):
        options = {"input_act": "swiglu", "residual": residual, "residual_scale": bias}
        return quant.int8_linear(x, weight, scale, bias, **options)

    a, weight = (inference_calls.codes(make, torch.int8, rows, 32) for rows in (3, 5))
    x, scale, bias, residual = (make(*shape).detach() for shape in [(3, 64), (5,), (5,), (3, 5)])
    yield quant.quant_gemm, a, weight, x[:, 0], scale, bias
    yield linear, x, weight, scale, bias, residual
    yield lambda *given: quant.convrot_w4a4_linear(*given, None, 64), x, weight, scale


@pytest.mark.slow
@pytest.mark.parametrize("family", [_int8_products, inference_calls.serving])
def test_so_may_those_of_the_quantized_and_serving_ops(family):
    def run(function, inputs):
        results = function(*inputs)
        return seeded.as_bytes(results if isinstance(results, tuple) else [results])

    with interpreted(), kitchen.use(NAME):
        for function, *inputs in family(seeded.Maker(2, torch.bfloat16, even=True)):
            inputs = [tensor.detach() for tensor in inputs]
            expected = run(function, [tensor.clone() for tensor in inputs])
            for index, tensor in enumerate(inputs):
                for axis in (axis for axis, size in enumerate(tensor.shape) if size > 1):
                    given = [other.clone() for other in inputs]
                    given[index] = spread(tensor, axis)
                    assert all(map(torch.equal, run(function, given), expected)), (index, axis)
