"""Seeded calls of every op that trains, for comparing two backends."""

import itertools
import random

import torch

import kitchen


class Maker:
    """With `even`, sizes are multiples of 8 and rows are aligned, as the typed kernels need."""

    def __init__(self, seed, dtype, even):
        self.choose = random.Random(seed).choice
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = dtype
        self.even = even

    def size(self, least, most):
        size = self.choose(range(least, most + 1))
        return -(-size // 8) * 8 if self.even else size

    def __call__(self, *shape, dtype=None):
        """Return a tensor whose axes lie in any order, with gaps between its rows."""
        order = self.choose([*itertools.permutations(range(len(shape) - self.even))])
        order = [*order, len(shape) - 1][: len(shape)]
        stored = [shape[axis] for axis in order]
        gap = self.choose([0, 8 if self.even else 3])
        values = torch.randn(*stored[:-1], stored[-1] + gap, generator=self.generator)
        values = values.to(dtype or self.dtype)[..., gap:]
        return values.permute([order.index(axis) for axis in range(len(shape))])

    def below(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator)


def _with(function, **options):
    return lambda *tensors: function(*tensors, **options)


def activations(make):
    shape = (3, make.size(1, 9), make.size(1, 90))
    for approximate in ("none", "tanh"):
        yield _with(kitchen.gelu, approximate=approximate), make(*shape)
        yield _with(kitchen.geglu, approximate=approximate), make(*shape), make(*shape)
    yield kitchen.silu, make(*shape)
    yield _with(kitchen.swiglu, limit=make.choose([None, 0.7])), make(*shape), make(*shape)
    for other in (shape, shape[-1:], (3, 1, 1), (1,)):
        yield _with(kitchen.add, alpha=-0.3), make(*shape), make(*other)
    yield kitchen.add, make(2100, shape[-1]), make(shape[-1])


def norms(make):
    # The widest row fits no shared memory.
    for rows, width in (
        (70, make.size(1, 256)),
        (5, make.size(257, 2500)),
        (1, make.size(9000, 9999)),
    ):
        x, weight = (2, rows, width), make(width, dtype=make.choose([None, torch.float32]))
        yield _with(kitchen.rms_norm, weight_offset=1.0), make(*x), weight
        yield kitchen.layer_norm, make(*x), weight, make(width)
        yield kitchen.add_rms_norm, make(*x), make(*x), weight
        yield kitchen.add_layer_norm, make(*x), make(*x)
        yield kitchen.adaln, make(*x), make(2, 1, width), make(rows, width)
        yield kitchen.rms_adaln, make(*x), make(2, rows, 1), make(width)


def rope(make):
    pairs, tokens = make.size(1, 70), make.choose(range(1, 12))
    q, k = (2, 6, tokens, 2 * pairs), (2, 1, tokens, 2 * pairs)
    table = make(2 * (tokens + 2) * pairs * 4, dtype=torch.float32).view(2, 1, -1, pairs, 2, 2)
    for function in (kitchen.apply_rope, kitchen.apply_rope_split_half):
        yield function, make(*q), make(*k), table
    for function in (kitchen.rms_rope, kitchen.rms_rope_split_half):
        yield function, make(*q), make(*k), table, make(2 * pairs)
    offset = make.size(1, 9)
    wider = [make(*shape[:-1], 2 * (pairs + offset)) for shape in (q, k)]
    partial = _with(kitchen.rms_rope_split_half, rot_dim=2 * pairs)
    yield partial, *wider, table, make(2 * (pairs + offset))
    options = {"interleaved": make.choose([False, True]), "offset": offset}
    yield _with(kitchen.rotary, **options), *wider, make(tokens, pairs), make(tokens, pairs)
    yield _with(kitchen.rotary_tables, dim=2 * make.size(100, 300)), make.below(2**40, 3, 2)
    starts = torch.tensor([0, 0, 5, 300, 300, 301])
    yield _with(kitchen.varlen_positions, total=301), starts, make.below(9, 5) + 300


def products(make):
    depth, columns = make.size(1, 700), make.size(65, 140)
    yield kitchen.linear, make(2, 40, depth), make(columns, depth), make(columns)
    long = 8 * make.size(257, 300)
    yield kitchen.linear, make(make.choose(range(1, 17)), long), make(40, long), make(40)
    yield kitchen.gemm, make(3, 2, 64), make(3, 9, 64).mT
    a, b, c = make(2, 1, 9, depth), make(3, depth, columns), make(9, 1)
    yield _with(kitchen.gemm, alpha=0.5, beta=-2.0, out_dtype=torch.float32), a, b, c
    yield kitchen.det_gemm, a[0].bfloat16(), b[0].bfloat16()
    for short in (1, 33):  # Products underflow to zeros of either sign.
        tiny = [make(*shape, dtype=torch.bfloat16) * 1e-22 for shape in ((9, short), (short, 9))]
        yield kitchen.det_gemm, *tiny
        yield kitchen.gemm, *tiny


def attention(make):
    depth, value_depth = make.size(1, 140), make.size(1, 140)
    queries, keys = make.choose(range(1, 80)), make.choose(range(1, 140))
    options = make.choose([{}, {"causal": True}, {"causal": True, "window": 30, "softcap": 2.0}])
    options["return_lse"] = True
    k, v = make(2, 1, keys, depth), make(2, 1, keys, value_depth)

    def masked(q, k, v, kept, mask):
        return kitchen.attention(q, k, v, key_padding_mask=kept, attn_mask=mask, **options)

    yield masked, make(2, 2, queries, depth), k, v, make.below(4, 2, keys) > 0, make(queries, keys)
    starts = [torch.tensor([0, 0, count // 3, count]) for count in (queries, keys)]
    packed = make(queries, 2, depth), k[0].transpose(0, 1), v[0].transpose(0, 1)
    yield _with(kitchen.attention_varlen, **options), *packed, *starts
    own = make(1, 2, 1, 9, depth), make(1, 2, 1, 9, value_depth)
    shared = _with(kitchen.prefix_shared_attention, **options)
    yield shared, make(1, 2, 2, 9, depth), k[:1], v[:1], *own
    yield kitchen.causal_softmax, make(2, 9, make.size(1, 300))


def tokens(make):
    width = make.size(1, 300)
    yield _with(kitchen.embedding, padding_idx=-1), make.below(7, 3, 20), make(7, width)
    yield kitchen.embedding, make.below(1, 2100).int(), make(2, make.size(1, 9))
    options = {"temperature": 0.7, "ignore_index": 1, "return_entropy": True}
    vocabulary = make.size(8200, 17000)
    yield _with(kitchen.logp, **options), make(2, 2, vocabulary), torch.tensor([[0, 1], [8199, 5]])
    vocabulary, depth = make.size(9, 300), make.size(1, 20)
    head = make(2, 9, depth), make(vocabulary, depth), make.below(4, 2, 9), make(vocabulary)
    yield _with(kitchen.linear_logp, **options), *head


FAMILIES = [activations, norms, rope, products, attention, tokens]


def moved(tensor, device):
    """Keep the strides and the offset, as `Tensor.to` does not."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    storage = storage.clone().to(device)  # A call may write to it.
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def as_bytes(results):
    return [x.detach().cpu().reshape(-1).contiguous().view(torch.uint8) for x in results]


def run(function, inputs, device="cpu"):
    """Return the bytes of the results, and of the gradients with the results as upstream."""
    inputs = [moved(tensor, device).requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    if any(result.requires_grad for result in results):
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        upstream = [result.detach().nan_to_num(neginf=0) for result in results]
        results += torch.autograd.grad(results, leaves, upstream)
    return as_bytes(results)
