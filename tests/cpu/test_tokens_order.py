"""Log-probabilities and embeddings follow the documented order of arithmetic, bit for bit."""

import math

import pytest
import torch
from torch.nn import functional

import kitchen
from cpu import tokens_model as model
from cpu.bits import (
    FLOATS,
    assert_same,
    indices,
    same_bits,
    tensors,
    transposed,
    wide,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN

BF16, FP32 = torch.bfloat16, torch.float32


# 5 logits leave parts empty, and 17011 make three leaves in each.
@pytest.mark.parametrize("size", [1, 5, 93, 256, 257, 1003, 17011])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_logp(isa, dtype, temperature, size):
    x = tensors(dtype, (20, size), spread=3)[0].detach()
    targets = indices(size, 20)
    x[1], x[2], x[3, : size // 2], x[4, 1::2] = x[1] * 40, x[2] + 1000, -math.inf, -math.inf
    x[5], targets[5], x[6], x[7, -1], x[8] = math.nan, -100, -0.0, math.nan, -math.inf
    targets[0], targets[1], targets[9:14] = 0, size - 1, x[9:14].argmax(-1)
    grad, grad_entropy = tensors(FP32, 20, 20)
    expected = model.LogProbabilities(wide(x), targets.numpy(), temperature)
    of_logp = expected.backward(wide(grad))
    of_both = expected.backward(wide(grad), wide(grad_entropy))

    for logits, rows in ((x, slice(1)), (x, slice(None)), (transposed(x), slice(None))):
        arguments = logits[rows].requires_grad_(), targets[rows]
        plain = kitchen.logp(*arguments, temperature=temperature)
        both = kitchen.logp(*arguments, temperature=temperature, return_entropy=True)
        assert_same(plain, expected.logp[rows])
        assert_same(both[0], expected.logp[rows])
        assert_same(both[1], expected.entropy[rows])
        assert_same(torch.autograd.grad(plain, arguments[0], grad[rows])[0], of_logp[rows])
        upstream = grad[rows], grad_entropy[rows]
        assert_same(torch.autograd.grad(both, arguments[0], upstream)[0], of_both[rows])


def test_logp_runs_natively_on_shifted_logits(isa):
    (logits,), (grad,) = tensors(BF16, (3, 9, 1003)), tensors(FP32, (3, 8))
    shifted, targets = logits[:, :-1], indices(1003, 3, 9)[:, 1:]
    with kitchen.trace() as calls:
        found = with_gradients(kitchen.logp(shifted, targets), shifted, grad)
    assert [(call.op, call.backend) for call in calls] == [("logp", isa), ("logp_backward", isa)]
    dense = shifted.contiguous()
    expected = with_gradients(kitchen.logp(dense, targets.contiguous()), dense, grad)
    assert all(map(same_bits, found, expected))


@pytest.mark.parametrize(("targets", "grad"), [([-100, 1], [0.0, 1.0]), ([0, 1], [1.0, 2.0])])
def test_each_row_takes_its_own_upstream_gradient(isa, targets, grad):
    targets, grad = torch.tensor(targets), torch.tensor(grad)
    hidden, weight = tensors(FP32, (2, 5), (7, 5))
    logits = hidden @ weight.T
    losses = functional.cross_entropy(logits, targets, reduction="none")
    expected = torch.autograd.grad(-losses, (logits, hidden, weight), grad)
    found = [
        *torch.autograd.grad(kitchen.logp(logits, targets), logits, grad),
        *torch.autograd.grad(kitchen.linear_logp(hidden, weight, targets), (hidden, weight), grad),
    ]
    torch.testing.assert_close(found, list(expected))


def fused_and_unfused(hidden, weight, bias, targets, entropy):
    """Return the results and gradients of both. Only the fused op gets NaN in the ignored rows."""
    options = {"temperature": 0.7, "return_entropy": entropy}
    grads = tensors(FP32, *[targets.shape] * (1 + entropy), seed=1)
    parameters = (weight,) if bias is None else (weight, bias)
    spoiled = hidden.masked_fill(targets[:, None] < 0, math.nan)
    fused = kitchen.linear_logp(spoiled, weight, targets, bias, **options)
    unfused = kitchen.logp(kitchen.linear(hidden, weight, bias, out_dtype=FP32), targets, **options)
    return (
        with_gradients(fused, (spoiled, *parameters), grads),
        with_gradients(unfused, (hidden, *parameters), grads),
    )


# The kernels take a part of the vocabulary and of the tokens at a time, so each is long once.
@pytest.mark.parametrize(
    ("tokens", "vocabulary", "width"),
    [
        (1, 5, 3),
        (1100, 65, 9),
        (1, 40003, 24),
        (4, 9001, 45),
        (70, 40003, 24),
        (2200, 1500, 9),
        (9, 300, 2100),
    ],
)
@pytest.mark.parametrize("plain", [False, True], ids=["entropy and bias", "plain"])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_linear_logp_equals_the_unfused_ops(isa, dtype, plain, tokens, vocabulary, width):
    shapes = (tokens, width), (vocabulary, width), vocabulary
    hidden, weight, bias = tensors(dtype, *shapes, spread=2 * width**-0.25)
    targets = indices(vocabulary, tokens)
    targets[0], targets[2::7] = vocabulary - 1, -100
    parameters = (transposed(weight), None) if plain else (weight, bias)
    found, expected = fused_and_unfused(hidden, *parameters, targets, entropy=not plain)
    assert list(map(same_bits, found, expected)) == [True] * len(expected)


def test_linear_logp_with_many_tokens_and_a_large_vocabulary(isa):
    hidden, weight, bias = tensors(BF16, (2100, 8), (9001, 8), 9001)
    targets = indices(9001, 2100)
    targets[300:900] = -100
    found, expected = fused_and_unfused(hidden, weight, bias, targets, entropy=True)
    assert list(map(same_bits, found, expected)) == [True] * len(expected)


@pytest.mark.parametrize("count", [1, 40, 4500])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_embedding(isa, dtype, count):
    weight, grad = tensors(dtype, (30, 37), (count, 37))
    # Half of the tokens have one id, which makes two leaves in each part. Other ids are rare.
    ids = (indices(1 << 20, count) ** 3 >> 55).clamp(3, 28) * (torch.arange(count) % 2) + 1
    grad = grad.index_fill(1, torch.tensor(5), -0.0)
    result, gradient = with_gradients(kitchen.embedding(ids, weight, padding_idx=-1), weight, grad)
    assert same_bits(result, weight[ids])
    expected = model.embedding_backward(wide(grad), ids.numpy(), 30)
    expected[-1] = 0
    assert_same(gradient, expected)
