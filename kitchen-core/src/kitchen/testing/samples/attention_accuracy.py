"""The error bounds of attention, and what its masks hide. All forms share them."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from kitchen.ops.attention.reference import visible_keys
from kitchen.testing.accuracy import Accuracy, Arguments, Marks, Terms, finite, rounding, scattered


def slots_of(block_table: Tensor, kv_lengths: Tensor, block_size: int) -> Tensor:
    """Return the slot of each key in a paged cache, one sequence after another."""
    positions = torch.arange(block_table.shape[1] * block_size, device=block_table.device)
    slots = block_table.long()[:, positions // block_size] * block_size + positions % block_size
    return slots[positions < kv_lengths[:, None]]


class _Padded:
    """A call of `attention`, with keys and values repeated for each head of the queries.

    The other forms are brought into this one. `kept` marks the pairs of a query and a key of its
    sequence that is no padding, `allowed` those that `causal` and `window` leave of them, and
    `visible` those that `attn_mask` leaves too.
    """

    def __init__(self, given: Arguments) -> None:
        self.given = given
        self.q = self.padded(given.q)
        k, v = self.keys("k"), self.keys("v")
        self._heads = (k.shape[1], self.q.shape[1] // max(k.shape[1], 1))
        self.k, self.v = (t.repeat_interleave(self._heads[1], dim=1) for t in (k, v))
        shape = (*self.q.shape[:3], k.shape[2])
        self.kept, self.allowed = (pairs.expand(shape) for pairs in self.pairs())
        mask = getattr(given, "attn_mask", None)
        self.added = mask if mask is not None and mask.is_floating_point() else torch.zeros(())
        self.visible = self.allowed & ~self.added.isneginf()
        if mask is not None and mask.dtype == torch.bool:
            self.visible = self.visible & mask
        self.grad, grad_lse = (None if g is None else self.padded(g) for g in given.upstream)
        self.grad_lse = self.q.new_zeros(shape[:3]) if grad_lse is None else grad_lse

    def padded(self, of_queries: Tensor) -> Tensor:
        return of_queries

    def for_queries(self, padded: Tensor) -> Tensor:
        return padded

    def keys(self, name: str) -> Tensor:
        return getattr(self.given, name)

    def pairs(self) -> tuple[Tensor, Tensor]:
        kept = getattr(self.given, "key_padding_mask", None)
        kept = torch.ones(1, self.k.shape[2], dtype=torch.bool) if kept is None else kept
        kept = kept[:, None, None]
        return kept, visible_keys(self.q.shape[2], kept, self.given.causal, self.given.window)

    def for_keys(self, name: str, repeated: Tensor) -> dict[str, Tensor]:
        """Add up what belongs to each key, over the heads that share it."""
        return {name: repeated.unflatten(1, self._heads).sum(2)}


class _Packed(_Padded):
    """The sequences of `attention_varlen` are one, in which each hides the others."""

    def padded(self, of_queries: Tensor) -> Tensor:
        return of_queries.transpose(0, 1)[None]

    def for_queries(self, padded: Tensor) -> Tensor:
        return padded[0].transpose(0, 1)

    def keys(self, name: str) -> Tensor:
        return self.padded(super().keys(name))

    def offsets(self) -> tuple[list[int], list[int]]:
        return self.given.cu_q_lens.tolist(), self.given.cu_kv_lens.tolist()

    def pairs(self) -> tuple[Tensor, Tensor]:
        given = self.given
        kept, allowed = torch.zeros(2, len(given.q), self.k.shape[2], dtype=torch.bool)
        spans = map(itertools.pairwise, self.offsets())
        for queries, keys in zip(*spans, strict=True):
            block = slice(*queries), slice(*keys)
            kept[block] = True
            own = torch.ones(1, keys[1] - keys[0], dtype=torch.bool)
            allowed[block] = visible_keys(queries[1] - queries[0], own, given.causal, given.window)
        return kept, allowed

    def for_keys(self, name: str, repeated: Tensor) -> dict[str, Tensor]:
        return {name: self.for_queries(super().for_keys(name, repeated)[name])}


class _Paged(_Packed):
    """The keys of `paged_attention` are gathered from their slots, and packed."""

    def __init__(self, given: Arguments) -> None:
        self._slots = slots_of(given.block_table, given.kv_lengths, given.k_cache.shape[1])
        super().__init__(given)

    def keys(self, name: str) -> Tensor:
        return self.padded(getattr(self.given, f"{name}_cache").flatten(0, 1)[self._slots])

    def offsets(self) -> tuple[list[int], list[int]]:
        keys, queries = [0, *self.given.kv_lengths.cumsum(0).tolist()], self.given.cu_q_lens
        return list(range(len(keys))) if queries is None else queries.tolist(), keys

    def for_keys(self, name: str, repeated: Tensor) -> dict[str, Tensor]:
        packed, pages = super().for_keys(name, repeated)[name], self.given.k_cache.shape[:2]
        sums = packed.new_zeros(pages.numel(), *packed.shape[1:]).index_add(0, self._slots, packed)
        return {f"{name}_cache": sums.unflatten(0, pages)}


class _Decoded(_Padded):
    """The keys of `decode_attention` end at each sequence's length."""

    def pairs(self) -> tuple[Tensor, Tensor]:
        given, (queries, keys) = self.given, (self.q.shape[2], self.k.shape[2])
        kept, allowed = torch.zeros(2, len(given.q), 1, queries, keys, dtype=torch.bool)
        for batch, length in enumerate(given.kv_lengths.tolist()):
            kept[batch, ..., :length] = True
            own = torch.ones(1, length, dtype=torch.bool)
            allowed[batch, ..., :length] = visible_keys(queries, own, given.causal, given.window)
        return kept, allowed


class _Shared(_Padded):
    """Each response of `prefix_shared_attention` is a sequence with its own copy of the prefix."""

    def padded(self, of_queries: Tensor) -> Tensor:
        return of_queries.flatten(0, 1)

    def for_queries(self, padded: Tensor) -> Tensor:
        return padded.unflatten(0, self.given.q.shape[:2])

    def keys(self, name: str) -> Tensor:
        prefix, own = super().keys(f"{name}_prefix"), super().keys(name)
        prefix = prefix[:, None].expand(-1, self.given.q.shape[1], -1, -1, -1)
        return self.padded(prefix if own is None else torch.cat([prefix, own], dim=3))

    def for_keys(self, name: str, repeated: Tensor) -> dict[str, Tensor]:
        joined = self.for_queries(super().for_keys(name, repeated)[name])
        shared = self.given.k_prefix.shape[2]
        return {f"{name}_prefix": joined[:, :, :, :shared].sum(1), name: joined[:, :, :, shared:]}


def _form(given: Arguments) -> _Padded:
    forms = {
        "attention": _Padded,
        "attention_varlen": _Packed,
        "prefix_shared_attention": _Shared,
        "paged_attention": _Paged,
        "decode_attention": _Decoded,
    }
    return forms[given.call.op.name](given)


class AttentionTerms:
    """The terms of a call, and the slack for what matrix units need in fp16 and bf16.

    They take the weights, the upstream gradient and the gradient of the scores in the dtype of q.
    The LSE may be that of the rounded weights.
    """

    def __init__(self, given: Arguments) -> None:
        self.form = form = _form(given)
        self.scale = 1 / math.sqrt(max(form.q.shape[-1], 1)) if given.scale is None else given.scale
        scores = form.q @ form.k.mT * self.scale
        self.q, self.k, self.v = finite(form.q), finite(form.k), finite(form.v)
        of_scores = self.q.abs() @ self.k.abs().mT * abs(self.scale)
        self.slope = torch.ones(())
        if given.softcap is not None:
            scores = given.softcap * torch.tanh(scores / given.softcap)
            self.slope = finite(1 - (scores / given.softcap).square())
            of_scores = of_scores + finite(scores).abs()
        scores = (scores + form.added).where(form.visible, -math.inf)
        self.weights = finite(scores.softmax(-1))
        self.out = self.weights @ self.v
        # An error in a score is a relative one in its weight, and so is one in the LSE.
        of_scores = of_scores + finite(form.added).abs()
        lse = finite(scores.logsumexp(-1, keepdim=True))
        self.of_lse = 1 + lse.abs() + (self.weights * of_scores).sum(-1, keepdim=True)
        self.of_logs = of_scores + self.of_lse
        self.of_out = (self.weights * self.of_logs) @ self.v.abs()
        self.relative, self.absolute = rounding(given.call["q"].dtype)

    def _rounded(self, pairs: Tensor) -> Tensor:
        return pairs.abs() * self.relative + self.form.visible * self.absolute

    def results(self) -> tuple[Terms, Terms]:
        slack = scattered(self._rounded(self.weights), self.v) + self.out.abs() * self.relative
        of_out = Terms(self.of_out, slack).map(self.form.for_queries)
        of_lse = self.form.for_queries(self.of_lse.squeeze(-1))
        return of_out, Terms(of_lse, torch.full_like(of_lse, self.relative))

    def gradients(self) -> dict[str, Terms]:
        form, weights, scale = self.form, self.weights, abs(self.scale)
        assert form.grad is not None
        grad, grad_lse = finite(form.grad), finite(form.grad_lse)[..., None]
        pulls = grad @ self.v.mT
        delta = (grad * self.out).sum(-1, keepdim=True)
        ds = weights * (pulls - delta + grad_lse)
        of_delta = (grad.abs() * self.of_out).sum(-1, keepdim=True) + grad_lse.abs()
        of_ds = weights * (grad.abs() @ self.v.abs().mT + of_delta) + ds.abs() * self.of_logs

        def along(errors: Tensor) -> Tensor:
            return scattered(errors, errors.new_ones(errors.shape[-1], 1))

        # Delta comes from the result as it was stored, which came from rounded weights.
        stored = form.given.call.outputs[0]
        assert stored is not None
        relative, absolute = rounding(stored.dtype)
        in_delta = along(grad * (self.out.abs() * relative + absolute)) + delta.abs() * relative
        in_delta = in_delta + along(self._rounded(weights) * pulls) + delta.abs() * self.relative
        shifts = weights * in_delta
        if stored.dtype != form.given.call["q"].dtype:
            shifts = shifts + weights * scattered(grad, self.v.mT) * 2 * self.relative

        # Sums over blocks and heads may pass through the dtype too, so `scattered` is doubled.
        def product(terms: Tensor, errors: Tensor, shifts: Tensor, values: Tensor) -> Terms:
            slack = 6 * (errors.square() @ values.square()).sqrt() + shifts @ values.abs()
            return Terms(terms @ values.abs(), slack)

        in_ds = self._rounded(ds * self.slope * scale)
        of_q = product(of_ds * scale, in_ds, shifts * scale, self.k)
        of_k = product(of_ds.mT * scale, in_ds.mT, shifts.mT * scale, self.q)
        of_weights = (weights * self.of_logs).mT
        of_v = product(of_weights, self._rounded(weights).mT, torch.zeros_like(of_weights), grad)
        terms = {
            "q": of_q.map(form.for_queries),
            "attn_mask": Terms(of_ds, self._rounded(ds) + shifts),
        }
        for name, both in (("k", of_k), ("v", of_v)):
            sizes, slacks = form.for_keys(name, both.sizes), form.for_keys(name, both.slack)
            terms |= {key: Terms(sizes[key], slacks[key]) for key in sizes}
        return terms


def unused(given: Arguments) -> Marks:
    """Mark the keys that no query sees, and the queries that see no key."""
    form = _form(given)
    blind = form.for_queries(~form.visible.any(-1, keepdim=True))
    marks: dict[Any, Tensor] = {"q": blind, 0: blind, 1: blind.squeeze(-1)}
    for name in "kv":
        counts = form.for_keys(name, form.visible.sum(-2)[..., None])
        marks |= {key: count == 0 for key, count in counts.items()}
    return marks


def spreads(given: Arguments) -> Marks:
    """Mark what turns NaN if the pairs that `causal` or `attn_mask` hides get a weight of zero.

    Padded keys, queries that `causal` and padding leave without a key, and for gradients those
    whose upstream gradients are all zero, still reach nothing. Nor do other heads and sequences.
    """
    form, mask = _form(given), getattr(given, "attn_mask", None)
    if not given.causal and mask is None:
        return {}
    assert form.grad is not None

    def spoiled(*rows: Tensor) -> Tensor:
        return ~torch.cat(rows, -1).isfinite().all(-1, keepdim=True)

    pairs = form.kept & form.allowed.any(-1, keepdim=True)
    sources = spoiled(form.k, form.v).mT | ~(form.added < math.inf)
    by_keys = (pairs & sources).any(-1, keepdim=True)
    rows = by_keys | (pairs & spoiled(form.q)).any(-1, keepdim=True)
    upstream = torch.cat([form.grad, form.grad_lse[..., None]], -1)
    pairs = pairs & (rows | spoiled(upstream)) & (upstream != 0).any(-1, keepdim=True)
    of_queries = form.for_queries(rows)
    marks: dict[Any, Tensor] = {0: of_queries, 1: of_queries.squeeze(-1)}
    marks["q"] = form.for_queries(by_keys | pairs.any(-1, keepdim=True))
    for name in "kv":
        counts = form.for_keys(name, pairs.sum(-2)[..., None])
        marks |= {key: count > 0 for key, count in counts.items()}
    if mask is not None:
        marks["attn_mask"] = pairs.sum_to_size(mask.shape) > 0
    return marks


ACCURACY = Accuracy(
    forward=4,
    backward=4,
    terms=lambda given: AttentionTerms(given).results(),
    gradient_terms=lambda given, *grads: AttentionTerms(given).gradients(),
    floor=2.0**-116,
    nan_for_infinity=True,
    selects=True,
    spreads=spreads,
)
