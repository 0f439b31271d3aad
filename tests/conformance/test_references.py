"""The kit's oracle is each spec's own reference, so here the references meet other oracles."""

import functools
import itertools
import math

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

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


# Products


@pytest.mark.parametrize("rows", [(), (3,), (2, 3)])
def test_linear(rows):
    agree(kitchen.linear, functional.linear, randn(*rows, 7), randn(5, 7), randn(5))
    agree(lambda x, w: kitchen.linear(x, w.T), torch.matmul, randn(*rows, 7), randn(7, 5))


@pytest.mark.parametrize("alpha", [1.0, -0.3])
@pytest.mark.parametrize(
    ("a", "b", "c"),
    [
        ((), (), (3, 5)),
        ((2,), (), (5,)),
        ((), (2,), ()),
        ((2, 1), (4,), (4, 3, 1)),
        ((2,), (2,), (2, 3, 5)),
    ],
)
def test_gemm(a, b, c, alpha):
    def oracle(a, b, c):
        return alpha * (a[..., None] * b[..., None, :, :]).sum(-2) + 0.7 * c

    inputs = randn(*a, 3, 7), randn(*b, 7, 5), randn(*c)
    agree(lambda *tensors: kitchen.gemm(*tensors, alpha=alpha, beta=0.7), oracle, *inputs)


def tree_sum(products):
    """Sum fp32 numbers as `det_gemm` does, from a list of leaves."""

    def join(leaves):
        if len(leaves) == 1:
            return leaves[0]
        return (
            (join(leaves[: len(leaves) // 2]) + join(leaves[len(leaves) // 2 :])).bfloat16().float()
        )

    return join([sum(leaf.unbind()).bfloat16().float() for leaf in products.split(32)])


@pytest.mark.parametrize("depth", [1, 32, 33, 96, 170])
def test_det_gemm(depth):
    a, b = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((3, depth), (depth, 4)))
    expected = tree_sum(a.float().T[:, :, None] * b.float()[:, None])
    result = kitchen.det_gemm(a, b, out_dtype=torch.float32)
    assert torch.equal(result, expected)
    assert torch.equal(kitchen.det_gemm(a, b), expected.bfloat16())
    grad = torch.randn(3, 4)
    plain = torch.autograd.grad(a.double() @ b.double(), (a, b), grad.double())
    torch.testing.assert_close(torch.autograd.grad(result, (a, b), grad), plain, rtol=2**-7, atol=0)


# Attention


def looped_attention(
    q,
    k,
    v,
    attn_mask=None,
    *,
    key_padding_mask=None,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
):
    """Give each query a list of its keys, so that a hidden one is never touched."""
    queries, keys = q.shape[2], k.shape[2]
    outs, lses = [], []
    for b, h, i in itertools.product(*map(range, q.shape[:3])):
        seen = [j for j in range(keys) if key_padding_mask is None or key_padding_mask[b, j]]
        seen = [j for j in seen if not causal or j <= i + keys - queries][-(window or keys) :]
        added = torch.zeros(keys)
        if attn_mask is not None:
            added = attn_mask.expand(*q.shape[:3], keys)[b, h, i]
            added = added.double().log() if added.dtype == torch.bool else added
        seen = [j for j in seen if added[j] != -math.inf]
        own = h // (q.shape[1] // k.shape[1])
        scores = (k[b, own, seen] * q[b, h, i]).sum(-1) * (scale or q.shape[3] ** -0.5)
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        weights = (scores + added[seen]).exp()
        outs.append((weights[:, None] / weights.sum() * v[b, own, seen]).sum(0))
        lses.append(weights.sum().log())
    return torch.stack(outs).view(*q.shape[:3], -1), torch.stack(lses).view(q.shape[:3])


def finite_lse(function):
    """Finite differences cannot take minus infinity, so give the LSE as its exponential."""

    def call(*tensors):
        out, lse = function(*tensors)
        return out, lse.exp()

    return call


PADDING = torch.tensor([[0, 0, 1, 1, 0, 1], [1, 1, 1, 1, 0, 0]], dtype=torch.bool)
OPTIONS = [
    {},
    {"causal": True},
    {"causal": True, "window": 2, "scale": -0.7},
    {"softcap": 0.8},
]


@pytest.mark.parametrize("padding", [None, PADDING], ids=["whole", "padded"])
@pytest.mark.parametrize("queries", [1, 6, 8])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_attention(options, queries, padding):
    options = {**options, "key_padding_mask": padding}
    agree(
        finite_lse(functools.partial(kitchen.attention, return_lse=True, **options)),
        finite_lse(functools.partial(looped_attention, **options)),
        *(randn(2, 4, queries, 5), randn(2, 2, 6, 5), randn(2, 2, 6, 3)),
    )


@pytest.mark.parametrize("shape", [(4, 6), (2, 1, 1, 6), (4, 1)])
@pytest.mark.parametrize("boolean", [False, True])
def test_attention_with_a_mask_equals_sdpa(shape, boolean):
    def function(q, k, v, mask):
        return kitchen.attention(q, k, v, attn_mask=mask)

    def oracle(q, k, v, mask):
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    mask = torch.rand(shape) > 0.3 if boolean else randn(*shape)
    agree(function, oracle, randn(2, 4, 4, 5), randn(2, 2, 6, 5), randn(2, 2, 6, 3), mask)


def test_a_mask_is_added_after_the_soft_cap_and_is_not_counted_by_the_window():
    options = {"causal": True, "window": 3, "softcap": 0.8}
    hidden = torch.tensor([0, 0, 0, -math.inf, 0, 0])
    agree(
        lambda q, k, v, mask: kitchen.attention(q, k, v, attn_mask=mask + hidden, **options),
        lambda q, k, v, mask: looped_attention(q, k, v, mask + hidden, **options)[0],
        *(randn(1, 2, 4, 5), randn(1, 1, 6, 5), randn(1, 1, 6, 3), randn(4, 6)),
    )


@pytest.mark.parametrize("spoiled", range(4), ids=["q", "k", "v", "grad"])
def test_a_nan_reaches_only_the_pairs_that_attention_sees(spoiled):
    """The kit takes this from the reference's own backward pass."""
    *inputs, grad = tensors = [randn(2, heads, 6, 3) for heads in (2, 1, 1, 2)]
    tensors[spoiled].data[:, 0, 3, 1] = math.nan
    options = {"causal": True, "window": 2, "key_padding_mask": PADDING}
    found, expected = (
        [out, *torch.autograd.grad(out, inputs, grad)]
        for out in (kitchen.attention(*inputs, **options), looped_attention(*inputs, **options)[0])
    )
    assert not all(tensor.isfinite().all() for tensor in found)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_attention_varlen(options):
    queries, keys = [2, 0, 3, 1, 2], [4, 2, 2, 0, 2]
    offsets = [torch.tensor([0, *itertools.accumulate(sizes)]) for sizes in (queries, keys)]

    def oracle(q, k, v):
        sequences = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        results = [
            looped_attention(*(t.transpose(0, 1)[None] for t in own), **options)
            for own in sequences
            if len(own[0])
        ]
        return [torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*results, strict=True)]

    agree(
        finite_lse(
            lambda *qkv: kitchen.attention_varlen(*qkv, *offsets, return_lse=True, **options)
        ),
        finite_lse(oracle),
        *(randn(8, 4, 5), randn(10, 2, 5), randn(10, 2, 3)),
    )


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_prefix_shared_attention(options, own):
    def oracle(q, k_prefix, v_prefix, k=None, v=None):
        def joined(prefix, own, response):
            return prefix if own is None else torch.cat([prefix, own[:, response]], 2)

        results = [
            looped_attention(q[:, g], joined(k_prefix, k, g), joined(v_prefix, v, g), **options)
            for g in range(q.shape[1])
        ]
        return tuple(torch.stack(column, 1) for column in zip(*results, strict=True))

    inputs = [randn(2, 3, 4, 3, 5), randn(2, 2, 4, 5), randn(2, 2, 4, 3)]
    inputs += [randn(2, 3, 2, 2, 5), randn(2, 3, 2, 2, 3)] * own
    function = functools.partial(kitchen.prefix_shared_attention, return_lse=True, **options)
    agree(function, oracle, *inputs)


@pytest.mark.parametrize(("queries", "keys"), [(4, 4), (2, 5), (5, 2)])
def test_causal_softmax(queries, keys):
    def oracle(scores):
        seen = [max(0, i + 1 + keys - queries) for i in range(queries)]
        rows = [scores[:, i, :count].softmax(-1) for i, count in enumerate(seen)]
        return torch.stack([functional.pad(row, (0, keys - row.shape[-1])) for row in rows], 1)

    agree(kitchen.causal_softmax, oracle, randn(3, queries, keys))


# Tokens


@pytest.mark.parametrize("padding_idx", [None, 1, -1])
def test_embedding(padding_idx):
    ids, weight, grad = torch.tensor([[1, 4, 1], [0, 1, 4]]), randn(5, 3), randn(2, 3, 3)
    rows = kitchen.embedding(ids, weight, padding_idx=padding_idx)
    assert torch.equal(rows, weight[ids])
    expected = torch.zeros_like(weight)
    for token, upstream in zip(ids.flatten(), grad.flatten(0, 1), strict=True):
        if padding_idx is None or token != padding_idx % 5:
            expected[token] += upstream
    torch.testing.assert_close(torch.autograd.grad(rows, weight, grad)[0], expected)


TARGETS = torch.tensor([[2, -100, 6], [0, 2, -100]])
BANNED = torch.tensor([0, -math.inf, 0, 0, -math.inf, 0, 0])


def logp_and_entropy(logits, temperature):
    scaled = logits / temperature
    loss = functional.cross_entropy(scaled.transpose(1, 2), TARGETS, reduction="none")
    return -loss, torch.distributions.Categorical(logits=scaled).entropy() * (TARGETS != -100)


@pytest.mark.parametrize("added", [0, BANNED], ids=["finite", "minus_inf"])
@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_logp(temperature, added):
    options = {"temperature": temperature, "return_entropy": True}
    agree(
        lambda logits: kitchen.logp(logits + added, TARGETS, **options),
        lambda logits: logp_and_entropy(logits + added, temperature),
        randn(2, 3, 7),
    )


@pytest.mark.parametrize("at_a_time", [7 * 4, 1 << 24], ids=["chunks", "whole"])
def test_linear_logp(monkeypatch, at_a_time):
    monkeypatch.setattr("kitchen.ops.tokens._LOGITS_AT_A_TIME", at_a_time)
    options = {"temperature": 0.6, "return_entropy": True}
    agree(
        lambda h, w, bias: kitchen.linear_logp(h, w, TARGETS, bias + BANNED, **options),
        lambda h, w, bias: logp_and_entropy(functional.linear(h, w, bias + BANNED), 0.6),
        *(randn(2, 3, 5), randn(7, 5), randn(7)),
    )
    agree(
        lambda h, w: kitchen.linear_logp(h, w, TARGETS),
        lambda h, w: logp_and_entropy(h @ w.T, 1.0)[0],
        *(randn(2, 3, 5), randn(7, 5)),
    )
