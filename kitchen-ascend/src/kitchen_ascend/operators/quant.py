"""The int8 quantizers, through npu_dynamic_quant and npu_quantize.

npu_dynamic_quant puts no floor under a scale. For a row of zeros it is enough to raise the scale
afterwards. A row of bf16 can be below the floor without being zero, and then needs other codes. So
in bf16 only the scales are kept, and npu_quantize divides by them.
"""

import functools
import math

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, dtypes, floats, ops
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.axes import order_of
from kitchen_ascend.operators.faults import refuse_any
from kitchen_ascend.operators.routes import direct, staged

HALVES = (torch.float16, torch.bfloat16)

_LEAST_SCALE = 1e-30
_MOST_EXPERTS = 1024


def _largest(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, math.inf, -1).float()


def _codes(values: Tensor, scales: Tensor) -> Tensor:
    """There is one scale, or one for each row."""
    return vendor.QUANTIZE(values, scales, None, torch.qint8, 0)


def int8_rows(
    rows: Tensor, smooth: Tensor | None = None, ends: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the codes of a matrix, and a vector of scales. Only fp16 may be smoothed."""
    if rows.dtype == torch.float32:
        scales = _largest(rows).div_(127).clamp_(min=_LEAST_SCALE)
        return _codes(rows, scales), scales
    codes, scales = vendor.DYNAMIC_QUANT(rows, smooth_scales=smooth, group_index=ends)
    scales.clamp_(min=_LEAST_SCALE)
    return codes if rows.dtype == torch.float16 else _codes(rows, scales), scales


def int4_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return codes from -7 to 7, one to a byte, and a vector of scales."""
    scales = _largest(rows).clamp_(min=1e-10).div_(7)
    return _codes(rows, scales), scales


def _ends(token_counts: Tensor, rows: int) -> Tensor:
    """Return where each expert's rows end. Whatever the counts, these rise to `rows`."""
    counts = token_counts.long()
    ends = counts.clamp(0, rows).cumsum(0).clamp_(max=rows)
    ends[-1:].fill_(rows)
    needed = f"`token_counts` must be at least 0, and add up to {rows}, the rows of `x`"
    refuse_any(ends != counts.cumsum(0), ValueError, needed)
    return ends.int()


def _smoothed(rows: Tensor, smooth: Tensor | None, ends: Tensor | None) -> Tensor:
    """The result is fp32."""
    if smooth is None:
        return rows.float()
    if ends is None:
        return rows * smooth.float()
    numbers = torch.arange(len(rows), dtype=torch.int32, device=ends.device)
    return smooth.float()[torch.searchsorted(ends, numbers, right=True)].mul_(rows)


def dynamic_quant(
    widen: bool, x: Tensor, smooth: Tensor | None, token_counts: Tensor | None, seed: int
) -> tuple[Tensor, Tensor]:
    # Experts own rows by their number. Otherwise the rows may be taken as they lie.
    order = order_of(x) if token_counts is None else None
    ordered = order.apply(x) if order else x
    rows = ordered.reshape(-1, x.shape[-1])
    ends = None if token_counts is None else _ends(token_counts, len(rows))
    results = int8_rows(_smoothed(rows, smooth, ends)) if widen else int8_rows(rows, smooth, ends)
    codes, scales = (result.reshape(*ordered.shape[:-1], -1) for result in results)
    return (order.undo(codes), order.undo(scales)) if order else (codes, scales)


def quantize_int8_tensorwise(
    x: Tensor, scale: Tensor | None, fixed_scale: float | None, seed: int
) -> tuple[Tensor, Tensor]:
    order = order_of(x, keep_last=False)
    ordered = order.apply(x)
    values = ordered.reshape(-1)
    if scale is not None:
        step = scale.float()
    elif fixed_scale is not None:
        step = x.new_full((), fixed_scale, dtype=torch.float32)
    else:
        step = _largest(values).div_(127).clamp_(min=_LEAST_SCALE)
    return order.undo(_codes(values, step.reshape(1)).view(ordered.shape)), step


def _decline_rounding(call: Call) -> str | None:
    if call["seed"]:
        return "the vendor's quantizers only round to nearest, but stochastic_rounding is set"
    return None if call["x"].numel else "x is empty"


def _decline_smoothing(call: Call) -> str | None:
    smooth, counts = call["smooth"], call["token_counts"]
    if smooth is not None and {smooth.dtype, call["x"].dtype} != {torch.float16}:
        return "npu_dynamic_quant has no floor under its scale, so it smooths only fp16 by fp16"
    if counts is not None and counts.numel > _MOST_EXPERTS:
        return f"npu_dynamic_quant takes at most {_MOST_EXPERTS} experts, not {counts.numel}"
    return None


def kernels() -> list[Kernel]:
    nearest = Predicate("not empty; no stochastic rounding", _decline_rounding)
    divides = vendor.has(vendor.QUANTIZE)
    fused = dtypes("x", among=HALVES) & nearest & vendor.has(vendor.DYNAMIC_QUANT)
    fused &= Predicate(f"smooth: fp16 like x, at most {_MOST_EXPERTS} experts", _decline_smoothing)
    fused &= vendor.has(vendor.QUANTIZE, lambda call: call["x"].dtype != torch.float16)
    wide = floats("x", "smooth") & nearest & divides
    whole = floats() & nearest & divides
    return [
        direct(ops.dynamic_quant, functools.partial(dynamic_quant, False), fused),
        staged(ops.dynamic_quant, functools.partial(dynamic_quant, True), wide),
        direct(ops.quantize_int8_tensorwise, quantize_int8_tensorwise, whole),
    ]
