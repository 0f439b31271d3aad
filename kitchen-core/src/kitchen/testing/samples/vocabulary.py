"""Samples and error bounds of the steps of `logp` on a vocabulary that lies in shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen.ops import vocabulary as steps
from kitchen.testing.accuracy import Accuracy, Arguments, Marks, finite
from kitchen.testing.sample import Axis, Channels, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.tokens import LOGP_FLOOR, LOGP_ULPS
from kitchen.testing.suite import Samples

_Shape = tuple[int | Axis, ...]
_ROWS = (Tokens("batch", 2), Tokens("tokens", 3))
_TWO = (Tokens("tokens", 2),)
_WIDTH = Channels("width", 72, may_be_empty=False)
_LOWEST = torch.finfo(torch.float32).min
_FP32 = (torch.float32,)


def _exponents(given: Arguments, values: Tensor, peak: Tensor) -> Tensor:
    return (values - peak) * (math.log2(math.e) / given.temperature)


def _ignored(axes: int, *names: str) -> Callable[[Arguments], Marks]:
    """Mark the ignored rows. The first of the inputs has `axes` axes beyond those of `targets`."""

    def unused(given: Arguments) -> Marks:
        rows = given.targets == given.ignore_index
        return {names[0]: rows[(..., *[None] * axes)], **dict.fromkeys(names[1:], rows)}

    return unused


def _shard(rows: _Shape, width: int | Axis, first: int, vocabulary: int, **logits: Any) -> Any:
    """The targets lie in the shard and on both sides of it."""
    size = width.size if isinstance(width, Axis) else width
    least, limit = max(0, first - size // 4), min(vocabulary, first + size + size // 4)
    holes = (3, -100) if len(rows) > 1 else None
    return {
        "logits": Input((*rows, width), **{"spread": 3.0, **logits}),
        "targets": Input(rows, torch.int64, below=limit - least, mean=least, holes=holes),
        "first": first,
        "vocabulary": vocabulary,
    }


def _invalid(function: Callable[..., Any], valid: dict[str, Any]) -> list[Invalid]:
    """These are for two rows and a vocabulary of 10."""

    def refused(name: str, error: type[Exception], message: str, **changes: Any) -> Invalid:
        arguments = {**valid, **changes}
        return Invalid(name, function, arguments, error, message, reads_data=error is IndexError)

    beyond = Input((2,), torch.int64, values=(0, 10))
    faults = [
        refused("too_large", IndexError, "`targets` is 10 at [1], but", targets=beyond),
        refused("float_targets", TypeError, "`targets` is fp32, but", targets=Input((2,))),
        refused("temperature", ValueError, "`temperature` is 0.0, but must be", temperature=0.0),
        refused("vocabulary", ValueError, "`vocabulary` is 0, but must be", vocabulary=0),
    ]
    if "first" in valid:
        return [
            *faults,
            refused("past_the_end", ValueError, "`first` is 6, but the 5 ids", first=6),
            refused("before_the_start", ValueError, "`first` is -1, but", first=-1),
        ]
    halves = Input((2, 2, 4), torch.bfloat16)
    return [
        *faults,
        refused("halves", TypeError, "`summaries` is bf16, but", summaries=halves),
        refused("numbers", ValueError, "has shape [2, 2, 3]", summaries=Input((2, 2, 3))),
        refused("rows", ValueError, "has shape [3, 2, 4]", summaries=Input((3, 2, 4))),
        refused("no_shard", ValueError, "at least one shard", summaries=Input((2, 0, 4))),
    ]


# The shards of both ops that read logits. Those of 2, 4 or 8 ranks end where parts do.
_SHARDS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "qwen3": (_shard((1,), 18992, 3 * 18992, 151936), {"dtypes": (torch.bfloat16,)}),
    "tail": (_shard(_ROWS, 1003, 1003, 2006), {}),
    "long_parts": ({**_shard(_TWO, 2309, 2 * 2309, 4 * 2309), "temperature": 2.5}, {}),
    "cut_parts": (_shard(_TWO, 3001, 3001, 3 * 3001), {}),
    "whole": (_shard(_ROWS, 200, 0, 200), {}),
    "one_row": (_shard((), 100, 0, 400), {}),
    "one_id": (_shard((Tokens("tokens", 300),), 1, 1, 2), {}),
    "transposed": (_shard((3,), 200, 200, 400, order=(1, 0)), {}),
    "other_ignore_index": ({**_shard((40,), 3, 3, 6), "ignore_index": 4}, {}),
    "minus_inf": (_shard(_ROWS, 201, 0, 402, holes=(2, -math.inf)), {}),
    "one_finite": (_shard((3,), 40, 40, 80, holes=(1, -math.inf)), {}),  # As after top-k.
}
_REQUIRED = ("qwen3", "tail")


# logp_shard


def _summary_terms(given: Arguments) -> Tensor:
    peak = steps.logp_shard_op.reference(*given)[..., :1]
    exponents = _exponents(given, given.logits, peak)
    sizes = finite(exponents).abs()
    of_powers = finite(exponents.exp2()) * (2 + sizes)
    total, moment = (terms.sum(-1, keepdim=True) for terms in (of_powers, of_powers * sizes))
    return torch.cat([0 * total, total, moment, 0 * total], -1)


logp_shard = Samples(
    [
        Sample(
            "small",
            steps.logp_shard,
            {**_shard(_ROWS, _WIDTH, 72, 288), "temperature": 0.7},
            required=True,
            varied=True,
        ),
        *(
            Sample(name, steps.logp_shard, arguments, required=name in _REQUIRED, **flags)
            for name, (arguments, flags) in _SHARDS.items()
        ),
        Sample("loud", steps.logp_shard, _shard(_ROWS, 200, 0, 400, spread=60.0)),
    ],
    Accuracy(LOGP_ULPS, terms=_summary_terms, floor=LOGP_FLOOR),
    invalid=_invalid(steps.logp_shard, _shard((2,), 5, 5, 10)),
    flops=lambda call: 6 * call["logits"].numel,
    digests=digests_of(__name__),
    row_major=True,
    unused=_ignored(1, "logits"),
)


# logp_join


def _join_terms(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    peaks, totals, moments, chosen = given.summaries.unbind(-1)
    peak = peaks.amax(-1)
    exponents = _exponents(given, peaks, peak[..., None])
    powers, sizes = finite(exponents.exp2()), finite(exponents).abs()
    total = (totals * powers).sum(-1)
    of_total = (totals * powers * (2 + sizes)).sum(-1)
    of_moment = ((moments.abs() + totals * sizes) * powers * (2 + sizes)).sum(-1)
    of_logarithm = total.log().abs() + of_total / total
    of_logp = (chosen.amax(-1) - peak).abs() / given.temperature + of_logarithm
    return of_logp, of_logarithm + of_moment / total, torch.stack([0 * peak, of_total], -1)


def _join(name: str, summaries: Input, temperature: float = 1.0, **flags: Any) -> Sample:
    rows = summaries.shape[:-2]
    targets = Input(rows, torch.int64, below=10, holes=(3, -100) if len(rows) > 1 else None)
    arguments = {"summaries": summaries, "targets": targets, "vocabulary": 10}
    arguments["temperature"] = temperature
    return Sample(name, steps.logp_join, arguments, dtypes=_FP32, **flags)


def _positive(rows: _Shape, shards: int) -> Input:
    """Any numbers will do for summaries, if the totals are at least 1."""
    return Input((*rows, shards, 4), mean=7.0, spread=2.0)


# They are written out, since a variant could put NaN or infinity where no summary has it.
_EMPTY = (_LOWEST, 0.0, 0.0, -math.inf)
_PAIRS = [
    (2.5, 7.25, -11.0, 0.5, 3.0, 4.5, -6.75, -math.inf),
    (-1.0, 1.0, 0.0, -1.0, -1.0, 1.0, 0.0, -math.inf),
    (*_EMPTY, -2e3, 1.0, 0.0, -2e3),
    (90.0, 1.5, -0.5, -math.inf, -90.0, 3.0, -2.5, -91.0),
    (1.0, 2.0, -2.0, -math.inf, 0.0, 30.0, -70.0, -1e-40),
    (4.0, 3.0, -2.0, -math.inf, *_EMPTY),
]
_SPOILED = [
    (*_EMPTY, *_EMPTY),
    (1.0, math.nan, math.nan, math.nan, 2.0, 3.0, -2.0, -math.inf),
    (1.0, 2.0, -2.0, 0.0, math.inf, math.nan, math.nan, -math.inf),
]


def _written(pairs: Sequence[tuple[float, ...]], *rows: int) -> Input:
    return Input((*rows, 2, 4), values=[number for pair in pairs for number in pair])


logp_join = Samples(
    [
        _join("small", _written(_PAIRS, 2, 3), 0.7, required=True, varied=True),
        _join("spoiled", _written(_SPOILED, 3)),
        _join("many_rows", _positive((Tokens("tokens", 300),), 8), required=True),
        _join("one_row", _positive((), 4), 2.5),
        *(_join(f"shards{shards}", _positive(_ROWS, shards)) for shards in (1, 3, 19)),
    ],
    Accuracy(LOGP_ULPS, terms=_join_terms, floor=LOGP_FLOOR),
    invalid=_invalid(steps.logp_join, dict(_join("any", _positive((2,), 2)).arguments)),
    flops=lambda call: 2 * call["summaries"].numel,
    digests=digests_of(__name__),
    row_major=True,
    unused=_ignored(2, "summaries"),
)


# logp_shard_gradient


def _gradient_terms(given: Arguments) -> Tensor:
    peak, total = given.statistics.split(1, dim=-1)
    logs = (given.logits - peak) / given.temperature - total.log()
    weights, sizes = finite(logs.exp()), 2 + finite(logs).abs()
    pull = grad = given.grad.abs()[..., None]
    if given.grad_entropy is not None:
        pull = grad + given.grad_entropy.abs()[..., None] * (sizes + given.entropy[..., None])
    ids = given.first + torch.arange(given.logits.shape[-1])
    terms = weights * pull * sizes + grad * (ids == given.targets[..., None])
    return terms / given.temperature


def _with_kept(shard: dict[str, Any], *, entropy: bool) -> dict[str, Any]:
    """Add what the forward pass kept. Every peak lies above the logits, which stay below 9."""
    rows = shard["targets"].shape
    return {
        "grad": Input(rows, torch.float32),
        "grad_entropy": Input(rows, torch.float32) if entropy else None,
        **shard,
        "entropy": Input(rows, torch.float32, mean=4.0) if entropy else None,
        "statistics": Input((*rows, 2), torch.float32, mean=10.5, spread=0.5),
    }


def _fixed(*values: float, shape: _Shape = (2, 2)) -> Input:
    return Input(shape, torch.float32, values=values)


# Only the logits vary, as in the summaries above.
_SMALL_GRADIENT = {
    **_shard((2, 2), _WIDTH, 72, 288),
    "grad": _fixed(1.0, 3.0, -0.3, 0.7),
    "grad_entropy": _fixed(0.4, 1.0, 0.0, -1.1),
    "entropy": _fixed(2.0, 1.0, 0.1, 3.3),
    "statistics": _fixed(9.0, 1.0, 9.5, 2.0, 10.0, 1.3, 9.0, 17.0, shape=(2, 2, 2)),
    "temperature": 0.7,
}

logp_shard_gradient = Samples(
    [
        Sample("small", steps.logp_shard_gradient, _SMALL_GRADIENT, required=True, varied=True),
        *(
            Sample(
                name,
                steps.logp_shard_gradient,
                _with_kept(arguments, entropy=index % 2 == 1),
                required=name in _REQUIRED,
                **flags,
            )
            for index, (name, (arguments, flags)) in enumerate(_SHARDS.items())
        ),
    ],
    Accuracy(LOGP_ULPS, terms=_gradient_terms, floor=LOGP_FLOOR, nan_for_infinity=True),
    invalid=_invalid(steps.logp_shard_gradient, _with_kept(_shard((2,), 5, 5, 10), entropy=True)),
    flops=lambda call: 4 * call["logits"].numel,
    digests=digests_of(__name__),
    row_major=True,
    unused=_ignored(1, "logits", "grad", "grad_entropy", "entropy"),
)
