"""Conversions and elementary functions, over their whole range."""

import math

import pytest
import torch

import kitchen

HALVES = [torch.float16, torch.bfloat16]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_to_16_bits_is_to_nearest_even(isa, dtype):
    exact = every_value(dtype).float()
    half_step = 1 << (15 if dtype == torch.bfloat16 else 12)
    steps = torch.tensor([0, 1, half_step - 1, half_step, half_step + 1, 2 * half_step - 1])
    near = (exact.view(torch.int32)[:, None] + steps.int()).view(torch.float32).flatten()
    subnormal_ties = (torch.arange(2048) + 0.5) * 2.0**-24
    values = torch.cat([near, subnormal_ties])
    # A row of ones is its own norm, so the result is the fp32 weight, rounded.
    result = kitchen.rms_norm(torch.ones(len(values), dtype=dtype), values, eps=0)
    torch.testing.assert_close(result, values.to(dtype), rtol=0, atol=0, equal_nan=True)
    # A vector that holds a subnormal takes another way on some CPUs.
    values = torch.stack([values, torch.full_like(values, 1e-40)], -1).flatten()
    result = kitchen.rms_norm(torch.ones(len(values), dtype=dtype), values, eps=0)
    torch.testing.assert_close(result, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("step", [1, 2])
def test_every_16_bit_value_is_widened_exactly(isa, dtype, step):
    values = every_value(dtype).repeat_interleave(step)[::step]
    result = kitchen.rms_norm(torch.ones(len(values)), values, eps=0)
    torch.testing.assert_close(result, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "bits", "canonical"),
    [
        (torch.float32, torch.int32, 0x7FC00000),
        (torch.float16, torch.int16, 0x7E00),
        (torch.bfloat16, torch.int16, 0x7FC0),
    ],
    ids=str,
)
def test_one_nan_is_stored(isa, dtype, bits, canonical):
    a = torch.full((77,), -1, dtype=bits).view(dtype)
    a[::3] = math.inf
    assert (kitchen.add(a, a, alpha=-1).view(bits) == canonical).all()


def test_silu_is_within_3_ulps(isa):
    x = torch.linspace(-86, 90, 400_001)
    exact = x.double() * torch.sigmoid(x.double())
    ulp = 2.0 ** (torch.frexp(exact).exponent - 24)
    assert ((kitchen.silu(x) - exact).abs() <= 3 * ulp).all()


def test_gelu_keeps_the_digits_of_its_tail(isa):
    x = torch.linspace(-6, 6, 400_000)
    cdf = 0.5 * torch.erfc(-x.double() / math.sqrt(2))
    error = (kitchen.gelu(x) / x.double() - cdf).abs()
    assert error.max() < 2e-7
    assert (error / cdf).max() < 1e-3


def test_sine_and_cosine_hold_for_any_angle(isa):
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-20, 127, (50_000,), generator=generator)
    angles = (torch.rand(50_000, generator=generator) * 4 - 2) * 2.0**exponents
    cos, sin = kitchen.rotary_tables(angles, 2, inv_freq=torch.ones(1))
    assert (cos[:, 0] - angles.double().cos()).abs().max() < 2e-7
    assert (sin[:, 0] - angles.double().sin()).abs().max() < 2e-7


def test_a_small_angle_has_the_same_bits_beside_a_large_one(isa):
    positions = torch.arange(1, 3000)
    alone = kitchen.rotary_tables(positions, 2, inv_freq=torch.tensor([0.7]))
    beside = kitchen.rotary_tables(positions, 4, inv_freq=torch.tensor([0.7, 1e9]))
    assert all(torch.equal(a[:, 0], b[:, 0]) for a, b in zip(alone, beside, strict=True))
