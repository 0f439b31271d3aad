"""The kit's oracle is each spec's own reference, so here the references meet other oracles."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

import kitchen


@pytest.fixture(autouse=True)
def on_the_reference():
    torch.manual_seed(0)
    with kitchen.use("reference"):
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def agree(function, oracle, *inputs):
    """Values match the oracle, and the backward pass matches finite differences."""
    torch.testing.assert_close(function(*inputs), oracle(*inputs), rtol=1e-12, atol=1e-13)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def silu(x):
    return x / (1 + torch.exp(-x))


def gelu(x, approximate):
    if approximate == "none":
        return x * (1 + torch.erf(x / math.sqrt(2))) / 2
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def test_silu():
    agree(kitchen.silu, silu, randn(3, 7))


def test_swiglu():
    agree(kitchen.swiglu, lambda gate, up: silu(gate) * up, randn(3, 7), randn(3, 7))


def test_swiglu_with_a_limit():
    def oracle(gate, up):
        up = torch.where(up.abs() > 0.5, 0.5 * up.sign(), up)
        return silu(torch.where(gate > 0.5, 0.5, gate)) * up

    agree(lambda gate, up: kitchen.swiglu(gate, up, limit=0.5), oracle, randn(5, 7), randn(5, 7))


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_and_geglu(form):
    agree(lambda x: kitchen.gelu(x, form), lambda x: gelu(x, form), randn(3, 7))
    agree(
        lambda gate, up: kitchen.geglu(gate, up, form),
        lambda gate, up: gelu(gate, form) * up,
        randn(3, 7),
        randn(3, 7),
    )


@pytest.mark.parametrize("alpha", [1.0, -0.3])
def test_add(alpha):
    inputs = randn(2, 1, 4), randn(3, 1)
    agree(lambda a, b: kitchen.add(a, b, alpha=alpha), lambda a, b: a + alpha * b, *inputs)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norms(offset):
    def oracle(x, weight):
        return functional.rms_norm(x, (7,), weight + offset, 0.1)

    x, residual, weight = randn(2, 3, 7), randn(2, 3, 7), randn(7)
    agree(lambda x, w: kitchen.rms_norm(x, w, 0.1, weight_offset=offset), oracle, x, weight)
    agree(
        lambda x, r, w: kitchen.add_rms_norm(x, r, w, 0.1, weight_offset=offset),
        lambda x, r, w: (oracle(x + r, w), x + r),
        *(x, residual, weight),
    )


def test_layer_norms():
    def oracle(x, weight, bias):
        return functional.layer_norm(x, (7,), weight, bias)

    x, residual, weight, bias = randn(2, 3, 7), randn(2, 3, 7), randn(7), randn(7)
    agree(kitchen.layer_norm, oracle, x, weight, bias)
    agree(
        kitchen.add_layer_norm,
        lambda x, r, w, b: (oracle(x + r, w, b), x + r),
        *(x, residual, weight, bias),
    )


def test_norms_without_parameters():
    agree(kitchen.rms_norm, lambda x: functional.rms_norm(x, (7,), eps=1e-6), randn(3, 7))
    agree(kitchen.layer_norm, lambda x: functional.layer_norm(x, (7,)), randn(3, 7))


@pytest.mark.parametrize(
    ("function", "norm"),
    [(kitchen.adaln, functional.layer_norm), (kitchen.rms_adaln, functional.rms_norm)],
)
def test_adaptive_norms(function, norm):
    def oracle(x, scale, shift):
        return norm(x, (7,), eps=1e-6) * (1 + scale) + shift

    agree(function, oracle, randn(2, 3, 7), randn(2, 1, 7), randn(7))


def rotated(x, table, interleaved, offset=0):
    """Apply each pair's matrix, one pair at a time."""
    pairs = table.shape[-3]
    channels = list(x.unbind(-1))
    for pair in range(pairs):
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        a, b, matrix = x[..., offset + first], x[..., offset + second], table[..., pair, :, :]
        channels[offset + first] = matrix[..., 0, 0] * a + matrix[..., 0, 1] * b
        channels[offset + second] = matrix[..., 1, 0] * a + matrix[..., 1, 1] * b
    return torch.stack(channels, -1)


@pytest.mark.parametrize("suffix", ["", "_split_half"])
@pytest.mark.parametrize("length", [3, 5], ids=["fitting", "cut"])
def test_rope(suffix, length):
    def one(x, table):
        return rotated(x, table[:, :, :3], not suffix)

    q, k, table = randn(2, 4, 3, 6), randn(2, 2, 3, 6), randn(2, 1, length, 3, 2, 2)
    agree(getattr(kitchen, f"apply_rope{suffix}1"), one, q, table)
    both = getattr(kitchen, f"apply_rope{suffix}")
    agree(both, lambda q, k, table: (one(q, table), one(k, table)), q, k, table)


@pytest.mark.parametrize("suffix", ["", "_split_half"])
def test_rms_rope(suffix):
    def one(x, table, scale):
        return rotated(functional.rms_norm(x, (6,), scale, 1e-6), table, not suffix)

    def two(q, k, table, q_scale, k_scale=None):
        return one(q, table, q_scale), one(k, table, q_scale if k_scale is None else k_scale)

    q, k, table = randn(2, 3, 4, 6), randn(2, 3, 2, 6), randn(1, 3, 1, 3, 2, 2)
    agree(getattr(kitchen, f"rms_rope{suffix}1"), one, q, table, randn(6))
    agree(getattr(kitchen, f"rms_rope{suffix}"), two, q, k, table, randn(6), randn(6))
    agree(getattr(kitchen, f"rms_rope{suffix}"), two, q, k, table, randn(6))


def test_partial_rms_rope():
    def oracle(q, k, table, scale):
        return tuple(
            rotated(functional.rms_norm(x, (9,), scale, 0.1), table, False) for x in (q, k)
        )

    agree(
        lambda *tensors: kitchen.rms_rope_split_half(*tensors, epsilon=0.1, rot_dim=4),
        oracle,
        *(randn(1, 3, 4, 9), randn(1, 3, 2, 9), randn(1, 3, 1, 2, 2, 2), randn(9)),
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offset", [0, 3])
def test_rotary(interleaved, offset):
    def oracle(q, k, cos, sin):
        table = torch.stack((torch.stack((cos, -sin), -1), torch.stack((sin, cos), -1)), -2)
        return rotated(q, table, interleaved, offset), rotated(k, table, interleaved, offset)

    agree(
        lambda *tensors: kitchen.rotary(*tensors, interleaved=interleaved, offset=offset),
        oracle,
        *(randn(2, 4, 3, 10), randn(2, 2, 3, 10), randn(2, 1, 3, 3), randn(2, 1, 3, 3)),
    )


def test_rotary_tables():
    def oracle(positions, inv_freq):
        turns = torch.exp(1j * positions[..., None] * inv_freq) * 1.5
        return turns.real, turns.imag

    def tables(positions, inv_freq=None):
        return kitchen.rotary_tables(positions, 8, theta=500.0, scaling=1.5, inv_freq=inv_freq)

    powers = torch.tensor([500.0 ** (-2 * pair / 8) for pair in range(4)], dtype=torch.float64)
    agree(tables, oracle, randn(2, 3), randn(4))
    agree(tables, lambda positions: oracle(positions, powers), randn(2, 3))


@pytest.mark.parametrize("cached", [None, [4, 0, 9, 0, 2]])
def test_varlen_positions(cached):
    lengths = [3, 0, 1, 4, 0]
    spans = list(zip(cached or [0] * 5, lengths, strict=True))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    totals = cached and torch.tensor([start + length for start, length in spans])
    expected = [start + token for start, length in spans for token in range(length)]
    assert kitchen.varlen_positions(offsets, totals, total=8).tolist() == expected
