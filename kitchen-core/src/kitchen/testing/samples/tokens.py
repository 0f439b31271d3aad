"""Samples and error bounds of `embedding`, `logp` and `linear_logp`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kitchen
from kitchen.testing.accuracy import Accuracy, Arguments, Marks, Terms, finite, rounding, scattered
from kitchen.testing.sample import Axis, Channels, Equivalent, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.product import (
    HALVES,
    SUM_ULPS,
    linear_terms,
    projection_faults,
    rows_of,
)
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

LOGP_ULPS = 4
# exp may flush what is below 2^-126, and an upstream gradient over a temperature then scales it.
LOGP_FLOOR = 2.0**-116

_Shape = tuple[int | Axis, ...]
_ROWS = (Tokens("batch", 2), Tokens("tokens", 3))
_TWO = (Tokens("tokens", 2),)
_VOCABULARY = Channels("vocabulary", 72, may_be_empty=False)
_IGNORED = (3, -100)


def _indices(*values: int, dtype: torch.dtype = torch.int64) -> Input:
    return Input((len(values),), dtype, values=values)


# embedding


def _embedding_gradient_terms(given: Arguments, grad: Tensor) -> dict[str, Tensor]:
    sums = torch.zeros_like(given.weight)
    return {"weight": sums.index_add_(0, given.ids.flatten(), rows_of(grad))}


def _embedding_unused(given: Arguments) -> Marks:
    rows = len(given.weight)
    unread = ~torch.isin(torch.arange(rows), given.ids)
    padding = None if given.padding_idx is None else given.ids == given.padding_idx % rows
    return {"weight": unread[:, None], 0: None if padding is None else padding[..., None]}


def _embedding(
    name: str,
    tokens: _Shape,
    rows: int | Axis,
    width: int | Axis,
    *,
    index_dtype: torch.dtype = torch.int64,
    padding_idx: int | None = None,
    **flags: Any,
) -> Sample:
    holes = None if padding_idx is None or isinstance(rows, Axis) else (3, padding_idx % rows)
    arguments = {
        "ids": Input(tokens, index_dtype, below=rows, holes=holes),
        "weight": Input((rows, width)),
        "padding_idx": padding_idx,
    }
    return Sample(name, kitchen.embedding, arguments, **flags)


def _invalid_embeddings() -> list[Invalid]:
    def refused(name: str, error: type[Exception], message: str, **changes: Any) -> Invalid:
        arguments = {"ids": _indices(0, 4), "weight": Input((5, 8)), **changes}
        reads_data = error is IndexError
        return Invalid(name, kitchen.embedding, arguments, error, message, reads_data=reads_data)

    return [
        refused("floats", TypeError, "`ids` is fp32, but must be int32 or int64", ids=Input((2,))),
        refused("weight_axes", ValueError, "`weight` has shape [5], but", weight=Input((5,))),
        refused("weight_dtype", TypeError, "`weight` is int64", weight=_indices(1, 2)),
        refused("padding_idx", ValueError, "`padding_idx` is 5, but must be one", padding_idx=5),
        refused("too_large", IndexError, "`ids` is 5 at [1], but", ids=_indices(0, 5)),
        refused("negative", IndexError, "`ids` is -1 at [0], but", ids=_indices(-1, 0)),
        refused("past_int32", IndexError, f"`ids` is {2**32} at [0]", ids=_indices(2**32)),
    ]


_FEW_ROWS = dataclasses.replace(_VOCABULARY, size=5)

embedding = Samples(
    [
        _embedding("small", _ROWS, _FEW_ROWS, Channels("width", 72), required=True, varied=True),
        _embedding("qwen3", (1, Tokens("tokens", 5)), 7, 4096, required=True),
        _embedding("smollm2", _ROWS, 41, 576, padding_idx=2, required=True),
        _embedding("tail", _ROWS, 4, 1003, index_dtype=torch.int32, required=True),
        _embedding("last_is_padding", _ROWS, 4, 19, padding_idx=-1),
        _embedding("first_is_padding", _ROWS, 4, 19, padding_idx=0),
        _embedding("one_id", (), 9, 40),
        _embedding("many_ids", (Tokens("tokens", 300),), 70001, 1),
        # The sum for one id crosses leaves and parts.
        _embedding("repeated", (Tokens("tokens", 4700),), 2, 9),
    ],
    Accuracy(0, SUM_ULPS, gradient_terms=_embedding_gradient_terms),
    invalid=_invalid_embeddings(),
    flops=lambda call: 0,
    digests=digests_of(__name__),
    row_major=True,
    unused=_embedding_unused,
)


# The terms of log-probabilities


class _LogpTerms:
    """The terms of `logp` on logits that are themselves off by some ulps of `logit_terms`."""

    def __init__(self, given: Arguments, logits: Tensor, logit_terms: Tensor) -> None:
        self._temperature = given.temperature
        self._counts = given.targets != given.ignore_index
        index = given.targets.where(self._counts, 0).long()[..., None]
        self._chosen = torch.zeros_like(logits).scatter_(-1, index, 1)
        logs = (logits / given.temperature).log_softmax(-1)
        self._weights, logs = finite(logs.exp()), finite(logs)
        own = 1 - logs + finite(logit_terms) / given.temperature
        self._of_logs = own + self._mean(own)
        self._of_slopes = 1 + (logs - self._mean(logs)).abs()
        self._of_entropy = self._mean(self._of_logs * self._of_slopes)

    def _mean(self, values: Tensor) -> Tensor:
        return (self._weights * values).sum(-1, keepdim=True)

    def results(self) -> tuple[Tensor, Tensor, None]:
        of_logp = (self._of_logs * self._chosen).sum(-1)
        return of_logp * self._counts, self._of_entropy.squeeze(-1) * self._counts, None

    def gradient(self, grad: Tensor, grad_entropy: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the most that the gradient of a logit can be, and its terms."""
        grad = finite(grad)[..., None]
        other = 0 if grad_entropy is None else finite(grad_entropy)[..., None]
        pull = self._weights * (grad + other * self._of_slopes)
        terms = pull * self._of_logs + self._weights * other * self._of_entropy
        scale = self._counts[..., None] / self._temperature
        return (pull + grad * self._chosen) * scale, (terms + grad * self._chosen) * scale


def _logp_terms(given: Arguments) -> _LogpTerms:
    """A kernel may divide by the temperature first, and so round the logits, as PyTorch would."""
    return _LogpTerms(given, given.logits, given.logits.abs() * (given.temperature != 1))


def _linear_logp_terms(given: Arguments) -> _LogpTerms:
    operands = (given.hidden, given.weight, given.bias)
    terms = linear_terms(*operands) * SUM_ULPS / LOGP_ULPS
    return _LogpTerms(given, torch.nn.functional.linear(*operands), terms)


def _linear_logp_gradient_terms(given: Arguments, *grads: Any) -> dict[str, Tensor | Terms]:
    """Matrix units take the gradient of the logits in the dtype of the hidden states."""
    sizes, terms = _linear_logp_terms(given).gradient(*grads[:2])
    terms = terms + sizes * SUM_ULPS / LOGP_ULPS
    relative, absolute = rounding(given.call["hidden"].dtype)
    errors = sizes * relative + absolute * (sizes > 0)
    weight, hidden = finite(given.weight).abs(), rows_of(finite(given.hidden)).abs()
    return {
        "hidden": Terms(terms @ weight, scattered(errors, weight)),
        "weight": Terms(rows_of(terms).T @ hidden, scattered(rows_of(errors).T, hidden)),
        "bias": Terms(terms, errors),
    }


def _ignored(first: str) -> Callable[[Arguments], Marks]:
    def unused(given: Arguments) -> Marks:
        rows = given.targets == given.ignore_index
        return {first: rows[..., None], 0: rows, 1: rows}

    return unused


def _invalid_targets(refused: Callable[..., Invalid]) -> list[Invalid]:
    """These are for two rows and five tokens."""
    beyond = [
        refused("too_large", IndexError, "`targets` is 5 at [1], but", targets=_indices(0, 5)),
        refused("negative", IndexError, "`targets` is -1 at [0], but", targets=_indices(-1, -100)),
        refused("not_ignored", IndexError, "is -100 at", targets=_indices(0, -100), ignore_index=1),
    ]
    return [
        refused("float_targets", TypeError, "`targets` is fp32, but", targets=Input((2,))),
        refused("targets_shape", ValueError, "`targets` has shape [1]", targets=_indices(0)),
        refused("temperature", ValueError, "`temperature` is 0.0, but must be", temperature=0.0),
        *(dataclasses.replace(invalid, reads_data=True) for invalid in beyond),
    ]


# logp


def _targets(rows: _Shape, vocabulary: int | Axis, **options: Any) -> Input:
    return Input(rows, options.pop("dtype", torch.int64), below=vocabulary, **options)


def _logp(
    name: str,
    rows: _Shape,
    vocabulary: int | Axis,
    options: dict[str, Any] | None = None,
    *,
    logits: dict[str, Any] | None = None,
    **flags: Any,
) -> Sample:
    arguments = {
        "logits": Input((*rows, vocabulary), **{"spread": 3.0, **(logits or {})}),
        "targets": _targets(rows, vocabulary, holes=_IGNORED if len(rows) > 1 else None),
    }
    return Sample(name, kitchen.logp, {**arguments, **(options or {})}, **flags)


_ENTROPY = {"return_entropy": True}
_ALL_OPTIONS = {"temperature": 0.7, **_ENTROPY}
_ENDS = _indices(0, 1002, 1000, dtype=torch.int32)
_ZERO_IGNORED = {"targets": _targets(_ROWS, 40, holes=(2, 0)), "ignore_index": 0}


_refused_logp = refuser(kitchen.logp, logits=Input((2, 5)), targets=_indices(0, 4))


logp = Samples(
    [
        _logp("small", _ROWS, _VOCABULARY, _ALL_OPTIONS, required=True, varied=True),
        _logp("qwen3", (1,), 151936, dtypes=(torch.bfloat16,), required=True),
        _logp("gpt2", _TWO, 50257, _ENTROPY, dtypes=(torch.float32,), required=True),
        _logp("plain", _ROWS, 576, required=True),
        _logp("tail", (3,), 1003, {"targets": _ENDS}, required=True),
        # Each of the eight parts has more than one leaf.
        _logp("long_rows", _TWO, 8237, _ALL_OPTIONS),
        _logp("one_row", (), 100),
        _logp("transposed", (3,), 200, logits={"order": (1, 0)}),
        _logp("many_rows", (Tokens("tokens", 300),), 5, _ENTROPY),
        _logp("other_temperature", _ROWS, 200, {"temperature": 2.5}),
        _logp("other_ignore_index", _ROWS, 40, _ZERO_IGNORED),
        _logp("loud", _ROWS, 200, _ENTROPY, logits={"spread": 60.0}),
        _logp("large_mean", _ROWS, 200, _ENTROPY, logits={"mean": -2e3}),
        _logp("minus_inf", _ROWS, 201, _ALL_OPTIONS, logits={"holes": (2, -math.inf)}),
        # As after top-k, whole parts hold nothing else.
        _logp("one_finite", (1,), 2309, _ENTROPY, logits={"holes": (1, -math.inf)}),
    ],
    Accuracy(
        LOGP_ULPS,
        LOGP_ULPS,
        terms=lambda given: _logp_terms(given).results(),
        gradient_terms=lambda given, *grads: {"logits": _logp_terms(given).gradient(*grads[:2])[1]},
        floor=LOGP_FLOOR,
        selects=True,
    ),
    invalid=[
        _refused_logp("integers", TypeError, "`logits` is int64", logits=_indices(1, 2)),
        _refused_logp("no_token", ValueError, "needs at least one token", logits=Input((2, 0))),
        *_invalid_targets(_refused_logp),
    ],
    flops=lambda call: 4 * call["logits"].numel,
    digests=digests_of(__name__),
    row_major=True,
    unused=_ignored("logits"),
)


# linear_logp


def _unfused(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, **options: Any
) -> Any:
    logits = kitchen.linear(hidden, weight, bias, out_dtype=torch.float32)
    return kitchen.logp(logits, targets, **options)


def _linear_logp(
    name: str,
    rows: _Shape,
    width: int | Axis,
    vocabulary: int | Axis,
    options: dict[str, Any] | None = None,
    *,
    weight: dict[str, Any] | None = None,
    **flags: Any,
) -> Sample:
    spread = 2 / math.sqrt(width.size if isinstance(width, Axis) else width)
    arguments = {
        "hidden": Input((*rows, width)),
        "weight": Input((vocabulary, width), **{"spread": spread, **(weight or {})}),
        "targets": _targets(rows, vocabulary, holes=_IGNORED if len(rows) > 1 else None),
        **(options or {}),
    }
    unfused = [Equivalent("unfused", _unfused, ())]
    return Sample(name, kitchen.linear_logp, arguments, equivalents=unfused, **flags)


def _linear_logp_samples() -> list[Sample]:
    required = functools.partial(_linear_logp, required=True)
    options = {"bias": Input((_VOCABULARY,)), **_ALL_OPTIONS}
    banned = {"bias": Input((201,), torch.float32, holes=(2, -math.inf)), **_ENTROPY}
    many = (Tokens("batch", 3), Tokens("tokens", 770))
    return [
        required("small", _ROWS, Channels("width", 24), _VOCABULARY, options, varied=True),
        required("qwen3", _TWO, 4096, 19),
        required("smollm2", _ROWS, 576, 75),
        required("tail", (3,), 37, 1003, {"targets": _ENDS}),
        required("fp32_weight", _ROWS, 40, 33, weight={"dtype": torch.float32}, dtypes=HALVES),
        _linear_logp("transposed", _ROWS, 40, 133, weight={"order": (1, 0)}),
        _linear_logp("long_rows", (Tokens("tokens", 5),), 7, 8237, _ALL_OPTIONS),
        _linear_logp("one_row", (), 40, 100),
        # The gradient of the weight crosses leaves, parts and any kernel's chunks of tokens.
        _linear_logp("many_rows", many, 5, 9, {"bias": Input((9,))}),
        _linear_logp("other_temperature", _ROWS, 24, 40, {"temperature": 2.5}),
        _linear_logp("other_ignore_index", _ROWS, 24, 40, _ZERO_IGNORED),
        _linear_logp("loud", _ROWS, 24, 200, _ENTROPY, weight={"spread": 12.0}),
        _linear_logp("minus_inf", _ROWS, 24, 201, banned),
    ]


_refused, _faults = projection_faults(kitchen.linear_logp, "hidden", targets=_indices(0, 4))

linear_logp = Samples(
    _linear_logp_samples(),
    Accuracy(
        LOGP_ULPS,
        LOGP_ULPS,
        terms=lambda given: _linear_logp_terms(given).results(),
        gradient_terms=_linear_logp_gradient_terms,
        floor=LOGP_FLOOR,
        selects=True,
    ),
    invalid=[
        *_faults,
        _refused("no_token", ValueError, "needs at least one token", weight=Input((0, 8))),
        *_invalid_targets(_refused),
    ],
    flops=lambda call: 2 * call["targets"].numel * call["weight"].numel,
    digests=digests_of(__name__),
    row_major=True,
    unused=_ignored("hidden"),
)
