"""Attention over a cache, its store and int8 attention, where the kit's samples do not reach."""

import math

import pytest
import torch

import kitchen
from cpu.bits import same_bits
from uc_backend.tiles.test_paths import randn

LENGTHS = [131, 0, 64, 1]
OPTIONS = [{}, {"causal": True}, {"causal": True, "window": 70, "softcap": 3.0}]


def paged(target, k, v, block_size):
    """Store the sequences in shuffled blocks of a cache of NaN. Return the caches and the table."""
    width = math.ceil(max(LENGTHS) / block_size)
    table = torch.randperm(len(LENGTHS) * width, generator=torch.Generator().manual_seed(1))
    table = table.view(-1, width).to(target.device)
    caches = [t.new_full((table.numel(), block_size, *t.shape[2:]), math.nan) for t in (k, v)]
    key = torch.arange(max(LENGTHS), device=target.device)
    lengths = key.new_tensor(LENGTHS)[:, None]
    slots = table[:, key // block_size] * block_size + key % block_size
    stored = (key < lengths + 1).flatten()  # Each sequence that has room has a skipped token too.
    slots = slots.where(key < lengths, -1).flatten()
    kitchen.store_kv_(k.flatten(0, 1)[stored], v.flatten(0, 1)[stored], *caches, slots[stored])
    return *caches, table.where(key[:width] * block_size < lengths, -7)


@pytest.mark.parametrize("block_size", [1, 16, 100])
def test_a_cache_gives_the_bits_of_attention(block_size, target):
    """fp32 results keep every bit of the sums."""
    k, v = randn(target, 2, 4, 131, 1, 16)
    q, lengths = randn(target, 4, 2, 3, 16), torch.tensor(LENGTHS, device=target.device)
    starts = torch.arange(0, 13, 3, device=target.device)
    with target.used():
        cache = paged(target, k, v, block_size)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        for options in OPTIONS:
            options = {**options, "out_dtype": torch.float32, "return_lse": True}
            alone = [
                kitchen.attention(q[[at]], k[[at], :, :keys], v[[at], :, :keys], **options)
                for at, keys in enumerate(LENGTHS)
            ]
            expected = [torch.cat(parts).cpu() for parts in zip(*alone, strict=True)]
            packed = q.transpose(1, 2).flatten(0, 1)
            for found, wanted in [
                (kitchen.decode_attention(q, k, v, lengths, **options), expected),
                (
                    kitchen.paged_attention(q[:, :, -1], *cache, lengths, **options),
                    [result[:, :, -1] for result in expected],
                ),
                (
                    kitchen.paged_attention(packed, *cache, lengths, cu_q_lens=starts, **options),
                    [result.transpose(1, 2).flatten(0, 1) for result in expected],
                ),
            ]:
                assert all(map(same_bits, (result.cpu() for result in found), wanted))
            assert expected[0].isfinite().all()


def test_one_token_in_a_cache_of_nan_gives_its_value(target):
    k, v = randn(target, 2, 2, 2, 16)
    caches = [k.new_full((3, 4, 2, 16), math.nan) for _ in "kv"]
    slots, table, lengths = (torch.tensor(t, device=target.device) for t in ([-1, 8], [[2]], [1]))
    with target.used():
        kitchen.store_kv_(k, v, *caches, slots)
        assert torch.equal(kitchen.paged_attention(k[:1], *caches, table, lengths), v[1:])
    assert [int(cache.isfinite().sum()) for cache in caches] == [32, 32]


def test_a_token_larger_than_a_tile_is_stored_whole(target):
    k, v = randn(target, 1, 3, 1030), randn(target, 1, 3, 70)
    caches = [new.new_zeros(2, 1, *new.shape[1:]) for new in (k, v)]
    with target.used():
        kitchen.store_kv_(k, v, *caches, torch.tensor([1], device=target.device))
    for cache, new in zip(caches, (k, v), strict=True):
        assert torch.equal(cache, torch.stack([torch.zeros_like(new), new]))


def test_a_key_that_only_the_last_query_of_the_last_head_sees_is_used(target):
    q, k = randn(target, 1, 2, 40, 8, dtype=torch.float32), randn(target, 1, 1, 130, 8).float()
    mask = torch.zeros(2, 40, 130, dtype=torch.bool, device=target.device)
    mask[:, :, 0] = mask[1, 39, 129] = True
    with target.used():
        found = kitchen.int8_attention(q, k, k, attn_mask=mask)
    with kitchen.use("reference"):
        expected = kitchen.int8_attention(q, k, k, attn_mask=mask)
    torch.testing.assert_close(found, expected)
