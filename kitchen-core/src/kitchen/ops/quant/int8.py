"""To int8 and back, with a scale for each row or one for the tensor."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import (
    check_broadcasts,
    check_factor,
    check_float,
    check_index,
    check_rows,
    check_shape,
)
from kitchen.ops.quant.checks import check_codes, check_one_scale
from kitchen.ops.quant.rounding import (
    check_seed,
    folded_seed,
    int8_rows,
    int8_scale,
    integer_codes,
    largest,
)

_SAMPLES = "kitchen.testing.samples.int8:"

_Meta = TensorMeta | None


# References


def smoothed(x: Tensor, smooth: Tensor | None, token_counts: Tensor | None) -> Tensor:
    """Return what `dynamic_quant` quantizes."""
    if smooth is None:
        return x.float()
    if token_counts is None:
        return x.float() * smooth.float()
    rows = torch.arange(math.prod(x.shape[:-1]), device=x.device)
    ends = token_counts.cumsum(0)
    if x.device.type != "cpu":  # On the CPU, the spec has checked them.
        sound = (token_counts >= 0).all() & (token_counts.sum() == rows.shape[0])
        torch._assert_async(sound, "`token_counts` must add up to the rows of `x`")
    experts = (rows[:, None] >= ends[:-1]).sum(-1)
    return x.float() * smooth.float()[experts].reshape(x.shape)


def _dynamic_quant(
    x: Tensor, smooth: Tensor | None, token_counts: Tensor | None, seed: int
) -> tuple[Tensor, Tensor]:
    return int8_rows(smoothed(x, smooth, token_counts), seed)


def _quantize_int8_tensorwise(
    x: Tensor, scale: Tensor | None, fixed_scale: float | None, seed: int
) -> tuple[Tensor, Tensor]:
    values = x.float()
    if scale is not None:
        step = scale.float()
    elif fixed_scale is not None:
        step = values.new_full((), fixed_scale)
    else:
        step = int8_scale(largest(values.flatten())).reshape(())
    return integer_codes(values / step.reshape(()), seed, -128, 127), step


def _dequantize_int8_simple(q: Tensor, scale: Tensor) -> Tensor:
    return q.float() * scale.float()


# Checks


def _like(meta: TensorMeta, dtype: torch.dtype) -> TensorMeta:
    return meta.dense()._replace(dtype=dtype)


def _check_dynamic_quant(
    x: TensorMeta, smooth: _Meta, token_counts: _Meta, seed: int
) -> tuple[TensorMeta, TensorMeta]:
    width = check_rows("x", x)
    check_seed(seed)
    if token_counts is not None:
        check_index("token_counts", token_counts)
        if token_counts.ndim != 1 or token_counts.shape[0] < 1:
            came = list(token_counts.shape)
            raise ValueError(f"`token_counts` has shape {came}, but must be [experts], at least 1")
        if smooth is None:
            raise ValueError("`smooth` is None, but is needed with `token_counts`")
    if smooth is not None:
        check_float("smooth", smooth)
        if token_counts is None:
            check_shape("smooth", smooth, (width,), "like a row of `x`, without `token_counts`")
        else:
            needed = (token_counts.shape[0], width)
            check_shape("smooth", smooth, needed, "a row of `x` for each of `token_counts`")
    return _like(x, torch.int8), TensorMeta.contiguous((*x.shape[:-1], 1), torch.float32, x.device)


def _check_token_counts(
    x: Tensor, smooth: Tensor | None, token_counts: Tensor | None, seed: int
) -> None:
    if token_counts is None:
        return
    counts, rows = token_counts.tolist(), math.prod(x.shape[:-1])
    if (least := min(counts)) < 0:
        index = counts.index(least)
        raise ValueError(f"`token_counts` is {least} at index {index}, but must be at least 0")
    if sum(counts) != rows:
        raise ValueError(
            f"`token_counts` adds up to {sum(counts)}, but must add up to {rows}, the rows of `x`"
        )


def _check_quantize_int8_tensorwise(
    x: TensorMeta, scale: _Meta, fixed_scale: float | None, seed: int
) -> tuple[TensorMeta, TensorMeta]:
    check_float("x", x)
    check_one_scale("scale", scale)
    check_seed(seed)
    if fixed_scale is not None:
        check_factor("scale", fixed_scale)
    shape = () if scale is None else scale.shape
    return _like(x, torch.int8), TensorMeta.contiguous(shape, torch.float32, x.device)


def _check_dequantize_int8_simple(q: TensorMeta, scale: TensorMeta) -> TensorMeta:
    check_codes("q", q, torch.int8)
    check_float("scale", scale)
    check_broadcasts("scale", scale.shape, "q", q.shape)
    return _like(q, torch.float32)


# Ops and public functions

dynamic_quant_op = Op(
    "dynamic_quant",
    family="quant",
    reference=_dynamic_quant,
    check=_check_dynamic_quant,
    check_values=_check_token_counts,
    samples=_SAMPLES + "dynamic_quant",
)
quantize_int8_tensorwise_op = Op(
    "quantize_int8_tensorwise",
    family="quant",
    reference=_quantize_int8_tensorwise,
    check=_check_quantize_int8_tensorwise,
    samples=_SAMPLES + "quantize_int8_tensorwise",
)
dequantize_int8_simple_op = Op(
    "dequantize_int8_simple",
    family="quant",
    reference=_dequantize_int8_simple,
    check=_check_dequantize_int8_simple,
    samples=_SAMPLES + "dequantize_int8_simple",
)


@dynamic_quant_op.function
def dynamic_quant(
    x: Tensor, smooth: Tensor | None = None, *, token_counts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `x * smooth` as int8, and the fp32 scale of each row as `(..., 1)`.

    A row's scale is its largest magnitude over 127, and at least 1e-30. Ties round to even.
    `smooth` is `(K,)`. For a mixture of experts the rows are sorted by expert, `token_counts` says
    how many each has, and `smooth` is `(E, K)`.
    """
    return dynamic_quant_op.call(x, smooth, token_counts, 0)


@dynamic_quant_op.function
def quantize_int8_rowwise(x: Tensor, stochastic_rounding: int | None = 0) -> tuple[Tensor, Tensor]:
    """Return `dynamic_quant(x)`. A `stochastic_rounding` above 0 is the seed to round by."""
    return dynamic_quant_op.call(x, None, None, folded_seed(stochastic_rounding))


@quantize_int8_tensorwise_op.function
def quantize_int8_tensorwise(
    x: Tensor, scale: Tensor | float | str | None = None, stochastic_rounding: int | None = 0
) -> tuple[Tensor, Tensor]:
    """Return `x / scale` as int8, and the scale in fp32.

    Without a scale, or with "recalculate", it is the largest magnitude over 127, and at least
    1e-30. A `stochastic_rounding` above 0 is the seed to round by.
    """
    given: tuple[Any, Any] = (scale, None)
    if isinstance(scale, str):
        if scale != "recalculate":
            raise ValueError(f"`scale` is {scale!r}, but must be a number or 'recalculate'")
        given = (None, None)
    elif isinstance(scale, (numbers.Real, torch.SymFloat)) and not isinstance(scale, bool):
        given = (None, scale)
    return quantize_int8_tensorwise_op.call(x, *given, folded_seed(stochastic_rounding))


@dequantize_int8_simple_op.function
def dequantize_int8_simple(q: Tensor, scale: Tensor) -> Tensor:
    """Return `q * scale` in fp32. The scale broadcasts to q."""
    return dequantize_int8_simple_op.call(q, scale)
