"""MXFP8: fp8 elements, with a power of two as the scale of each 32 of a row."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_float_choice
from kitchen.ops.precision import compute_dtype
from kitchen.ops.quant import blocks
from kitchen.ops.quant.fp8 import saturated
from kitchen.ops.quant.rounding import divided, largest

_SAMPLES = "kitchen.testing.samples.mxfp8:"

_BLOCK = 32
_ELEMENT, _SCALE = torch.float8_e4m3fn, torch.float8_e8m0fnu
_NAN_SCALE = 255


# References


def _powers(exponents: Tensor) -> Tensor:
    """Return `2^(E - 127)` for biased exponents. 0 gives 0, and 255 gives NaN."""
    powers = (exponents.int() << 23).view(torch.float32)
    return powers.where(exponents != _NAN_SCALE, math.nan)


def _quantize(x: Tensor, pad_32x: bool) -> tuple[Tensor, Tensor]:
    values = blocks.blocks_to_quantize(x, _BLOCK, pad_32x)
    sizes = largest(values)
    # Any bit of the fraction carries into the exponent, so the scale is rounded up.
    needed = divided(sizes.where(sizes.isfinite(), 0.0), 448).view(torch.int32)
    exponents = ((needed + 0x7FFFFF) >> 23).clamp(min=1)
    exponents = exponents.where(sizes.isfinite(), _NAN_SCALE).where(sizes != 0, 0)
    codes = saturated((values / _powers(exponents)).where(sizes != 0, 0.0), _ELEMENT)
    return codes.flatten(1), blocks.swizzled(exponents.squeeze(-1).to(torch.uint8)).view(_SCALE)


def decoded(qx: Tensor, block_scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    values = blocks.in_blocks(qx.to(dtype), _BLOCK)
    scales = _powers(blocks.unswizzled(block_scales, *values.shape[:2]))
    return (values * scales[..., None]).flatten(1)


def _dequantize(qx: Tensor, block_scales: Tensor, output_type: torch.dtype) -> Tensor:
    return decoded(qx, block_scales).to(output_type)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    wide = compute_dtype(out_dtype)
    result = decoded(a, block_scale_a, wide) @ decoded(b, block_scale_b, wide).T
    return (result if bias is None else result + bias.to(wide)).to(out_dtype)


# Checks


def _check_stored(names: tuple[str, str], codes: TensorMeta, scales: TensorMeta) -> None:
    blocks.check_quantized(names, codes, scales, (_ELEMENT, _SCALE), _BLOCK)


def _check_quantize(x: TensorMeta, pad_32x: bool) -> tuple[TensorMeta, TensorMeta]:
    rows, width = blocks.check_unquantized(x, _BLOCK, pad_32x)
    return (
        TensorMeta.contiguous((rows, width), _ELEMENT, x.device),
        TensorMeta.contiguous(blocks.swizzled_shape(rows, width // _BLOCK), _SCALE, x.device),
    )


def _check_dequantize(
    qx: TensorMeta, block_scales: TensorMeta, output_type: torch.dtype
) -> TensorMeta:
    _check_stored(("qx", "block_scales"), qx, block_scales)
    check_float_choice("output_type", output_type)
    return TensorMeta.contiguous(qx.shape, output_type, qx.device)


def _check_scaled_mm(
    a: TensorMeta,
    b: TensorMeta,
    block_scale_a: TensorMeta,
    block_scale_b: TensorMeta,
    bias: TensorMeta | None,
    out_dtype: torch.dtype,
) -> TensorMeta:
    _check_stored(("a", "block_scale_a"), a, block_scale_a)
    _check_stored(("b", "block_scale_b"), b, block_scale_b)
    return blocks.check_product(a, b, bias, out_dtype)


# Ops and public functions

quantize_op = Op(
    "quantize_mxfp8",
    family="quant",
    reference=_quantize,
    check=_check_quantize,
    samples=_SAMPLES + "quantize",
)
dequantize_op = Op(
    "dequantize_mxfp8",
    family="quant",
    reference=_dequantize,
    check=_check_dequantize,
    samples=_SAMPLES + "dequantize",
)
scaled_mm_op = Op(
    "scaled_mm_mxfp8",
    family="block_product",
    reference=_scaled_mm,
    check=_check_scaled_mm,
    samples=_SAMPLES + "scaled_mm",
)


@quantize_op.function
def quantize_mxfp8(x: Tensor, pad_32x: bool = False) -> tuple[Tensor, Tensor]:
    """Return a matrix as fp8 `(M, K)`, and the swizzled exponents of its blocks' scales.

    A block's scale is its largest magnitude over 448, rounded up to a power of two. `pad_32x` pads
    both axes with zeros to multiples of 32, and the results stay padded.
    """
    return quantize_op.call(x, pad_32x)


@dequantize_op.function
def dequantize_mxfp8(
    qx: Tensor, block_scales: Tensor, output_type: torch.dtype = torch.bfloat16
) -> Tensor:
    """Return the matrix that `quantize_mxfp8` stored."""
    return dequantize_op.call(qx, block_scales, output_type)


@scaled_mm_op.function
def scaled_mm_mxfp8(
    a: Tensor,
    b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `a @ b.T + bias` for two MXFP8 matrices, summed in fp32 and rounded once.

    `out_dtype` defaults to bf16.
    """
    dtype = torch.bfloat16 if out_dtype is None else out_dtype
    return scaled_mm_op.call(a, b, block_scale_a, block_scale_b, bias, dtype)
