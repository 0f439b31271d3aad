"""out = sum(2^(t - peak) * v) / sum(2^(t - peak)), where t is a score to base 2

Blocks of `DEPTH` numbered keys fold from left to right. Each rescales the sums to the peak so far.
Its weights are rounded to the dtype of v, and continue the chain of the matrix unit. Unrounded,
they are `folded` to 8 lanes, which join in the end. A block that a query does not see changes none
of its bits, so it does not matter which queries share a tile, or where in a cache the keys lie.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import load_line, offsets
from kitchen_uc.tiles.source.arithmetic import (
    INFINITY,
    LN_2,
    LOWEST,
    add_integers,
    folded,
    is_finite,
    multiply_add,
    not_a_number,
    row_sums,
)
from kitchen_uc.tiles.source.attention_tiles import (
    CAREFUL,
    COUNTS,
    INTERIOR,
    add_visible,
    blocks_of,
    hidden,
    is_done,
    keys_seen,
    load_keys,
    load_rows,
    locate,
    mark,
    not_finite,
    products,
    scaled,
    store_rows,
)
from kitchen_uc.tiles.source.cache import find_keys, within


@triton.jit(do_not_specialize=[*COUNTS, "lse_sequence", "lse_head", "table_sequence", "blocks"])
def attention(
    first_program: tensor,
    q: tensor, q_sequence: tensor, q_head: tensor, q_token: tensor, q_channel: tensor,
    k: tensor, k_sequence: tensor, k_head: tensor, k_token: tensor, k_channel: tensor,
    v: tensor, v_sequence: tensor, v_head: tensor, v_token: tensor, v_channel: tensor,
    k2: tensor, k2_sequence: tensor, k2_head: tensor, k2_token: tensor, k2_channel: tensor,
    v2: tensor, v2_sequence: tensor, v2_head: tensor, v2_token: tensor, v2_channel: tensor,
    mask: tensor, mask_sequence: tensor, mask_head: tensor, mask_token: tensor, mask_key: tensor,
    out: tensor, out_sequence: tensor, out_head: tensor, out_token: tensor, out_channel: tensor,
    lse: tensor, lse_sequence: tensor, lse_head: tensor, lse_token: tensor,
    lengths: tensor, lengths_sequence: tensor, q_scales: tensor, k_scales: tensor,
    table: tensor, table_sequence: tensor, table_page: tensor, blocks: tensor, PAGE: constexpr,
    spoiled: tensor, spans: tensor, key_counts: tensor, key_places: tensor,
    tiles: tensor, heads: tensor, group: tensor, responses: tensor,
    queries: tensor, keys: tensor, shared_keys: tensor, window: tensor, factor: tensor, cap: tensor,
    CAUSAL: constexpr, FIRST_PHASE: constexpr, LAST_PHASE: constexpr, NPU: constexpr,
    MIXES: constexpr, PACK: constexpr, ROWS: constexpr, DEPTH: constexpr,
    K_SIZE: constexpr, K_WIDTH: constexpr, V_SIZE: constexpr, V_WIDTH: constexpr,
) -> None:  # fmt: skip
    """A tile holds `PACK` heads that share their keys.

    k2 and v2 are a response's own. With `lengths`, `keys` is the room that a sequence has. With a
    `table`, the sequences of k and v are the blocks of a cache. With contiguous scales, q and k
    hold int8 codes.
    """
    program = first_program + tl.program_id(0)
    if is_done(spoiled, program, FIRST_PHASE, ROWS):
        return
    sequence, pack, tile, first_query, queries, first_key, keys = locate(
        program, tiles, heads // PACK, spans, queries, keys, True
    )
    row = tile * ROWS + tl.arange(0, ROWS)
    query = row // PACK
    head = pack * PACK + row % PACK
    token = first_query + query
    has_row = query < queries
    at = offsets(sequence, q_sequence) + offsets(head, q_head) + offsets(token, q_token)
    q_rows = load_rows(q, at, has_row, q_channel, K_SIZE, K_WIDTH)

    key_head = pack * PACK // group
    batch = sequence // responses
    if lengths is not None:
        owner = sequence + first_key
        keys = within(tl.load(lengths + offsets(owner, lengths_sequence), queries > 0, 0), keys)
        if table is not None:
            table += offsets(owner, table_sequence)
            batch = 0
            first_key = 0
    if k_scales is not None:
        k_scales += offsets(sequence * (heads // group) + key_head, keys)
        at = offsets(sequence * heads + head, queries) + query
        factor = (load_line(q_scales, at, has_row) * factor)[:, None]
    k += offsets(batch, k_sequence) + offsets(key_head, k_head) + offsets(first_key, k_token)
    v += offsets(batch, v_sequence) + offsets(key_head, v_head) + offsets(first_key, v_token)
    if k2 is not None:
        k2 += offsets(sequence, k2_sequence) + offsets(key_head, k2_head)
        v2 += offsets(sequence, v2_sequence) + offsets(key_head, v2_head)
    if key_counts is not None:
        key_counts += offsets(sequence, keys + 1)
        key_places += offsets(sequence, keys + 1)
    mask_rows = offsets(sequence, mask_sequence) + offsets(head, mask_head)
    mask_rows += offsets(token, mask_token)
    begin, end = keys_seen(query, queries, keys, key_counts, window, CAUSAL)
    top = tile * ROWS // PACK
    bottom = ((tile + 1) * ROWS - 1) // PACK
    first, common_last = keys_seen(top, queries, keys, key_counts, window, CAUSAL)
    common_first, last = keys_seen(bottom, queries, keys, key_counts, window, CAUSAL)
    last = tl.where(top < queries, last, 0)
    UNMASKED: constexpr = NPU and (key_places is not None or table is not None)

    LANES: constexpr = DEPTH if NPU else 8
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    lanes = tl.zeros((ROWS, LANES), tl.float32)
    sums = tl.zeros((ROWS, V_WIDTH), tl.float32)
    for phase in tl.static_range(FIRST_PHASE, LAST_PHASE + 1):
        low, high = blocks_of(
            phase, FIRST_PHASE, LAST_PHASE, first, common_first, common_last, last, DEPTH
        )
        for start in range(low, high, DEPTH):
            number = start + tl.arange(0, DEPTH)
            has_key = (number < last) | (phase == INTERIOR)
            key = number if key_places is None else tl.load(key_places + number, has_key, 0)
            if table is None:
                k_rows = load_keys(
                    k, k_token, k_channel, k2, k2_token, k2_channel,
                    key, has_key, shared_keys, K_SIZE, K_WIDTH, UNMASKED, MIXES,
                )  # fmt: skip
                v_rows = load_keys(
                    v, v_token, v_channel, v2, v2_token, v2_channel,
                    key, has_key, shared_keys, V_SIZE, V_WIDTH, UNMASKED, MIXES,
                )  # fmt: skip
            else:
                block, place = find_keys(table, table_page, blocks, key, last, PAGE)
                k_at = offsets(block, k_sequence) + offsets(place, k_token)
                v_at = offsets(block, v_sequence) + offsets(place, v_token)
                k_rows = load_rows(k, k_at, has_key, k_channel, K_SIZE, K_WIDTH, UNMASKED)
                v_rows = load_rows(v, v_at, has_key, v_channel, V_SIZE, V_WIDTH, UNMASKED)
            if k_scales is None:
                scores = products(q_rows, k_rows)
            else:
                exact = add_integers(q_rows, k_rows, tl.zeros((ROWS, DEPTH), tl.int32))
                scores = exact.to(tl.float32) * load_line(k_scales, key, has_key)[None, :]
            exponents, _ = scaled(scores, factor, cap)
            if phase != INTERIOR:
                exponents, visible = hidden(
                    exponents, number, begin, end,
                    mask, mask_rows, has_row, offsets(key, mask_key), has_key, UNMASKED,
                )  # fmt: skip

            new_peak = tl.maximum(peak, tl.max(exponents, 1))
            rescale = tl.exp2(peak - new_peak)[:, None]
            weights = tl.exp2(exponents - new_peak[:, None])
            peak = new_peak
            lanes = tl.fma(lanes, rescale, folded(weights, LANES))
            if phase == CAREFUL:
                sums = add_visible(weights, visible, v_rows, sums * rescale)
            else:
                sums = multiply_add(weights.to(v_rows.dtype), v_rows, sums * rescale)

    if FIRST_PHASE != CAREFUL and spoiled is not None:
        mark(spoiled, program, has_row & not_finite(sums))
    total = row_sums(lanes, NPU)
    result = tl.where(is_finite(sums), sums * tl.div_rn(1.0, total)[:, None], not_a_number())
    at = offsets(sequence, out_sequence) + offsets(head, out_head) + offsets(token, out_token)
    store_rows(out, at, has_row, out_channel, tl.where(total[:, None] == 0, 0.0, result), V_SIZE)
    if lse is not None:
        lse += offsets(sequence, lse_sequence) + offsets(head, lse_head) + offsets(token, lse_token)
        tl.store(lse, tl.where(total == 0, -INFINITY, tl.fma(peak, LN_2, tl.log(total))), has_row)
