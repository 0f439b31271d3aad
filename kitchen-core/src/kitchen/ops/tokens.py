"""From token ids to vectors, and from vectors to the log-probabilities of tokens.

When a gradient will be needed, `logp` and `linear_logp` also return each row's `statistics`: its
largest logit, and the sum of `exp((logit - largest) / temperature)`. Their logarithm in one number
would lose digits whenever the logits are large.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Backward, Gradients, Saved, will_differentiate
from kitchen.dispatch.meta import TensorMeta, dtype_name
from kitchen.dispatch.op import Op
from kitchen.ops.checks import (
    check_above_zero,
    check_axes,
    check_float,
    check_index,
    check_int64,
    check_rows,
    check_shape,
)
from kitchen.ops.norm import parameter_gradient
from kitchen.ops.precision import compute_dtype, is_autocasting, lowered, widen
from kitchen.ops.product import PARTS, check_projection, linear_op, linear_weight_backward_op

_SAMPLES = "kitchen.testing.samples.tokens:"

# The references of `linear_logp` hold about this many logits at a time.
_LOGITS_AT_A_TIME = 1 << 24

_Meta = TensorMeta | None
_Metas = tuple[_Meta, _Meta, _Meta]


# References


def _embedding(ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    return torch.nn.functional.embedding(ids, weight, padding_idx)


def _embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding_idx: int | None) -> Tensor:
    upstream = widen(grad).reshape(ids.numel(), grad.shape[-1])
    sums = upstream.new_zeros(rows, grad.shape[-1]).index_add_(0, ids.flatten(), upstream)
    if padding_idx is not None:
        sums[padding_idx] = 0
    return sums.to(grad.dtype)


def _logp(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    ignore_index: int,
    return_entropy: bool,
    return_statistics: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    counts = targets.long() != ignore_index
    rows = widen(logits).where(counts[..., None], 0)
    peak = rows.detach().amax(-1, keepdim=True)
    shifted = (rows - peak) / temperature
    total = shifted.exp().sum(-1, keepdim=True)
    logs = shifted - total.log()
    chosen = logs.gather(-1, targets.where(counts, 0).long()[..., None]).squeeze(-1)
    entropy = statistics = None
    if return_entropy:
        entropy = -(logs.exp() * logs.masked_fill(logs.isneginf(), 0)).sum(-1).where(counts, -0.0)
    if return_statistics:
        statistics = torch.cat([peak, total.detach()], -1).where(counts[..., None], 0)
    return chosen.where(counts, 0), entropy, statistics


def _logp_backward(
    grad: Tensor,
    grad_entropy: Tensor | None,
    logits: Tensor,
    targets: Tensor,
    entropy: Tensor | None,
    statistics: Tensor,
    temperature: float,
    ignore_index: int,
) -> Tensor:
    counts = targets.long() != ignore_index
    peak, total = statistics.split(1, dim=-1)
    shifted = (widen(logits) - peak) / temperature
    pull = grad[..., None]
    if grad_entropy is not None and entropy is not None:
        logs = (shifted - total.log()).masked_fill(shifted.isneginf(), 0)
        pull = pull + grad_entropy[..., None] * (logs + entropy[..., None])
    chosen = targets.where(counts, 0).long()[..., None]
    gradient = (-pull * (shifted.exp() / total)).scatter_add(-1, chosen, grad[..., None])
    return (gradient / temperature).where(counts[..., None], 0).to(logits.dtype)


def _token_chunks(weight: Tensor, targets: Tensor, *tensors: Tensor | None) -> list[list[Any]]:
    """Flatten the leading axes of tensors that have those of `targets`, and cut them alike."""
    size = max(1, _LOGITS_AT_A_TIME // max(1, len(weight)))
    rows = [
        None if t is None else t.reshape(targets.numel(), *t.shape[targets.ndim :])
        for t in (targets, *tensors)
    ]
    starts = range(0, max(1, targets.numel()), size)
    return [[None if t is None else t[start : start + size] for t in rows] for start in starts]


def _linear_logp(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    temperature: float,
    ignore_index: int,
    return_entropy: bool,
    return_statistics: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    dtype, chunks = compute_dtype(hidden.dtype), []
    matrix = weight.to(dtype)
    for chosen, rows in _token_chunks(weight, targets, hidden):
        rows = rows.where((chosen.long() != ignore_index)[:, None], 0)
        logits = linear_op.reference(rows, matrix, bias, dtype, PARTS)
        chunks.append(
            _logp(logits, chosen, temperature, ignore_index, return_entropy, return_statistics)
        )

    def joined(index: int) -> Tensor:
        whole = torch.cat([chunk[index] for chunk in chunks])  # type: ignore[misc]
        return whole.reshape((*targets.shape, *whole.shape[1:]))

    return (
        joined(0),
        joined(1) if return_entropy else None,
        joined(2) if return_statistics else None,
    )


def _linear_logp_backward(
    grad: Tensor,
    grad_entropy: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    entropy: Tensor | None,
    statistics: Tensor,
    temperature: float,
    ignore_index: int,
    want_hidden: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    dtype, of_hidden = compute_dtype(hidden.dtype), []
    matrix = weight.to(dtype)
    of_weight, of_bias = matrix.new_zeros(()), matrix.new_zeros(())
    chunks = _token_chunks(weight, targets, hidden, grad, grad_entropy, entropy, statistics)
    for chosen, rows, upstream, upstream_entropy, *kept in chunks:
        counts = (chosen.long() != ignore_index)[:, None]
        rows = rows.where(counts, 0)
        logits = linear_op.reference(rows, matrix, bias, dtype, PARTS)
        of_logits = _logp_backward(
            upstream, upstream_entropy, logits, chosen, kept[0], kept[1], temperature, ignore_index
        )
        of_bias = of_bias + of_logits.sum(0)
        if want_hidden:
            of_hidden.append((of_logits @ matrix).where(counts, 0).to(hidden.dtype))
        if want_weight:
            of_weight = of_weight + linear_weight_backward_op.reference(of_logits, rows, dtype)
    return (
        torch.cat(of_hidden).reshape(hidden.shape) if want_hidden else None,
        of_weight.to(weight.dtype) if want_weight else None,
        of_bias.to(bias.dtype) if want_bias and bias is not None else None,
    )


# Checks


def _check_padding_idx(padding_idx: int | None, rows: int) -> None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(
            f"`padding_idx` is {padding_idx}, but must be one of the {rows} rows of `weight`"
        )


def _check_embedding(ids: TensorMeta, weight: TensorMeta, padding_idx: int | None) -> TensorMeta:
    check_index("ids", ids)
    check_float("weight", weight)
    check_axes("weight", weight, "tokens", "channels")
    _check_padding_idx(padding_idx, weight.shape[0])
    return TensorMeta.contiguous((*ids.shape, weight.shape[1]), weight.dtype, weight.device)


def _check_embedding_backward(
    grad: TensorMeta, ids: TensorMeta, rows: int, padding_idx: int | None
) -> TensorMeta:
    check_index("ids", ids)
    width = check_rows("grad", grad)
    check_shape("grad", grad, (*ids.shape, width), "one row for each of `ids`")
    _check_padding_idx(padding_idx, rows)
    return TensorMeta.contiguous((rows, width), grad.dtype, grad.device)


def _check_range(name: str, ids: Tensor, count: int, ignore_index: int | None = None) -> None:
    if not ids.numel():
        return
    least, most = (ids, ids) if ids.numel() == 1 else ids.aminmax()  # One, as in decoding.
    if least.item() >= 0 and most.item() < count:
        return
    wrong = (ids < 0) | (ids >= count)
    if ignore_index is not None:
        wrong &= ids.long() != ignore_index
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        excuse = "" if ignore_index is None else f", or {ignore_index}, which is `ignore_index`"
        raise IndexError(
            f"`{name}` is {ids[tuple(index)].item()} at {index}, but must be at least 0 and below"
            f" {count}{excuse}"
        )


def _check_results(
    name: str,
    rows: TensorMeta,
    targets: TensorMeta,
    temperature: float,
    return_entropy: bool,
    return_statistics: bool,
) -> tuple[TensorMeta, _Meta, _Meta]:
    check_index("targets", targets)
    check_shape("targets", targets, rows.shape[:-1], f"one for each row of `{name}`")
    check_above_zero("temperature", temperature)
    dtype = compute_dtype(rows.dtype)
    result = TensorMeta.contiguous(targets.shape, dtype, rows.device)
    statistics = None
    if return_statistics:
        statistics = TensorMeta.contiguous((*targets.shape, 2), dtype, rows.device)
    return result, result if return_entropy else None, statistics


def _check_vocabulary(name: str, meta: TensorMeta, size: int) -> None:
    if size == 0:
        raise ValueError(f"`{name}` has shape {list(meta.shape)}, but needs at least one token")


def _check_logp(
    logits: TensorMeta,
    targets: TensorMeta,
    temperature: float,
    ignore_index: int,
    return_entropy: bool,
    return_statistics: bool,
) -> tuple[TensorMeta, _Meta, _Meta]:
    check_int64("ignore_index", ignore_index)
    _check_vocabulary("logits", logits, check_rows("logits", logits))
    return _check_results("logits", logits, targets, temperature, return_entropy, return_statistics)


def _check_linear_logp(
    hidden: TensorMeta,
    weight: TensorMeta,
    targets: TensorMeta,
    bias: _Meta,
    temperature: float,
    ignore_index: int,
    return_entropy: bool,
    return_statistics: bool,
) -> tuple[TensorMeta, _Meta, _Meta]:
    check_int64("ignore_index", ignore_index)
    _check_vocabulary("weight", weight, check_projection("hidden", hidden, weight, bias))
    return _check_results("hidden", hidden, targets, temperature, return_entropy, return_statistics)


def _check_kept(results: _Metas, grad: TensorMeta, grad_entropy: _Meta, *kept: _Meta) -> None:
    """Check what a backward op takes against the results of its forward op."""
    if grad_entropy is not None and kept[0] is None:
        raise ValueError("`entropy` is None, but is needed with `grad_entropy`")
    names = ("grad", "grad_entropy", "entropy", "statistics")
    needed = (results[0], results[0], results[0], results[2])
    for name, meta, like in zip(names, (grad, grad_entropy, *kept), needed, strict=True):
        if meta is not None and like is not None:
            check_shape(name, meta, like.shape, "as the forward pass gives it")
            if meta.dtype != like.dtype:
                came = dtype_name(meta.dtype)
                raise TypeError(f"`{name}` is {came}, but must be {dtype_name(like.dtype)}")


def _check_logp_backward(
    grad: TensorMeta,
    grad_entropy: _Meta,
    logits: TensorMeta,
    targets: TensorMeta,
    entropy: _Meta,
    statistics: TensorMeta,
    temperature: float,
    ignore_index: int,
) -> TensorMeta:
    results = _check_logp(logits, targets, temperature, ignore_index, True, True)
    _check_kept(results, grad, grad_entropy, entropy, statistics)
    return logits.dense()


def _check_linear_logp_backward(
    grad: TensorMeta,
    grad_entropy: _Meta,
    hidden: TensorMeta,
    weight: TensorMeta,
    targets: TensorMeta,
    bias: _Meta,
    entropy: _Meta,
    statistics: TensorMeta,
    temperature: float,
    ignore_index: int,
    want_hidden: bool,
    want_weight: bool,
    want_bias: bool,
) -> _Metas:
    results = _check_linear_logp(
        hidden, weight, targets, bias, temperature, ignore_index, True, True
    )
    _check_kept(results, grad, grad_entropy, entropy, statistics)
    return (
        parameter_gradient(hidden, want_hidden),
        parameter_gradient(weight, want_weight),
        parameter_gradient(bias, want_bias),
    )


def _check_ids(ids: Tensor, weight: Tensor, padding_idx: int | None) -> None:
    _check_range("ids", ids, weight.shape[0])


def _check_targets(
    logits: Tensor, targets: Tensor, temperature: float, ignore_index: int, *flags: bool
) -> None:
    _check_range("targets", targets, logits.shape[-1], ignore_index)


def _check_linear_targets(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    temperature: float,
    ignore_index: int,
    *flags: bool,
) -> None:
    _check_range("targets", targets, weight.shape[0], ignore_index)


# Backward passes

embedding_backward_op = Op(
    "embedding_backward",
    family="tokens",
    reference=_embedding_backward,
    check=_check_embedding_backward,
)
logp_backward_op = Op(
    "logp_backward", family="product", reference=_logp_backward, check=_check_logp_backward
)
linear_logp_backward_op = Op(
    "linear_logp_backward",
    family="product",
    reference=_linear_logp_backward,
    check=_check_linear_logp_backward,
)


def _embedding_gradients(saved: Saved, grad: Tensor) -> Gradients:
    rows = saved.meta("weight").shape[0]
    return {"weight": embedding_backward_op.call(grad, saved.ids, rows, saved.padding_idx)}


def backward_arguments(
    op: Op, saved: Saved, grad: Tensor | None, grad_entropy: Tensor | None
) -> tuple[Any, ...]:
    """Return the arguments that both backward ops start with."""
    tensors = [getattr(saved, parameter.name) for parameter in op.signature.tensors]
    scalars = (saved.temperature, saved.ignore_index)
    statistics = saved.statistics
    if statistics is None:  # The call was recorded when no gradient was in sight.
        with torch.no_grad():
            statistics = op.call(*tensors, *scalars, False, True)[2]
    if grad is None:
        grad = statistics.new_zeros(saved.targets.shape)
    return grad, grad_entropy, *tensors, saved.entropy, statistics, *scalars


def _logp_gradients(saved: Saved, *grads: Tensor | None) -> Gradients:
    return {"logits": logp_backward_op.call(*backward_arguments(logp_op, saved, *grads[:2]))}


def _linear_logp_gradients(saved: Saved, *grads: Tensor | None) -> Gradients:
    names = ("hidden", "weight", "bias")
    arguments = backward_arguments(linear_logp_op, saved, *grads[:2])
    gradients = linear_logp_backward_op.call(*arguments, *map(saved.wants, names))
    return dict(zip(names, gradients, strict=True))


# Ops and public functions

_RESULTS = ("logp", "entropy", "statistics")

embedding_op = Op(
    "embedding",
    family="tokens",
    reference=_embedding,
    check=_check_embedding,
    check_values=_check_ids,
    backward=Backward(_embedding_gradients, saves=("ids",), describes=("weight",)),
    samples=_SAMPLES + "embedding",
)
# These two are of `linear`'s family. So in deterministic mode, `linear_logp` has the bits of `logp`
# on the logits of `linear`.
logp_op = Op(
    "logp",
    family="product",
    reference=_logp,
    check=_check_logp,
    check_values=_check_targets,
    backward=Backward(_logp_gradients, ("logits", "targets", *_RESULTS[1:]), _RESULTS),
    samples=_SAMPLES + "logp",
)
linear_logp_op = Op(
    "linear_logp",
    family="product",
    reference=_linear_logp,
    check=_check_linear_logp,
    check_values=_check_linear_targets,
    backward=Backward(
        _linear_logp_gradients, ("hidden", "weight", "targets", "bias", *_RESULTS[1:]), _RESULTS
    ),
    samples=_SAMPLES + "linear_logp",
)


@embedding_op.function
def embedding(ids: Tensor, weight: Tensor, *, padding_idx: int | None = None) -> Tensor:
    """Return `weight[ids]`. The row `padding_idx` gets no gradient.

    The gradient of a row sums its tokens in a fixed order.
    """
    return embedding_op.call(ids, weight, padding_idx)


@logp_op.function
def logp(
    logits: Tensor,
    targets: Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Any:
    """Return `log_softmax(logits / temperature)` at the targets, in fp32.

    A row whose target is `ignore_index` is not read, and gives 0 and no gradient. Logits may be
    minus infinity. With `return_entropy`, the result is `(logp, entropy)`, from the same pass.
    """
    keep = will_differentiate(logits)
    results = logp_op.call(logits, targets, temperature, ignore_index, return_entropy, keep)
    return results[:2] if return_entropy else results[0]


@linear_logp_op.function
def linear_logp(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Any:
    """Return `logp(linear(hidden, weight, bias, out_dtype=torch.float32), targets, ...)`.

    It never holds all the logits, in the backward pass either.
    """
    if is_autocasting():
        hidden, weight = lowered(hidden, weight)
    keep = will_differentiate(hidden, weight, bias)
    results = linear_logp_op.call(
        hidden, weight, targets, bias, temperature, ignore_index, return_entropy, keep
    )
    return results[:2] if return_entropy else results[0]
