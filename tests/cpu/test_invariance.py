"""A token keeps its bits whatever shares the call with it: other rows, or padding."""

import functools
import math

import pytest
import torch

import kitchen
from cpu.bits import indices, same_bits, tensors, transposed, with_gradients

BF16, FP32 = torch.bfloat16, torch.float32
ROWS, WIDTH = 300, 72


def row_functions(dtype):
    """Return functions of some rows and of their numbers, with a result for each row."""
    shapes = (45, WIDTH), WIDTH, (ROWS, WIDTH), (ROWS, 1, WIDTH // 4, 2, 2), (1, 1, 67, 4)
    weight, scale, others, table, keys = (t.detach() for t in tensors(dtype, *shapes, seed=1))
    swapped, ids = transposed(weight).detach(), indices(45, ROWS)
    both = {"return_entropy": True}

    def halves(x):
        return x.unflatten(1, (2, -1))

    def heads(x):
        return x[:, :8].unflatten(1, (2, 4))

    def as_sequences(x, at):
        shared = keys.expand(len(x), -1, -1, -1)
        return kitchen.attention(heads(x)[:, :, None], shared, shared, causal=True)

    def as_queries(x, at):
        return kitchen.attention(heads(x).transpose(0, 1)[None], keys, keys)[0].transpose(0, 1)

    def packed(x, at):
        offsets, tokens = torch.tensor([[0, len(x)], [0, 67]]), keys[0].transpose(0, 1)
        return kitchen.attention_varlen(heads(x), tokens, tokens, *offsets)

    def as_responses(x, at):
        return kitchen.prefix_shared_attention(heads(x)[None, :, :, None], keys, keys)[0]

    def rotary(x, at):
        cos, sin = kitchen.rotary_tables(at[:, None], WIDTH // 2)
        return kitchen.rotary(halves(x), halves(x)[:, :1], cos, sin)

    return {
        "linear": lambda x, at: kitchen.linear(x, weight, scale[:45], out_dtype=FP32),
        "linear transposed": lambda x, at: kitchen.linear(x, swapped, out_dtype=FP32),
        "gemm": lambda x, at: kitchen.gemm(x, weight.T, others[at, :45], alpha=0.3),
        "gemm batched": lambda x, at: kitchen.gemm(halves(x), weight.T[:36].expand(len(x), -1, -1)),
        "det_gemm": lambda x, at: kitchen.det_gemm(x.bfloat16(), weight.bfloat16().T),
        "attention sequences": as_sequences,
        "attention queries": as_queries,
        "attention_varlen": packed,
        "prefix_shared_attention": as_responses,
        "causal_softmax": lambda x, at: kitchen.causal_softmax(halves(x)),
        "embedding": lambda x, at: kitchen.embedding(torch.arange(len(x)), x),
        "logp": lambda x, at: kitchen.logp(x, ids[at], **both),
        "linear_logp": lambda x, at: kitchen.linear_logp(x, weight, ids[at], **both),
        "rms_norm": lambda x, at: kitchen.rms_norm(x, scale),
        "layer_norm": lambda x, at: kitchen.layer_norm(x, scale, scale),
        "add_rms_norm": lambda x, at: kitchen.add_rms_norm(x, others[at], scale),
        "add_layer_norm": lambda x, at: kitchen.add_layer_norm(x, others[at], scale),
        "adaln": lambda x, at: kitchen.adaln(x, others[at], scale),
        "rms_adaln": lambda x, at: kitchen.rms_adaln(x, others[at], scale),
        "silu": lambda x, at: kitchen.silu(x),
        "gelu": lambda x, at: kitchen.gelu(x),
        "swiglu": lambda x, at: kitchen.swiglu(x, others[at]),
        "geglu": lambda x, at: kitchen.geglu(x, others[at]),
        "add": lambda x, at: kitchen.add(x, scale, alpha=0.3),
        "apply_rope1": lambda x, at: kitchen.apply_rope1(halves(x)[None], table[None, at])[0],
        "rms_rope1": lambda x, at: kitchen.rms_rope1(halves(x)[None], table[None, at], scale[:36])[
            0
        ],
        "rotary": rotary,
    }


@pytest.mark.parametrize("name", row_functions(FP32))
@pytest.mark.parametrize("dtype", [FP32, pytest.param(BF16, marks=pytest.mark.slow)], ids=str)
def test_a_row_keeps_its_bits_at_every_batch_size(isa, dtype, name):
    """Each batch is the last rows of the largest, so the place of a row changes too."""
    function = row_functions(dtype)[name]
    (x,) = tensors(dtype, (ROWS, WIDTH))

    def run(count):
        rows = x[-count:]
        results = function(rows, torch.arange(ROWS - count, ROWS))
        return with_gradients(results, rows, results)

    whole = run(ROWS)
    for count in range(1, ROWS):
        assert all(map(same_bits, run(count), (tensor[-count:] for tensor in whole))), count


def causal(q, k, v, grad, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, lse = kitchen.attention(*inputs, causal=True, return_lse=True, **options)
    return [lse, *with_gradients(out, inputs, grad)]


@pytest.mark.parametrize("length", [63, 64, 65, 96, 128])
@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_padding_that_holds_nan_changes_no_bit_of_attention(isa, dtype, window, length):
    values = tensors(dtype, *[(1, heads, length, 24) for heads in (4, 2, 2, 4)])
    alone = causal(*values, window=window)
    assert all(tensor.isfinite().all() for tensor in alone)
    for left, right in [(left, right) for left in (0, 1, 63, 64, 65) for right in (0, 1, 66)]:
        pad = functools.partial(torch.nn.functional.pad, pad=(0, 0, left, right), value=math.nan)
        q, k, v, grad = (pad(tensor.detach()) for tensor in values)
        # A query in the right padding sees keys, so only its upstream gradient keeps it out.
        grad[:, :, left + length :] = 0
        kept = ~k[:, 0, :, 0].isnan()
        padded = causal(q, k, v, grad, key_padding_mask=kept, window=window)
        assert all(map(same_bits, (t[:, :, kept[0]] for t in padded), alone)), (left, right)
        for gradient in padded[2:]:
            rest = gradient[:, :, ~kept[0]]
            assert same_bits(rest, torch.zeros_like(rest)), (left, right)


@pytest.mark.parametrize("chunk", [1, 2, 5, 64, 67])
@pytest.mark.parametrize("window", [None, 70])
def test_a_prefill_in_chunks_has_the_bits_of_a_whole_one(isa, window, chunk):
    q, k, v, grad = tensors(FP32, *[(1, heads, 200, 24) for heads in (4, 2, 2, 4)])
    whole = causal(q, k, v, grad, window=window)[:3]
    for start in range(0, 200, chunk):
        new, known = slice(start, start + chunk), slice(start + chunk)
        found = causal(q[:, :, new], k[:, :, known], v[:, :, known], grad[:, :, new], window=window)
        assert all(map(same_bits, found, (tensor[:, :, new] for tensor in whole))), start
