"""With p = 2^(t - lse * log2(e)) and ds = p * (grad @ v.T - delta), where delta = sum(grad * out):

    of q:  (ds @ k) * scale      of k:  (ds.T @ q) * scale      of v:  p.T @ grad

p, ds and grad are rounded to the dtype of q, and each sum is one chain of the matrix unit. That of
a query goes through the blocks of numbered keys. That of a key goes through the responses and the
heads that share it, and for each through the blocks of the queries that take part. Those are
numbered too, so padding among the queries moves no edge. Nothing is added atomically.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import offsets, tile_at
from kitchen_uc.tiles.source.arithmetic import INFINITY, LOG2_E, LOWEST, multiply_add, row_sums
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
    recomputed,
    scaled,
    store_rows,
)


@triton.jit(do_not_specialize=["first_program", "heads", "tokens", "lse_sequence", "lse_head"])
def summarise_queries(
    first_program: tensor,
    grad: tensor, grad_sequence: tensor, grad_head: tensor, grad_token: tensor,
    grad_channel: tensor,
    out: tensor, out_sequence: tensor, out_head: tensor, out_token: tensor, out_channel: tensor,
    grad_lse: tensor, grad_lse_sequence: tensor, grad_lse_head: tensor, grad_lse_token: tensor,
    lse: tensor, lse_sequence: tensor, lse_head: tensor, lse_token: tensor,
    deltas: tensor, normalisers: tensor, active: tensor, heads: tensor, tokens: tensor,
    NPU: constexpr, ROWS: constexpr, V_SIZE: constexpr, V_WIDTH: constexpr,
) -> None:  # fmt: skip
    """Store delta, the LSE to base 2, and whether a query takes part, by (sequence, head, token).

    It does if it saw a key, and has an upstream gradient that is not zero.
    """
    program = first_program + tl.program_id(0)
    line = program // tl.cdiv(tokens, ROWS)
    sequence = line // heads
    head = line % heads
    token = program % tl.cdiv(tokens, ROWS) * ROWS + tl.arange(0, ROWS)
    has_row = token < tokens
    grad += offsets(sequence, grad_sequence) + offsets(head, grad_head)
    out += offsets(sequence, out_sequence) + offsets(head, out_head)
    lse += offsets(sequence, lse_sequence) + offsets(head, lse_head)
    upstream = load_rows(grad, offsets(token, grad_token), has_row, grad_channel, V_SIZE, V_WIDTH)
    upstream = upstream.to(tl.float32)
    result = load_rows(out, offsets(token, out_token), has_row, out_channel, V_SIZE, V_WIDTH)
    delta = row_sums(upstream * result.to(tl.float32), NPU)
    used = tl.max(tl.where(upstream != 0, 1, 0), 1) > 0
    if grad_lse is not None:
        grad_lse += offsets(sequence, grad_lse_sequence) + offsets(head, grad_lse_head)
        pull = tl.load(grad_lse + offsets(token, grad_lse_token), has_row)
        delta -= pull
        used |= pull != 0

    logarithm = tl.load(lse + offsets(token, lse_token), has_row)
    normaliser = logarithm * LOG2_E
    place = offsets(line, tokens) + token
    tl.store(deltas + place, delta, has_row)
    tl.store(normalisers + place, tl.where(normaliser < LOWEST, LOWEST, normaliser), has_row)
    tl.store(active + place, tl.where(used & (logarithm != -INFINITY), 1, 0), has_row)


@triton.jit(do_not_specialize=[*COUNTS, "tokens"])
def of_queries(
    first_program: tensor,
    q: tensor, q_sequence: tensor, q_head: tensor, q_token: tensor, q_channel: tensor,
    k: tensor, k_sequence: tensor, k_head: tensor, k_token: tensor, k_channel: tensor,
    v: tensor, v_sequence: tensor, v_head: tensor, v_token: tensor, v_channel: tensor,
    k2: tensor, k2_sequence: tensor, k2_head: tensor, k2_token: tensor, k2_channel: tensor,
    v2: tensor, v2_sequence: tensor, v2_head: tensor, v2_token: tensor, v2_channel: tensor,
    mask: tensor, mask_sequence: tensor, mask_head: tensor, mask_token: tensor, mask_key: tensor,
    grad: tensor, grad_sequence: tensor, grad_head: tensor, grad_token: tensor,
    grad_channel: tensor,
    dq: tensor, dq_sequence: tensor, dq_head: tensor, dq_token: tensor, dq_channel: tensor,
    of_scores: tensor, deltas: tensor, normalisers: tensor, active: tensor, tokens: tensor,
    spoiled: tensor, spans: tensor, key_counts: tensor, key_places: tensor,
    tiles: tensor, heads: tensor, group: tensor, responses: tensor,
    queries: tensor, keys: tensor, shared_keys: tensor, window: tensor,
    factor: tensor, cap: tensor, scale: tensor,
    CAUSAL: constexpr, FIRST_PHASE: constexpr, LAST_PHASE: constexpr, NPU: constexpr,
    MIXES: constexpr, PACK: constexpr, ROWS: constexpr, DEPTH: constexpr,
    K_SIZE: constexpr, K_WIDTH: constexpr, V_SIZE: constexpr, V_WIDTH: constexpr,
) -> None:  # fmt: skip
    """The gradient of q, and ds. For that, the only phase must be the careful one."""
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
    at = offsets(sequence, grad_sequence) + offsets(head, grad_head) + offsets(token, grad_token)
    upstream = load_rows(grad, at, has_row, grad_channel, V_SIZE, V_WIDTH).to(q_rows.dtype)
    place = offsets(sequence * heads + head, tokens) + token
    delta = tl.load(deltas + place, has_row, 0.0)[:, None]
    normaliser = tl.load(normalisers + place, has_row, 0.0)[:, None]
    live = tl.load(active + place, has_row, 0) != 0

    key_head = pack * PACK // group
    batch = sequence // responses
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
    UNMASKED: constexpr = NPU and key_places is not None

    sums = tl.zeros((ROWS, K_WIDTH), tl.float32)
    for phase in tl.static_range(FIRST_PHASE, LAST_PHASE + 1):
        low, high = blocks_of(
            phase, FIRST_PHASE, LAST_PHASE, first, common_first, common_last, last, DEPTH
        )
        for start in range(low, high, DEPTH):
            number = start + tl.arange(0, DEPTH)
            has_key = (number < last) | (phase == INTERIOR)
            key = number if key_places is None else tl.load(key_places + number, has_key, 0)
            k_rows = load_keys(
                k, k_token, k_channel, k2, k2_token, k2_channel,
                key, has_key, shared_keys, K_SIZE, K_WIDTH, UNMASKED, MIXES,
            )  # fmt: skip
            v_rows = load_keys(
                v, v_token, v_channel, v2, v2_token, v2_channel,
                key, has_key, shared_keys, V_SIZE, V_WIDTH, UNMASKED, MIXES,
            )  # fmt: skip
            exponents, slope = scaled(products(q_rows, k_rows), factor, cap)
            pulls = products(upstream, v_rows)
            if phase != INTERIOR:
                exponents, visible = hidden(
                    exponents, number, begin, end,
                    mask, mask_rows, has_row, offsets(key, mask_key), has_key, UNMASKED,
                )  # fmt: skip

            ds = recomputed(exponents, normaliser, mask) * (pulls - delta)
            if of_scores is not None:
                to = tile_at(of_scores, place * keys, key)
                inside = has_row[:, None] & has_key[None, :]
                tl.store(to, tl.where(visible & live[:, None], ds + 0.0, 0.0), inside)
            if phase == CAREFUL:
                sums = add_visible(ds * slope, visible, k_rows, sums)
            else:
                sums = multiply_add((ds * slope).to(k_rows.dtype), k_rows, sums)

    if FIRST_PHASE != CAREFUL and spoiled is not None:
        mark(spoiled, program, live & not_finite(sums))
    if dq is not None:
        at = offsets(sequence, dq_sequence) + offsets(head, dq_head) + offsets(token, dq_token)
        store_rows(dq, at, has_row, dq_channel, tl.where(live[:, None], sums * scale, 0.0), K_SIZE)


@triton.jit
def _queries_seeing(
    key: tensor, queries: tensor, keys: tensor,
    key_counts: tensor, key_places: tensor, window: tensor, CAUSAL: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """Return the range of queries that see a key. It ends where a later key pushes it out."""
    key = tl.minimum(key, keys)
    begin = key * 0
    end = begin + queries
    if CAUSAL:
        if key_counts is None:
            pusher = tl.minimum(key + window, keys)
        else:
            number = tl.minimum(tl.load(key_counts + key) + window, keys)
            pusher = tl.where(
                number < tl.load(key_counts + keys), tl.load(key_places + number), keys
            )
        begin = tl.maximum(key - keys + queries, 0)
        end = tl.maximum(pusher - keys + queries, 0)
    return begin, end


@triton.jit(do_not_specialize=[*COUNTS, "tokens", "sharers", "keys_before", "own_keys"])
def of_keys(
    first_program: tensor,
    q: tensor, q_sequence: tensor, q_head: tensor, q_token: tensor, q_channel: tensor,
    k: tensor, k_sequence: tensor, k_head: tensor, k_token: tensor, k_channel: tensor,
    v: tensor, v_sequence: tensor, v_head: tensor, v_token: tensor, v_channel: tensor,
    mask: tensor, mask_sequence: tensor, mask_head: tensor, mask_token: tensor, mask_key: tensor,
    grad: tensor, grad_sequence: tensor, grad_head: tensor, grad_token: tensor,
    grad_channel: tensor,
    dk: tensor, dk_sequence: tensor, dk_head: tensor, dk_token: tensor, dk_channel: tensor,
    dv: tensor, dv_sequence: tensor, dv_head: tensor, dv_token: tensor, dv_channel: tensor,
    deltas: tensor, normalisers: tensor, query_counts: tensor, query_places: tensor, tokens: tensor,
    spoiled: tensor, spans: tensor, key_counts: tensor, key_places: tensor,
    tiles: tensor, heads: tensor, group: tensor, sharers: tensor,
    queries: tensor, keys: tensor, keys_before: tensor, own_keys: tensor, window: tensor,
    factor: tensor, cap: tensor, scale: tensor,
    CAUSAL: constexpr, FIRST_PHASE: constexpr, LAST_PHASE: constexpr, NPU: constexpr,
    ROWS: constexpr, DEPTH: constexpr,
    K_SIZE: constexpr, K_WIDTH: constexpr, V_SIZE: constexpr, V_WIDTH: constexpr,
) -> None:  # fmt: skip
    """The gradients of k and v, which `sharers` responses read after `keys_before` other keys.

    Only the careful phase gathers queries. The others take them to lie side by side, as they do if
    those that take no part are at the ends. If there are gaps, they leave the work to it.
    """
    program = first_program + tl.program_id(0)
    if is_done(spoiled, program, FIRST_PHASE, ROWS):
        return
    batch, key_head, tile, first_query, queries, first_key, keys = locate(
        program, tiles, heads // group, spans, queries, keys, False
    )
    row = tile * ROWS + tl.arange(0, ROWS)
    key = keys_before + row
    token = first_key + row
    has_row = row < tl.minimum(own_keys, keys)
    k += offsets(batch, k_sequence) + offsets(key_head, k_head)
    v += offsets(batch, v_sequence) + offsets(key_head, v_head)
    k_rows = load_rows(k, offsets(token, k_token), has_row, k_channel, K_SIZE, K_WIDTH)
    v_rows = load_rows(v, offsets(token, v_token), has_row, v_channel, V_SIZE, V_WIDTH)
    top = keys_before + tile * ROWS
    bottom = keys_before + tl.minimum((tile + 1) * ROWS, tl.minimum(own_keys, keys)) - 1
    live = has_row
    has_work = top <= bottom
    if key_counts is not None:
        key_counts += offsets(batch, keys + 1)
        key_places += offsets(batch, keys + 1)
        live = tl.load(key_counts + key + 1, has_row, 0) > tl.load(key_counts + key, has_row, 0)
        has_work = tl.load(key_counts + bottom + 1) > tl.load(key_counts + top)
    bottom = tl.maximum(top, bottom)
    seen_from, seen_to = _queries_seeing(key, queries, keys, key_counts, key_places, window, CAUSAL)
    any_from, all_to = _queries_seeing(top, queries, keys, key_counts, key_places, window, CAUSAL)
    all_from, any_to = _queries_seeing(
        bottom, queries, keys, key_counts, key_places, window, CAUSAL
    )

    k_sums = tl.zeros((ROWS, K_WIDTH), tl.float32)
    v_sums = tl.zeros((ROWS, V_WIDTH), tl.float32)
    has_gaps = top < 0
    for sharer in range(tl.where(has_work, sharers * group, 0)):
        sequence = batch * sharers + sharer // group
        head = key_head * group + sharer % group
        line = sequence * heads + head
        own_q = q + offsets(sequence, q_sequence) + offsets(head, q_head)
        own_grad = grad + offsets(sequence, grad_sequence) + offsets(head, grad_head)
        mask_rows = offsets(sequence, mask_sequence) + offsets(head, mask_head)
        mask_rows += offsets(key, mask_key)
        counts = query_counts + offsets(line, tokens + 1) + first_query
        origin = tl.load(counts)
        places = query_places + offsets(line, tokens + 1) + origin
        begin = tl.load(counts + seen_from) - origin
        end = tl.load(counts + seen_to) - origin
        first = tl.load(counts + any_from) - origin
        last = tl.load(counts + any_to) - origin
        common_first = tl.load(counts + all_from) - origin
        common_last = tl.load(counts + all_to) - origin
        if FIRST_PHASE != CAREFUL:
            skipped = tl.load(places + first, first < last, 0) - first
            skipped_in_the_end = tl.load(places + last - 1, first < last, 0) - (last - 1)
            has_gaps |= (first < last) & (skipped_in_the_end > skipped)
            last = tl.where(has_gaps, 0, last)

        for phase in tl.static_range(FIRST_PHASE, LAST_PHASE + 1):
            low, high = blocks_of(
                phase, FIRST_PHASE, LAST_PHASE, first, common_first, common_last, last, DEPTH
            )
            for start in range(low, high, DEPTH):
                # The queries that a last block lacks are all zeros, and so need no mask.
                number = start + tl.arange(0, DEPTH)
                has_query = number < last
                if phase == CAREFUL:
                    query = tl.load(places + number, has_query, 0)
                else:
                    query = number + skipped
                q_rows = load_rows(
                    own_q, offsets(query, q_token), has_query, q_channel, K_SIZE, K_WIDTH, NPU
                )
                upstream = load_rows(
                    own_grad, offsets(query, grad_token), has_query, grad_channel,
                    V_SIZE, V_WIDTH, NPU,
                ).to(q_rows.dtype)  # fmt: skip
                place = offsets(line, tokens) + query
                normaliser = tl.load(normalisers + place, has_query | NPU, 0.0)[None, :]
                delta = tl.load(deltas + place, has_query | NPU, 0.0)[None, :]
                exponents, slope = scaled(products(k_rows, q_rows), factor, cap)
                pulls = products(v_rows, upstream)
                if phase != INTERIOR:
                    exponents, visible = hidden(
                        exponents, number, begin, end,
                        mask, mask_rows, has_row, offsets(query, mask_token), has_query, NPU,
                    )  # fmt: skip

                weights = recomputed(exponents, normaliser, mask)
                ds = weights * (pulls - delta) * slope
                if phase == CAREFUL:
                    v_sums = add_visible(weights, visible, upstream, v_sums)
                    k_sums = add_visible(ds, visible, q_rows, k_sums)
                else:
                    v_sums = multiply_add(weights.to(q_rows.dtype), upstream, v_sums)
                    k_sums = multiply_add(ds.to(q_rows.dtype), q_rows, k_sums)

    if FIRST_PHASE != CAREFUL:
        mark(spoiled, program, live & (has_gaps | not_finite(k_sums) | not_finite(v_sums)))
    if dk is not None:
        dk += offsets(batch, dk_sequence) + offsets(key_head, dk_head)
        result = tl.where(live[:, None], k_sums * scale, 0.0)
        store_rows(dk, offsets(token, dk_token), has_row, dk_channel, result, K_SIZE)
    if dv is not None:
        dv += offsets(batch, dv_sequence) + offsets(key_head, dv_head)
        v_result = tl.where(live[:, None], v_sums, 0.0)
        store_rows(dv, offsets(token, dv_token), has_row, dv_channel, v_result, V_SIZE)
