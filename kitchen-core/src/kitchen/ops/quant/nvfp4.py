"""NVFP4: 4-bit floats, with an fp8 scale for each 16 of a row and an fp32 scale for the tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_float_choice
from kitchen.ops.precision import compute_dtype
from kitchen.ops.quant import blocks
from kitchen.ops.quant.checks import check_one_scale
from kitchen.ops.quant.fp8 import saturated
from kitchen.ops.quant.rounding import divided, largest

_SAMPLES = "kitchen.testing.samples.nvfp4:"

_BLOCK = 16
_SCALE = torch.float8_e4m3fn

_Meta = TensorMeta | None


# References


def _codes(ratios: Tensor) -> Tensor:
    """Round to 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with ties to the even code. NaN gives code 0."""
    size = ratios.abs()
    # The steps are 0.5 up to 2, then 1 up to 4, and then 2.
    code = torch.where(size < 4, size.round() + 2, (size * 0.5).round() + 4)
    code = torch.where(size < 2, (size * 2).round(), code).clamp(max=7)
    return (code + 8 * ratios.signbit()).where(ratios == ratios, 0.0).to(torch.uint8)


def _quantize(
    x: Tensor, per_tensor_scale: Tensor, pad_16x: bool, hi_first: bool
) -> tuple[Tensor, Tensor]:
    values = blocks.blocks_to_quantize(x, _BLOCK, pad_16x)
    overall, sizes = per_tensor_scale.float().reshape(()), largest(values)
    scales = saturated(sizes.where(sizes == 0, divided(sizes, 6) / overall), _SCALE)
    total = overall * scales.float()
    codes = _codes((values / total).where(total != 0, 0.0)).flatten(1)
    even, odd = codes[:, 0::2], codes[:, 1::2]
    return even * 16 + odd if hi_first else odd * 16 + even, blocks.swizzled(scales.squeeze(-1))


def decoded(qx: Tensor, block_scales: Tensor, hi_first: bool = True) -> tuple[Tensor, Tensor]:
    """Return the elements as fp32 `(rows, blocks, 16)`, and their blocks' scales."""
    halves = [qx >> 4, qx & 15] if hi_first else [qx & 15, qx >> 4]
    codes = blocks.in_blocks(torch.stack(halves, -1).flatten(1), _BLOCK)
    code = (codes & 7).float()
    size = torch.where(code <= 4, code * 0.5, torch.where(code == 7, 6.0, code - 2))
    scales = blocks.unswizzled(block_scales, *codes.shape[:2]).view(_SCALE).float()
    return size.where(codes < 8, -size), scales[..., None]


def _dequantize(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype,
    hi_first: bool,
) -> Tensor:
    values, scales = decoded(qx, block_scales, hi_first)
    return (values * (per_tensor_scale.float().reshape(()) * scales)).flatten(1).to(output_type)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    tensor_scale_a: Tensor,
    tensor_scale_b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None,
    alpha: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    wide = compute_dtype(out_dtype)
    left = torch.mul(*decoded(a, block_scale_a)).flatten(1).to(wide)
    right = torch.mul(*decoded(b, block_scale_b)).flatten(1).to(wide)
    factor = tensor_scale_a.to(wide) * tensor_scale_b.to(wide) if alpha is None else alpha.to(wide)
    result = left @ right.T * factor.reshape(())
    return (result if bias is None else result + bias.to(wide)).to(out_dtype)


# Checks


def _check_stored(names: tuple[str, str], codes: TensorMeta, scales: TensorMeta) -> None:
    blocks.check_quantized(names, codes, scales, (torch.uint8, _SCALE), _BLOCK // 2)


def _check_quantize(
    x: TensorMeta, per_tensor_scale: TensorMeta, pad_16x: bool, hi_first: bool
) -> tuple[TensorMeta, TensorMeta]:
    rows, width = blocks.check_unquantized(x, _BLOCK, pad_16x)
    check_one_scale("per_tensor_scale", per_tensor_scale)
    return (
        TensorMeta.contiguous((rows, width // 2), torch.uint8, x.device),
        TensorMeta.contiguous(blocks.swizzled_shape(rows, width // _BLOCK), _SCALE, x.device),
    )


def _check_dequantize(
    qx: TensorMeta,
    per_tensor_scale: TensorMeta,
    block_scales: TensorMeta,
    output_type: torch.dtype,
    hi_first: bool,
) -> TensorMeta:
    _check_stored(("qx", "block_scales"), qx, block_scales)
    check_one_scale("per_tensor_scale", per_tensor_scale)
    check_float_choice("output_type", output_type)
    return TensorMeta.contiguous((qx.shape[0], 2 * qx.shape[1]), output_type, qx.device)


def _check_scaled_mm(
    a: TensorMeta,
    b: TensorMeta,
    tensor_scale_a: TensorMeta,
    tensor_scale_b: TensorMeta,
    block_scale_a: TensorMeta,
    block_scale_b: TensorMeta,
    bias: _Meta,
    alpha: _Meta,
    out_dtype: torch.dtype,
) -> TensorMeta:
    _check_stored(("a", "block_scale_a"), a, block_scale_a)
    _check_stored(("b", "block_scale_b"), b, block_scale_b)
    check_one_scale("tensor_scale_a", tensor_scale_a)
    check_one_scale("tensor_scale_b", tensor_scale_b)
    check_one_scale("alpha", alpha)
    return blocks.check_product(a, b, bias, out_dtype)


# Ops and public functions

quantize_op = Op(
    "quantize_nvfp4",
    family="quant",
    reference=_quantize,
    check=_check_quantize,
    samples=_SAMPLES + "quantize",
)
dequantize_op = Op(
    "dequantize_nvfp4",
    family="quant",
    reference=_dequantize,
    check=_check_dequantize,
    samples=_SAMPLES + "dequantize",
)
scaled_mm_op = Op(
    "scaled_mm_nvfp4",
    family="block_product",
    reference=_scaled_mm,
    check=_check_scaled_mm,
    samples=_SAMPLES + "scaled_mm",
)


@quantize_op.function
def quantize_nvfp4(
    x: Tensor,
    per_tensor_scale: Tensor,
    epsilon: float = 0.0,
    pad_16x: bool = False,
    hi_first: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return a matrix as uint8 `(M, K / 2)` pairs of codes, and its blocks' swizzled fp8 scales.

    Args:
        per_tensor_scale: Usually the largest magnitude over `448 * 6`.
        epsilon: It has no effect: a block whose scale is 0 gets codes of 0.
        pad_16x: Pad both axes with zeros to multiples of 16. The results stay padded.
        hi_first: The even element of a pair is in the high four bits.
    """
    return quantize_op.call(x, per_tensor_scale, pad_16x, hi_first)


@dequantize_op.function
def dequantize_nvfp4(
    qx: Tensor,
    per_tensor_scale: Tensor,
    block_scales: Tensor,
    output_type: torch.dtype = torch.bfloat16,
    hi_first: bool = True,
) -> Tensor:
    """Return the `(M, K)` matrix that `quantize_nvfp4` stored, multiplied out in fp32."""
    return dequantize_op.call(qx, per_tensor_scale, block_scales, output_type, hi_first)


@scaled_mm_op.function
def scaled_mm_nvfp4(
    a: Tensor,
    b: Tensor,
    tensor_scale_a: Tensor,
    tensor_scale_b: Tensor,
    block_scale_a: Tensor,
    block_scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: Tensor | None = None,
) -> Tensor:
    """Return `a @ b.T + bias` for two NVFP4 matrices, summed in fp32 and rounded once.

    `out_dtype` defaults to bf16. `alpha` stands for the product of the two tensor scales.
    """
    scales = (tensor_scale_a, tensor_scale_b, block_scale_a, block_scale_b)
    dtype = torch.bfloat16 if out_dtype is None else out_dtype
    return scaled_mm_op.call(a, b, *scales, bias, alpha, dtype)
