"""Small kernels of integers that run before attention: who takes part, and where sequences lie."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import offsets

#: A tile's entry in `spans`: its number in its sequence, and that sequence's queries and keys.
#: Keys in a cache have no start, so the number of the sequence stands there.
SPAN = constexpr(5)


@triton.jit(do_not_specialize=["first_program", "kept_line", "tokens"])
def number(
    first_program: tensor,
    kept: tensor, kept_line: tensor, kept_token: tensor,
    counts: tensor, places: tensor, tokens: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """counts[t] = how many tokens before t are kept;  places[n] = the token that is kept nth

    A line of either has `tokens + 1` entries. The last place takes the tokens that are not kept.
    """
    line = first_program + tl.program_id(0)
    kept += offsets(line, kept_line)
    counts += offsets(line, tokens + 1)
    places += offsets(line, tokens + 1)
    before = 0
    for first in range(0, tokens + 1, BLOCK):
        token = first + tl.arange(0, BLOCK)
        flags = (tl.load(kept + offsets(token, kept_token), token < tokens, 0) != 0).to(tl.int32)
        count = before + tl.cumsum(flags, 0) - flags
        tl.store(counts + token, count, token <= tokens)
        tl.store(places + tl.where(flags != 0, count, tokens), token)
        before += tl.sum(flags, 0)


@triton.jit
def _start(starts: tensor, stride: tensor, index: tensor, sequences: tensor) -> tensor:
    return tl.load(starts + offsets(tl.minimum(index, sequences), stride)).to(tl.int64)


@triton.jit
def _sequence(
    starts: tensor, stride: tensor, index: tensor, sequences: tensor, tokens: tensor
) -> tuple[tensor, tensor]:
    """Return the first token and the length, which stay within the tensor whatever the data."""
    begin = tl.minimum(tl.maximum(_start(starts, stride, index, sequences), 0), tokens)
    end = tl.minimum(tl.maximum(_start(starts, stride, index + 1, sequences), begin), tokens)
    return begin.to(tl.int32), (end - begin).to(tl.int32)


@triton.jit
def _check(
    starts: tensor, stride: tensor, index: tensor, sequences: tensor,
    tokens: tensor, longest: tensor,
) -> None:  # fmt: skip
    begin = _start(starts, stride, index, sequences)
    end = _start(starts, stride, index + 1, sequences)
    tl.device_assert(
        (begin <= end) & ((index > 0) | (begin == 0)) & ((index < sequences) | (end == tokens)),
        "the offsets of packed sequences must rise from 0 to the number of tokens",
    )
    tl.device_assert(
        end - begin <= longest, "no sequence may be longer than `max_q_len` or `max_kv_len`"
    )


@triton.jit(
    do_not_specialize=[
        *("first_program", "sequences", "queries", "keys", "longest_query", "longest_key"),
        *("tiles", "halvings"),
    ]
)
def find_spans(
    first_program: tensor,
    query_starts: tensor, query_stride: tensor, queries: tensor, longest_query: tensor,
    key_starts: tensor, key_stride: tensor, keys: tensor, longest_key: tensor,
    spans: tensor, sequences: tensor, tiles: tensor, halvings: tensor,
    OF_KEYS: constexpr, PACK: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Check the offsets of packed sequences, and deal out tiles of their queries or keys.

    A token makes `PACK` rows. Sequence s, which starts at row r, has the tiles from `r // ROWS + s`
    on. That leaves it enough, and needs no sum over the sequences before it.
    """
    tile = (first_program + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    _check(query_starts, query_stride, tile, sequences, queries, longest_query)
    if key_starts is not None:
        _check(key_starts, key_stride, tile, sequences, keys, longest_key)

    sequence = tl.zeros((BLOCK,), tl.int32)
    first_tile = tl.zeros((BLOCK,), tl.int32)
    for halving in range(halvings):
        other = sequence + (1 << (halvings - 1 - halving))
        if OF_KEYS:
            start, _ = _sequence(key_starts, key_stride, other, sequences, keys)
        else:
            start, _ = _sequence(query_starts, query_stride, other, sequences, queries)
        its_first = start * PACK // ROWS + other
        reached = (other < sequences) & (its_first <= tile)
        sequence = tl.where(reached, other, sequence)
        first_tile = tl.where(reached, its_first, first_tile)

    first_query, own_queries = _sequence(query_starts, query_stride, sequence, sequences, queries)
    first_key, own_keys = sequence, keys
    if key_starts is not None:
        first_key, own_keys = _sequence(key_starts, key_stride, sequence, sequences, keys)
    span = spans + tile.to(tl.int64) * SPAN
    tl.store(span, tile - first_tile, tile < tiles)
    tl.store(span + 1, first_query, tile < tiles)
    tl.store(span + 2, own_queries, tile < tiles)
    tl.store(span + 3, first_key, tile < tiles)
    tl.store(span + 4, own_keys, tile < tiles)
