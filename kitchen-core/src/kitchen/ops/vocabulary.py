"""The steps of `logp` on a vocabulary that lies in shards. `kitchen.distributed` joins them.

A shard holds the logits of the ids from `first` on. Its summary is four numbers for each row. With
`t = (logit - peak) * log2(e) / temperature`, they are:

    peak      the largest logit, and at least the lowest finite fp32
    total     the sum of 2^t
    moment    the sum of t * 2^t
    chosen    the logit of the target, or minus infinity if another shard has it

The ops are a family of their own. Among the products, they would change which order covers the most
of that family. They have no backward pass, and their functions are for the conformance kit.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta, dtype_name
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_float
from kitchen.ops.precision import compute_dtype, widen
from kitchen.ops.tokens import logp_backward_op, logp_op

_SAMPLES = "kitchen.testing.samples.vocabulary:"
_LOWEST = torch.finfo(torch.float32).min
_LARGEST_VOCABULARY = 2**48


# References


def _powers(values: Tensor, peak: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return 2^t, and t with 0 for minus infinity, so that their product is no NaN."""
    exponents = (values - peak) * (math.log2(math.e) / temperature)
    return exponents.exp2(), exponents.masked_fill(exponents.isneginf(), 0)


def _columns(targets: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """Return the column of each target, or any column, and whether the shard has the target."""
    columns = targets.long()[..., None] - first
    return columns.clamp(0, width - 1), (columns >= 0) & (columns < width)


def _logp_shard(
    logits: Tensor,
    targets: Tensor,
    first: int,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> Tensor:
    rows = widen(logits)
    peak = rows.masked_fill(rows.isnan(), _LOWEST).amax(-1, keepdim=True).clamp(min=_LOWEST)
    powers, exponents = _powers(rows, peak, temperature)
    sums = [terms.sum(-1, keepdim=True) for terms in (powers, powers * exponents)]
    columns, owned = _columns(targets, first, rows.shape[-1])
    summary = torch.cat([peak, *sums, rows.gather(-1, columns).where(owned, -math.inf)], -1)
    return summary.where((targets.long() != ignore_index)[..., None], 0)


def _logp_join(
    summaries: Tensor, targets: Tensor, vocabulary: int, temperature: float, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    counts = targets.long() != ignore_index
    peaks, totals, moments, chosen = summaries.unbind(-1)
    peak = peaks.amax(-1)
    powers, exponents = _powers(peaks, peak[..., None], temperature)
    total = (totals * powers).sum(-1)
    moment = (moments * powers + exponents * (totals * powers)).sum(-1)
    logp = (chosen.amax(-1) - peak) / temperature - total.log()
    entropy = total.log() - math.log(2) * moment / total
    statistics = torch.stack([peak, total], -1)
    return logp.where(counts, 0), entropy.where(counts, 0), statistics.where(counts[..., None], 0)


def _logp_shard_gradient(
    grad: Tensor,
    grad_entropy: Tensor | None,
    logits: Tensor,
    targets: Tensor,
    entropy: Tensor | None,
    statistics: Tensor,
    first: int,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> Tensor:
    peak, total = statistics.split(1, dim=-1)
    shifted = (widen(logits) - peak) / temperature
    pull = grad[..., None]
    if grad_entropy is not None and entropy is not None:
        logs = (shifted - total.log()).masked_fill(shifted.isneginf(), 0)
        pull = pull + grad_entropy[..., None] * (logs + entropy[..., None])
    columns, owned = _columns(targets, first, logits.shape[-1])
    spread = -pull * (shifted.exp() / total)
    gradient = spread.scatter_add(-1, columns, grad[..., None].where(owned, 0)) / temperature
    return gradient.where((targets.long() != ignore_index)[..., None], 0).to(logits.dtype)


# Checks


def _check_vocabulary(vocabulary: int) -> None:
    if not 0 < vocabulary <= _LARGEST_VOCABULARY:
        raise ValueError(f"`vocabulary` is {vocabulary}, but must be from 1 to 2^48")


def _check_place(logits: TensorMeta, first: int, vocabulary: int) -> None:
    _check_vocabulary(vocabulary)
    width = logits.shape[-1]
    if not 0 <= first <= vocabulary - width:
        raise ValueError(
            f"`first` is {first}, but the {width} ids of `logits` must lie within the"
            f" {vocabulary} of `vocabulary`"
        )


def _check_logp_shard(
    logits: TensorMeta,
    targets: TensorMeta,
    first: int,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> TensorMeta:
    result = logp_op.check(logits, targets, temperature, ignore_index, False, False)[0]
    _check_place(logits, first, vocabulary)
    return TensorMeta.contiguous((*targets.shape, 4), result.dtype, result.device)


def _check_logp_join(
    summaries: TensorMeta,
    targets: TensorMeta,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> Any:
    check_float("summaries", summaries)
    if summaries.dtype != compute_dtype(summaries.dtype):
        raise TypeError(f"`summaries` is {dtype_name(summaries.dtype)}, but must be fp32 or fp64")
    shape, rows = tuple(summaries.shape), tuple(targets.shape)
    if len(shape) != len(rows) + 2 or shape[:-2] != rows or shape[-2] == 0 or shape[-1] != 4:
        raise ValueError(
            f"`summaries` has shape {list(shape)}, but must be {list(rows)}, the shape of"
            " `targets`, and then [shards, 4] with at least one shard"
        )
    _check_vocabulary(vocabulary)
    logits = TensorMeta.contiguous((*rows, 1), summaries.dtype, summaries.device)
    return logp_op.check(logits, targets, temperature, ignore_index, True, True)


def _check_logp_shard_gradient(
    grad: TensorMeta,
    grad_entropy: TensorMeta | None,
    logits: TensorMeta,
    targets: TensorMeta,
    entropy: TensorMeta | None,
    statistics: TensorMeta,
    first: int,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> TensorMeta:
    tensors = (grad, grad_entropy, logits, targets, entropy, statistics)
    logp_backward_op.check(*tensors, temperature, ignore_index)
    _check_place(logits, first, vocabulary)
    return TensorMeta.contiguous(logits.shape, logits.dtype, logits.device)


def check_targets(targets: Tensor, vocabulary: int, ignore_index: int) -> None:
    """Raise what `logp` would on the whole vocabulary."""
    assert logp_op.check_values is not None
    logp_op.check_values(torch.empty(0, vocabulary, device="meta"), targets, 1.0, ignore_index)


def _check_values(position: int) -> Any:
    """Each op's scalars end in `vocabulary`, `temperature` and `ignore_index`."""
    return lambda *given: check_targets(given[position], given[-3], given[-1])


# Ops

logp_shard_op = Op(
    "logp_shard",
    family="vocabulary",
    reference=_logp_shard,
    check=_check_logp_shard,
    check_values=_check_values(1),
    samples=_SAMPLES + "logp_shard",
)
logp_join_op = Op(
    "logp_join",
    family="vocabulary",
    reference=_logp_join,
    check=_check_logp_join,
    check_values=_check_values(1),
    samples=_SAMPLES + "logp_join",
)
logp_shard_gradient_op = Op(
    "logp_shard_gradient",
    family="vocabulary",
    reference=_logp_shard_gradient,
    check=_check_logp_shard_gradient,
    check_values=_check_values(3),
    samples=_SAMPLES + "logp_shard_gradient",
)


@logp_shard_op.function
def logp_shard(
    logits: Tensor,
    targets: Tensor,
    first: int,
    vocabulary: int,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    """Return the summary of a shard, `(..., 4)` in fp32. That of an ignored row is zeros."""
    return logp_shard_op.call(logits, targets, first, vocabulary, temperature, ignore_index)


@logp_join_op.function
def logp_join(
    summaries: Tensor,
    targets: Tensor,
    vocabulary: int,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `(logp, entropy, statistics)` of `logp`, from `(..., shards, 4)` summaries."""
    return logp_join_op.call(summaries, targets, vocabulary, temperature, ignore_index)


@logp_shard_gradient_op.function
def logp_shard_gradient(
    grad: Tensor,
    grad_entropy: Tensor | None,
    logits: Tensor,
    targets: Tensor,
    entropy: Tensor | None,
    statistics: Tensor,
    first: int,
    vocabulary: int,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    """Return a shard of the gradient of the logits, from the results of `logp_join`."""
    tensors = (grad, grad_entropy, logits, targets, entropy, statistics)
    return logp_shard_gradient_op.call(*tensors, first, vocabulary, temperature, ignore_index)
