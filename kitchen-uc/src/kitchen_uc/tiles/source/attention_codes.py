"""Before `int8_attention`: the keys that are used lose their mean, and q and k become codes.

Key i is added to lane `i mod KEYS`, in ascending order, and the lanes join in a tree of pairs. So
unused keys at the end change no bit. A line is one head of one sequence, and `used`, `means`,
`codes` and `scales` are contiguous.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import load_tile, offsets, tile_at
from kitchen_uc.tiles.source.arithmetic import INFINITY, row_sums
from kitchen_uc.tiles.source.attention_tiles import load_rows
from kitchen_uc.tiles.source.row_codes import int8_rows


@triton.jit(do_not_specialize=["first_program", "key_heads", "group", "sharers", "queries"])
def find_used(
    first_program: tensor,
    mask: tensor, mask_sequence: tensor, mask_head: tensor, mask_token: tensor, mask_key: tensor,
    used: tensor, key_heads: tensor, group: tensor, sharers: tensor, queries: tensor, keys: tensor,
    QUERIES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Mark the keys that any of `queries` sees, in any of the first `sharers` heads of a group."""
    program = first_program + tl.program_id(0)
    line = program // tl.cdiv(keys, KEYS)
    key = program % tl.cdiv(keys, KEYS) * KEYS + tl.arange(0, KEYS)
    mask += offsets(line // key_heads, mask_sequence) + offsets(line % key_heads * group, mask_head)
    IS_ADDED: constexpr = mask.dtype.element_ty.is_floating()
    seen = tl.zeros((QUERIES, KEYS), tl.int32)
    for head in range(sharers):
        for first in range(0, queries, QUERIES):
            query = first + tl.arange(0, QUERIES)
            given = load_tile(
                mask + offsets(tl.cast(head, tl.int64), mask_head), offsets(query, mask_token),
                query < queries, offsets(key, mask_key), key < keys,
                -INFINITY if IS_ADDED else 0, False,
            ).to(tl.float32)  # fmt: skip
            seen = tl.where(given == (-INFINITY if IS_ADDED else 0.0), seen, 1)
    tl.store(used + offsets(line, keys) + key, tl.max(seen, 0), key < keys)


@triton.jit
def _is_used(used: tensor, line: tensor, key: tensor, keys: tensor) -> tensor:
    found = key < keys
    if used is not None:
        found = tl.load(used + offsets(line, keys) + key, found, 0) != 0
    return found


@triton.jit(do_not_specialize=["first_program", "key_heads", "keys"])
def average_keys(
    first_program: tensor,
    k: tensor, k_sequence: tensor, k_head: tensor, k_token: tensor, k_channel: tensor,
    used: tensor, means: tensor, key_heads: tensor, keys: tensor,
    NPU: constexpr, K_SIZE: constexpr, K_WIDTH: constexpr, KEYS: constexpr, CHANNELS: constexpr,
) -> None:  # fmt: skip
    """A program takes some channels of a line."""
    program = first_program + tl.program_id(0)
    line = program // (K_WIDTH // CHANNELS)
    channel = program % (K_WIDTH // CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)
    k += offsets(line // key_heads, k_sequence) + offsets(line % key_heads, k_head)
    sums = tl.zeros((KEYS, CHANNELS), tl.float32)
    counts = tl.zeros((KEYS,), tl.int32)
    for first in range(0, keys, KEYS):
        key = first + tl.arange(0, KEYS)
        is_used = _is_used(used, line, key, keys)
        rows, channels = offsets(key, k_token), offsets(channel, k_channel)
        terms = load_tile(k, rows, key < keys, channels, channel < K_SIZE, 0.0, False)
        sums += tl.where(is_used[:, None], terms.to(tl.float32), 0.0)
        counts += is_used.to(tl.int32)
    mean = tl.div_rn(row_sums(tl.trans(sums), NPU), tl.sum(counts, 0).to(tl.float32))
    tl.store(means + offsets(line, K_WIDTH) + channel, mean)


@triton.jit(do_not_specialize=["first_program", "heads", "tokens"])
def quantize_heads(
    first_program: tensor,
    x: tensor, x_sequence: tensor, x_head: tensor, x_token: tensor, x_channel: tensor,
    used: tensor, means: tensor, codes: tensor, scales: tensor, heads: tensor, tokens: tensor,
    K_SIZE: constexpr, K_WIDTH: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """x is q, or k with its `means`."""
    program = first_program + tl.program_id(0)
    line = program // tl.cdiv(tokens, TOKENS)
    token = program % tl.cdiv(tokens, TOKENS) * TOKENS + tl.arange(0, TOKENS)
    has_token = token < tokens
    channel = tl.arange(0, K_WIDTH)
    x += offsets(line // heads, x_sequence) + offsets(line % heads, x_head)
    rows = load_rows(x, offsets(token, x_token), has_token, x_channel, K_SIZE, K_WIDTH)
    rows = rows.to(tl.float32)
    if means is not None:
        rows -= tl.load(means + offsets(line, K_WIDTH) + channel)[None, :]
    if used is not None:
        rows = tl.where(_is_used(used, line, token, tokens)[:, None], rows, 0.0)
    own_codes, own_scales = int8_rows(rows)
    at = tile_at(codes + offsets(line, tokens) * K_WIDTH, offsets(token, K_WIDTH), channel)
    tl.store(at, own_codes, has_token[:, None])
    tl.store(scales + offsets(line, tokens) + token, own_scales, has_token)
