"""Samples of `int8_attention`, and its bound: that of `attention` on the values of the codes."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kitchen
from kitchen.dispatch.call import Call
from kitchen.dispatch.op import ops
from kitchen.ops.attention.int8 import centred, used_keys
from kitchen.ops.quant.rounding import int8_rows
from kitchen.testing.accuracy import Accuracy, Arguments, Terms, finite
from kitchen.testing.sample import Axis, Channels, Equivalent, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import attention_accuracy, digests_of
from kitchen.testing.samples.attention import parted
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

# The relative error of a value on its way to a code: a few roundings, or a sum in any order.
_DOUBT = 2.0**-20


class _Quantized(NamedTuple):
    """The values of some codes, and the step by which each may be off: 0 unless near a tie."""

    values: Tensor
    steps: Tensor

    @classmethod
    def of(cls, rows: Tensor, shift: Tensor | float = 0.0) -> _Quantized:
        """`shift` is the size of what was subtracted from the rows."""
        codes, scales = int8_rows(rows)
        to_tie = (0.5 - (rows / scales - codes).abs()) * scales
        return cls(codes * scales, finite(scales * (to_tie <= (rows.abs() + shift) * _DOUBT)))


class _AsAttention:
    """The call of `attention` that has the same exact result."""

    def __init__(self, given: Arguments) -> None:
        used = used_keys(given.q, given.k, given.attn_mask)
        sizes = finite(given.k).abs().where(used, 0).sum(2, keepdim=True)
        self.shift = sizes / used.sum(2, keepdim=True).clamp(min=1)
        self.q, self.k = _Quantized.of(given.q), _Quantized.of(centred(given.k, used), self.shift)
        q, k, v, mask = given.call.tensors
        options = (False, given.scale, None, None, None, False)
        call = Call(ops.attention, (q, k, v, None, mask), options)
        tensors = (self.q.values, self.k.values, given.v.where(used, 0), None, given.attn_mask)
        self.given = Arguments(call, (*tensors, *options), (*given.upstream, None))

    def terms(self) -> list[Terms]:
        plain = attention_accuracy.AttentionTerms(self.given)
        group = plain.q.shape[1] // max(self.shift.shape[1], 1)
        k_steps, shift = (t.repeat_interleave(group, dim=1) for t in (self.k.steps, self.shift))
        flips = self.q.steps @ (plain.k.abs() + k_steps).mT + plain.q.abs() @ k_steps.mT
        # The error of the mean also enters the scale of a key.
        moves = (flips + plain.q.abs() @ shift.mT * _DOUBT / 4) * abs(plain.scale)
        # With each score off by at most `moves`, the result moves by the sum over the keys of
        # `weight * expm1(move) * (v - out)`, divided by the new sum of the weights.
        gains = plain.weights * moves.expm1()
        slack = gains @ plain.v.abs() + gains.sum(-1, keepdim=True) * plain.out.abs()
        slack = slack / (plain.weights * (-moves).exp()).sum(-1, keepdim=True)
        terms = plain.results()[0]
        return [Terms(terms.sizes, terms.slack + finite(slack))]


def _right_padded(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Append keys that hold NaN, and hide them."""
    kept = torch.arange(k.shape[2] + 67, device=k.device) < k.shape[2]
    k, v = (torch.cat([t, t.new_full((*t.shape[:2], 67, t.shape[3]), math.nan)], 2) for t in (k, v))
    return kitchen.int8_attention(q, k, v, attn_mask=kept, **options)


def _head_by_head(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    shards = zip(*(tensor.chunk(k.shape[1], 1) for tensor in (q, k, v)), strict=True)
    return torch.cat([kitchen.int8_attention(*shard, **options) for shard in shards], 1)


_UNMASKED = [Equivalent("right_padded", _right_padded), Equivalent("head_by_head", _head_by_head)]


def _sample(
    name: str,
    heads: tuple[int, int],
    queries: int | Axis,
    keys: int | Axis,
    width: int | Axis = 16,
    value_width: int | None = None,
    *,
    batch: int | Axis = 1,
    offset: float = 0.5,
    order: tuple[int, ...] | None = None,
    **given: Any,
) -> Sample:
    options, flags = parted(given)
    arguments = {
        "q": Input((batch, heads[0], queries, width), order=order),
        "k": Input((batch, heads[1], keys, width), mean=offset, order=order),
        "v": Input((batch, heads[1], keys, value_width or width), order=order),
        **options,
    }
    equivalents = () if "attn_mask" in options else _UNMASKED
    return Sample(name, kitchen.int8_attention, arguments, equivalents=equivalents, **flags)


def _valid() -> list[Sample]:
    required = functools.partial(_sample, required=True)
    batch, queries, width = Tokens("batch", 2), Tokens("queries", 5), Channels("width", 16)
    kept = [3 <= key < 60 for key in range(70)] + [key >= 65 for key in range(70)]
    padding = Input((batch, 1, 1, 70), torch.bool, values=kept)
    # A key is often hidden from one of the heads that share it, and sometimes from both.
    by_head = Input((1, 4, 2, 70), torch.bool, below=2)
    added = Input((9, 70), holes=(5, -math.inf))
    by_query = Input((9, 1), torch.bool, below=2, holes=(4, 0))
    return [
        required("small", (4, 2), queries, 11, width, 8, batch=batch, varied=True),
        required("flux", (2, 2), 21, 21, 128, order=(0, 2, 1, 3)),
        required("blocks", (2, 1), 35, 150, 64),
        # Without their mean, these keys would have few codes between them.
        required("offset", (2, 1), 9, 70, offset=12.0),
        required("padded", (2, 1), 9, 70, batch=batch, attn_mask=padding),
        required("boolean", (4, 2), 2, 70, attn_mask=by_head),
        required("additive", (2, 1), 9, 70, attn_mask=added, scale=-0.3),
        _sample("tail", (3, 1), 7, 67, 19, 5),
        _sample("hidden_queries", (2, 1), 9, 9, attn_mask=by_query),
        _sample("one_key", (2, 1), 3, 1),
        _sample("no_keys", (2, 1), 3, 0),
    ]


def _invalid() -> list[Invalid]:
    keys, wide = Input((2, 2, 5, 8)), Input((1, 1, 1, 2**17))
    refused = refuser(kitchen.int8_attention, q=Input((2, 4, 3, 8)), k=keys, v=keys)
    return [
        refused("codes", TypeError, "`q` is int8, but", q=Input((2, 4, 3, 8), torch.int8, below=9)),
        refused("heads", ValueError, "`k` has 3 heads, but", k=Input((2, 3, 5, 8))),
        refused("scale", ValueError, "`scale` is nan, but must be finite", scale=math.nan),
        refused("mask_shape", ValueError, "`attn_mask` has shape [5, 3]", attn_mask=Input((5, 3))),
        refused("head_size", ValueError, "a score fits int32", q=wide, k=wide, v=wide),
    ]


def _flops(call: Call) -> int:
    q, k, v = (call[name].shape for name in "qkv")
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


int8_attention = Samples(
    _valid(),
    Accuracy(
        forward=attention_accuracy.ACCURACY.forward,
        terms=lambda given: _AsAttention(given).terms(),
        floor=attention_accuracy.ACCURACY.floor,
        nan_for_infinity=True,
        spreads=lambda given: attention_accuracy.spreads(_AsAttention(given).given),
    ),
    invalid=_invalid(),
    flops=_flops,
    digests=digests_of(__name__),
    unused=lambda given: attention_accuracy.unused(_AsAttention(given).given),
)
