"""What the kernels of attention share: a program's place, who sees whom, and the scores.

Keys that are no padding are numbered from 0, and blocks are cut by those numbers. A query sees a
range of them. Likewise in the backward pass, a key is seen by a range of the numbered queries.

A tile goes through its blocks in up to three phases, each a loop of its own: `LEADING` blocks that
only some of its rows see, the `INTERIOR` that needs no mask, and `TRAILING` blocks.

A weight of 0 does not hide a NaN from a matrix unit, and those phases take no heed of that. They
mark a row whose result is not finite as `spoiled`. A second launch, whose only phase is `CAREFUL`,
does its tile again. Where every term is finite, it gives the same bits.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import load_tile, offsets, tile_at
from kitchen_uc.tiles.source.arithmetic import (
    INFINITY,
    LOG2_E,
    LOWEST,
    is_finite,
    multiply_add,
    tanh,
)
from kitchen_uc.tiles.source.attention_indices import SPAN

#: These vary from call to call, and no load gains from knowing them.
COUNTS = (
    *("first_program", "tiles", "heads", "group", "responses", "queries", "keys", "shared_keys"),
    "window",
)

LEADING, INTERIOR, TRAILING, CAREFUL = map(constexpr, range(4))

_HUGE = constexpr(2.0**100)


@triton.jit
def locate(
    program: tensor, tiles: tensor, heads: tensor, spans: tensor, queries: tensor, keys: tensor,
    FROM_LAST: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor, tensor]:  # fmt: skip
    """Return the sequence, the head and the tile, and the start and count of queries and keys.

    Under a causal mask, the last queries and the first keys have the most work, so they go first.
    """
    tile = program // heads % tiles
    if FROM_LAST:
        tile = tiles - 1 - tile
    first_query = 0
    first_key = 0
    if spans is not None:
        span = spans + tile.to(tl.int64) * SPAN
        tile = tl.load(span)
        first_query = tl.load(span + 1)
        queries = tl.load(span + 2)
        first_key = tl.load(span + 3)
        keys = tl.load(span + 4)
    return program // heads // tiles, program % heads, tile, first_query, queries, first_key, keys


@triton.jit
def keys_seen(
    query: tensor, queries: tensor, keys: tensor, key_counts: tensor, window: tensor,
    CAUSAL: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Return the range of numbered keys that a query sees. Both ends rise with the query."""
    end = query * 0 + keys
    if CAUSAL:
        end = tl.maximum(tl.minimum(query + 1 - queries, 0) + keys, 0)
    if key_counts is not None:
        end = tl.load(key_counts + end)
    return tl.maximum(end - window, 0), end


@triton.jit
def blocks_of(
    phase: constexpr, FIRST_PHASE: constexpr, LAST_PHASE: constexpr,
    first: tensor, common_first: tensor, common_last: tensor, last: tensor, DEPTH: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Return a phase's part of the range that any row sees, given the range that all rows see."""
    start = first // DEPTH * DEPTH
    last = tl.where(first < last, last, start)
    low = start  # Of the interior, or of a phase that is the only one.
    high = last
    if FIRST_PHASE == LEADING:
        low = tl.minimum(tl.cdiv(common_first, DEPTH) * DEPTH, last)
    if LAST_PHASE == TRAILING and FIRST_PHASE != TRAILING:
        high = tl.maximum(tl.minimum(common_last, last) // DEPTH * DEPTH, low)
    if phase == LEADING:
        high = low
        low = start
    if phase == TRAILING and FIRST_PHASE != TRAILING:
        low = high
        high = last
    return low, high


@triton.jit
def load_rows(
    start: tensor, row_offsets: tensor, has_row: tensor, channel_stride: tensor,
    SIZE: constexpr, WIDTH: constexpr, UNMASKED: constexpr = False,
) -> tensor:  # fmt: skip
    """Load rows of `SIZE` channels, with zeros up to `WIDTH` and in the rows that are absent."""
    channel = tl.arange(0, WIDTH)
    has_channel = tl.full((WIDTH,), 1, tl.int1) if SIZE == WIDTH else channel < SIZE
    if SIZE == 0:
        rows = tl.zeros((has_row.shape[0], WIDTH), start.dtype.element_ty)
    else:
        channels = offsets(channel, channel_stride)
        rows = load_tile(start, row_offsets, has_row, channels, has_channel, 0.0, UNMASKED)
    return rows


@triton.jit
def store_rows(
    start: tensor, row_offsets: tensor, has_row: tensor, channel_stride: tensor,
    values: tensor, SIZE: constexpr,
) -> None:  # fmt: skip
    """Adding +0 keeps the sign of a zero from showing how many hidden terms came after it."""
    channel = tl.arange(0, values.shape[1])
    at = tile_at(start, row_offsets, offsets(channel, channel_stride))
    tl.store(at, values + 0.0, has_row[:, None] & (channel < SIZE)[None, :])


@triton.jit
def load_keys(
    shared: tensor, shared_token: tensor, shared_channel: tensor,
    own: tensor, own_token: tensor, own_channel: tensor,
    key: tensor, has_key: tensor, shared_keys: tensor,
    SIZE: constexpr, WIDTH: constexpr, UNMASKED: constexpr, MIXES: constexpr,
) -> tensor:  # fmt: skip
    """Load keys or values. Those from `shared_keys` on are a response's own, if it has any."""
    shared_rows = offsets(key, shared_token)
    if own is None:
        rows = load_rows(shared, shared_rows, has_key, shared_channel, SIZE, WIDTH, UNMASKED)
    else:
        own_rows = offsets(key - shared_keys, own_token)
        is_shared = key < shared_keys
        if not MIXES:
            is_own = key >= shared_keys
            rows = tl.where(
                is_shared[:, None],
                load_rows(shared, shared_rows, has_key & is_shared, shared_channel, SIZE, WIDTH),
                load_rows(own, own_rows, has_key & is_own, own_channel, SIZE, WIDTH),
            )
        else:
            channel = tl.arange(0, WIDTH)
            at = tl.where(
                is_shared[:, None],
                tile_at(shared, shared_rows, offsets(channel, shared_channel)),
                tile_at(own, own_rows, offsets(channel, own_channel)),
            )
            rows = tl.load(at, has_key[:, None] & (channel < SIZE)[None, :], 0.0)
    return rows


@triton.jit
def products(left: tensor, right: tensor) -> tensor:
    """left @ right.T, as one chain over the channels."""
    return multiply_add(
        left, tl.trans(right), tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    )


@triton.jit
def scaled(scores: tensor, factor: tensor, cap: tensor) -> tuple[tensor, tensor]:
    """Return the scores to base 2, and the slope of their soft cap if there is one."""
    exponents = scores * factor
    slope = 1.0
    if cap is not None:
        capped = tanh(exponents)
        slope = tl.fma(-capped, capped, 1.0)
        exponents = capped * cap
    return exponents, slope


@triton.jit
def hidden(
    exponents: tensor, column: tensor, begin: tensor, end: tensor,
    mask: tensor, row_offsets: tensor, has_row: tensor, column_offsets: tensor, has_column: tensor,
    UNMASKED: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Return the exponents with minus infinity for each hidden pair, and the visible pairs."""
    visible = (column[None, :] >= begin[:, None]) & (column[None, :] < end[:, None])
    if mask is not None:
        given = load_tile(mask, row_offsets, has_row, column_offsets, has_column, 0, UNMASKED)
        if given.dtype.is_floating():
            added = given.to(tl.float32)
            visible &= added != -INFINITY
            exponents = tl.fma(added, LOG2_E, exponents)
            exponents = tl.where(exponents < LOWEST, LOWEST, exponents)
        else:
            visible &= given != 0
    return tl.where(visible, exponents, -INFINITY), visible


@triton.jit
def recomputed(exponents: tensor, normaliser: tensor, mask: tensor) -> tensor:
    """Return the weights. Beside a mask near `LOWEST`, the LSE's rounding could overflow them."""
    logarithms = exponents - normaliser
    if mask is not None:  # noqa: SIM102 (Triton 3.2 evaluates both sides of `and`)
        if mask.dtype.element_ty.is_floating():
            logarithms = tl.where(logarithms > 0, 0.0, logarithms)
    return tl.exp2(logarithms)


@triton.jit
def add_visible(weights: tensor, visible: tensor, rows: tensor, sums: tensor) -> tensor:
    """sums + weights @ rows over the visible terms. Where one is not finite, nor is the sum.

    A second product sees to that. Its terms overflow for such a pair, and are zero for all others.
    """
    finite = is_finite(rows)
    cleaned = tl.where(finite, rows.to(tl.float32), 0.0).to(rows.dtype)
    sums = multiply_add(tl.where(visible, weights, 0.0).to(rows.dtype), cleaned, sums)
    seen = tl.where(visible, _HUGE, 0.0)
    marks = tl.where(finite, 0.0, _HUGE)
    if rows.dtype != tl.float32:
        seen = seen.to(tl.bfloat16)
        marks = marks.to(tl.bfloat16)
    return multiply_add(seen, marks, sums)


@triton.jit
def not_finite(sums: tensor) -> tensor:
    return tl.max(tl.where(is_finite(sums), 0, 1), 1) > 0


@triton.jit
def mark(spoiled: tensor, program: tensor, rows: tensor) -> None:
    at = spoiled + program.to(tl.int64) * rows.shape[0] + tl.arange(0, rows.shape[0])
    tl.store(at, rows.to(tl.int8))


@triton.jit
def is_done(spoiled: tensor, program: tensor, FIRST_PHASE: constexpr, ROWS: constexpr) -> tensor:
    """Has an earlier launch left this program nothing to do?"""
    done = False
    if FIRST_PHASE == CAREFUL and spoiled is not None:
        done = tl.max(tl.load(spoiled + program.to(tl.int64) * ROWS + tl.arange(0, ROWS)), 0) == 0
    return done
