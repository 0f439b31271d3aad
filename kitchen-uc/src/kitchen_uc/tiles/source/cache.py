"""The paged cache: the store, the check of what attention will read, and the way to a key.

Attention clamps each length and block that it reads, so a chip that goes on after an assert stays
within the cache.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import offsets, tile_at


@triton.jit
def _copy(
    new: tensor, new_head: tensor, new_channel: tensor,
    slot: tensor, slot_head: tensor, slot_channel: tensor,
    heads: tensor, SIZE: constexpr, HEADS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    for first_head in range(0, heads, HEADS):
        for first_channel in range(0, SIZE, WIDTH):
            head = first_head + tl.arange(0, HEADS)
            channel = first_channel + tl.arange(0, WIDTH)
            inside = (head < heads)[:, None] & (channel < SIZE)[None, :]
            source = tile_at(new, offsets(head, new_head), offsets(channel, new_channel))
            target = tile_at(slot, offsets(head, slot_head), offsets(channel, slot_channel))
            tl.store(target, tl.load(source, inside), inside)


@triton.jit(do_not_specialize=["first_program", "blocks", "block_size", "heads"])
def store_tokens(
    first_program: tensor,
    k: tensor, k_token: tensor, k_head: tensor, k_channel: tensor,
    v: tensor, v_token: tensor, v_head: tensor, v_channel: tensor,
    keys: tensor, keys_block: tensor, keys_token: tensor, keys_head: tensor, keys_channel: tensor,
    values: tensor, values_block: tensor, values_token: tensor, values_head: tensor,
    values_channel: tensor,
    slots: tensor, slots_token: tensor, blocks: tensor, block_size: tensor, heads: tensor,
    K_SIZE: constexpr, V_SIZE: constexpr, HEADS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """A program copies one token. `keys` and `values` are the caches."""
    token = first_program + tl.program_id(0)
    slot = tl.load(slots + offsets(token, slots_token)).to(tl.int64)
    inside = slot < offsets(blocks, block_size)
    tl.device_assert(inside, "`slots` must lie within the cache")
    if inside & (slot >= 0):
        block = slot // block_size
        place = slot % block_size
        _copy(
            k + offsets(token, k_token), k_head, k_channel,
            keys + offsets(block, keys_block) + offsets(place, keys_token), keys_head, keys_channel,
            heads, K_SIZE, HEADS, WIDTH,
        )  # fmt: skip
        _copy(
            v + offsets(token, v_token), v_head, v_channel,
            values + offsets(block, values_block) + offsets(place, values_token), values_head,
            values_channel, heads, V_SIZE, HEADS, WIDTH,
        )  # fmt: skip


@triton.jit
def within(index: tensor, most: tensor) -> tensor:
    return tl.minimum(tl.maximum(index, 0), most).to(tl.int32)


@triton.jit(do_not_specialize=["first_program", "table_sequence", "blocks", "keys"])
def check_cache(
    first_program: tensor,
    lengths: tensor, lengths_sequence: tensor, keys: tensor,
    table: tensor, table_sequence: tensor, table_page: tensor, blocks: tensor,
    PAGE: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program checks one sequence, which has room for `keys`."""
    sequence = first_program + tl.program_id(0)
    length = tl.load(lengths + offsets(sequence, lengths_sequence))
    tl.device_assert(
        (length >= 0) & (length <= keys), "`kv_lengths` must be from 0 to the room in the cache"
    )
    if table is not None:
        table += offsets(sequence, table_sequence)
        pages = (within(length, keys) + (PAGE - 1)) // PAGE
        for first in range(0, pages, BLOCK):
            page = first + tl.arange(0, BLOCK)
            block = tl.load(table + offsets(page, table_page), page < pages, 0)
            tl.device_assert((block >= 0) & (block < blocks), "`block_table` must name blocks")


@triton.jit
def find_keys(
    table: tensor, table_page: tensor, blocks: tensor, key: tensor, keys: tensor, PAGE: constexpr
) -> tuple[tensor, tensor]:
    """Return the block of each key, and its place there. From `keys` on, the last block repeats."""
    page = tl.minimum(key, keys - 1) // PAGE
    return within(tl.load(table + offsets(page, table_page)), blocks - 1), key % PAGE
