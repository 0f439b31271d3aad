"""To fp8 and back, with one scale for the tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_choice, check_float, check_float_choice, check_shape
from kitchen.ops.quant.checks import check_codes, check_one_scale

_SAMPLES = "kitchen.testing.samples.fp8:"

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_NAN = 0x7F


# References


def saturated(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 to the nearest finite fp8 number, with ties to even. Every NaN becomes 0x7f."""
    most = torch.finfo(dtype).max
    codes = values.clamp(-most, most).to(dtype).view(torch.uint8)
    return codes.masked_fill(values.isnan(), _NAN).view(dtype)


def _quantize(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    values = x.float()
    return saturated(values.where(values == 0, values / scale.float().reshape(())), output_type)


def _dequantize(x: Tensor, scale: Tensor, output_type: torch.dtype) -> Tensor:
    return (x.float() * scale.float().reshape(())).to(output_type)


def _stochastic_rounding(x: Tensor, rng: Tensor, output_type: torch.dtype) -> Tensor:
    limits, values = torch.finfo(output_type), x.float()
    size = values.abs().clamp(max=limits.max)
    power = (size.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power.clamp(min=limits.smallest_normal) * limits.eps
    # Each operation is exact.
    steps = (((size / step * 256).floor() + rng) * (1 / 256)).floor()
    return saturated((steps * step).copysign(values), output_type)


# Checks


def _check_quantize(x: TensorMeta, scale: TensorMeta, output_type: torch.dtype) -> TensorMeta:
    check_float("x", x)
    check_one_scale("scale", scale)
    check_choice("output_type", output_type, *_FP8)
    return x.dense()._replace(dtype=output_type)


def _check_dequantize(x: TensorMeta, scale: TensorMeta, output_type: torch.dtype) -> TensorMeta:
    check_codes("x", x, *_FP8)
    check_one_scale("scale", scale)
    check_float_choice("output_type", output_type)
    return x.dense()._replace(dtype=output_type)


def _check_stochastic_rounding(
    x: TensorMeta, rng: TensorMeta, output_type: torch.dtype
) -> TensorMeta:
    check_float("x", x)
    check_codes("rng", rng, torch.uint8)
    check_shape("rng", rng, x.shape, "like `x`")
    check_choice("output_type", output_type, *_FP8)
    return x.dense()._replace(dtype=output_type)


# Ops and public functions

quantize_op = Op(
    "quantize_per_tensor_fp8",
    family="quant",
    reference=_quantize,
    check=_check_quantize,
    samples=_SAMPLES + "quantize",
)
dequantize_op = Op(
    "dequantize_per_tensor_fp8",
    family="quant",
    reference=_dequantize,
    check=_check_dequantize,
    samples=_SAMPLES + "dequantize",
)
stochastic_rounding_op = Op(
    "stochastic_rounding_fp8",
    family="quant",
    reference=_stochastic_rounding,
    check=_check_stochastic_rounding,
    samples=_SAMPLES + "stochastic_rounding",
)


@quantize_op.function
def quantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.float8_e4m3fn
) -> Tensor:
    """Return `x / scale` as the nearest finite fp8 number. Zero stays zero, even at scale 0."""
    return quantize_op.call(x, scale, output_type)


@dequantize_op.function
def dequantize_per_tensor_fp8(
    x: Tensor, scale: Tensor, output_type: torch.dtype = torch.bfloat16
) -> Tensor:
    """Return `x * scale` for an fp8 x, multiplied in fp32."""
    return dequantize_op.call(x, scale, output_type)


@stochastic_rounding_op.function
def stochastic_rounding_fp8(
    x: Tensor, rng: Tensor, output_type: torch.dtype = torch.float8_e4m3fn
) -> Tensor:
    """Round x to fp8, towards zero after `rng / 256` of a step is added to its magnitude.

    `rng` is uint8 with the shape of x.
    """
    return stochastic_rounding_op.call(x, rng, output_type)
