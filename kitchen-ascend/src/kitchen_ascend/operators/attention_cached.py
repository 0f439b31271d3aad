"""Attention over a cache, through npu_fused_infer_attention_score.

It takes the lengths as Python lists, so each call waits once for the device. The same copy brings
the offsets and the block table, which the operator does not check, and the spec checks them all.

The operator is two kernels with limits of their own. One takes a step of decoding: a single query
for each sequence, and no mask. The other takes the rest.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Op, Predicate, TensorMeta, dtypes, ops
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.attention import BAND, CAUSAL, in_layout, score_scale, triangle
from kitchen_ascend.operators.cache import WHOLE_HEADS, heads_of, lies_in_order, rows_of
from kitchen_ascend.operators.quant import HALVES
from kitchen_ascend.operators.routes import direct, staged

_LONGEST_STEP = 1 << 18
_MOST_KEYS = 20 << 20
# These hold for packed queries. A step takes other sizes of block too.
_MOST_SEQUENCES, _BLOCK_SIZE = 4096, 128
_WIDEST_TOKEN = 65535
_ROW_MAJOR, _SWAPPED = (0, 1, 2, 3), (0, 2, 1, 3)

_Results = tuple[Tensor, Tensor | None]


class _Options(NamedTuple):
    causal: bool
    scale: float
    window: int | None
    return_lse: bool

    def masking(self, longest: int, device: torch.device) -> dict[str, Any]:
        if not self.causal:
            return {}
        mask = {"atten_mask": triangle(device)}
        if self.window is None or self.window >= longest:
            return {**mask, "sparse_mode": CAUSAL}
        return {**mask, "sparse_mode": BAND, "pre_tokens": self.window - 1, "next_tokens": 0}


def _check_data(op: Op, *arguments: Any) -> None:
    """Raise what a call on the CPU would. The index tensors must be on the host."""
    assert op.check_values is not None
    op.check_values(*arguments)


def _is_step(one_query: bool, window: int | None, room: int) -> bool:
    return one_query and room <= _LONGEST_STEP and (window is None or window >= room)


def _attend(
    tensors: Sequence[Tensor], heads: tuple[int, int], options: _Options, **keywords: Any
) -> _Results:
    out, lse = vendor.CACHED_ATTENTION(
        *tensors,
        num_heads=heads[0],
        num_key_value_heads=heads[1],
        scale=options.scale,
        softmax_lse_flag=options.return_lse,
        **keywords,
    )
    return out, lse[..., 0] if options.return_lse else None


def _of_no_keys(q: Tensor, return_lse: bool) -> _Results:
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32) if return_lse else None
    return q.new_zeros(q.shape), lse


def _common_order(k: TensorMeta, v: TensorMeta) -> tuple[int, ...] | None:
    """Return the order in which both lie, if it is one of the two that the operator takes."""
    orders = (_ROW_MAJOR, _SWAPPED)
    return next((o for o in orders if lies_in_order(k, *o) and lies_in_order(v, *o)), None)


# decode_attention


def decode_attention(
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
) -> _Results:
    on_host = kv_lengths.cpu()
    _check_data(ops.decode_attention, q, k, v, on_host)
    lengths, queries = on_host.tolist(), q.shape[2]
    if not (longest := max(lengths)):
        return _of_no_keys(q, return_lse)
    order = _common_order(TensorMeta.of(k), TensorMeta.of(v))
    if order is None:
        k, v = k[:, :, :longest], v[:, :, :longest]
    layout = "BSND" if order == _SWAPPED else "BNSD"
    options, masking = _Options(causal, score_scale(q, scale), window, return_lse), {}
    if not _is_step(queries == 1, window, k.shape[2]):
        masking = options.masking(longest, q.device)
        q = q.expand(-1, -1, max(queries, 2), -1)  # A single query would be taken for a step.
    out, lse = _attend(
        [tensor.contiguous() for tensor in in_layout(layout, q, k, v)],
        (q.shape[1], k.shape[1]),
        options,
        input_layout=layout,
        actual_seq_lengths_kv=lengths,
        **masking,
    )
    out = in_layout(layout, out)[0][:, :, -queries:]
    lse = None if lse is None else lse[:, :, -queries:]
    if min(lengths) < (queries if causal else 1):  # The operator gives such rows an LSE of +inf.
        needed = torch.arange(queries, 0, -1, device=kv_lengths.device) if causal else 1
        blind = (kv_lengths[:, None, None] < needed).to(q.device)
        out.masked_fill_(blind[..., None], 0)
        if lse is not None:
            lse.masked_fill_(blind, -math.inf)
    return out, lse


# paged_attention


class _Batch(NamedTuple):
    """Sequences, on the host. Each has queries, and each of those sees a key."""

    table: Tensor
    lengths: list[int]
    counts: list[int]

    def blocks(self, block_size: int) -> list[int]:
        return [-(-length // block_size) for length in self.lengths]

    def runs(self, cache: Tensor) -> Iterator[_Batch]:
        """The operator refuses to read more blocks than the cache has, even if some are shared."""
        edges, total = [0], 0
        for index, blocks in enumerate(self.blocks(cache.shape[1])):
            if total and (total + blocks > len(cache) or index - edges[-1] == _MOST_SEQUENCES):
                edges.append(index)
                total = 0
            total += blocks
        for start, end in itertools.pairwise([*edges, len(self.lengths)]):
            yield _Batch(self.table[start:end], self.lengths[start:end], self.counts[start:end])


def _to_host(*tensors: Tensor) -> list[Tensor]:
    parts = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = parts.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _ragged(counts: Sequence[int]) -> Tensor:
    """Mark the first `counts[i]` entries of row i."""
    return torch.arange(max(counts), device="cpu") < torch.tensor(counts, device="cpu")[:, None]


def _repaged(batch: _Batch, k_cache: Tensor, v_cache: Tensor) -> tuple[_Batch, Tensor, Tensor]:
    """Copy the keys and values that are used into a cache that the operator takes."""
    used, block_size = _ragged(batch.blocks(_BLOCK_SIZE)), k_cache.shape[1]
    sequences, pages = used.nonzero().T[..., None]
    last = torch.tensor(batch.lengths, device="cpu")[sequences] - 1
    keys = last.minimum(pages * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE, device="cpu"))
    places = torch.stack([batch.table[sequences, keys // block_size].long(), keys % block_size])
    rows = rows_of(k_cache, *places.to(k_cache.device))
    k, v = (
        heads_of(cache).index_select(0, rows.flatten()).unflatten(0, rows.shape)
        for cache in (k_cache, v_cache)
    )
    return batch._replace(table=used.flatten().cumsum(0).view(used.shape) - 1), k, v


def _attend_to_pages(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: _Batch, options: _Options, step: bool
) -> _Results:
    _, block_size, heads, _ = k_cache.shape
    used = _ragged(batch.blocks(block_size))
    table = (batch.table[:, : used.shape[1]] * used).int().contiguous().to(q.device)
    token_major = k_cache.is_contiguous() and v_cache.is_contiguous()
    k, v = (c.flatten(2) if token_major else c.transpose(1, 2) for c in (k_cache, v_cache))
    keywords: dict[str, Any] = {"input_layout": "BNSD" if step else "TND"}
    if not step:
        keywords["actual_seq_lengths"] = list(itertools.accumulate(batch.counts))
        keywords |= options.masking(max(batch.lengths), q.device)
    out, lse = _attend(
        [(q[:, :, None] if step else q).contiguous(), k, v],
        (q.shape[1], heads),
        options,
        actual_seq_lengths_kv=batch.lengths,
        block_table=table,
        block_size=block_size,
        **keywords,
    )
    return out.view(q.shape), None if lse is None else lse.view(q.shape[:2])


def _attend_in_runs(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: _Batch,
    options: _Options,
    step: bool,
    repage: bool,
) -> _Results:
    runs, results = list(batch.runs(k_cache)), []
    for run, queries in zip(runs, q.split([sum(run.counts) for run in runs]), strict=True):
        k, v = k_cache, v_cache
        if repage or sum(run.blocks(k.shape[1])) > len(k):  # One sequence may repeat its blocks.
            run, k, v = _repaged(run, k, v)
        results.append(_attend_to_pages(queries, k, v, run, options, step))
    if len(results) == 1:
        return results[0]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses) if options.return_lse else None


def paged_attention(
    repage: bool,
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
) -> _Results:
    indices = [tensor for tensor in (block_table, kv_lengths, cu_q_lens) if tensor is not None]
    table, on_host, offsets, *_ = *_to_host(*indices), None
    _check_data(ops.paged_attention, q, k_cache, v_cache, table, on_host, offsets, max_q_len)
    lengths = on_host.tolist()
    counts = [1] * len(lengths) if offsets is None else offsets.diff().tolist()
    options = _Options(causal, score_scale(q, scale), window, return_lse)
    step = _is_step(offsets is None or max_q_len == 1, window, table.shape[1] * k_cache.shape[1])
    attend = functools.partial(_attend_in_runs, options=options, step=step, repage=repage)

    # The operator takes no query that sees no key. Those come first in their sequence.
    seeing = [min(n, m) if causal or not m else n for n, m in zip(counts, lengths, strict=True)]
    if seeing == counts and all(counts):
        return attend(q, k_cache, v_cache, _Batch(table, lengths, counts))
    out, lse = _of_no_keys(q, return_lse)
    if kept := [index for index, count in enumerate(seeing) if count]:
        ends = list(itertools.accumulate(counts))
        numbers = [row for i in kept for row in range(ends[i] - seeing[i], ends[i])]
        rows = torch.tensor(numbers, device="cpu").to(q.device)
        batch = _Batch(table[kept], [lengths[i] for i in kept], [seeing[i] for i in kept])
        parts = attend(q.index_select(0, rows), k_cache, v_cache, batch)
        for whole, part in zip((out, lse), parts, strict=True):
            if whole is not None and part is not None:
                whole[rows] = part
    return out, lse


# Limits

_NAME = vendor.CACHED_ATTENTION.name


def _decline_ranges(*ranges: tuple[str, int, int]) -> str | None:
    for what, size, most in ranges:
        if not 1 <= size <= most:
            return f"{_NAME} takes {what} from 1 to {most}, not {size}"
    return None


def _decline_heads(call: Call) -> str | None:
    q, k, v = (call[name] for name in call.op.signature.names[:3])
    if call["softcap"] is not None:
        return f"{_NAME} has no softcap"
    if call["out_dtype"] not in (None, q.dtype):
        return f"{_NAME} gives its result in the dtype of q"
    if (width := k.shape[3]) != v.shape[3]:
        return f"{_NAME} takes one head size for k and v, not {width} and {v.shape[3]}"
    if width % 16:
        return f"{_NAME} takes a multiple of 16 for the head size, not {width}"
    heads = k.shape[2 if q.ndim == 3 else 1]
    return _decline_ranges(
        ("a head size", width, 512),
        ("a number of heads", q.shape[1], 256),
        ("a number of query heads for each KV head", q.shape[1] // max(heads, 1), 64),
    )


def _decline_lengths(call: Call) -> str | None:
    (batch, _, queries, _), room = call["q"].shape, call["k"].shape[2]
    return _decline_ranges(
        ("a batch", batch, 1 << 16),
        ("a number of queries", queries, _MOST_KEYS),
        ("a number of keys", room, _MOST_KEYS),
    )


def _decline_gaps(call: Call) -> str | None:
    return None if _common_order(call["k"], call["v"]) else f"{_NAME} takes dense k and v only"


def _room(call: Call) -> int:
    return call["block_table"].shape[1] * call["k_cache"].shape[1]


def _takes_a_step(call: Call) -> bool:
    one_query = call["cu_q_lens"] is None or call["max_q_len"] == 1
    return _is_step(one_query, call["window"], _room(call))


def _decline_sequences(call: Call) -> str | None:
    (_, heads, width), kv_heads = call["q"].shape, call["k_cache"].shape[2]
    if not _takes_a_step(call):
        if width > 256 or width == 192:
            return f"beyond a step, {_NAME} takes a head size up to 256 but 192, not {width}"
        if call["q"].dtype == torch.float16 and (heads == kv_heads or call["window"]):
            return f"beyond a step, {_NAME} takes fp16 only with grouped heads and no window"
    return _decline_ranges(
        ("a number of keys", _room(call), _MOST_KEYS),
        ("a size of all KV heads together", kv_heads * width, _WIDEST_TOKEN),
    )


def _decline_pages(call: Call) -> str | None:
    order, block_size = _common_order(call["k_cache"], call["v_cache"]), call["k_cache"].shape[1]
    if not _takes_a_step(call):
        if block_size == _BLOCK_SIZE and order == _ROW_MAJOR:
            return None
        return f"beyond a step, {_NAME} takes row-major blocks of {_BLOCK_SIZE} tokens"
    if block_size % 16 or block_size > 512:
        return f"{_NAME} takes a multiple of 16 up to 512 for the block size, not {block_size}"
    return None if order else f"{_NAME} takes dense caches only, token-major or head-major"


def kernels() -> list[Kernel]:
    heads = "at most 256 heads, of one size that is a multiple of 16; no softcap or out_dtype"
    limits = dtypes("q", among=HALVES) & Predicate(heads, _decline_heads)
    limits &= vendor.has(vendor.CACHED_ATTENTION)
    decode = limits & Predicate("at most 2^16 sequences", _decline_lengths)
    paged = limits & Predicate("beyond a step, a head size of at most 256", _decline_sequences)
    dense = Predicate("k, v: dense, in BNSD or BSND", _decline_gaps)
    pages = Predicate("dense blocks of 128, or for a step a multiple of 16", _decline_pages)
    as_they_lie, repaging = (functools.partial(paged_attention, copy) for copy in (False, True))
    return [
        direct(ops.decode_attention, decode_attention, decode & dense),
        staged(ops.decode_attention, decode_attention, decode),
        direct(ops.paged_attention, as_they_lie, paged & pages),
        staged(ops.paged_attention, repaging, paged & WHOLE_HEADS),
    ]
