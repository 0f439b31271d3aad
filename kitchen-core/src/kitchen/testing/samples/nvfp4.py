"""Samples and error bounds of NVFP4."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kitchen import quant
from kitchen.ops.quant.nvfp4 import decoded
from kitchen.testing.accuracy import Accuracy, Arguments
from kitchen.testing.sample import Channels, Input, Invalid, Sample
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.blocks import in_pieces, scales
from kitchen.testing.samples.fp8 import BF16, E4M3, EXACT, FP32, fixed, near
from kitchen.testing.samples.product import SUM_ULPS
from kitchen.testing.suite import Samples

_ANY_SCALE, _FINITE_SCALE = range(256), range(127)


def _codes(rows: int, width: int) -> Input:
    return Input((rows, width // 2), torch.uint8, below=256)


# quantize_nvfp4


def _quantize(name: str, x: Input, scale: Input, options: Any = None, **flags: Any) -> Sample:
    arguments = {"x": x, "per_tensor_scale": scale, **(options or {})}
    return Sample(name, quant.quantize_nvfp4, arguments, **flags)


_TIES = [0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.0, -0.125, -0.25, -1.25, -2.5, -5, -6]
# Scales that are exact, tied, saturated, subnormal, rounded to 0, and 0.
_FACTORS = [1, 3, 1.0625, 1.1875, 448, 1024, 2**-8, 3 * 2**-10, 2**-11, 0]
_EDGES = Input((5, 32), values=[tie * factor for factor in _FACTORS for tie in _TIES])
_SMALL = Input((Channels("rows", 3), Channels("width", 80, multiple=16)))
_PAD = {"pad_16x": True}

quantize = Samples(
    [
        _quantize("small", _SMALL, near(1e-3), required=True, varied=True),
        _quantize("padded", Input((5, 41)), near(2e-3), _PAD, required=True),
        _quantize("low_first", Input((2, 1072)), near(1e-2), {"hi_first": False}, dtypes=BF16),
        _quantize("tall", Input((131, 90), holes=(3, 0.0)), near(2e-3), _PAD, dtypes=BF16),
        _quantize("edges", _EDGES, fixed(1.0, rank=1)),
        _quantize("subnormal_scales", Input((4, 64)), fixed(60.0, torch.bfloat16), dtypes=BF16),
        _quantize("zero_scale", _EDGES, fixed(0.0), dtypes=FP32),
        _quantize("tiny_scale", Input((3, 48), spread=1e-38), fixed(-1e-41), dtypes=FP32),
    ],
    EXACT,
    invalid=[
        Invalid(
            "ragged",
            quant.quantize_nvfp4,
            {"x": Input((2, 24)), "per_tensor_scale": fixed(1.0)},
            ValueError,
            "`x` has K = 24, but K must be a multiple of 16 without `pad_16x`",
        ),
        Invalid(
            "two_scales",
            quant.quantize_nvfp4,
            {"x": Input((2, 16)), "per_tensor_scale": Input((2,))},
            ValueError,
            "`per_tensor_scale` has shape [2], but must have one element",
        ),
    ],
    digests=digests_of(__name__),
    row_major=True,
)


# dequantize_nvfp4


def _dequantize(
    name: str,
    rows: int,
    width: int,
    scale: Input,
    dtype: torch.dtype,
    *,
    stored_as: torch.dtype = E4M3,
    flat: bool = False,
    hi_first: bool = True,
    **flags: Any,
) -> Sample:
    codes = _FINITE_SCALE if flags.get("varied") else _ANY_SCALE
    arguments = {
        "qx": _codes(rows, width),
        "per_tensor_scale": scale,
        "block_scales": scales(rows, width // 16, stored_as, codes, flat=flat),
        "output_type": dtype,
        "hi_first": hi_first,
    }
    return Sample(name, quant.dequantize_nvfp4, arguments, dtypes=FP32, **flags)


dequantize = Samples(
    [
        _dequantize("small", 3, 80, near(1e-3), torch.bfloat16, required=True, varied=True),
        _dequantize("tall", 131, 112, near(0.3), torch.float32, required=True),
        _dequantize("flat", 33, 48, near(30.0), torch.float16, flat=True, required=True),
        _dequantize("bytes", 2, 1072, near(1e-3), torch.bfloat16, stored_as=torch.uint8),
        _dequantize("low_first", 5, 16, fixed(-3.0, torch.bfloat16), torch.float32, hi_first=False),
        _dequantize("zero_scale", 2, 64, fixed(0.0), torch.bfloat16),
        _dequantize("tiny_scale", 4, 64, fixed(1e-41), torch.float32),
        _dequantize("huge_scale", 4, 64, fixed(3e37), torch.float32),
        _dequantize("no_rows", 0, 32, fixed(1.0), torch.bfloat16),
        _dequantize("no_columns", 2, 0, fixed(1.0), torch.bfloat16),
    ],
    EXACT,
    invalid=[
        Invalid(
            "plain_scales",
            quant.dequantize_nvfp4,
            {
                "qx": _codes(2, 32),
                "per_tensor_scale": fixed(1.0),
                "block_scales": Input((2, 2), E4M3, below=127),
            },
            ValueError,
            "`block_scales` has shape [2, 2], but must",
        ),
        Invalid(
            "half_a_block",
            quant.dequantize_nvfp4,
            {
                "qx": _codes(2, 24),
                "per_tensor_scale": fixed(1.0),
                "block_scales": scales(2, 2, E4M3, _FINITE_SCALE),
            },
            ValueError,
            "`qx` has 12 columns, but must have whole blocks of 8",
        ),
    ],
    digests=digests_of(__name__),
    row_major=True,
)


# scaled_mm_nvfp4


def _terms(given: Arguments) -> Tensor:
    a = torch.mul(*decoded(given.a, given.block_scale_a)).flatten(1).double()
    b = torch.mul(*decoded(given.b, given.block_scale_b)).flatten(1).double()
    factor = given.tensor_scale_a * given.tensor_scale_b if given.alpha is None else given.alpha
    terms: Tensor = a.abs() @ b.abs().T * factor.abs().reshape(())
    return terms if given.bias is None else terms + given.bias.abs()


def _operands(rows: int, columns: int, depth: int, **more: Any) -> dict[str, Any]:
    return {
        "a": _codes(rows, depth),
        "b": _codes(columns, depth),
        "tensor_scale_a": near(2e-3),
        "tensor_scale_b": fixed(3e-3),
        "block_scale_a": scales(rows, depth // 16, E4M3, _FINITE_SCALE),
        "block_scale_b": scales(columns, depth // 16, E4M3, _FINITE_SCALE),
        **more,
    }


def _scaled_mm(name: str, arguments: dict[str, Any], **flags: Any) -> Sample:
    return Sample(name, quant.scaled_mm_nvfp4, arguments, dtypes=BF16, **flags)


_IN_PIECES = in_pieces(quant.scaled_mm_nvfp4, 8)
_WIDE = {"out_dtype": torch.float32}
_OTHER_SCALES = {
    "block_scale_a": scales(2, 3, torch.uint8, range(128, 255)),
    "block_scale_b": scales(21, 3, E4M3, _FINITE_SCALE, flat=True),
    "alpha": fixed(-1e-3, torch.bfloat16, 1),
    "out_dtype": torch.float16,
}
_NAN_SCALES = dataclasses.replace(scales(19, 5, E4M3, _FINITE_SCALE), holes=(112, 255))

scaled_mm = Samples(
    [
        _scaled_mm("small", _operands(3, 21, 80, bias=Input((21,))), required=True, varied=True),
        _scaled_mm("decode", _operands(1, 150, 1104, **_WIDE), required=True),
        _scaled_mm("prefill", _operands(131, 37, 592, **_WIDE), equivalents=_IN_PIECES),
        _scaled_mm("other_scales", _operands(2, 21, 48, **_OTHER_SCALES)),
        _scaled_mm("nan_scales", _operands(19, 19, 80, block_scale_b=_NAN_SCALES)),
        _scaled_mm("no_rows", _operands(0, 3, 16)),
        _scaled_mm("no_depth", _operands(2, 3, 0, bias=Input((3,), torch.float32))),
    ],
    Accuracy(forward=SUM_ULPS, terms=_terms),
    invalid=[
        Invalid(
            "other_depth",
            quant.scaled_mm_nvfp4,
            _operands(2, 3, 32, b=_codes(3, 16)),
            ValueError,
            "`b` has shape [3, 8], but must",
        ),
        Invalid(
            "long_bias",
            quant.scaled_mm_nvfp4,
            _operands(2, 3, 32, bias=Input((4,))),
            ValueError,
            "`bias` has shape [4], but must",
        ),
    ],
    flops=lambda call: 4 * call["a"].numel * call["b"].shape[0],
    digests=digests_of(__name__),
    row_major=True,
)
