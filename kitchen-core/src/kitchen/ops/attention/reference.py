"""The formulas of attention. Every form comes down to `attention` and `attention_backward`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kitchen.ops.attention.checks import check_lengths
from kitchen.ops.precision import widen


def visible_keys(queries: int, kept: Tensor, causal: bool, window: int | None) -> Tensor:
    """Mark the keys that each query sees, given those that are no padding, as `(..., 1, Sk)`."""
    keys = kept.shape[-1]
    if not causal:
        return kept.expand(*kept.shape[:-2], queries, keys)
    last = torch.arange(queries, device=kept.device)[:, None] + (keys - queries)
    visible = kept & (torch.arange(keys, device=kept.device) <= last)
    if window is None:
        return visible
    return visible & (kept.cumsum(-1) > visible.sum(-1, keepdim=True) - window)


def _selected_product(weights: Tensor, visible: Tensor, values: Tensor) -> Tensor:
    """Return `weights @ values` over the visible terms. A weight of 0 would not hide a NaN."""
    result = weights.where(visible, 0) @ values.where(values.isfinite(), 0)
    for infinity in (math.inf, -math.inf):
        spreads = (values == infinity) | values.isnan()
        reached = visible.to(values.dtype) @ spreads.to(values.dtype) > 0
        result = result + torch.where(reached, infinity, 0.0)
    return result


def for_each_query_head(tensor: Tensor, q: Tensor) -> Tensor:
    return widen(tensor).repeat_interleave(q.shape[1] // max(tensor.shape[1], 1), dim=1)


def score_scale(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def masked(scores: Tensor, visible: Tensor, attn_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Apply a mask. Return the scores, with minus infinity where hidden, and which are visible."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        visible, scores = visible & ~attn_mask.isneginf(), scores + attn_mask.to(scores.dtype)
    return scores.where(visible, -math.inf), visible


def _scores(
    q: Tensor,
    k: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor | float]:
    """Return the scores, which of them are visible, and the slope of the soft cap."""
    scores = widen(q) @ for_each_query_head(k, q).mT * score_scale(q, scale)
    slope: Tensor | float = 1.0
    if softcap is not None:
        capped = torch.tanh(scores / softcap)
        scores, slope = softcap * capped, 1 - capped.square()
    kept = k.new_ones(1, k.shape[2], dtype=torch.bool)
    kept = kept if key_padding_mask is None else key_padding_mask
    visible = visible_keys(q.shape[2], kept[:, None, None], causal, window).expand(scores.shape)
    return *masked(scores, visible, attn_mask), slope


def weighted_values(
    scores: Tensor, visible: Tensor, values: Tensor, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Return `softmax(scores) @ values` and the LSE, from what `masked` gives."""
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = _selected_product(scores.softmax(-1), visible & ~empty, values)
    if not return_lse:
        return out, None
    # An infinite score makes every weight NaN, and the backward pass learns that from the LSE.
    lse = scores.logsumexp(-1)
    return out, lse.masked_fill(lse.isposinf(), math.nan).masked_fill(empty.squeeze(-1), -math.inf)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    scores, visible, _ = _scores(q, k, key_padding_mask, attn_mask, causal, scale, window, softcap)
    out, lse = weighted_values(scores, visible, for_each_query_head(v, q), return_lse)
    return out.to(out_dtype or q.dtype), lse


def attention_backward(
    grad: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    want_q: bool,
    want_k: bool,
    want_v: bool,
    want_scores: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    scores, visible, slope = _scores(
        q, k, key_padding_mask, attn_mask, causal, scale, window, softcap
    )
    upstream = grad.to(scores.dtype)
    delta = (upstream * out.to(scores.dtype)).sum(-1)
    used = (upstream != 0).any(-1)
    if grad_lse is not None:
        delta, used = delta - grad_lse, used | (grad_lse != 0)
    visible = visible & (used & ~lse.isneginf())[..., None]
    weights = (scores - lse[..., None]).exp()
    of_scores = weights * (upstream @ for_each_query_head(v, q).mT - delta[..., None])
    of_products = of_scores * slope * score_scale(q, scale)

    def for_each_key_head(weights: Tensor, values: Tensor) -> Tensor:
        sums = _selected_product(weights.mT, visible.mT, values)
        return sums.unflatten(1, (k.shape[1], q.shape[1] // max(k.shape[1], 1))).sum(2).to(k.dtype)

    keys = for_each_query_head(k, q)
    return (
        _selected_product(of_products, visible, keys).to(q.dtype) if want_q else None,
        for_each_key_head(of_products, widen(q)) if want_k else None,
        for_each_key_head(weights, upstream) if want_v else None,
        of_scores.where(visible, 0) if want_scores else None,
    )


# Packed sequences


def _sequences(cu_q_lens: Tensor, cu_kv_lens: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield the queries and the keys of each sequence, after an empty one that sets the shapes."""
    offsets = (itertools.pairwise([0, *cu.tolist()]) for cu in (cu_q_lens, cu_kv_lens))
    for queries, keys in zip(*offsets, strict=True):
        yield slice(*queries), slice(*keys)


def _as_batch(tokens: slice, *tensors: Tensor | None) -> list[Any]:
    return [None if t is None else t[tokens].transpose(0, 1)[None] for t in tensors]


def _packed(results: list[Any]) -> Any:
    columns = zip(*results, strict=True)
    return tuple(
        None if column[0] is None else torch.cat([t[0].transpose(0, 1) for t in column])
        for column in columns
    )


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q_lens: Tensor,
    cu_kv_lens: Tensor,
    max_q_len: int | None,
    max_kv_len: int | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    check_lengths(q, k, v, cu_q_lens, cu_kv_lens, max_q_len, max_kv_len)
    options = (None, None, causal, scale, window, softcap, out_dtype, return_lse)
    results = [
        attention(*_as_batch(queries, q), *_as_batch(keys, k, v), *options)  # type: ignore[call-arg]
        for queries, keys in _sequences(cu_q_lens, cu_kv_lens)
    ]
    return _packed(results)


def attention_varlen_backward(
    grad: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q_lens: Tensor,
    cu_kv_lens: Tensor,
    max_q_len: int | None,
    max_kv_len: int | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    want_q: bool,
    want_k: bool,
    want_v: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    options = (None, None, causal, scale, window, softcap, want_q, want_k, want_v, False)
    results = []
    for queries, keys in _sequences(cu_q_lens, cu_kv_lens):
        tensors = _as_batch(queries, grad, grad_lse, out, lse, q) + _as_batch(keys, k, v)
        results.append(attention_backward(*tensors, *options)[:3])  # type: ignore[call-arg]
    return _packed(results)


# A shared prefix


def _joined(q: Tensor, prefix: Tensor, own: Tensor | None) -> Tensor:
    shared = widen(prefix)[:, None].expand(-1, q.shape[1], -1, -1, -1)
    return (shared if own is None else torch.cat([shared, widen(own)], dim=3)).flatten(0, 1)


def prefix_shared_attention(
    q: Tensor,
    k_prefix: Tensor,
    v_prefix: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    tensors = (q.flatten(0, 1), _joined(q, k_prefix, k), _joined(q, v_prefix, v), None, None)
    out, lse = attention(*tensors, causal, scale, window, softcap, out_dtype, return_lse)
    return out.unflatten(0, q.shape[:2]), None if lse is None else lse.unflatten(0, q.shape[:2])


def prefix_shared_attention_backward(
    grad: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k_prefix: Tensor,
    v_prefix: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    want_q: bool,
    want_k_prefix: bool,
    want_v_prefix: bool,
    want_k: bool,
    want_v: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    tensors: list[Any] = [
        None if t is None else t.flatten(0, 1) for t in (grad, grad_lse, out, lse, q)
    ]
    tensors += [_joined(q, k_prefix, k), _joined(q, v_prefix, v), None, None]
    options = (causal, scale, window, softcap, True, True, True, False)
    flat: Any = attention_backward(*tensors, *options)[:3]  # type: ignore[call-arg]
    of_q, of_keys, of_values = (gradient.unflatten(0, q.shape[:2]) for gradient in flat)
    shared = k_prefix.shape[2]
    return (
        of_q if want_q else None,
        of_keys[:, :, :, :shared].sum(1).to(q.dtype) if want_k_prefix else None,
        of_values[:, :, :, :shared].sum(1).to(q.dtype) if want_v_prefix else None,
        of_keys[:, :, :, shared:].to(q.dtype) if want_k and k is not None else None,
        of_values[:, :, :, shared:].to(q.dtype) if want_v and v is not None else None,
    )
