"""Offsets past 2^31 elements. The inputs lie in memory that is reserved, and hardly touched."""

import pytest
import torch

import kitchen
from cpu.bits import indices, same_bits, tensors

BF16 = torch.bfloat16
LIMIT = 2**31


def far_apart(tensor, axis):
    """Return the same values, with the last two indices of this axis past the limit."""
    dense = tensor.detach().movedim(axis, 0).contiguous()
    step = LIMIT // max(1, len(dense) - 2) + dense[0].numel()
    try:
        memory = torch.empty(len(dense) * step, dtype=tensor.dtype)
    except RuntimeError:
        pytest.skip("this system does not reserve more memory than it has")
    spread = memory.as_strided(dense.shape, (step, *dense.stride()[1:])).copy_(dense)
    return spread.movedim(0, axis).requires_grad_(tensor.requires_grad)


def causal(function, *more):
    return lambda *inputs: function(*inputs, *more, causal=True)


def masked(q, k, v, mask):
    return kitchen.attention(q, k, v, attn_mask=mask, key_padding_mask=indices(3, 1, 9) > 0)


CALLS = {
    "linear, few rows": (kitchen.linear, (4, 24), (17, 24), (17,)),
    "linear": (kitchen.linear, (9, 24), (17, 24), (17,)),
    "gemm": (kitchen.gemm, (5, 9, 24), (5, 24, 17), (5, 9, 17)),
    "det_gemm": (kitchen.det_gemm, (9, 70), (70, 17)),
    "attention, one query": (causal(kitchen.attention), (5, 5, 1, 8), *[(5, 5, 70, 8)] * 2),
    "attention": (causal(kitchen.attention), (5, 10, 20, 8), *[(5, 5, 70, 8)] * 2),
    "attention, masks": (masked, *[(1, 5, 9, 8)] * 3, (5, 9, 9)),
    "attention_varlen": (
        causal(kitchen.attention_varlen, *torch.tensor([[0, 1, 20], [0, 30, 70]])),
        (20, 5, 8),
        *[(70, 5, 8)] * 2,
    ),
    "prefix_shared_attention": (
        causal(kitchen.prefix_shared_attention),
        (1, 5, 5, 9, 8),
        *[(1, 5, 70, 8)] * 2,
        *[(1, 5, 5, 9, 8)] * 2,
    ),
    "causal_softmax": (kitchen.causal_softmax, (5, 9, 40)),
    "embedding": (lambda weight: kitchen.embedding(torch.arange(18) % 9, weight), (9, 24)),
    "logp": (lambda logits: kitchen.logp(logits, torch.arange(31, 40)), (9, 40)),
    "linear_logp": (
        lambda hidden, weight, bias: kitchen.linear_logp(
            hidden, weight, torch.arange(31, 40), bias
        ),
        *[(9, 24), (40, 24), (40,)],
    ),
}


def check_every_axis(function, shapes):
    inputs = tensors(BF16, *shapes)
    grad = function(*inputs).detach()

    def run(grad, *inputs):
        result = function(*inputs)
        return [result, *torch.autograd.grad(result, inputs, grad)]

    given = [grad, *inputs]
    expected = run(*given)
    for index, tensor in enumerate(given):
        for axis in (axis for axis, size in enumerate(tensor.shape) if size > 1):
            moved = [*given[:index], far_apart(tensor, axis), *given[index + 1 :]]
            assert all(map(same_bits, run(*moved), expected)), (index, axis)


@pytest.mark.parametrize("name", CALLS)
def test_each_axis_of_each_input_may_reach_past_the_limit(isa, name):
    function, *shapes = CALLS[name]
    check_every_axis(function, shapes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "embedding", "embedding gradient"])
def test_a_result_may_reach_past_the_limit(name):
    """Each of these writes a little over 4 GiB."""
    rows, width = 2**16 + 9, 2**15
    x, weight, table = tensors(BF16, (rows, 2), (width, 2), (9, width))
    ids = torch.arange(rows) % 9
    with kitchen.use("cpu"):
        if name == "linear":
            found, expected = kitchen.linear(x, weight), kitchen.linear(x[-9:], weight)
        elif name == "embedding":
            found, expected = kitchen.embedding(ids, table), table[ids[-9:]]
        else:
            whole = table[:1].expand(rows, -1)
            result = kitchen.embedding(torch.arange(rows - 9, rows), whole)
            found, expected = torch.autograd.grad(result, whole, table)[0], table
    assert same_bits(found[-9:], expected)
