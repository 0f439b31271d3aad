"""The serving ops at offsets past 2^31 elements, in memory that is reserved and hardly touched."""

import pytest
import torch

import kitchen
from cpu.bits import indices, same_bits, tensors
from cpu.test_large_offsets import LIMIT, far_apart

BF16 = torch.bfloat16
TABLE, LENGTHS = torch.tensor([[4, 0, 3], [1, 2, 4]]), torch.tensor([27, 20])
CHUNKS = {"cu_q_lens": torch.tensor([0, 1, 20]), "causal": True}


def stored(k, v, k_cache, v_cache):
    caches = kitchen.store_kv_(k, v, k_cache, v_cache, torch.tensor([44, 0, -1, 35, 9]))
    return torch.cat(caches)


CALLS = {
    "store_kv_": (stored, *[(5, 5, 8)] * 2, *[(5, 9, 5, 8)] * 2),
    "paged_attention": (
        lambda *floats: kitchen.paged_attention(*floats, TABLE, LENGTHS, **CHUNKS),
        (20, 5, 8),
        *[(5, 9, 5, 8)] * 2,
    ),
    "decode_attention": (
        lambda *floats: kitchen.decode_attention(*floats, torch.tensor([70, 1, 69, 0, 70])),
        (5, 5, 1, 8),
        *[(5, 5, 70, 8)] * 2,
    ),
    "int8_attention": (
        lambda q, k, v, mask: kitchen.int8_attention(q, k, v, attn_mask=mask),
        *[(5, 5, 9, 8)] * 3,
        (5, 5, 9, 9),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_axis_of_each_input_may_reach_past_the_limit(isa, name):
    function, *shapes = CALLS[name]

    def fresh():
        return [tensor.detach() for tensor in tensors(BF16, *shapes)]

    expected = function(*fresh())
    for index, shape in enumerate(shapes):
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            inputs = fresh()
            inputs[index] = far_apart(inputs[index], axis)
            assert same_bits(function(*inputs), expected), (index, axis)


def test_a_slot_may_pass_the_limit_with_a_table_of_int32(isa):
    blocks, block_size = LIMIT // 16 + 3, 16
    try:
        caches = torch.empty(2, blocks, block_size, 1, 1, dtype=BF16)
    except RuntimeError:
        pytest.skip("this system does not reserve more memory than it has")
    q, k, v = (tensor.detach() for tensor in tensors(BF16, (1, 1, 1), *[(40, 1, 1)] * 2))
    table = blocks - 1 - indices(2**30, 1, 3).argsort()
    slots = (table[0, :, None] * block_size + torch.arange(block_size)).flatten()[:40]
    assert slots.min() >= LIMIT
    kitchen.store_kv_(k, v, *caches, slots)
    assert torch.equal(caches[1].flatten()[slots], v.flatten())
    found = kitchen.paged_attention(q, *caches, table.int(), torch.tensor([40]))
    expected = kitchen.attention(*(tensor.transpose(0, 1)[None] for tensor in (q, k, v)))
    assert same_bits(found, expected[0])
