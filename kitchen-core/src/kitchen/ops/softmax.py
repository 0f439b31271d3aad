"""The causal softmax, for code that holds the scores itself."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Backward, Gradients, Saved
from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_alike, check_axes, check_float
from kitchen.ops.precision import widen


def _visible(scores: Tensor) -> Tensor:
    queries, keys = scores.shape[-2:]
    return scores.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def _causal_softmax(scores: Tensor) -> Tensor:
    visible = _visible(scores)
    rows = widen(scores).where(visible, -math.inf).where(visible.any(-1, keepdim=True), 0)
    return rows.softmax(-1).where(visible, 0).to(scores.dtype)


def _causal_softmax_backward(grad: Tensor, weights: Tensor) -> Tensor:
    visible = _visible(weights)
    upstream = widen(grad).where(visible, 0)
    along = (upstream * widen(weights)).sum(-1, keepdim=True)
    return (widen(weights) * (upstream - along)).where(visible, 0).to(weights.dtype)


def _check_causal_softmax(scores: TensorMeta) -> TensorMeta:
    check_float("scores", scores)
    if scores.ndim < 2:
        check_axes("scores", scores, "...", "queries", "keys")
    return scores.dense()


def _check_causal_softmax_backward(grad: TensorMeta, weights: TensorMeta) -> TensorMeta:
    check_alike("grad", grad, "weights", weights)
    return _check_causal_softmax(weights)


causal_softmax_backward_op = Op(
    "causal_softmax_backward",
    family="softmax",
    reference=_causal_softmax_backward,
    check=_check_causal_softmax_backward,
)


def _causal_softmax_gradients(saved: Saved, grad: Tensor) -> Gradients:
    return {"scores": causal_softmax_backward_op.call(grad, saved.weights)}


causal_softmax_op = Op(
    "causal_softmax",
    family="softmax",
    reference=_causal_softmax,
    check=_check_causal_softmax,
    backward=Backward(_causal_softmax_gradients, saves=("weights",), results=("weights",)),
    samples="kitchen.testing.samples.softmax:causal_softmax",
)


@causal_softmax_op.function
def causal_softmax(scores: Tensor) -> Tensor:
    """Return the softmax of `(..., Sq, Sk)` scores, where row i sees key j if `j <= i + Sk - Sq`.

    Keys that a row does not see are not read, and get 0. So does a row that sees none.
    """
    return causal_softmax_op.call(scores)
