"""Samples of the ops to fp8 and back. Their references define every bit."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from kitchen import quant
from kitchen.testing.accuracy import Accuracy
from kitchen.testing.sample import Axis, Channels, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.suite import Samples

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP32, BF16 = (torch.float32,), (torch.bfloat16,)

#: No error but the rounding of a float result.
EXACT = Accuracy(forward=0, floor=0.0)

_SMALL = (Tokens("tokens", 3), Channels("width", 40))


def fixed(value: float, dtype: torch.dtype = torch.float32, rank: int = 0) -> Input:
    """Return a scale that no variant changes."""
    return Input((1,) * rank, dtype, values=[value])


def near(value: float) -> Input:
    """Return a scale in which variants plant NaN and infinity."""
    return Input((), torch.float32, mean=value, spread=value / 8)


def finite_codes(*shape: int | Axis) -> Input:
    """Return e4m3 without NaN. A varied sample needs that: opcheck takes NaN for a mismatch."""
    return Input(shape, E4M3, spread=140.0)


def _edges(dtype: torch.dtype) -> Input:
    """Return each number of a format, each tie, and what lies beyond, with both signs."""
    numbers = torch.arange(128, dtype=torch.uint8, device="cpu").view(dtype).tolist()
    numbers = [number for number in numbers if math.isfinite(number)]
    ties = [(low + high) / 2 for low, high in itertools.pairwise(numbers)]
    beyond = [numbers[-1] * factor for factor in (1.03125, 1.0625, 1.125, math.inf)]
    sizes = [*numbers, *ties, *beyond, numbers[1] / 4, math.nan]
    return Input((2, len(sizes)), values=[*sizes, *(-size for size in sizes)])


# quantize_per_tensor_fp8


def _quantize(name: str, x: Input, scale: Input, dtype: torch.dtype = E4M3, **flags: Any) -> Sample:
    arguments = {"x": x, "scale": scale, "output_type": dtype}
    return Sample(name, quant.quantize_per_tensor_fp8, arguments, **flags)


quantize = Samples(
    [
        _quantize("small", Input(_SMALL), near(0.005), required=True, varied=True),
        _quantize("e5m2", Input((2, 5, 67)), near(4e-5), E5M2, required=True),
        _quantize("edges", _edges(E4M3), fixed(1.0)),
        _quantize("edges_e5m2", _edges(E5M2), fixed(1.0), E5M2),
        _quantize("subnormal_codes", Input((3, 70)), fixed(90.0, torch.bfloat16, 1), dtypes=BF16),
        _quantize("zero_scale", Input((3, 70), holes=(2, -0.0)), fixed(0.0), dtypes=BF16),
        _quantize("tiny_scale", Input((70,), spread=1e-38), fixed(-1e-40), dtypes=FP32),
        _quantize("scalar", Input(()), fixed(0.01), dtypes=FP32),
        _quantize("long", Input((2, 9001)), near(0.007), dtypes=BF16),
    ],
    EXACT,
    invalid=[
        Invalid(
            "two_scales",
            quant.quantize_per_tensor_fp8,
            {"x": Input((2, 8)), "scale": Input((2,))},
            ValueError,
            "`scale` has shape [2], but must have one element",
        ),
        Invalid(
            "to_int8",
            quant.quantize_per_tensor_fp8,
            {"x": Input((2, 8)), "scale": fixed(1.0), "output_type": torch.int8},
            TypeError,
            "`output_type` is int8, but must be",
        ),
    ],
    digests=digests_of(__name__),
)


# dequantize_per_tensor_fp8


def _dequantize(
    name: str,
    shape: tuple[int | Axis, ...],
    codes: torch.dtype,
    scale: Input,
    dtype: torch.dtype,
    **flags: Any,
) -> Sample:
    x = finite_codes(*shape) if flags.get("varied") else Input(shape, codes, below=256)
    arguments = {"x": x, "scale": scale, "output_type": dtype}
    return Sample(name, quant.dequantize_per_tensor_fp8, arguments, dtypes=FP32, **flags)


dequantize = Samples(
    [
        _dequantize("small", _SMALL, E4M3, near(0.005), torch.bfloat16, required=True, varied=True),
        _dequantize("fp32", (2, 9001), E4M3, near(3.0), torch.float32, required=True),
        _dequantize("fp16", (2, 5, 167), E4M3, near(200.0), torch.float16, required=True),
        _dequantize("e5m2", (7, 301), E5M2, near(0.01), torch.bfloat16, required=True),
        _dequantize("e5m2_fp32", (7, 301), E5M2, fixed(-3.0, torch.bfloat16, 2), torch.float32),
        _dequantize("e5m2_fp16", (7, 301), E5M2, near(0.01), torch.float16),
        _dequantize("zero_scale", (301,), E5M2, fixed(0.0), torch.bfloat16),
        _dequantize("tiny_scale", (301,), E4M3, fixed(1e-40), torch.float32),
        _dequantize("huge_scale", (301,), E4M3, fixed(3e37), torch.float32),
    ],
    EXACT,
    invalid=[
        Invalid(
            "floats",
            quant.dequantize_per_tensor_fp8,
            {"x": Input((2, 8)), "scale": fixed(1.0)},
            TypeError,
            "`x` is fp32, but must be",
        ),
    ],
    digests=digests_of(__name__),
)


# stochastic_rounding_fp8


def _stochastic(name: str, x: Input, dtype: torch.dtype = E4M3, **flags: Any) -> Sample:
    arguments = {"x": x, "rng": Input(x.shape, torch.uint8, below=256), "output_type": dtype}
    return Sample(name, quant.stochastic_rounding_fp8, arguments, **flags)


stochastic_rounding = Samples(
    [
        _stochastic("small", Input(_SMALL, spread=200.0), required=True, varied=True),
        _stochastic("e5m2", Input((2, 5, 67), spread=1e-4), E5M2, required=True),
        _stochastic("subnormal_codes", Input((2, 9001), spread=0.02), dtypes=FP32),
        _stochastic("edges", _edges(E4M3), dtypes=BF16),
        _stochastic("edges_e5m2", _edges(E5M2), E5M2, dtypes=FP32),
    ],
    EXACT,
    invalid=[
        Invalid(
            "short_rng",
            quant.stochastic_rounding_fp8,
            {"x": Input((2, 8)), "rng": Input((8,), torch.uint8, below=256)},
            ValueError,
            "`rng` has shape [8], but must",
        ),
        Invalid(
            "float_rng",
            quant.stochastic_rounding_fp8,
            {"x": Input((2, 8)), "rng": Input((2, 8))},
            TypeError,
            "`rng` is fp32, but must be uint8",
        ),
    ],
    digests=digests_of(__name__),
)
