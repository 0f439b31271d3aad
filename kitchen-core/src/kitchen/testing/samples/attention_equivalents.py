"""The other ways to a result of attention, for which an invariant kernel gives the same bits.

They cut with `split`, whose backward pass adds nothing, and so keeps the sign of a zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import kitchen
from kitchen.testing.oracle import listed
from kitchen.testing.sample import Equivalent
from kitchen.testing.samples.attention_accuracy import slots_of

_Results = list[Tensor]
# Padding on the left moves every edge of a block of 64, and the rest moves some.
_LEFT, _MIDDLE, _RIGHT = 65, 3, 2


def _results(results: Any) -> _Results:
    return [result for result in listed(results) if result is not None]


def _joined(parts: Sequence[Any], axis: int) -> _Results:
    return [torch.cat(column, axis) for column in zip(*map(_results, parts), strict=True)]


# attention


def _in_chunks(size: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _Results:
    """Prefill a few queries at a time, each chunk against the keys so far."""
    kept = options.pop("key_padding_mask", None)
    seen, parts = k.shape[2] - q.shape[2], []
    for chunk in q.split(size, 2):
        seen += chunk.shape[2]
        keys = slice(max(seen, 0))
        padding = None if kept is None else kept[:, keys]
        cached = k[:, :, keys], v[:, :, keys]
        parts.append(kitchen.attention(chunk, *cached, key_padding_mask=padding, **options))
    return _joined(parts, 2)


def _with_padding(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _Results:
    """Insert tokens that hold NaN: on the left, in the middle and on the right."""
    kept = options.pop("key_padding_mask", None)
    kept = k.new_ones(k.shape[0], k.shape[2], dtype=torch.bool) if kept is None else kept
    last = min(q.shape[2], k.shape[2]) // 2

    def padded(tensor: Tensor, value: float = math.nan) -> Tensor:
        def padding(count: int) -> Tensor:
            return tensor.new_full((*tensor.shape[:2], count, *tensor.shape[3:]), value)

        early, late = tensor.split([tensor.shape[2] - last, last], 2)
        return torch.cat([padding(_LEFT), early, padding(_MIDDLE), late, padding(_RIGHT)], 2)

    kept = padded(kept[:, None], False)[:, 0]
    results = kitchen.attention(padded(q), padded(k), padded(v), key_padding_mask=kept, **options)
    sizes = [_LEFT, q.shape[2] - last, _MIDDLE, last, _RIGHT]
    return [torch.cat(result.split(sizes, 2)[1::2], 2) for result in _results(results)]


def _head_by_head(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _Results:
    """Shard the heads, as tensor parallelism does."""
    shards = zip(*(tensor.chunk(k.shape[1], 1) for tensor in (q, k, v)), strict=True)
    return _joined([kitchen.attention(*shard, **options) for shard in shards], 1)


def _as_varlen(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _Results:
    packed = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v)]
    offsets = [torch.arange(len(q) + 1, device=q.device) * tensor.shape[2] for tensor in (q, k)]
    results = kitchen.attention_varlen(*packed + offsets, **options)
    return [result.unflatten(0, (len(q), -1)).transpose(1, 2) for result in _results(results)]


def _as_prefix(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> _Results:
    sizes = [k.shape[2] // 3, k.shape[2] - k.shape[2] // 3]
    (k_prefix, k), (v_prefix, v) = k.split(sizes, 2), v.split(sizes, 2)
    results = kitchen.prefix_shared_attention(
        q.unsqueeze(1), k_prefix, v_prefix, k.unsqueeze(1), v.unsqueeze(1), **options
    )
    return [result.squeeze(1) for result in _results(results)]


def of_attention(arguments: dict[str, Any]) -> list[Equivalent]:
    """Return those that apply to a call of `attention`."""
    if "attn_mask" in arguments:
        return []
    found = [Equivalent("with_padding", _with_padding), Equivalent("head_by_head", _head_by_head)]
    if arguments.get("causal"):
        # The gradient of a key is a sum over the chunks.
        found.append(Equivalent("in_chunks", functools.partial(_in_chunks, 7), ("q",)))
        found.append(Equivalent("token_by_token", functools.partial(_in_chunks, 1), ()))
    if "key_padding_mask" not in arguments:
        found += [Equivalent("as_varlen", _as_varlen), Equivalent("as_prefix", _as_prefix)]
    return found


# attention_varlen


def _each_sequence(
    packed: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q_lens: Tensor,
    cu_kv_lens: Tensor,
    **options: Any,
) -> _Results:
    options = {name: value for name, value in options.items() if not name.startswith("max_")}
    queries, keys = cu_q_lens.diff().tolist(), cu_kv_lens.diff().tolist()
    parts = []
    for own in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        if packed:
            cu_q_lens, cu_kv_lens = (cu_q_lens.new_tensor([0, len(t)]) for t in own[:2])
            parts.append(kitchen.attention_varlen(*own, cu_q_lens, cu_kv_lens, **options))
        else:
            results = kitchen.attention(*(t.transpose(0, 1).unsqueeze(0) for t in own), **options)
            parts.append([result.squeeze(0).transpose(0, 1) for result in _results(results)])
    return _joined(parts, 0)


OF_VARLEN = [
    Equivalent("each_alone", functools.partial(_each_sequence, True)),
    Equivalent("as_attention", functools.partial(_each_sequence, False)),
]


# prefix_shared_attention


def _on_joined_keys(q: Tensor, k_prefix: Tensor, v_prefix: Tensor, **options: Any) -> _Results:
    def joined(prefix: Tensor, own: Tensor | None) -> Tensor:
        copies = prefix[:, None].expand(-1, q.shape[1], -1, -1, -1)
        return (copies if own is None else torch.cat([copies, own], 3)).flatten(0, 1)

    k, v = joined(k_prefix, options.pop("k", None)), joined(v_prefix, options.pop("v", None))
    results = kitchen.attention(q.flatten(0, 1), k, v, **options)
    return [result.unflatten(0, q.shape[:2]) for result in _results(results)]


OF_PREFIX = [Equivalent("as_attention", _on_joined_keys, ("q", "k", "v"))]


# paged_attention and decode_attention


def _on_gathered_keys(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    cu_q_lens: Tensor | None = None,
    **options: Any,
) -> _Results:
    table, lengths = block_table.cpu(), kv_lengths.cpu()
    slots = slots_of(table, lengths, k_cache.shape[1])
    k, v = (cache.cpu().flatten(0, 1)[slots].to(q.device) for cache in (k_cache, v_cache))
    cu_q_lens = torch.arange(len(q) + 1) if cu_q_lens is None else cu_q_lens
    cu_kv_lens = torch.tensor([0, *lengths.cumsum(0).tolist()])
    return _each_sequence(False, q, k, v, cu_q_lens, cu_kv_lens, **options)


def _on_cut_keys(q: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, **options: Any) -> _Results:
    sequences = zip(q.split(1), k.split(1), v.split(1), kv_lengths.tolist(), strict=True)
    parts = [
        kitchen.attention(q, k[:, :, :length], v[:, :, :length], **options)
        for q, k, v, length in sequences
    ]
    return _joined(parts, 0)


OF_PAGED = [Equivalent("as_attention", _on_gathered_keys)]
OF_DECODE = [Equivalent("as_attention", _on_cut_keys)]
