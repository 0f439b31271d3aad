"""Samples and error bounds of the activations and of `add`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import kitchen
from kitchen.dispatch.call import Call
from kitchen.testing.accuracy import Accuracy, Arguments
from kitchen.testing.sample import Channels, Input, Invalid, Packed, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.suite import Samples

# exp may flush what is below 2^-126, and an input of up to 90 and two more factors then scale it.
_FLOOR = 2.0**-116

_SMALL = (Tokens("batch", 2), Tokens("tokens", 3), Channels("width", 72))
_TAIL = (Tokens("tokens", 3), Channels("width", 1003))
_QWEN3 = (1, Tokens("tokens", 2), Channels("width", 12288))
_SMOLLM2 = (Tokens("batch", 2), Tokens("tokens", 3), Channels("width", 1536))
_ROWS = Input((2, 8))


def per_element(flops: int) -> Callable[[Call], int]:
    """Count so many operations for each element of the first result."""
    return lambda call: flops * sum(meta.numel for meta in call.outputs[:1] if meta)


# Terms


def _silu_slope_terms(x: Tensor) -> Tensor:
    """The slope is s + x * s - x * s^2, where s is the sigmoid."""
    return torch.sigmoid(x) * x.abs().clamp(min=1)


def _gelu_terms(x: Tensor) -> Tensor:
    """The value is x / 2 + x * erf / 2, or the same with tanh."""
    return x.abs() / 2


def _gelu_slope_terms(x: Tensor, approximate: str) -> Tensor:
    """The slope is 1 / 2 + erf / 2 + x * density. With tanh, the density is a difference too."""
    if approximate == "none":
        return torch.full_like(x, 0.5)
    # Further out, the sigmoid is 0 or 1 to fp32's precision, and the difference is exact.
    x = x.clamp(-6, 6)
    factor = 2 * math.sqrt(2 / math.pi)
    sigmoid = torch.sigmoid(factor * x * (1 + 0.044715 * x * x))
    return (x.abs() * sigmoid * factor * (1 + 3 * 0.044715 * x * x)).clamp(min=0.5)


def _swiglu_gradient_terms(given: Arguments, grad: Tensor) -> dict[str, Tensor]:
    limit = math.inf if given.limit is None else given.limit
    slope = _silu_slope_terms(given.gate.clamp(max=limit))
    return {"gate": grad * given.up.abs().clamp(max=limit) * slope}


def _geglu_gradient_terms(given: Arguments, grad: Tensor) -> dict[str, Tensor]:
    slope = _gelu_slope_terms(given.gate, given.approximate)
    return {"gate": grad * given.up.abs() * slope, "up": grad * _gelu_terms(given.gate)}


# Samples


def _activations(
    function: Callable[..., Any], names: Sequence[str], suffix: str = "", **options: Any
) -> list[Sample]:
    def sample(name: str, first: Input, **flags: Any) -> Sample:
        inputs = dict(zip(names, (first, Input(first.shape)), strict=False))
        return Sample(name + suffix, function, {**inputs, **options}, **flags)

    halves = Packed(tuple(names), -1)
    return [
        sample("small", Input(_SMALL, spread=2), required=True, varied=True),
        sample("qwen3", Input(_QWEN3, spread=2), required=True),
        sample("packed", Input(_SMOLLM2, spread=2), required=True, packed=halves),
        sample("tail", Input(_TAIL), required=True),
        sample("near_zero", Input(_TAIL, spread=1e-3)),
        sample("saturated", Input(_TAIL, spread=40)),
        sample("huge", Input(_SMALL, spread=5e3)),
        sample("scalar", Input(())),
    ]


def _not_float(function: Callable[..., Any], name: str, **others: Any) -> list[Invalid]:
    integers = {name: Input((2, 8), torch.int64, below=9), **others}
    return [
        Invalid("integers", function, integers, TypeError, f"`{name}` is int64, but must be fp32"),
        Invalid("number", function, {name: 1.5, **others}, TypeError, f"`{name}` must be a tensor"),
    ]


def _invalid_gated(function: Callable[..., Any]) -> list[Invalid]:
    short = {"gate": _ROWS, "up": Input((1, 8))}
    narrow = {"gate": _ROWS, "up": Input((2, 8), torch.bfloat16)}
    return [
        *_not_float(function, "gate", up=_ROWS),
        Invalid("shapes", function, short, ValueError, "`up` has shape [1, 8], but must be [2, 8]"),
        Invalid("dtypes", function, narrow, TypeError, "`up` is bf16, but must be fp32"),
    ]


def _bad_approximation(function: Callable[..., Any], **inputs: Input) -> Invalid:
    message = "`approximate` is 'fast', but must be 'none' or 'tanh'"
    return Invalid("approximate", function, {**inputs, "approximate": "fast"}, ValueError, message)


silu = Samples(
    _activations(kitchen.silu, ["x"]),
    Accuracy(
        forward=4,
        backward=6,
        gradient_terms=lambda given, grad: {"x": grad * _silu_slope_terms(given.x)},
        floor=_FLOOR,
    ),
    invalid=_not_float(kitchen.silu, "x"),
    flops=per_element(4),
    digests=digests_of(__name__),
)

gelu = Samples(
    [
        *_activations(kitchen.gelu, ["x"]),
        *_activations(kitchen.gelu, ["x"], "_tanh", approximate="tanh"),
    ],
    Accuracy(
        forward=12,
        backward=6,
        terms=lambda given: _gelu_terms(given.x),
        gradient_terms=lambda given, grad: {
            "x": grad * _gelu_slope_terms(given.x, given.approximate)
        },
        floor=_FLOOR,
        nan_for_infinity=True,  # PyTorch's own gelu(inf) is NaN in fp32, and inf in fp64.
    ),
    invalid=[*_not_float(kitchen.gelu, "x"), _bad_approximation(kitchen.gelu, x=_ROWS)],
    flops=per_element(5),
    digests=digests_of(__name__),
)

swiglu = Samples(
    [
        *_activations(kitchen.swiglu, ["gate", "up"]),
        Sample(
            "limit",
            kitchen.swiglu,
            {"gate": Input(_SMALL, spread=6), "up": Input(_SMALL, spread=6), "limit": 7.0},
            required=True,
            varied=True,
        ),
        Sample(
            "other_limit",
            kitchen.swiglu,
            {"gate": Input(_SMALL, spread=2), "up": Input(_SMALL, spread=2), "limit": 1.25},
        ),
        Sample(
            "at_limit",
            kitchen.swiglu,
            {
                "gate": Input((6,), values=[7, -7, 7, 8, -8, 0]),
                "up": Input((6,), values=[7, -7, 8, 7, -8, -7]),
                "limit": 7.0,
            },
        ),
    ],
    Accuracy(forward=4, backward=6, gradient_terms=_swiglu_gradient_terms, floor=_FLOOR),
    invalid=[
        *_invalid_gated(kitchen.swiglu),
        Invalid(
            "limit",
            kitchen.swiglu,
            {"gate": _ROWS, "up": _ROWS, "limit": -1.0},
            ValueError,
            "`limit` is -1.0, but must be at least 0",
        ),
    ],
    flops=per_element(5),
    digests=digests_of(__name__),
)

geglu = Samples(
    [
        *_activations(kitchen.geglu, ["gate", "up"]),
        *_activations(kitchen.geglu, ["gate", "up"], "_tanh", approximate="tanh"),
    ],
    Accuracy(
        forward=12,
        backward=12,
        terms=lambda given: _gelu_terms(given.gate) * given.up.abs(),
        gradient_terms=_geglu_gradient_terms,
        floor=_FLOOR,
        nan_for_infinity=True,
    ),
    invalid=[
        *_invalid_gated(kitchen.geglu),
        _bad_approximation(kitchen.geglu, gate=_ROWS, up=_ROWS),
    ],
    flops=per_element(6),
    digests=digests_of(__name__),
)


def _sum(
    name: str, a: tuple[Any, ...], b: tuple[Any, ...], alpha: float = 1.0, **flags: Any
) -> Sample:
    return Sample(name, kitchen.add, {"a": Input(a), "b": Input(b), "alpha": alpha}, **flags)


_HIDDEN = (1, Tokens("tokens", 3), Channels("width", 4096))
_MANY_ROWS = (Tokens("tokens", 2309), Channels("width", 19))

add = Samples(
    [
        _sum("small", _SMALL, _SMALL, 0.3, required=True, varied=True),
        _sum("qwen3", _HIDDEN, _HIDDEN, required=True),
        _sum("tail", _TAIL, _TAIL, -1.0, required=True),
        _sum("bias", _SMOLLM2, _SMOLLM2[-1:], required=True),
        _sum("outer", (_TAIL[0], 1), (1, _TAIL[1]), 2.5),
        _sum("many_rows", _MANY_ROWS, _MANY_ROWS[-1:]),
        _sum("scalar", _TAIL, ()),
    ],
    Accuracy(
        forward=2,
        backward=4,
        terms=lambda given: torch.maximum(given.a.abs(), (given.alpha * given.b).abs()),
        gradient_terms=lambda given, grad: {"a": grad, "b": grad * abs(given.alpha)},
    ),
    invalid=[
        *_not_float(kitchen.add, "a", b=_ROWS),
        Invalid(
            "shapes",
            kitchen.add,
            {"a": _ROWS, "b": Input((3, 8))},
            ValueError,
            "`b` has shape [3, 8], but must broadcast with [2, 8]",
        ),
        Invalid(
            "dtypes",
            kitchen.add,
            {"a": _ROWS, "b": Input((2, 8), torch.float16)},
            TypeError,
            "`b` is fp16, but must be fp32",
        ),
        Invalid(
            "alpha",
            kitchen.add,
            {"a": _ROWS, "b": _ROWS, "alpha": math.inf},
            ValueError,
            "`alpha` is inf, but must be finite",
        ),
    ],
    flops=per_element(2),
    digests=digests_of(__name__),
)
