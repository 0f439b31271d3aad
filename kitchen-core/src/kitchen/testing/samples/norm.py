"""Samples and error bounds of the norms."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kitchen
from kitchen.dispatch.op import ops
from kitchen.testing.accuracy import Accuracy, Arguments, rounded
from kitchen.testing.sample import Axis, Channels, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.activation import per_element
from kitchen.testing.suite import Samples

FORWARD_ULPS = 8
BACKWARD_ULPS = 10

_BATCH, _TOKENS = Tokens("batch", 2), Tokens("tokens", 3)
_ROWS = Input((2, 8))


# Terms


class NormTerms(NamedTuple):
    """The terms of `normalised(x) * (weight + offset) + bias`, and of its gradients."""

    x: Tensor
    weight: Tensor | None
    eps: float
    offset: float = 0.0
    centre: bool = False

    def _rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the size of the normalised rows, that of their terms, and the factor."""
        rows, terms = self.x, self.x.abs()
        if self.centre:
            rows = rows - rows.mean(-1, keepdim=True)
            terms = torch.maximum(terms, terms.mean(-1, keepdim=True))
        rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + self.eps)
        return rows.abs() * rstd, terms * rstd, rstd

    def _scaled(self, sizes: Tensor) -> Tensor:
        return sizes if self.weight is None else sizes * (self.weight + self.offset).abs()

    def result(self, bias: Tensor | None) -> Tensor:
        terms = self._scaled(self._rows()[1])
        return terms if bias is None else torch.maximum(terms, bias.abs())

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms of the gradients of x and of the weight."""
        normed, normed_terms, rstd = self._rows()
        scaled = self._scaled(grad)
        projection = torch.maximum(
            normed_terms * (scaled * normed).mean(-1, keepdim=True),
            normed * (scaled * normed_terms).mean(-1, keepdim=True),
        )
        terms = torch.maximum(scaled, projection)
        if self.centre:
            terms = torch.maximum(terms, scaled.mean(-1, keepdim=True))
        return terms * rstd, grad * normed_terms


def _accuracy(
    norm: Callable[[Arguments], NormTerms], weight: str = "weight", bias: str = "bias"
) -> Accuracy:
    def gradient_terms(given: Arguments, grad: Tensor) -> dict[str, Tensor]:
        of_x, of_weight = norm(given).gradients(grad)
        return {"x": of_x, weight: of_weight, bias: grad}

    return Accuracy(
        FORWARD_ULPS,
        BACKWARD_ULPS,
        terms=lambda given: norm(given).result(getattr(given, bias, None)),
        gradient_terms=gradient_terms,
    )


def _rms_terms(given: Arguments) -> NormTerms:
    return NormTerms(given.x, given.weight, given.eps, given.weight_offset)


def _layer_terms(given: Arguments) -> NormTerms:
    return NormTerms(given.x, given.weight, given.eps, centre=True)


def _accuracy_after_add(norm: Callable[[Arguments], NormTerms], unfused: str) -> Accuracy:
    def total(given: Arguments) -> Tensor:
        return rounded(given.x + given.residual, given.call["x"].dtype)

    def exact(given: Arguments) -> tuple[Tensor, Tensor]:
        _, _, *parameters = given
        return ops[unfused].reference(total(given), *parameters), total(given)

    def terms(given: Arguments) -> tuple[Tensor, None]:
        return norm(given)._replace(x=total(given)).result(getattr(given, "bias", None)), None

    def gradient_terms(given: Arguments, grad: Tensor, grad_sum: Tensor) -> dict[str, Tensor]:
        of_sum, of_weight = norm(given)._replace(x=total(given)).gradients(grad)
        of_sum = torch.maximum(of_sum, grad_sum)
        return {"x": of_sum, "residual": of_sum, "weight": of_weight, "bias": grad}

    return Accuracy(
        FORWARD_ULPS, BACKWARD_ULPS, terms=terms, gradient_terms=gradient_terms, exact=exact
    )


# Samples


def _norms(
    function: Callable[..., Any],
    parameters: Sequence[str],
    *,
    residual: bool = False,
    adaptive: bool = False,
) -> list[Sample]:
    def sample(
        name: str,
        shape: tuple[int | Axis, ...],
        *,
        mean: float = 0.0,
        spread: float = 1.0,
        parameter_dtype: torch.dtype | None = None,
        order: tuple[int, ...] | None = None,
        **flags: Any,
    ) -> Sample:
        arguments = {"x": Input(shape, mean=mean, spread=spread, order=order)}
        if residual:
            arguments["residual"] = Input(shape, spread=spread)
        per_sample = adaptive and len(shape) == 3
        parameter_shape = (shape[0], 1, shape[-1]) if per_sample else shape[-1:]
        arguments |= dict.fromkeys(parameters, Input(parameter_shape, parameter_dtype))
        return Sample(name, function, arguments, **flags)

    def rows(width: int) -> tuple[Axis, ...]:
        return _BATCH, _TOKENS, Channels("width", width)

    halves, wide = (torch.float16, torch.bfloat16), (torch.float32, torch.float16)
    heads = (1, Tokens("heads", 4), _TOKENS, Channels("width", 128))
    quiet = sample("quiet", rows(200), spread=2e-3)
    samples = [
        sample("small", rows(72), required=True, varied=True),
        sample("qwen3", (1, Tokens("tokens", 2), Channels("width", 4096)), required=True),
        sample("smollm2", rows(576), required=True),
        sample("heads", heads, order=(0, 2, 1, 3), required=True),
        sample("tail", rows(1003), required=True),
        sample("fp32_weight", rows(200), parameter_dtype=wide[0], dtypes=halves, required=True),
        sample("bf16_weight", rows(200), parameter_dtype=halves[1], dtypes=wide, required=True),
        sample("one_row", (Channels("width", 100),)),
        # The variance is near eps here, and is nothing beside it in `zeros`.
        quiet,
        dataclasses.replace(quiet, name="large_eps", arguments={**quiet.arguments, "eps": 1e-3}),
        sample("zeros", rows(40), spread=0.0),
        # Squares overflow fp16.
        sample("loud", rows(200), spread=3e3),
        sample("large_mean", rows(200), mean=2e3),
        sample("many_rows", (Tokens("tokens", 2309), Channels("width", 19))),
        sample("long_rows", (Tokens("tokens", 2), Channels("width", 16411))),
    ]
    if not adaptive:
        return [*samples, _changed(samples, "tail", "bare", **dict.fromkeys(parameters))]
    per_token = dict.fromkeys(parameters, Input(rows(72)))
    shared_shift = Input((1, 1, Channels("width", 576)), torch.float32)
    return [
        *samples,
        _changed(samples, "small", "per_token", **per_token),
        _changed(samples, "smollm2", "shared_shift", shift=shared_shift),
    ]


def _changed(samples: Sequence[Sample], model: str, name: str, **arguments: Any) -> Sample:
    sample = next(sample for sample in samples if sample.name == model)
    changed = {**sample.arguments, **arguments}
    return dataclasses.replace(sample, name=name, arguments=changed, varied=False)


def _rms_norms(function: Callable[..., Any], *, residual: bool = False) -> list[Sample]:
    samples = _norms(function, ["weight"], residual=residual)
    # So small a weight is lost if the offset is added in a 16-bit dtype.
    weight = Input((Channels("width", 576),), spread=0.05)
    return [
        *samples,
        _changed(samples, "smollm2", "gemma", weight=weight, weight_offset=1.0),
        _changed(samples, "one_row", "other_offset", weight_offset=-0.5),
    ]


def _layer_norms(function: Callable[..., Any], *, residual: bool = False) -> list[Sample]:
    samples = _norms(function, ["weight", "bias"], residual=residual)
    return [
        *samples,
        _changed(samples, "small", "no_bias", bias=None),
        _changed(samples, "small", "no_weight", weight=None),
    ]


def _invalid(function: Callable[..., Any], *parameters: str, **others: Input) -> list[Invalid]:
    def refused(name: str, error: type[Exception], message: str, **changes: Any) -> Invalid:
        valid = {"x": _ROWS, **dict.fromkeys(parameters, Input((8,))), **others}
        return Invalid(name, function, {**valid, **changes}, error, message)

    integers = Input((8,), torch.int32, below=9)
    invalid = [
        refused("integers", TypeError, "`x` is int32, but must be fp32", x=integers),
        refused("no_axis", ValueError, "`x` has shape [], but needs at least one", x=Input(())),
        refused("eps", ValueError, "`eps` is -1.0, but must be finite and at least 0", eps=-1.0),
        refused("eps_type", TypeError, "`eps` must be a number, but is str", eps="1e-6"),
    ]
    for name in parameters:
        invalid += [
            refused(f"{name}_shape", ValueError, f"`{name}` has shape [7]", **{name: Input((7,))}),
            refused(f"{name}_dtype", TypeError, f"`{name}` is int32", **{name: integers}),
        ]
    if "residual" in others:
        narrow = Input((2, 8), torch.bfloat16)
        invalid += [
            refused("residual_shape", ValueError, "`residual` has shape [8]", residual=Input((8,))),
            refused("residual_dtype", TypeError, "`residual` is bf16", residual=narrow),
        ]
    if parameters == ("weight",):
        message = "`weight_offset` is 1.0, but must be 0 without a `weight`"
        invalid.append(refused("offset", ValueError, message, weight=None, weight_offset=1.0))
    return invalid


rms_norm = Samples(
    _rms_norms(kitchen.rms_norm),
    _accuracy(_rms_terms),
    invalid=_invalid(kitchen.rms_norm, "weight"),
    flops=per_element(4),
    digests=digests_of(__name__),
)

layer_norm = Samples(
    _layer_norms(kitchen.layer_norm),
    _accuracy(_layer_terms),
    invalid=_invalid(kitchen.layer_norm, "weight", "bias"),
    flops=per_element(7),
    digests=digests_of(__name__),
)

add_rms_norm = Samples(
    _rms_norms(kitchen.add_rms_norm, residual=True),
    _accuracy_after_add(_rms_terms, "rms_norm"),
    invalid=_invalid(kitchen.add_rms_norm, "weight", residual=_ROWS),
    flops=per_element(5),
    digests=digests_of(__name__),
)

add_layer_norm = Samples(
    _layer_norms(kitchen.add_layer_norm, residual=True),
    _accuracy_after_add(_layer_terms, "layer_norm"),
    invalid=_invalid(kitchen.add_layer_norm, "weight", "bias", residual=_ROWS),
    flops=per_element(8),
    digests=digests_of(__name__),
)

adaln = Samples(
    _norms(kitchen.adaln, ["scale", "shift"], adaptive=True),
    _accuracy(
        lambda given: NormTerms(given.x, given.scale, given.eps, 1.0, centre=True), "scale", "shift"
    ),
    invalid=_invalid(kitchen.adaln, "scale", "shift"),
    flops=per_element(8),
    digests=digests_of(__name__),
)

rms_adaln = Samples(
    _norms(kitchen.rms_adaln, ["scale", "shift"], adaptive=True),
    _accuracy(lambda given: NormTerms(given.x, given.scale, given.eps, 1.0), "scale", "shift"),
    invalid=_invalid(kitchen.rms_adaln, "scale", "shift"),
    flops=per_element(6),
    digests=digests_of(__name__),
)
