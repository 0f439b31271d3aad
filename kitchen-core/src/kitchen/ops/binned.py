"""Sums of fp32 numbers whose bits do not depend on the order of the addends.

The range of fp32 is cut into bins of 27 bits. A sum keeps the highest bin that any addend has
reached and the one below it, and for each the exact total of the addends' bits there, as an int64.
Lower bits are dropped, and no carry crosses a bin. `kitchen.invariant_gradients` uses these ops.
Their functions are for the conformance kit.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_axes, check_choice, check_shape, result_dtype

_SAMPLES = "kitchen.testing.samples.binned:"

_BITS = 27
_HIGHEST = 9
#: The bin of infinity and NaN.
_BEYOND = _HIGHEST + 1


def bins_of(addends: Tensor) -> Tensor:
    """Return the highest bin that each addend reaches, as int32."""
    exponents = addends.view(torch.int32) >> 23 & 255
    return ((exponents - 1).clamp(min=0) // _BITS).masked_fill(exponents == 255, _BEYOND)


def _unit(bins: Tensor, inverse: bool = False) -> Tensor:
    exponents = bins.int().clamp(0, _HIGHEST) * _BITS + 1
    return ((254 - exponents if inverse else exponents) << 23).view(torch.float32)


def slices(addends: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the addends' bits in these bins, and in those below them."""
    scaled = addends.masked_fill(bins >= _BEYOND, 0) * _unit(bins, inverse=True)
    highs = scaled.trunc()
    return highs.long(), ((scaled - highs) * 2.0**_BITS).long()


def raise_bins_(highs: Tensor, lows: Tensor, bins: Tensor, reached: Tensor) -> None:
    """Move sums up to the bins in `reached`, where those are higher."""
    rise = reached.int() - bins.int()
    dropped = (rise > 1) | (reached >= _BEYOND)
    lows.copy_(torch.where(rise <= 0, lows, highs.masked_fill(dropped, 0)))
    highs.masked_fill_(rise > 0, 0)
    bins.copy_(torch.maximum(reached.int(), bins.int()))


def _binned_add(addends: Tensor, highs: Tensor, lows: Tensor, bins: Tensor) -> None:
    if addends.shape[0] > 0:
        addends = addends.float()
        raise_bins_(highs, lows, bins, bins_of(addends).amax(0))
        for sums, bits in zip((highs, lows), slices(addends, bins), strict=True):
            sums.add_(bits.sum(0))


def _binned_total(highs: Tensor, lows: Tensor, bins: Tensor, out_dtype: torch.dtype) -> Tensor:
    total = (highs.float() + lows.float() * 2.0**-_BITS) * _unit(bins)
    return total.masked_fill(bins >= _BEYOND, torch.nan).to(out_dtype)


def _check_sums(highs: TensorMeta, lows: TensorMeta, bins: TensorMeta) -> None:
    check_axes("highs", highs, "sums")
    check_choice("highs", highs.dtype, torch.int64)
    for name, meta, dtype in (("lows", lows, torch.int64), ("bins", bins, torch.int8)):
        check_choice(name, meta.dtype, dtype)
        check_shape(name, meta, highs.shape, "like `highs`")


def _check_add(addends: TensorMeta, highs: TensorMeta, lows: TensorMeta, bins: TensorMeta) -> None:
    _check_sums(highs, lows, bins)
    check_choice("addends", addends.dtype, torch.float32)
    check_axes("addends", addends, "addends", "sums")
    check_shape("addends", addends, (addends.shape[0], *highs.shape), "a column for each sum")


def _check_total(
    highs: TensorMeta, lows: TensorMeta, bins: TensorMeta, out_dtype: torch.dtype
) -> TensorMeta:
    _check_sums(highs, lows, bins)
    return TensorMeta.contiguous(highs.shape, result_dtype(out_dtype, torch.float32), highs.device)


binned_add_op = Op(
    "binned_add_",
    family="binned",
    reference=_binned_add,
    check=_check_add,
    writes=("highs", "lows", "bins"),
    samples=_SAMPLES + "binned_add_",
)
binned_total_op = Op(
    "binned_total",
    family="binned",
    reference=_binned_total,
    check=_check_total,
    samples=_SAMPLES + "binned_total",
)


@binned_add_op.function
def binned_add_(
    addends: Tensor, highs: Tensor, lows: Tensor, bins: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Add each column of `addends` to its sum, and return the sums. They start as zeros."""
    binned_add_op.call(addends, highs, lows, bins)
    return highs, lows, bins


@binned_total_op.function
def binned_total(
    highs: Tensor, lows: Tensor, bins: Tensor, out_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return the value of each sum. It is NaN if an addend was not finite."""
    return binned_total_op.call(highs, lows, bins, out_dtype)
