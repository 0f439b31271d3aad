"""Casts to fp8 that give the same codes on every device.

Where a GPU has no instruction for it, Triton truncates to fp16 and then rounds ties away from zero.
A value that already is an fp8 number survives that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# No fp8 number has a larger power of two.
_LARGEST_POWER = 2.0**15


def on_grid(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 to the spacing of `dtype`, with ties to even, by a sum that has that spacing."""
    limits = torch.finfo(dtype)
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    rounder = power.clamp(limits.smallest_normal, _LARGEST_POWER) * (limits.eps * 2**23)
    return ((values.abs() + rounder) - rounder).copysign(values)


def _to_copy(values: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    if values.dtype != torch.float32 or dtype not in _FP8 or any(options.values()):
        return NotImplemented
    return torch.ops.prims.convert_element_type(on_grid(values, dtype), dtype)


#: For `make_fx`.
DECOMPOSITIONS: dict[Any, Any] = {torch.ops.aten._to_copy.default: _to_copy}
