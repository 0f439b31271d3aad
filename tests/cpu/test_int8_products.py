"""The integer products are exact on every unit, and the quantizers follow the documented order."""

import numpy as np
import pytest
import torch

import kitchen
from cpu import int8_model as model
from cpu import native, order_model
from cpu.bits import FLOATS, assert_same, same_bits, tensors, wide
from cpu.test_large_offsets import far_apart
from kitchen import quant
from kitchen_cpu import _native, dot_units

FP32 = torch.float32

# Tokens, K and N. They cross the edges of registers, tiles, spans, blocks, pieces and slabs.
SHAPES = [
    *((tokens, 200, 37) for tokens in (1, 2, 3, 4, 5, 6, 7, 12, 13, 24, 25)),
    *((tokens, depth, 33) for tokens in (1, 33) for depth in (0, 1, 63, 64, 65, 513, 1089)),
    (2, 128, 1100),
    (9, 2112, 150),
    (300, 64, 420),
    (530, 4160, 3),
]


def codes(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)


def floats(dtype, *shapes, **options):
    return [tensor.detach() for tensor in tensors(dtype, *shapes, **options)]


def unpacked(stored):
    nibbles = np.stack([stored.numpy() & 15, stored.numpy() >> 4 & 15], -1).astype(np.int64)
    return (nibbles - 16 * (nibbles >= 8)).reshape(len(stored), -1)


def assert_exact(backend):
    """Other suites call this too, for builds that run elsewhere."""
    with kitchen.use(backend):
        for index, (tokens, depth, columns) in enumerate(SHAPES):
            a, weight = codes(tokens, depth), codes(columns, depth, seed=1)
            a_scale, scale, bias = floats(FP32, (tokens, 1), columns, columns)
            exact = model.product(
                a.long().numpy(), weight.numpy(), *map(wide, (a_scale, scale, bias))
            )
            with native.threads((1, 3)[index % 2]):
                assert_same(
                    quant.quant_gemm(a, weight, a_scale, scale, bias, out_dtype=FP32), exact
                )
                if depth and depth % 64 == 0:
                    assert_4_bits_exact(a.float(), weight[:, : depth // 2], scale)
        for tokens in (1, 33):
            for left, right in [(-128, -128), (127, -128), (-128, 127), (127, 127)]:
                assert_longest_sum_exact(tokens, left, right)


def assert_4_bits_exact(x, stored, scale):
    for bits in (4, 8):
        a, a_scale = model.quantized(model.rotated(wide(x), 64), bits)
        found = quant.convrot_w4a4_linear(x, stored, scale, None, 64, linear_dtype=f"int{bits}")
        assert_same(found, model.product(a, unpacked(stored), a_scale, wide(scale)))


def assert_longest_sum_exact(tokens, left, right):
    depth, one = 2**17 - 1, torch.ones(())
    a = torch.full((1, depth), left, dtype=torch.int8).expand(tokens, depth)
    weight = torch.full((1, depth), right, dtype=torch.int8)
    found = quant.quant_gemm(a, weight, one, one, out_dtype=FP32)
    assert_same(found, np.full((tokens, 1), left * right * depth, np.float32))


def test_the_sums_are_exact_on_every_unit_of_this_cpu(isa):
    try:
        for unit in range(len(dot_units.present(isa)) + 1):
            _native.limit_dot_unit(unit)
            assert_exact(isa)
    finally:
        _native.limit_dot_unit(2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("seed", [0, 77])
def test_the_quantizers_follow_the_model(isa, dtype, seed):
    (x,) = floats(dtype, (9, 9216))
    with native.threads(3):
        rows = quant.quantize_int8_rowwise(x, seed)
        whole = quant.quantize_int8_tensorwise(x, None, seed)
        stored, scales = quant.quantize_convrot_w4a4_weight(x, 1024, 64, seed)
    for found, expected in zip(rows, model.quantized(wide(x), 8, seed), strict=True):
        np.testing.assert_array_equal(found, expected)

    ratios = wide(x) / (np.abs(wide(x)).max() / np.float32(127))
    rounded = np.floor(ratios + model.noise(x.shape, seed)) if seed else np.rint(ratios)
    np.testing.assert_array_equal(whole[0], rounded.clip(-128, 127))

    expected, steps = model.quantized(model.rotated(wide(x), 1024), 4, seed)
    np.testing.assert_array_equal(unpacked(stored), expected)
    assert_same(scales, steps)
    back = quant.dequantize_convrot_w4a4_weight(stored, scales, 1024, output_dtype=dtype)
    assert_same(back, model.rotated(expected.astype(np.float32), 1024) * steps + 0)


ACTIVATIONS = {
    "none": lambda x, weight: x,
    "gelu_tanh": lambda x, weight: order_model.gelu_tanh(x)[0],
    "swiglu": lambda x, weight: order_model.silu(x[:, :192])[0] * x[:, 192:],
    "situ": lambda x, weight: model.situ(x[:, :192], x[:, 192:]),
    "rms_norm": lambda x, weight: order_model.norm(x, weight, None, np.float32(0.01), False),
}


@np.errstate(over="ignore")
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [2, 40])
def test_int8_linear_follows_the_model(isa, name, tokens):
    width = 384 if name in ("swiglu", "situ") else 192
    x, norm, residual = floats(torch.bfloat16, (tokens, width), 192, (tokens, 21), spread=4)
    scale, bias, factor = floats(FP32, 21, 21, 21)
    weight = codes(21, 192)
    options = (name, norm if name == "rms_norm" else None, 0.01, residual, factor)
    found = quant.int8_linear(x, weight, scale, bias, FP32, True, 64, *options)
    a, a_scale = model.quantized(model.rotated(ACTIVATIONS[name](wide(x), wide(norm)), 64))
    y = model.product(a, weight.numpy(), a_scale, wide(scale), wide(bias))
    assert_same(found, y * wide(factor) + wide(residual))


def far_apart_calls():
    x, scale, factor, residual = floats(FP32, (33, 64), 5, 5, (33, 5))
    weight, x = codes(5, 64), x.bfloat16()
    return [
        (quant.dynamic_quant, x),
        (quant.quantize_int8_tensorwise, x),
        (lambda q: quant.dequantize_int8_simple(q, scale[:, None]), weight),
        (lambda w: quant.quantize_convrot_w4a4_weight(w, 64), x),
        (lambda q: quant.dequantize_convrot_w4a4_weight(q, scale, 64), weight),
        (lambda a, w: quant.quant_gemm(a, w, scale[0], scale), codes(33, 64), weight),
        (lambda x, w: quant.int8_linear(x, w, scale), x[:3], weight),
        (lambda x, w: quant.convrot_w4a4_linear(x, w, scale, None, 64), x, weight[:, :32]),
        (
            lambda r: quant.int8_linear(x, weight, scale, residual=r, residual_scale=factor),
            residual.bfloat16(),
        ),
    ]


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_32_bits(isa, axis):
    for function, *inputs in far_apart_calls():
        found, expected = function(*(far_apart(t, axis) for t in inputs)), function(*inputs)
        pairs = zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
        assert all(same_bits(*pair) for pair in pairs)


@pytest.mark.slow
def test_a_result_of_more_than_2_to_the_31_elements_is_right_in_its_last_row():
    a, weight = codes(2**16 + 40, 16), codes(2**15, 16, seed=1)
    a_scale, scale = floats(FP32, (len(a), 1), len(weight))
    with kitchen.use("cpu"):
        found = quant.quant_gemm(a, weight, a_scale, scale)
    assert found.numel() > 2**31
    for rows in (slice(0, 1), slice(2**16 - 1, None)):
        exact = model.product(
            a[rows].long().numpy(), weight.numpy(), wide(a_scale[rows]), wide(scale)
        )
        assert_same(found[rows], exact)
