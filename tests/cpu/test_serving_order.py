"""Attention over a cache has the bits of `attention`. int8 attention follows docs/serving.md."""

import math

import numpy as np
import pytest
import torch

import kitchen
from cpu import attention_model, native
from cpu.bits import FLOATS, assert_same, indices, same_bits, tensors, wide
from cpu.order_model import LOG2E, LOWEST, F, fma

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN

BF16, FP32 = torch.bfloat16, torch.float32


def floats(*arguments, **options):
    return [tensor.detach() for tensor in tensors(*arguments, **options)]


def check_paged(dtype, heads, block_size, queries, lengths, head_major=False, size=24, **options):
    """Store sequences in shuffled blocks of a cache that is full of NaN, and attend to them."""
    options |= {"causal": True, "return_lse": True}
    width = -(-max(lengths) // block_size)
    table = indices(2**30, len(lengths) * width).argsort().view(-1, width)
    shape = (heads[1], block_size) if head_major else (block_size, heads[1])
    caches = torch.full((2, table.numel(), *shape, size), math.nan, dtype=dtype)
    caches = caches.transpose(2, 3) if head_major else caches
    (q,) = floats(dtype, (sum(queries), heads[0], size))
    expected = []
    for row, own, length in zip(table, q.split(queries), lengths, strict=True):
        k, v = floats(dtype, *[(length, heads[1], size)] * 2, seed=len(expected) + 1)
        places = torch.arange(length)
        kitchen.store_kv_(
            k, v, *caches, row[places // block_size] * block_size + places % block_size
        )
        dense = (tensor.transpose(0, 1).contiguous()[None] for tensor in (own, k, v))
        expected.append([t[0].transpose(0, 1) for t in kitchen.attention(*dense, **options)])
    expected = [torch.cat(column) for column in zip(*expected, strict=True)]

    if set(queries) != {1}:
        options["cu_q_lens"] = torch.tensor([0, *queries]).cumsum(0)
    for count in (1, 2, 7):
        with native.threads(count):
            found = kitchen.paged_attention(q, *caches, table, torch.tensor(lengths), **options)
        assert all(map(same_bits, found, expected)), count


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("block_size", [1, 16, 100])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_paged_decoding_has_the_bits_of_attention(isa, dtype, block_size, head_major):
    lengths = [1, 63, 64, 65, 0, 100, 101, 333]
    check_paged(dtype, (6, 2), block_size, [1] * len(lengths), lengths, head_major)


@pytest.mark.parametrize("options", [{}, {"window": 70, "softcap": 2.5}], ids=str)
@pytest.mark.parametrize("block_size", [1, 16, 100])
def test_chunks_among_decoding_have_the_bits_of_attention(isa, block_size, options):
    check_paged(FP32, (6, 3), block_size, [1, 70, 0, 3, 9], [200, 333, 5, 130, 4], **options)


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize(
    ("key_heads", "lengths"),
    [(8, [2000]), (3, [1500, 1400, 1450]), (12, [700, 700]), (4, [900, 5, 300]), (11, [900])],
    ids=str,
)
def test_every_way_to_share_heads_and_blocks_keeps_the_bits(isa, key_heads, lengths, head_major):
    heads, queries = (2 * key_heads, key_heads), [1] * len(lengths)
    check_paged(BF16, heads, 16, queries, lengths, head_major, size=64)


@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("queries", [1, 3, 20])
def test_decode_attention_has_the_bits_of_attention(isa, queries, token_major):
    lengths, options = [0, 2, 64, 131, 200], {"causal": True, "return_lse": True}
    q, k, v = floats(FP32, (5, 8, queries, 24), *[(5, 4, 200, 24)] * 2)
    unused = (torch.arange(200) >= torch.tensor(lengths)[:, None])[:, None, :, None]
    caches = [tensor.masked_fill(unused, math.nan) for tensor in (k, v)]
    if token_major:
        caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in caches]
    found = kitchen.decode_attention(q, *caches, torch.tensor(lengths), **options)
    for at, length in enumerate(lengths):
        expected = kitchen.attention(q, k[:, :, :length], v[:, :, :length], **options)
        assert all(same_bits(a[at], b[at]) for a, b in zip(found, expected, strict=True)), length


# int8 attention


def quantized(rows):
    scales = np.maximum(F(1e-30), np.abs(rows).max(-1, keepdims=True) / F(127))
    return np.nan_to_num(np.rint(rows / scales), nan=0).astype(np.int32), scales


def int8_model(q, k, v, mask=None, scale=None):
    """One sequence. Only the scores differ from those of `attention`."""
    model = attention_model.Attention(q, k, v, mask=mask, scale=scale)
    used = model.seen.any(1).reshape(len(k), model.group, -1).any(1)[..., None]
    total = F(0)
    for block in model.blocks:
        part = F(0)
        for key in range(k.shape[1])[block]:
            part = np.where(used[:, key], part + k[:, key], part)
        total = total + part
    mean = total / used.sum(1).astype(F)
    q_codes, q_scales = quantized(q)
    k_codes, k_scales = quantized(np.repeat(k - mean[:, None], model.group, 0))
    products = (q_codes @ k_codes.swapaxes(1, 2)).astype(F)
    model.t = (products * k_scales.swapaxes(1, 2)) * (q_scales * F(model.scale * math.log2(math.e)))
    if mask is not None and mask.dtype != bool:
        model.t = np.maximum(LOWEST, fma(mask, LOG2E, model.t))
    return model.forward()[0]


def check_int8(q, k, v, mask=None, scale=None):
    found = kitchen.int8_attention(q, k, v, attn_mask=mask, scale=scale)
    for entry in range(len(q)):
        own = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])[entry]
        own = own.numpy() if own is not None and own.dtype == torch.bool else wide(own)
        assert_same(found[entry], int8_model(*(wide(t[entry]) for t in (q, k, v)), own, scale))


def heads(dtype, queries, keys, size=24, value_size=9, batch=1):
    shapes = (batch, 4, queries, size), (batch, 2, keys, size), (batch, 2, keys, value_size)
    return floats(dtype, *shapes, mean=0.7)


@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(1, 1, 1), (1, 200, 128), (9, 65, 37), (135, 131, 7)]
)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_int8_attention_follows_its_order(isa, dtype, queries, keys, size):
    check_int8(*heads(dtype, queries, keys, size))


@pytest.mark.parametrize("shape", [(2, 1, 1, 150), (4, 3, 150), (3, 150)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, FP32, BF16], ids=str)
def test_int8_attention_leaves_unused_keys_out_of_the_mean(isa, dtype, shape):
    q, k, v = heads(FP32, 3, 150, batch=2)
    mask = indices(3, *shape) == 0
    mask[..., 60:130] = False
    k[:, :, 60:130], v[:, :, 60:130] = math.nan, math.inf
    if dtype != torch.bool:
        mask = floats(dtype, shape, spread=3)[0].masked_fill(~mask, -math.inf)
    check_int8(q, k, v, mask, scale=-0.4)


def test_int8_attention_with_the_largest_codes_does_not_saturate(isa):
    """Every code is 127 or -127, and whole rows agree in their signs."""
    signs = torch.tensor([1.0, -1.0]).repeat(10)[:, None].expand(1, 1, 20, 1100)
    check_int8(signs, signs, floats(FP32, (1, 1, 20, 9))[0], scale=1e-3)


def test_threads_change_no_bit_of_int8_attention(isa):
    q, k, v = heads(BF16, 70, 1500, 64, 64, batch=2)
    results = []
    for count in (1, 2, 7):
        with native.threads(count):
            results.append(kitchen.int8_attention(q, k, v, attn_mask=indices(3, 2, 1, 1, 1500) > 0))
    assert all(same_bits(result, results[0]) for result in results)
