"""Samples and error bounds of the int8 quantizers."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from kitchen import quant
from kitchen.ops.quant.int8 import smoothed
from kitchen.ops.quant.rounding import noise
from kitchen.testing.accuracy import Accuracy, Arguments, Sizes, Terms
from kitchen.testing.sample import Channels, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

FP32, BF16 = torch.float32, torch.bfloat16
INTEGERS = Input((2, 8), torch.int32, below=9)

_BATCH, _TOKENS, _WIDTH = Tokens("batch", 2), Tokens("tokens", 3), Channels("width", 40)
# With 127 as the largest, each of these is its own ratio.
_TIES = [127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 125.5, 126.5, -126.5, -127, -0.0]


def codes(*shape: Any, **options: Any) -> Input:
    """Any int8, -128 included."""
    return Input(shape, torch.int8, below=256, **options)


def scales(*shape: Any, dtype: torch.dtype | None = FP32) -> Input:
    return Input(shape, dtype, mean=0.01, spread=0.002)


def near_a_tie(ratios: Tensor, distance: Tensor | float) -> Tensor:
    """Mark with 1 the ratios that so small an error could give another code."""
    return ((ratios - ratios.floor() - 0.5).abs() <= distance).double()


def _code_terms(values: Tensor, scale: Tensor, seed: int) -> tuple[Sizes, Sizes]:
    """A kernel without a guarantee may multiply by an inverse, which is a few ulps off."""
    ratios = values.double() / scale
    distance = ratios.abs() * 2.0**-21
    slack = near_a_tie(ratios + noise(ratios, seed) - 0.5 if seed else ratios, distance)
    return Terms(slack, slack), None


# dynamic_quant


def _row_terms(given: Arguments) -> tuple[Sizes, Sizes]:
    values = smoothed(given.x, given.smooth, given.token_counts)
    return _code_terms(values, given.call.op.reference(*given)[1], given.seed)


def _counts(*counts: int, dtype: torch.dtype = torch.int64) -> Input:
    return Input((len(counts),), dtype, values=counts)


def _row_samples() -> list[Sample]:
    def sample(name: str, x: Input, arguments: dict[str, Any], **flags: Any) -> Sample:
        return Sample(name, quant.dynamic_quant, {"x": x, **arguments}, **flags)

    required = functools.partial(sample, required=True)
    experts = {"smooth": Input((5, 72), mean=2), "token_counts": _counts(0, 4, 0, 2, 0)}
    wide = {"smooth": Input((2, 72), FP32), "token_counts": _counts(1, 5, dtype=torch.int32)}
    seeded = {"x": Input((2, 3, 71), order=(1, 0, 2)), "stochastic_rounding": 2**40 + 7}
    smooth = {"smooth": Input((_WIDTH,), mean=2)}
    return [
        required("small", Input((_BATCH, _TOKENS, _WIDTH)), smooth, varied=True),
        required("qwen3", Input((1, _TOKENS, 4096)), {}),
        required("tail", Input((_TOKENS, 2309)), {}),
        required("experts", Input((6, 72)), experts),
        sample("batched_experts", Input((2, 3, 72), order=(1, 0, 2)), wide),
        required("zeros", Input((2, 16), values=[0] * 16 + [1] * 16), {}),
        sample("ties", Input((1, len(_TIES)), values=_TIES), {}),
        sample("one_row", Input((21,)), {}),
        sample("faint", Input((_TOKENS, 40), spread=1e-29), {}, dtypes=(FP32, BF16)),
        sample("loud", Input((_TOKENS, 40), spread=1e38), {}, dtypes=(FP32, BF16)),
        Sample("rowwise", quant.quantize_int8_rowwise, {"x": Input((_TOKENS, 576))}, required=True),
        Sample("seeded", quant.quantize_int8_rowwise, seeded),
    ]


def _invalid_rows() -> list[Invalid]:
    experts = {"smooth": Input((2, 8)), "token_counts": _counts(1, 2)}
    refused = refuser(quant.dynamic_quant, x=Input((3, 8)), **experts)
    wrong = functools.partial(refused, reads_data=True)
    return [
        refused("integers", TypeError, "`x` is int32", x=INTEGERS),
        refused("no_axis", ValueError, "`x` has shape [], but", x=Input(())),
        refused("smooth_shape", ValueError, "but must be [2, 8]", smooth=Input((3, 8))),
        refused("smooth_alone", ValueError, "but must be [8]", token_counts=None),
        refused("counts_alone", ValueError, "`smooth` is None, but is needed", smooth=None),
        refused("counts_dtype", TypeError, "`token_counts` is fp32", token_counts=Input((2,))),
        wrong("sum", ValueError, "adds up to 4, but must add up to 3", token_counts=_counts(2, 2)),
        wrong("negative", ValueError, "is -1 at index 1", token_counts=_counts(4, -1)),
        refuser(quant.quantize_int8_rowwise, x=Input((3, 8)))(
            "seed", TypeError, "`stochastic_rounding` must be an integer", stochastic_rounding=0.5
        ),
    ]


dynamic_quant = Samples(
    _row_samples(),
    Accuracy(2, terms=_row_terms),
    invalid=_invalid_rows(),
    digests=digests_of(__name__),
)


# quantize_int8_tensorwise


def _tensor_terms(given: Arguments) -> tuple[Sizes, Sizes]:
    scale = given.call.op.reference(*given)[1].reshape(())
    return _code_terms(given.x, scale, given.seed)


def _tensorwise(name: str, x: Input, arguments: dict[str, Any], **flags: Any) -> Sample:
    return Sample(name, quant.quantize_int8_tensorwise, {"x": x, **arguments}, **flags)


_refused = refuser(quant.quantize_int8_tensorwise, x=Input((3, 8)))

quantize_int8_tensorwise = Samples(
    [
        _tensorwise("small", Input((Channels("rows", 3), _WIDTH)), {}, required=True, varied=True),
        _tensorwise("weight", Input((41, 2309)), {"scale": "recalculate"}, required=True),
        # These scales are small enough for both ends to saturate.
        _tensorwise("given", Input((_TOKENS, 200)), {"scale": scales(1, 1)}, required=True),
        _tensorwise("number", Input((_TOKENS, 200)), {"scale": 0.01}, required=True),
        _tensorwise("zeros", Input((2, 16), values=[0] * 32), {}),
        _tensorwise("zero_scale", Input((3,), values=[0, 1, -1]), {"scale": 0.0}),
        _tensorwise("ties", Input((len(_TIES),), values=_TIES), {}),
        _tensorwise("scalar", Input(()), {"stochastic_rounding": 3}),
        _tensorwise("seeded", Input((2, 3, 71), order=(2, 0, 1)), {"stochastic_rounding": 1}),
    ],
    Accuracy(2, terms=_tensor_terms),
    invalid=[
        _refused("integers", TypeError, "`x` is int32", x=INTEGERS),
        _refused("scale_size", ValueError, "but must have one element", scale=Input((3, 1))),
        _refused("scale_text", ValueError, "`scale` is 'amax', but must be", scale="amax"),
        _refused("scale_nan", ValueError, "`scale` is nan, but must be finite", scale=math.nan),
    ],
    digests=digests_of(__name__),
)


# dequantize_int8_simple


def _simple(name: str, q: Input, scale: Input, **flags: Any) -> Sample:
    return Sample(name, quant.dequantize_int8_simple, {"q": q, "scale": scale}, **flags)


_refused = refuser(quant.dequantize_int8_simple, q=codes(3, 8), scale=scales(3, 1))
_ROW_SCALES = scales(_BATCH, _TOKENS, 1, dtype=None)

dequantize_int8_simple = Samples(
    [
        _simple("small", codes(_BATCH, _TOKENS, _WIDTH), _ROW_SCALES, required=True, varied=True),
        _simple("weight", codes(_TOKENS, 2309), scales(), required=True, dtypes=(FP32,)),
        _simple("columns", codes(_TOKENS, 71), scales(71, dtype=None)),
    ],
    Accuracy(0),
    invalid=[
        _refused("floats", TypeError, "`q` is fp32, but must be int8", q=Input((3, 8))),
        _refused("scale_size", ValueError, "but must broadcast to [3, 8]", scale=scales(3)),
    ],
    digests=digests_of(__name__),
)
