"""Attention over a cache that is only partly filled: a paged one, or one row for each sequence.

The lengths are data. The references never read them on the host, so they can be compiled.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.attention import checks, reference
from kitchen.ops.cache import check_pages
from kitchen.ops.checks import check_axes, check_float, check_index, check_shape

_SAMPLES = "kitchen.testing.samples.attention_cached:"
# Python goes through so many entries of a block table in the time of a few calls of PyTorch.
_SHORT_TABLE = 100

# References


def _visible(
    q: Tensor,
    k: Tensor,
    q_lengths: Tensor | int,
    kv_lengths: Tensor,
    causal: bool,
    window: int | None,
) -> Tensor:
    """Mark the keys that each query sees, where padding follows both in their sequences."""
    queries, keys = (torch.arange(tensor.shape[2], device=q.device) for tensor in (q, k))
    visible = keys < kv_lengths[:, None, None, None]
    if not causal:
        return visible
    age = (kv_lengths - q_lengths)[:, None, None, None] + queries[:, None] - keys
    visible = visible & (age >= 0)
    return visible if window is None else visible & (age < window)


def _decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    lengths = kv_lengths.long()
    valid = ((lengths >= 0) & (lengths <= k.shape[2])).all()
    torch._assert_async(valid, "decode_attention: a length is out of range")
    mask = _visible(q, k, q.shape[2], lengths, causal, window)
    return reference.attention(
        q, k, v, None, mask, False, scale, None, softcap, out_dtype, return_lse
    )


def _used_blocks(block_table: Tensor, kv_lengths: Tensor, block_size: int) -> Tensor:
    starts = torch.arange(block_table.shape[1], device=block_table.device) * block_size
    return starts < kv_lengths[:, None]


def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    cu_q_lens: Tensor | None,
    max_q_len: int | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    (blocks, block_size), tokens = k_cache.shape[:2], q.shape[0]
    table, lengths = block_table[:, : None if blocks else 0].long(), kv_lengths.long()
    table = table.where(_used_blocks(table, lengths, block_size), 0)
    if cu_q_lens is None:
        offsets, longest = torch.arange(tokens + 1, device=q.device), 1
    else:
        offsets, longest = cu_q_lens.long(), tokens if max_q_len is None else min(max_q_len, tokens)
    q_lengths = offsets.diff()
    valid = (offsets[0] == 0) & (offsets[-1] == tokens)
    valid &= ((q_lengths >= 0) & (q_lengths <= longest)).all()
    valid &= ((lengths >= 0) & (lengths <= table.shape[1] * block_size)).all()
    valid &= ((table >= 0) & (table < blocks)).all()
    torch._assert_async(valid, "paged_attention: a block, a length or an offset is out of range")

    # Each sequence is padded on the right: to the longest in q, and to the whole table in k.
    rows = (offsets[:-1, None] + torch.arange(longest, device=q.device)).clamp(max=tokens - 1)
    padded = q[rows].transpose(1, 2)
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    mask = _visible(padded, k, q_lengths, lengths, causal, window)
    out, lse = reference.attention(
        padded, k, v, None, mask, False, scale, None, softcap, out_dtype, return_lse
    )
    numbers = torch.arange(tokens, device=q.device)
    sequences = (numbers[:, None] >= offsets[1:-1]).sum(1)
    places = sequences, slice(None), numbers - offsets[sequences]
    return out[places], None if lse is None else lse[places]


# Checks


def _check_kv_lengths(kv_lengths: TensorMeta, sequences: int) -> None:
    check_index("kv_lengths", kv_lengths)
    check_shape("kv_lengths", kv_lengths, (sequences,), "one for each sequence")


def _check_decode_attention(
    q: TensorMeta, k: TensorMeta, v: TensorMeta, kv_lengths: TensorMeta, *options: Any
) -> checks.Results:
    results = checks.attention(q, k, v, None, None, *options)
    _check_kv_lengths(kv_lengths, q.shape[0])
    return results


def _check_paged_attention(
    q: TensorMeta,
    k_cache: TensorMeta,
    v_cache: TensorMeta,
    block_table: TensorMeta,
    kv_lengths: TensorMeta,
    cu_q_lens: TensorMeta | None,
    max_q_len: int | None,
    *options: Any,
) -> checks.Results:
    check_float("q", q)
    check_axes("q", q, "tokens", "heads", "head size")
    check_pages(k_cache)
    checks.check_keys(q, q.shape[1], ("k_cache", "v_cache"), k_cache, v_cache, axis=2)
    check_index("block_table", block_table)
    check_axes("block_table", block_table, "sequences", "blocks")
    sequences = block_table.shape[0]
    _check_kv_lengths(kv_lengths, sequences)
    if cu_q_lens is None:
        reason = "with one query for each row of `block_table`, since `cu_q_lens` is None"
        check_shape("q", q, (sequences, *q.shape[1:]), reason)
    else:
        check_index("cu_q_lens", cu_q_lens)
        check_shape("cu_q_lens", cu_q_lens, (sequences + 1,), "one more than the sequences")
    checks.check_bound("max_q_len", max_q_len)
    return checks.check_options(q, v_cache, *options)


def _lengths_within(kv_lengths: Tensor, most: int, reason: str) -> list[int]:
    lengths = kv_lengths.tolist()
    for sequence, length in enumerate(lengths):
        if not 0 <= length <= most:
            raise ValueError(
                f"`kv_lengths` is {length} at [{sequence}], but must be from 0 to {most}, {reason}"
            )
    return lengths


def _check_decode_values(
    q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, *options: Any
) -> None:
    _lengths_within(kv_lengths, k.shape[2], "the keys that `k` has room for")


def _all_below(table: Tensor, blocks: int) -> bool:
    least, most = table.aminmax()
    return least.item() >= 0 and most.item() < blocks


def _check_paged_values(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    cu_q_lens: Tensor | None,
    max_q_len: int | None,
    *options: Any,
) -> None:
    blocks, block_size, _, _ = k_cache.shape
    sequences, width = block_table.shape
    lengths = _lengths_within(
        kv_lengths, width * block_size, "the keys that a row of `block_table` has room for"
    )
    if cu_q_lens is not None:
        checks.check_packing("q", "q", q, cu_q_lens, max_q_len)

    table = block_table
    if sequences * width > _SHORT_TABLE and (needed := -(-max(lengths) // block_size)) < width:
        table, width = table[:, :needed], needed
    if sequences * width > _SHORT_TABLE and (
        _all_below(table, blocks)
        or _all_below(table * _used_blocks(table, kv_lengths, block_size), blocks)
    ):
        return
    for sequence, row in enumerate(table.tolist()):
        used = row[: -(-lengths[sequence] // block_size)]
        if used and (min(used) < 0 or max(used) >= blocks):
            column = next(index for index, block in enumerate(used) if not 0 <= block < blocks)
            raise IndexError(
                f"`block_table` is {used[column]} at [{sequence}, {column}], but must be at least"
                f" 0 and below {blocks}, the blocks of the cache"
            )


paged_attention_op = Op(
    "paged_attention",
    family="attention",
    reference=_paged_attention,
    check=_check_paged_attention,
    check_values=_check_paged_values,
    samples=_SAMPLES + "paged_attention",
)
decode_attention_op = Op(
    "decode_attention",
    family="attention",
    reference=_decode_attention,
    check=_check_decode_attention,
    check_values=_check_decode_values,
    samples=_SAMPLES + "decode_attention",
)


@paged_attention_op.function
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_q_lens: Tensor | None = None,
    max_q_len: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Return `attention` of packed queries over a paged cache. It has no backward pass.

    Args:
        q: `(T, Hq, D)`. The LSE is `(T, Hq)`.
        k_cache, v_cache: `(blocks, block_size, Hkv, D)`, with any strides.
        block_table: `(B, W)`. Key j of sequence b is in block `block_table[b, j // block_size]`.
            Entries past a sequence's length may hold anything, as may the slots that none uses.
        kv_lengths: `(B,)`, the keys of each sequence, with those of its queries.
        cu_q_lens: `(B + 1,)`, where each sequence's queries start. Without it each has one.
        max_q_len: A bound on the queries of a sequence, which lets a device launch less work.
    """
    options = (causal, scale, window, softcap, out_dtype, return_lse)
    results = paged_attention_op.call(
        q, k_cache, v_cache, block_table, kv_lengths, cu_q_lens, max_q_len, *options
    )
    return results if return_lse else results[0]


@decode_attention_op.function
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Return `attention` over the first `kv_lengths[b]` keys of each sequence.

    The shapes are those of `attention`, and the other keys may hold anything. With `causal`, query
    i sees key j when `j <= i + kv_lengths[b] - Sq`. It has no backward pass.
    """
    results = decode_attention_op.call(
        q, k, v, kv_lengths, causal, scale, window, softcap, out_dtype, return_lse
    )
    return results if return_lse else results[0]
