"""`logp` and `linear_logp` on a vocabulary whose shards lie on the ranks of a group.

Ranks exchange a summary of four numbers for each token, and add up the gradient of `hidden`. That
follows the portable order. Where another order serves deterministic mode, only whole rows have its
bits, so ranks gather the logits or the weight instead, and each runs the op of one rank.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch import modes
from kitchen.dispatch.autograd import Saved, Variant
from kitchen.dispatch.explain import describe_call
from kitchen.dispatch.kernel import PORTABLE_ORDER
from kitchen.dispatch.op import Op
from kitchen.dispatch.selection import Route
from kitchen.distributed.agreement import check_agreement
from kitchen.distributed.collectives import check_local
from kitchen.distributed.exchange import Group, gathered, parts_of, resolved, tree_sum
from kitchen.distributed.uncompiled import uncompiled
from kitchen.ops.precision import compute_dtype, is_autocasting, lowered
from kitchen.ops.product import PARTS, linear_op, linear_weight_backward_op
from kitchen.ops.tokens import (
    backward_arguments,
    linear_logp,
    linear_logp_backward_op,
    linear_logp_op,
    logp,
    logp_backward_op,
    logp_op,
)
from kitchen.ops.vocabulary import (
    check_targets,
    logp_join_op,
    logp_shard_gradient_op,
    logp_shard_op,
)

# A rank makes or gathers about this many logits at a time.
_LOGITS_AT_A_TIME = 1 << 24
# The length of a leaf in the portable order of a product.
_LEAF = 256

#: The log-probabilities, the entropy and the statistics, each with one axis of tokens.
_Results = tuple[Tensor, Tensor | None, Tensor]
_Gradients = tuple[Tensor | None, ...]


@dataclasses.dataclass(frozen=True)
class _Shard:
    """A rank's place in the vocabulary, and the options of a call."""

    group: Group
    rank: int
    ranks: int
    parts: int
    width: int
    temperature: float
    ignore_index: int
    return_entropy: bool

    @property
    def first(self) -> int:
        return self.rank * self.width

    @property
    def vocabulary(self) -> int:
        return self.ranks * self.width

    @property
    def options(self) -> tuple[float, int]:
        return self.temperature, self.ignore_index

    def summary(self, logits: Tensor, targets: Tensor) -> Tensor:
        found: Tensor = logp_shard_op.call(
            logits, targets, self.first, self.vocabulary, *self.options
        )
        return found

    def joined(self, summary: Tensor, targets: Tensor) -> _Results:
        summaries = gathered(summary.view(-1, 4), self.group).transpose(0, 1)
        found: _Results = logp_join_op.call(
            summaries, targets.flatten(), self.vocabulary, *self.options
        )
        return found

    def gradient(self, logits: Tensor, targets: Tensor, kept: _Kept, column: int = 0) -> Tensor:
        """Return the gradient of some logits, which start at this column of the shard."""
        tensors = kept.around(logits, targets)
        found: Tensor = logp_shard_gradient_op.call(
            *tensors, self.first + column, self.vocabulary, *self.options
        )
        return found

    def own(self, whole: Tensor, axis: int) -> Tensor:
        return whole.narrow(axis, self.first, self.width)


@dataclasses.dataclass(frozen=True)
class _Kept:
    """The upstream gradients, and what the forward pass kept."""

    grad: Tensor
    grad_entropy: Tensor | None
    entropy: Tensor | None
    statistics: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> _Kept:
        grad_entropy, entropy = (
            None if tensor is None else change(tensor)
            for tensor in (self.grad_entropy, self.entropy)
        )
        return _Kept(change(self.grad), grad_entropy, entropy, change(self.statistics))

    def of(self, rows: slice) -> _Kept:
        return self.map(lambda tensor: tensor[rows])

    def around(self, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the tensors of a backward op."""
        return self.grad, self.grad_entropy, *inputs, self.entropy, self.statistics


def _spans(begin: int, end: int, step: int) -> Iterator[slice]:
    """Cut a range. An empty one gives one empty span, so that results still get their shapes."""
    for start in range(begin, max(end, begin + 1), step):
        yield slice(start, min(start + step, end))


def _token_spans(tokens: int, width: int) -> Iterator[slice]:
    return _spans(0, tokens, max(1, _LOGITS_AT_A_TIME // width))


# logp


def _logp(shard: _Shard, targets: Tensor, logits: Tensor) -> _Results:
    return shard.joined(shard.summary(logits, targets), targets)


def _logp_gradients(
    shard: _Shard, kept: _Kept, wanted: tuple[bool, ...], targets: Tensor, logits: Tensor
) -> _Gradients:
    kept = kept.map(lambda tensor: tensor.reshape((*targets.shape, *tensor.shape[1:])))
    return (shard.gradient(logits, targets, kept),)


# linear_logp


def _logits(rows: Tensor, weight: Tensor, bias: Tensor | None, columns: slice) -> Tensor:
    own_bias = None if bias is None else bias[columns]
    found: Tensor = linear_op.call(
        rows, weight[columns], own_bias, compute_dtype(rows.dtype), PARTS
    )
    return found


def _linear_logp(
    shard: _Shard, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> _Results:
    """A chunk holds the whole shard for some tokens."""
    ids, rows = targets.flatten(), hidden.reshape(targets.numel(), hidden.shape[-1])
    summaries = [
        shard.summary(_logits(rows[some], weight, bias, slice(None)), ids[some])
        for some in _token_spans(len(ids), shard.width)
    ]
    return shard.joined(torch.cat(summaries), ids)


def _store_parameter_gradients(
    of_logits: Tensor,
    rows: Tensor,
    columns: slice,
    of_weight: Tensor | None,
    of_bias: Tensor | None,
) -> None:
    """Sum over all tokens, for some columns of the logits. Ignored tokens have rows of zeros."""
    if of_weight is not None:
        of_weight[columns] = linear_weight_backward_op.call(of_logits, rows, of_weight.dtype)
    if of_bias is not None:
        ones = of_logits.new_ones(len(rows), 1)
        of_bias[columns] = linear_weight_backward_op.call(of_logits, ones, of_bias.dtype)[:, 0]


def _with_product(total: Tensor | None, of_logits: Tensor, weight: Tensor, step: int) -> Tensor:
    """Go on with a part of `of_logits @ weight`. A product takes no carry, so it gets one leaf."""
    if total is None:
        total = linear_op.call(of_logits, weight.T, None, None, 1)
        return total
    for leaf in _spans(0, len(weight), step):
        total += linear_op.call(of_logits[:, leaf], weight[leaf].T, None, None, 1)
    return total


def _linear_logp_gradients(
    shard: _Shard,
    kept: _Kept,
    wanted: tuple[bool, ...],
    targets: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> _Gradients:
    """A slab holds all tokens for some columns, so the gradient of its weights is made at once."""
    ids = targets.flatten()
    ignored = (ids.long() == shard.ignore_index)[:, None]
    # An ignored token may hold NaN, which a gradient of zero would not stop.
    rows = hidden.reshape(len(ids), hidden.shape[-1]).masked_fill(ignored, 0)
    of_weight = torch.empty_like(weight) if wanted[1] else None
    of_bias = torch.empty_like(bias) if wanted[2] and bias is not None else None
    slab = max(1, _LOGITS_AT_A_TIME // (max(1, len(ids)) * _LEAF)) * _LEAF
    in_order = bool(modes.guarantee()) or torch.are_deterministic_algorithms_enabled()
    parts = shard.parts if in_order else 1

    def run_parts(first: int, count: int) -> Tensor | None:
        """Return their share in the gradient of `hidden`, if that is wanted."""
        if count > 1:
            left = run_parts(first, count // 2)
            right = run_parts(first + count // 2, count // 2)
            return None if left is None or right is None else left.add_(right)
        total = None
        begin, end = (part * shard.width // parts for part in (first, first + 1))
        for columns in _spans(begin, end, slab):
            of_logits = _logits(rows, weight, bias, columns)
            if begin < end:
                of_logits = shard.gradient(of_logits, ids, kept, columns.start)
            _store_parameter_gradients(of_logits, rows, columns, of_weight, of_bias)
            if wanted[0]:
                total = _with_product(
                    total, of_logits, weight[columns], _LEAF if in_order else slab
                )
        return total

    of_hidden = run_parts(0, parts)
    if of_hidden is not None:  # A NaN in the weight must not reach an ignored token either.
        of_hidden = tree_sum(of_hidden.masked_fill_(ignored, 0), shard.group, hidden.dtype)
        of_hidden = of_hidden.view(hidden.shape)
    return of_hidden, of_weight, of_bias


# Both, in another order than the portable one


def _whole_rows(shard: _Shard, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    rows = logits.reshape(-1, shard.width)
    for some in _token_spans(len(rows), shard.vocabulary):
        yield some, torch.cat(gathered(rows[some], shard.group).unbind(), -1)


def _gathered_logp(shard: _Shard, targets: Tensor, logits: Tensor) -> _Results:
    ids = targets.flatten()
    chunks = [
        logp_op.call(whole, ids[some], *shard.options, shard.return_entropy, True)
        for some, whole in _whole_rows(shard, logits)
    ]
    logps, entropies, statistics = zip(*chunks, strict=True)
    entropy = torch.cat(entropies) if shard.return_entropy else None
    return torch.cat(logps), entropy, torch.cat(statistics)


def _gathered_logp_gradients(
    shard: _Shard, kept: _Kept, wanted: tuple[bool, ...], targets: Tensor, logits: Tensor
) -> _Gradients:
    ids = targets.flatten()
    of_logits = logits.new_empty(len(ids), shard.width)
    for some, whole in _whole_rows(shard, logits):
        of_whole = logp_backward_op.call(*kept.of(some).around(whole, ids[some]), *shard.options)
        of_logits[some] = shard.own(of_whole, -1)
    return (of_logits.view(logits.shape),)


def _whole_head(
    shard: _Shard, targets: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Return the tensors of `linear_logp` on one rank."""
    rows = hidden.reshape(targets.numel(), hidden.shape[-1])
    whole_weight = gathered(weight, shard.group).flatten(0, 1)
    whole_bias = None if bias is None else gathered(bias, shard.group).flatten()
    return rows, whole_weight, targets.flatten(), whole_bias


def _gathered_linear_logp(shard: _Shard, *inputs: Any) -> _Results:
    found: _Results = linear_logp_op.call(
        *_whole_head(shard, *inputs), *shard.options, shard.return_entropy, True
    )
    return found


def _gathered_linear_logp_gradients(
    shard: _Shard, kept: _Kept, wanted: tuple[bool, ...], *inputs: Any
) -> _Gradients:
    tensors = kept.around(*_whole_head(shard, *inputs))
    of_hidden, *wholes = linear_logp_backward_op.call(*tensors, *shard.options, *wanted)
    # A view would keep the whole gradient alive.
    own = [None if whole is None else shard.own(whole, 0).clone() for whole in wholes]
    return None if of_hidden is None else of_hidden.view(inputs[1].shape), *own


# Autograd and the public functions

_Passes = tuple[Callable[..., _Results], Callable[..., _Gradients]]

_IN_SHARDS: dict[Op, _Passes] = {
    logp_op: (_logp, _logp_gradients),
    linear_logp_op: (_linear_logp, _linear_logp_gradients),
}
_GATHERED: dict[Op, _Passes] = {
    logp_op: (_gathered_logp, _gathered_logp_gradients),
    linear_logp_op: (_gathered_linear_logp, _gathered_linear_logp_gradients),
}


def _variant(op: Op, passes: _Passes, shard: _Shard, tensors: dict[str, Any]) -> Variant:
    def forward() -> tuple[Tensor | None, ...]:
        logps, entropy, statistics = passes[0](shard, *tensors.values())
        results = (logps, entropy if shard.return_entropy else None, statistics)
        shape = tensors["targets"].shape
        # Autograd would forbid writing to a result that is a view.
        return tuple(None if t is None else t.view((*shape, *t.shape[1:])).clone() for t in results)

    names = tuple(tensors)

    def formula(saved: Saved, *grads: Tensor | None) -> dict[str, Tensor | None]:
        wanted = tuple(map(saved.wants, names[1:]))
        grad, grad_entropy, *_, entropy, statistics, _, _ = backward_arguments(
            op, saved, *grads[:2]
        )
        tokens, axes = saved.targets.numel(), saved.targets.ndim
        kept = _Kept(grad, grad_entropy, entropy, statistics)
        kept = kept.map(lambda tensor: tensor.reshape((tokens, *tensor.shape[axes:])))
        gradients = passes[1](shard, kept, wanted, *(getattr(saved, name) for name in names))
        return dict(zip(names[1:], gradients, strict=True))

    return Variant(forward, formula, columns_across=shard.group)


def _is_portable(op: Op, device: torch.device) -> bool:
    """Does the portable order serve this op and every step of its sharded form?"""
    steps = [op, logp_shard_op, logp_join_op, logp_shard_gradient_op]
    steps += [linear_op, linear_weight_backward_op] if op is linear_logp_op else []
    routes = (Route(step, device.type, modes.state.mode, False) for step in steps)
    return all({c.order for c in route.candidates} == {PORTABLE_ORDER} for route in routes)


@uncompiled
def _run(
    function: Callable[..., Any], group: Group, tensors: dict[str, Any], options: dict[str, Any]
) -> Any:
    """`function` is that of one rank. Of the tensors, `targets` comes first."""
    for name, tensor in tensors.items():
        if tensor is not None:
            check_local(name, tensor)
    call = describe_call(function, **tensors, **options)
    group, parts = resolved(group), parts_of(group)
    if group.size() == 1:
        return function(**tensors, **options)

    name, axis = ("logits", -1) if call.op is logp_op else ("weight", 0)
    width, targets = tensors[name].shape[axis], tensors["targets"]
    # A summary has one shape whatever its shard, so no later exchange would notice.
    check_agreement(f"{call.op.name} with {width} ids in `{name}`", call.device, group)
    shard = _Shard(group, group.rank(), group.size(), parts, width, *call.scalars[:3])
    if call.device.type == "cpu":  # A chunk of tokens would name another position.
        check_targets(targets, shard.vocabulary, shard.ignore_index)
    # A `use` block that is narrowed to the op of one rank binds all the steps.
    with modes.Block(f"backward={call.op.name};" if " ops=" in modes.state.mode else ""):
        gathers = modes.guarantee() and not _is_portable(call.op, call.device)
        passes = (_GATHERED if gathers else _IN_SHARDS)[call.op]
        inputs = [tensors[parameter.name] for parameter in call.op.signature.tensors]
        arguments = (*inputs, *call.scalars[:3], True)
        results = call.op.nodes.varied(arguments, _variant(call.op, passes, shard, tensors))
    return results[:2] if shard.return_entropy else results[0]


def vocabulary_parallel_logp(
    logits: Tensor,
    targets: Tensor,
    *,
    group: Group = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Any:
    """Return `kitchen.logp` of logits whose last axis lies in equal shards, in the ranks' order.

    `targets` holds ids of the whole vocabulary. It is the same on every rank, as the results and
    their upstream gradients are. In deterministic mode, the results and the shard of the gradient
    have the bits of one rank.
    """
    options = {"temperature": temperature, "ignore_index": ignore_index}
    tensors = {"targets": targets, "logits": logits}
    return _run(logp, group, tensors, {**options, "return_entropy": return_entropy})


def vocabulary_parallel_linear_logp(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Any:
    """Return `kitchen.linear_logp` of a weight and a bias whose rows lie in equal shards.

    `hidden` and its gradient are the same on every rank, and the rest is as for
    `vocabulary_parallel_logp`. A rank never holds all its logits, unless they are few.
    """
    if is_autocasting():
        hidden, weight = lowered(hidden, weight)
    options = {"temperature": temperature, "ignore_index": ignore_index}
    tensors = {"targets": targets, "hidden": hidden, "weight": weight, "bias": bias}
    return _run(linear_logp, group, tensors, {**options, "return_entropy": return_entropy})
