"""Samples and error bounds of `causal_softmax`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import kitchen
from kitchen.dispatch.op import ops
from kitchen.testing.accuracy import Accuracy, Arguments, Marks, Terms, finite, rounding
from kitchen.testing.sample import Axis, Channels, Equivalent, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.suite import Samples

_HEADS = (Tokens("batch", 2), Tokens("heads", 3))


def _hidden(scores: Tensor) -> Tensor:
    queries, keys = scores.shape[-2:]
    return torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)


def _unused(given: Arguments) -> Marks:
    return dict.fromkeys(("scores", 0), _hidden(given.scores))


def _weights(given: Arguments) -> tuple[Tensor, Tensor]:
    """Return the weights and their terms. An exponential magnifies the error of its argument."""
    weights = finite(ops.causal_softmax.reference(given.scores))
    logs = finite(weights.log()).abs()
    return weights, weights * (1 + logs + (weights * logs).sum(-1, keepdim=True))


def _gradient_terms(given: Arguments, grad: Tensor) -> dict[str, Terms]:
    """The backward pass reads the weights as they were stored."""
    weights, terms = _weights(given)
    grad = finite(grad).masked_fill(_hidden(grad), 0)
    relative, absolute = rounding(given.call["scores"].dtype)

    def moved_by(errors: Tensor) -> Tensor:
        along = (grad * weights).sum(-1, keepdim=True)
        return errors * (grad + along) + weights * (grad * errors).sum(-1, keepdim=True)

    stored = (weights * relative + absolute).masked_fill(_hidden(grad), 0)
    return {"scores": Terms(moved_by(terms), moved_by(stored))}


def _row_by_row(scores: Tensor) -> Tensor:
    """Give each row only the keys that it sees, as decoding does."""
    queries, keys = scores.shape[-2:]
    rows = []
    for index, row in enumerate(scores.split(1, -2)):
        seen = max(0, index + 1 + keys - queries)
        weights = kitchen.causal_softmax(row.split([seen, keys - seen], -1)[0])
        rows.append(torch.nn.functional.pad(weights, (0, keys - seen)))
    return torch.cat(rows, -2)


def _sample(name: str, *shape: int | Axis, made: Any = None, **flags: Any) -> Sample:
    scores = Input(shape, **{"spread": 2.0, **(made or {})})
    return Sample(name, kitchen.causal_softmax, {"scores": scores}, **flags)


_DECODED = [Equivalent("token_by_token", _row_by_row)]
_SMALL = (*_HEADS, Channels("queries", 5), Channels("keys", 40))

causal_softmax = Samples(
    [
        _sample("small", *_SMALL, required=True, varied=True, equivalents=_DECODED),
        _sample("prefill", 1, _HEADS[1], 67, 67, required=True, equivalents=_DECODED),
        _sample("decode", *_HEADS, 1, 2309, required=True),
        _sample("more_queries", *_HEADS, 21, 9, required=True, equivalents=_DECODED),
        _sample("matrix", 3, 1003, required=True),
        _sample("long_rows", 2, 16411),
        _sample("transposed", 5, 40, made={"order": (1, 0)}),
        _sample("loud", *_SMALL, made={"spread": 60.0}),
        _sample("large_mean", *_SMALL, made={"mean": -2e3}),
        _sample("minus_inf", *_SMALL, made={"holes": (3, -math.inf)}),
    ],
    Accuracy(
        forward=4,
        backward=4,
        terms=lambda given: _weights(given)[1],
        gradient_terms=_gradient_terms,
        floor=2.0**-120,
        selects=True,
    ),
    invalid=[
        Invalid(
            "integers",
            kitchen.causal_softmax,
            {"scores": Input((2, 8), torch.int32, below=9)},
            TypeError,
            "`scores` is int32, but must be fp32",
        ),
        Invalid(
            "vector",
            kitchen.causal_softmax,
            {"scores": Input((8,))},
            ValueError,
            "`scores` has shape [8], but must be [..., queries, keys]",
        ),
    ],
    flops=lambda call: 5 * call["scores"].numel,
    digests=digests_of(__name__),
    unused=_unused,
)
