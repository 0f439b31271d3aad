"""Attention and the causal softmax follow the documented order of arithmetic, bit for bit."""

import itertools
import math

import numpy as np
import pytest
import torch

import kitchen
from cpu import attention_model as model
from cpu.bits import FLOATS, assert_same, indices, tensors, wide, with_gradients
from cpu.order_model import column_sum

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN

FP32 = torch.float32


def check_sequence(inputs, upstream, found, **options):
    """Compare one sequence's out, LSE and gradients of q, k and v. Return its ds."""
    attention = model.Attention(*map(wide, inputs), **options)
    for tensor, expected in zip(found, attention.forward(), strict=False):
        assert_same(tensor, expected)
    of_q, of_k, of_v, ds = attention.backward(*map(wide, (*upstream, *found[:2])))
    for tensor, expected in zip(found[2:5], (of_q, *attention.shared([of_k], [of_v])), strict=True):
        assert_same(tensor, expected)
    return ds


def check(q, k, v, kept=None, mask=None, out_dtype=None, **options):
    masks = {"key_padding_mask": kept, "attn_mask": mask}
    out, lse = kitchen.attention(q, k, v, **masks, out_dtype=out_dtype, return_lse=True, **options)
    grad = tensors(out.dtype, out.shape, seed=1)[0].detach()
    grad_lse = tensors(FP32, lse.shape, seed=2)[0].detach()
    # Some queries have no upstream gradient, and some only that of the LSE.
    grad[:, :, 2::5], grad_lse[:, :, 2::10] = 0, 0
    additive = mask is not None and mask.requires_grad
    inputs = (q, k, v, mask) if additive else (q, k, v)
    found = with_gradients((out, lse), inputs, (grad, grad_lse))

    scores = []
    for entry in range(len(q)):
        own = {"kept": None if kept is None else kept[entry].numpy()}
        if mask is not None:
            own["mask"] = wide(mask) if additive else mask.numpy()
        groups = ([t[entry] for t in group] for group in ((q, k, v), (grad, grad_lse), found[:5]))
        scores.append(check_sequence(*groups, **own, **options))
    if additive:
        assert_same(found[5], column_sum(np.stack(scores).reshape(-1, *mask.shape)))


def heads(dtype, queries, keys, size=24, value_size=None, batch=1, group=2, **options):
    shapes = [(2 * group, queries, size), (2, keys, size), (2, keys, value_size or size)]
    return tensors(dtype, *[(batch, *shape) for shape in shapes], **options)


@pytest.mark.parametrize(
    ("queries", "keys", "size", "value_size", "group"),
    [
        (1, 1, 1, 1, 1),
        (1, 200, 128, 128, 4),
        (1, 131, 37, 19, 1),
        (2, 65, 64, 64, 3),
        (4, 130, 24, 40, 1),
        (7, 64, 7, 9, 2),
        (70, 9, 16, 16, 1),
        (135, 140, 21, 11, 1),
    ],
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_causal_attention(isa, dtype, queries, keys, size, value_size, group):
    check(*heads(dtype, queries, keys, size, value_size, group=group), causal=True)


@pytest.mark.parametrize("queries", [1, 3, 37])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 9.0},  # The blocks' maxima lie far apart, and many weights underflow.
        {"scale": -0.3, "causal": True},
        {"causal": True, "window": 1},
        {"causal": True, "window": 70},
        {"causal": True, "softcap": 1.3},
    ],
    ids=str,
)
def test_options(isa, queries, options):
    check(*heads(FP32, queries, 150), **options)


@pytest.mark.parametrize("queries", [1, 37])
def test_an_fp32_output(isa, queries):
    check(*heads(torch.bfloat16, queries, 150), out_dtype=FP32, causal=True)


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 70}], ids=str)
def test_padding_is_not_counted(isa, queries, options):
    q, k, v = heads(FP32, queries, 150, size=9, batch=3)
    kept = indices(4, 3, 150) > 0
    kept[1, :70], kept[2] = False, False
    k, v = (t.masked_fill(~kept[:, None, :, None], math.nan) for t in (k, v))
    check(q, k, v, kept, **options)


@pytest.mark.parametrize("queries", [3, 37])
@pytest.mark.parametrize("softcap", [None, 2.5])
@pytest.mark.parametrize("dtype", [torch.bool, FP32, torch.bfloat16], ids=str)
def test_masks(isa, dtype, softcap, queries):
    q, k, v = heads(FP32, queries, 150, size=9, batch=2)
    mask = indices(4, queries, 150) > 0
    mask[0], mask[1, :128], mask[:, 77] = False, False, False
    k, v = (t.index_fill(2, torch.tensor(77), math.nan) for t in (k, v))
    if dtype != torch.bool:
        mask = tensors(dtype, mask.shape, spread=3)[0].masked_fill(~mask, -math.inf)
        mask[2, :70] = torch.finfo(dtype).min
    check(q, k, v, indices(9, 2, 150) > 0, mask, softcap=softcap)


@pytest.mark.parametrize("queries", [2, 37])
def test_values_that_are_not_finite_reach_only_the_queries_that_see_them(isa, queries):
    q, k, v = (t.detach() for t in heads(FP32, queries, 100, size=9))
    v[0, 0, -1, 3], v[0, 0, -1, 4], k[0, 1, -1, 2], q[0, 0, 0, 0] = (math.inf, *[math.nan] * 3)
    check(*(t.requires_grad_() for t in (q, k, v)), causal=True)


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": 70, "softcap": 2.5}], ids=str)
@pytest.mark.parametrize("dtype", [FP32, torch.bfloat16], ids=str)
def test_packed_sequences(isa, dtype, options):
    lengths = [(1, 130), (0, 3), (67, 67), (3, 0), (4, 65)]
    offsets = [[0, *itertools.accumulate(side)] for side in zip(*lengths, strict=True)]
    q, k, v, grad = tensors(dtype, (75, 4, 13), (265, 2, 13), (265, 2, 9), (75, 4, 9))
    (grad_lse,) = tensors(FP32, (75, 4))
    results = kitchen.attention_varlen(
        q, k, v, *map(torch.tensor, offsets), return_lse=True, **options
    )
    out, lse, of_q, of_k, of_v = with_gradients(results, (q, k, v), (grad, grad_lse))

    def cut(edges, *packed):
        return [tensor[slice(*edges)].transpose(0, 1) for tensor in packed]

    for queries, keys in zip(*map(itertools.pairwise, offsets), strict=True):
        inputs = cut(queries, q) + cut(keys, k, v)
        found = cut(queries, out, lse, of_q) + cut(keys, of_k, of_v)
        check_sequence(inputs, cut(queries, grad, grad_lse), found, **options)


@pytest.mark.parametrize(("queries", "prefix", "own"), [(1, 100, 40), (35, 70, 35), (3, 128, 0)])
@pytest.mark.parametrize("dtype", [FP32, torch.bfloat16], ids=str)
def test_a_shared_prefix(isa, dtype, queries, prefix, own):
    shapes = [(1, 3, 4, queries, 13)] * 2 + [(1, 2, prefix, 13)] * 2 + [(1, 3, 2, own, 13)] * 2
    grad, *inputs = tensors(dtype, *shapes[: 6 if own else 4])
    out, lse = kitchen.prefix_shared_attention(*inputs, causal=True, return_lse=True)
    found = [gradient[0] for gradient in torch.autograd.grad(out, inputs, grad)]

    q, *arrays = (wide(tensor[0]) for tensor in inputs)
    of_keys, of_values = [], []
    for response in range(3):
        k, v = arrays[:2]
        if own:
            k, v = (np.concatenate((arrays[i], arrays[i + 2][response]), 1) for i in (0, 1))
        attention = model.Attention(q[response], k, v, causal=True)
        stored = out[0, response], lse[0, response]
        for tensor, expected in zip(stored, attention.forward(), strict=True):
            assert_same(tensor, expected)
        of_q, of_k, of_v, _ = attention.backward(wide(grad[0, response]), None, *map(wide, stored))
        assert_same(found[0][response], of_q)
        for tensor, expected in zip(found[3:], attention.shared([of_k], [of_v]), strict=False):
            assert_same(tensor[response], expected[:, prefix:])
        of_keys.append(of_k)
        of_values.append(of_v)
    for tensor, expected in zip(found[1:3], attention.shared(of_keys, of_values), strict=True):
        assert_same(tensor, expected[:, :prefix])


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 1003), (70, 70), (40, 135), (9, 5)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_causal_softmax(isa, dtype, queries, keys):
    hidden = torch.from_numpy(~model.causally_seen(queries, keys))
    x, grad = tensors(dtype, *[(3, queries, keys)] * 2, spread=5)
    x, grad = x.masked_fill(hidden, math.nan), grad.masked_fill(hidden, math.nan)
    x[1, :, 1::3], x[2, -1] = -math.inf, x[2, -1] * 30
    y = kitchen.causal_softmax(x)
    assert_same(y, model.causal_softmax(wide(x)))
    (gradient,) = torch.autograd.grad(y, x, grad)
    assert_same(gradient, model.causal_softmax_backward(wide(grad), wide(y)))
