"""The kernels follow the documented order of arithmetic, bit for bit."""

import functools

import pytest
import torch

import kitchen
from cpu import order_model as model
from cpu.bits import assert_same, rounded, tensors, wide

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, on overflow and NaN
    pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str),
]


ACTIVATIONS = {
    "silu": (kitchen.silu, kitchen.swiglu, model.silu),
    "gelu": (kitchen.gelu, kitchen.geglu, model.gelu),
    "gelu_tanh": (
        functools.partial(kitchen.gelu, approximate="tanh"),
        functools.partial(kitchen.geglu, approximate="tanh"),
        model.gelu_tanh,
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(isa, dtype, name):
    plain, gated, formula = ACTIVATIONS[name]
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = [every_half.view(half).float() for half in (torch.float16, torch.bfloat16)]
    x = torch.cat([*values, tensors(dtype, 20001, spread=4)[0].detach()]).to(dtype).requires_grad_()
    up, grad = tensors(dtype, x.shape, x.shape)
    value, slope = formula(wide(x))

    assert_same(plain(x), value)
    assert_same(torch.autograd.grad(plain(x), x, grad)[0], wide(grad) * slope)
    assert_same(gated(x, up), value * wide(up))
    grad_gate, grad_up = torch.autograd.grad(gated(x, up), (x, up), grad)
    assert_same(grad_gate, wide(grad) * wide(up) * slope)
    assert_same(grad_up, wide(grad) * value)


def test_add(isa, dtype):
    a, b, c, grad = tensors(dtype, (2100, 37), (37,), (1,), (2100, 37))
    result = kitchen.add(a, b, alpha=0.3)
    assert_same(result, model.fma(model.F(0.3), wide(b), wide(a)))
    columns = model.column_sum(wide(grad))
    assert_same(torch.autograd.grad(result, b, grad)[0], columns * model.F(0.3))
    assert_same(torch.autograd.grad(kitchen.add(a, c), c, grad)[0], model.row_sum(columns))


# 2100 rows make two leaves in each part, and 5 rows leave some parts empty.
@pytest.mark.parametrize("shape", [(2100, 45), (5, 1003), (9, 7)])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(isa, dtype, shape, centred):
    x, residual, grad, grad_sum = tensors(dtype, *[shape] * 4, mean=3.0)
    weight, bias = tensors(dtype, shape[1], shape[1])
    parameters = (weight, bias) if centred else (weight,)
    norm = kitchen.add_layer_norm if centred else kitchen.add_rms_norm
    normed, total = norm(x, residual, *parameters, eps=1e-5)
    gradients = torch.autograd.grad((normed, total), (x, *parameters), (grad, grad_sum))

    assert_same(total, wide(x) + wide(residual))
    shift = wide(bias) if centred else None
    assert_same(normed, model.norm(wide(total), wide(weight), shift, 1e-5, centred))
    expected = model.norm_backward(
        wide(grad), wide(total), wide(weight), 1e-5, centred, wide(grad_sum)
    )
    for found, wanted in zip(gradients, (*expected, model.column_sum(wide(grad))), strict=False):
        assert_same(found, wanted)


@pytest.mark.parametrize("centred", [False, True])
def test_adaptive_norms(isa, dtype, centred):
    x, grad, scale, shift = tensors(dtype, (3, 50, 70), (3, 50, 70), (3, 1, 70), (3, 1, 70))
    result = (kitchen.adaln if centred else kitchen.rms_adaln)(x, scale, shift)
    grad_x, grad_scale = torch.autograd.grad(result, (x, scale), grad)
    weight = wide(scale) + 1
    assert_same(result, model.norm(wide(x), weight, wide(shift), 1e-6, centred))
    for sample in range(3):
        rows = (wide(grad[sample]), wide(x[sample]), weight[sample])
        expected_x, expected_scale = model.norm_backward(*rows, 1e-6, centred)
        assert_same(grad_x[sample], expected_x)
        assert_same(grad_scale[sample], expected_scale)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rms_rope(isa, dtype, interleaved):
    x, grad, scale = tensors(dtype, (11, 70, 72), (11, 70, 72), 72)
    (table,) = tensors(torch.float32, (70, 36, 2, 2))
    function = kitchen.rms_rope1 if interleaved else kitchen.rms_rope_split_half1
    result = function(x, table, scale)
    grad_x, grad_scale, grad_table = torch.autograd.grad(result, (x, scale, table), grad)

    normed = rounded(model.norm(wide(x), wide(scale), None, 1e-6, False), dtype)
    assert_same(result, model.rotate(normed, wide(table), interleaved))
    unrotated = model.rotate(wide(grad), wide(table.mT), interleaved).reshape(-1, 72)
    expected = model.norm_backward(unrotated, wide(x).reshape(-1, 72), wide(scale), 1e-6, False)
    assert_same(grad_x, expected[0])
    assert_same(grad_scale, expected[1])
    for row, upstream in enumerate(model.pairs(wide(grad), interleaved)):
        for column, source in enumerate(model.pairs(normed, interleaved)):
            assert_same(grad_table[..., row, column], model.column_sum(upstream, source))


def test_rotary_tables(isa, dtype):
    positions = torch.arange(-5, 2**21, 997)
    frequencies = (10000 ** -torch.linspace(0, 1, 37)).to(dtype)
    cos, sin = kitchen.rotary_tables(positions, 74, inv_freq=frequencies, scaling=1.1)
    sine, cosine = model.sincos(wide(positions)[:, None] * wide(frequencies))
    assert_same(sin, sine * model.F(1.1))
    assert_same(cos, cosine * model.F(1.1))
