"""For each op that takes a parameter, the addends of that parameter's gradient.

A product has one for each run of a sample's tokens. Everything else has one for each token. A
token whose upstream gradient is zero takes no part, and that is how padding drops out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Saved
from kitchen.gradients.account import RUN, Account, Factors
from kitchen.gradients.batch import Batch
from kitchen.ops.norm import layer_norm_op, rms_norm_op
from kitchen.ops.precision import compute_dtype
from kitchen.ops.product import PARTS, linear_op
from kitchen.ops.tokens import backward_arguments, linear_logp_op, logp_backward_op
from kitchen.ops.vocabulary import logp_shard_gradient_op


class Use(NamedTuple):
    """A parameter as the argument of one call. It is the `ordinal`-th use in its batch."""

    account: Account
    transposed: bool
    batch: Batch | None
    ordinal: int
    columns_across: Any
    shared_by: tuple[Any, ...]

    def cut(self, live: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the number of a sample and some of its live rows, for each run."""
        (rows,) = live.flatten().nonzero(as_tuple=True)
        if self.batch and self.batch.shape:
            samples = self.batch.samples(self.account.name, self.ordinal, live.shape, rows)
        else:
            samples = rows // max(1, live.shape[1:].numel())
        numbers, counts = samples.cpu().unique_consecutive(return_counts=True)
        for number, own in zip(numbers.tolist(), rows.split(counts.tolist()), strict=True):
            for run in own.split(RUN):
                yield number, run

    def add_product(self, sample: int, grad: Tensor, x: Tensor) -> None:
        batch = self.batch
        factors = Factors(
            batch.order if batch else 0, *((x, grad) if self.transposed else (grad, x))
        )
        is_chunk = batch and batch.calls.count > 1
        key = (batch.calls, self.ordinal, sample) if batch and is_chunk else None
        self.account.add_product(factors, key)


_Uses = Mapping[str, Use]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _linear(uses: _Uses, saved: Saved, grad: Tensor) -> None:
    if use := uses.get("weight"):
        live = grad.any(-1)
        if use.columns_across:
            from kitchen.distributed.exchange import gathered

            live = gathered(live, use.columns_across).any(0)
        upstream, x = _rows(grad), _rows(saved.x)
        for sample, rows in use.cut(live):
            use.add_product(sample, upstream.index_select(0, rows), x.index_select(0, rows))
    if use := uses.get("bias"):
        use.account.add(grad)


def _of_logits(arguments: tuple[Any, ...], rows: Tensor, across: Any) -> Tensor:
    """Return the gradient of some tokens' logits, from the arguments of the backward op."""
    grad, grad_entropy, hidden, weight, targets, bias, entropy, statistics, *options = arguments

    def chosen(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return tensor.reshape(targets.numel(), *tensor.shape[targets.ndim :]).index_select(0, rows)

    logits = linear_op.call(chosen(hidden), weight, bias, compute_dtype(hidden.dtype), PARTS)
    kept = map(chosen, (targets, entropy, statistics))
    tensors = (chosen(grad), chosen(grad_entropy), logits, *kept)
    if across is None:
        return logp_backward_op.call(*tensors, *options)
    first, vocabulary = across.rank() * len(weight), across.size() * len(weight)
    return logp_shard_gradient_op.call(*tensors, first, vocabulary, *options)


def _linear_logp(uses: _Uses, saved: Saved, *grads: Tensor | None) -> None:
    pulled = [grad != 0 for grad in grads[:2] if grad is not None]
    live = (saved.targets != saved.ignore_index) & torch.stack(pulled).any(0)
    use, hidden = uses.get("weight") or uses["bias"], _rows(saved.hidden)
    arguments = backward_arguments(linear_logp_op, saved, *grads[:2])
    for sample, rows in use.cut(live):
        grad = _of_logits(arguments, rows, use.columns_across)
        if "weight" in uses:
            use.add_product(sample, grad, hidden.index_select(0, rows))
        if "bias" in uses:
            uses["bias"].account.add(grad)


def _embedding(uses: _Uses, saved: Saved, grad: Tensor) -> None:
    ids, upstream = saved.ids.flatten().long(), _rows(grad)
    live = upstream.any(-1)
    if saved.padding_idx is not None:
        live &= ids != saved.padding_idx % saved.meta("weight").shape[0]
    uses["weight"].account.add_to_rows(ids[live], upstream[live])


def _norm(centred: bool, of: str) -> Callable[..., None]:
    def add(uses: _Uses, saved: Saved, grad: Tensor | None, *unused: Tensor | None) -> None:
        if grad is None:
            return
        if use := uses.get("weight"):
            x = getattr(saved, of).float()
            if centred:
                normed = layer_norm_op.call(x, None, None, saved.eps)
            else:
                normed = rms_norm_op.call(x, None, saved.eps, 0.0)
            use.account.add(normed.mul_(grad).masked_fill_(grad == 0, 0))
        if use := uses.get("bias"):
            use.account.add(grad)

    return add


#: For each op, what adds to the accounts of its `weight` and `bias`, and its main input.
ADDERS: dict[str, tuple[Callable[..., None], str]] = {
    "linear": (_linear, "x"),
    "linear_logp": (_linear_logp, "hidden"),
    "embedding": (_embedding, "ids"),
    "rms_norm": (_norm(False, "x"), "x"),
    "layer_norm": (_norm(True, "x"), "x"),
    "add_rms_norm": (_norm(False, "sum"), "x"),
    "add_layer_norm": (_norm(True, "sum"), "x"),
}
