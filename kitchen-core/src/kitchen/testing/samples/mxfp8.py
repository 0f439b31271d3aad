"""Samples and error bounds of MXFP8."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kitchen import quant
from kitchen.ops.quant.mxfp8 import decoded
from kitchen.testing.accuracy import Accuracy, Arguments
from kitchen.testing.sample import Channels, Input, Invalid, Sample
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.blocks import in_pieces, scales
from kitchen.testing.samples.fp8 import BF16, E4M3, EXACT, FP32, finite_codes
from kitchen.testing.samples.product import SUM_ULPS
from kitchen.testing.suite import Samples

_E8M0 = torch.float8_e8m0fnu
_ANY_SCALE, _USUAL_SCALE = range(256), range(114, 124)


# quantize_mxfp8


def _quantize(name: str, x: Input, pad: bool = False, **flags: Any) -> Sample:
    return Sample(name, quant.quantize_mxfp8, {"x": x, "pad_32x": pad}, **flags)


def _edges(*largest: float) -> Input:
    """Return a block for each largest magnitude, with ties among normal and subnormal codes."""
    ties = [17, 19, 1.0625, 1.1875, 2**-10, 3 * 2**-10, 15 * 2**-10, 2**-11, 0, 432]
    ratios = [-1, *(tie * sign / 448 for tie in ties for sign in (1, -1)), *[0.3] * 11]
    return Input((len(largest), 32), values=[size * ratio for size in largest for ratio in ratios])


_SMALL = Input((Channels("rows", 3), Channels("width", 160, multiple=32)))
# Just past 448, the least scale and what lies below it, and the largest.
_EXTREMES = _edges(448 + 2**-15, 448 * 2.0**-126, 449 * 2.0**-126, 1e-37, 1e-44, 3.4e38)

quantize = Samples(
    [
        _quantize("small", _SMALL, required=True, varied=True),
        _quantize("padded", Input((5, 41)), True, required=True),
        _quantize("tall", Input((131, 150), holes=(3, 0.0)), True, dtypes=BF16),
        _quantize("long", Input((2, 2144), spread=0.02), dtypes=BF16),
        _quantize("edges", _edges(448, 450, 446, 7, 256, 57344, 0)),
        _quantize("extremes", _EXTREMES, dtypes=FP32),
    ],
    EXACT,
    invalid=[
        Invalid(
            "ragged",
            quant.quantize_mxfp8,
            {"x": Input((2, 48))},
            ValueError,
            "`x` has K = 48, but K must be a multiple of 32 without `pad_32x`",
        ),
        Invalid(
            "three_axes",
            quant.quantize_mxfp8,
            {"x": Input((2, 2, 32))},
            ValueError,
            "`x` has shape [2, 2, 32], but must be [rows, K]",
        ),
    ],
    digests=digests_of(__name__),
    row_major=True,
)


# dequantize_mxfp8


def _dequantize(
    name: str,
    rows: int,
    width: int,
    dtype: torch.dtype,
    *,
    exponents: range = _ANY_SCALE,
    stored_as: torch.dtype = _E8M0,
    flat: bool = False,
    **flags: Any,
) -> Sample:
    any_codes = Input((rows, width), E4M3, below=256)
    arguments = {
        "qx": finite_codes(rows, width) if exponents is _USUAL_SCALE else any_codes,
        "block_scales": scales(rows, width // 32, stored_as, exponents, flat=flat),
        "output_type": dtype,
    }
    return Sample(name, quant.dequantize_mxfp8, arguments, dtypes=FP32, **flags)


dequantize = Samples(
    [
        _dequantize(
            "small", 3, 160, torch.bfloat16, exponents=_USUAL_SCALE, required=True, varied=True
        ),
        _dequantize("tall", 131, 224, torch.float32, required=True),
        _dequantize("flat", 33, 96, torch.float16, exponents=range(105, 140), flat=True),
        _dequantize("bytes", 2, 2144, torch.bfloat16, stored_as=torch.uint8),
        _dequantize("least_scales", 4, 128, torch.bfloat16, exponents=range(4)),
        _dequantize("largest_scales", 4, 128, torch.float32, exponents=range(252, 256)),
        _dequantize("no_rows", 0, 32, torch.bfloat16),
        _dequantize("no_columns", 2, 0, torch.bfloat16),
    ],
    EXACT,
    invalid=[
        Invalid(
            "fp8_scales",
            quant.dequantize_mxfp8,
            {"qx": Input((2, 32), E4M3), "block_scales": scales(2, 1, E4M3, _USUAL_SCALE)},
            TypeError,
            "`block_scales` is",
        ),
        Invalid(
            "few_scales",
            quant.dequantize_mxfp8,
            {"qx": Input((129, 32), E4M3), "block_scales": scales(128, 1, _E8M0, _USUAL_SCALE)},
            ValueError,
            "`block_scales` has shape [128, 4], but must",
        ),
    ],
    digests=digests_of(__name__),
    row_major=True,
)


# scaled_mm_mxfp8


def _terms(given: Arguments) -> Tensor:
    a = decoded(given.a, given.block_scale_a, torch.float64)
    b = decoded(given.b, given.block_scale_b, torch.float64)
    terms = a.abs() @ b.abs().T
    return terms if given.bias is None else terms + given.bias.abs()


def _operands(rows: int, columns: int, depth: int, **more: Any) -> dict[str, Any]:
    return {
        "a": finite_codes(rows, depth),
        "b": finite_codes(columns, depth),
        "block_scale_a": scales(rows, depth // 32, _E8M0, _USUAL_SCALE),
        "block_scale_b": scales(columns, depth // 32, _E8M0, _USUAL_SCALE),
        **more,
    }


def _scaled_mm(name: str, arguments: dict[str, Any], **flags: Any) -> Sample:
    return Sample(name, quant.scaled_mm_mxfp8, arguments, dtypes=BF16, **flags)


_IN_PIECES = in_pieces(quant.scaled_mm_mxfp8, 32)
_WIDE = {"out_dtype": torch.float32}
_OTHER_SCALES = {
    "block_scale_a": scales(2, 3, torch.uint8, _USUAL_SCALE),
    "block_scale_b": scales(21, 3, _E8M0, _USUAL_SCALE, flat=True),
    "out_dtype": torch.float16,
}
_SUBNORMAL = {"b": Input((21, 96), E4M3, spread=0.01), **_WIDE}
_NAN = {
    "b": Input((19, 64), E4M3, below=256),
    "block_scale_a": dataclasses.replace(scales(19, 2, _E8M0, _USUAL_SCALE), holes=(112, 255)),
    "block_scale_b": dataclasses.replace(scales(19, 2, _E8M0, _USUAL_SCALE), holes=(48, 0)),
}

scaled_mm = Samples(
    [
        _scaled_mm("small", _operands(3, 21, 160, bias=Input((21,))), required=True, varied=True),
        _scaled_mm("decode", _operands(1, 150, 1120, **_WIDE), required=True),
        _scaled_mm("prefill", _operands(131, 37, 608, **_WIDE), equivalents=_IN_PIECES),
        _scaled_mm("other_scales", _operands(2, 21, 96, **_OTHER_SCALES)),
        _scaled_mm("subnormal_codes", _operands(19, 21, 96, **_SUBNORMAL), equivalents=_IN_PIECES),
        _scaled_mm("nan", _operands(19, 19, 64, **_NAN), equivalents=_IN_PIECES),
        _scaled_mm("no_rows", _operands(0, 3, 32)),
        _scaled_mm("no_depth", _operands(2, 3, 0, bias=Input((3,), torch.float32))),
    ],
    Accuracy(forward=SUM_ULPS, terms=_terms),
    invalid=[
        Invalid(
            "other_depth",
            quant.scaled_mm_mxfp8,
            _operands(2, 3, 64, b=Input((3, 32), E4M3)),
            ValueError,
            "`b` has shape [3, 32], but must",
        ),
        Invalid(
            "e5m2",
            quant.scaled_mm_mxfp8,
            _operands(2, 3, 32, a=Input((2, 32), torch.float8_e5m2)),
            TypeError,
            "`a` is",
        ),
    ],
    flops=lambda call: 2 * call["a"].numel * call["b"].shape[0],
    digests=digests_of(__name__),
    row_major=True,
)
