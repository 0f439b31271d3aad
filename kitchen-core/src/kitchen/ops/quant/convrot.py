"""ConvRot: a rotation that spreads outliers over a group of features, and its 4-bit weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_axes, check_float, check_float_choice
from kitchen.ops.quant.checks import (
    check_codes,
    check_rotation,
    check_row_scales,
)
from kitchen.ops.quant.rounding import check_seed, folded_seed, int4_rows

_SAMPLES = "kitchen.testing.samples.convrot:"
_QUANT_GROUP = 64


def rotated(values: Tensor, group: int) -> Tensor:
    """Multiply each run of `group` features by ConvRot's matrix, which is its own inverse.

    It is a Kronecker power of the 4 x 4 matrix of ones with -1 on the anti-diagonal, over
    `sqrt(group)`. Each factor is one pass of sums and differences, the nearest elements first.
    """
    shape, span = values.shape, 1
    while span < group:
        a, b, c, d = values.unflatten(-1, (shape[-1] // (4 * span), 4, span)).unbind(-2)
        passed = [(a + b) + (c - d), (a + b) - (c - d), (c + d) + (a - b), (c + d) - (a - b)]
        values, span = torch.stack(passed, -2).reshape(shape), 4 * span
    return values * (1 / math.sqrt(group))


def unpacked(qdata: Tensor) -> Tensor:
    """Return the signed codes of each byte. The even element is in the low four bits."""
    return torch.stack([((qdata & 15) ^ 8) - 8, qdata >> 4], -1).flatten(-2)


def _quantize(weight: Tensor, convrot_groupsize: int, seed: int) -> tuple[Tensor, Tensor]:
    codes, scales = int4_rows(rotated(weight.float(), convrot_groupsize), seed)
    return (codes[:, 0::2] & 15) + codes[:, 1::2] * 16, scales.squeeze(-1)


def _dequantize(
    qdata: Tensor, scales: Tensor, convrot_groupsize: int, output_dtype: torch.dtype
) -> Tensor:
    # The rotation of integers is exact. A zero gets no sign from the order of its differences.
    exact = rotated(unpacked(qdata).float(), convrot_groupsize)
    return (exact * scales.float().reshape(scales.numel(), 1) + 0.0).to(output_dtype)


def _check_features(name: str, width: int, convrot_groupsize: int) -> None:
    check_rotation(convrot_groupsize, name, width)
    if width % _QUANT_GROUP != 0:
        raise ValueError(
            f"`{name}` has {width} features, but must have a multiple of {_QUANT_GROUP}"
        )


def check_packed(
    names: tuple[str, str], qdata: TensorMeta, scales: TensorMeta, convrot_groupsize: int
) -> tuple[int, int]:
    """Check a stored weight, and return the shape that it stands for."""
    check_codes(names[0], qdata, torch.int8)
    check_axes(names[0], qdata, "N", "K / 2")
    check_row_scales(names[1], scales, qdata.shape[0], names[0])
    _check_features(names[0], 2 * qdata.shape[1], convrot_groupsize)
    return qdata.shape[0], 2 * qdata.shape[1]


def check_quant_group(quant_group_size: int) -> None:
    """The format has a scale for each row. This argument only names the width of a tile."""
    if quant_group_size != _QUANT_GROUP:
        raise ValueError(f"`quant_group_size` is {quant_group_size!r}, but must be {_QUANT_GROUP}")


def _check_quantize(
    weight: TensorMeta, convrot_groupsize: int, seed: int
) -> tuple[TensorMeta, TensorMeta]:
    check_float("weight", weight)
    check_axes("weight", weight, "N", "K")
    rows, width = weight.shape
    _check_features("weight", width, convrot_groupsize)
    check_seed(seed)
    codes = TensorMeta.contiguous((rows, width // 2), torch.int8, weight.device)
    return codes, TensorMeta.contiguous((rows,), torch.float32, weight.device)


def _check_dequantize(
    qdata: TensorMeta, scales: TensorMeta, convrot_groupsize: int, output_dtype: torch.dtype
) -> TensorMeta:
    shape = check_packed(("qdata", "scales"), qdata, scales, convrot_groupsize)
    check_float_choice("output_dtype", output_dtype)
    return TensorMeta.contiguous(shape, output_dtype, qdata.device)


quantize_op = Op(
    "quantize_convrot_w4a4_weight",
    family="quant",
    reference=_quantize,
    check=_check_quantize,
    samples=_SAMPLES + "quantize",
)
dequantize_op = Op(
    "dequantize_convrot_w4a4_weight",
    family="quant",
    reference=_dequantize,
    check=_check_dequantize,
    samples=_SAMPLES + "dequantize",
)


@quantize_op.function
def quantize_convrot_w4a4_weight(
    weight: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = _QUANT_GROUP,
    stochastic_rounding: int | None = 0,
) -> tuple[Tensor, Tensor]:
    """Rotate an `(N, K)` weight, and return its 4-bit codes as int8 `(N, K / 2)` and `(N,)` scales.

    A `stochastic_rounding` above 0 is the seed to round by.
    """
    check_quant_group(quant_group_size)
    return quantize_op.call(weight, convrot_groupsize, folded_seed(stochastic_rounding))


@dequantize_op.function
def dequantize_convrot_w4a4_weight(
    qdata: Tensor,
    scales: Tensor,
    convrot_groupsize: int = 256,
    quant_group_size: int = _QUANT_GROUP,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Return the `(N, K)` weight that `quantize_convrot_w4a4_weight` stored, rotated back."""
    check_quant_group(quant_group_size)
    return dequantize_op.call(qdata, scales, convrot_groupsize, output_dtype)
