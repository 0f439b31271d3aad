"""Precision: that in which a reference computes, and that to which autocast lowers a product."""

from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta

_LOWERED = (torch.float32, torch.float16, torch.bfloat16)

is_autocasting = torch._C._is_any_autocast_enabled


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return fp32, or fp64 for an fp64 input."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    """Convert to fp32, but keep fp64, in which the conformance kit runs a reference."""
    return tensor.to(compute_dtype(tensor.dtype))


def lowered(*operands: Any) -> list[Any]:
    """Cast the operands of a product as autocast does. Ask `is_autocasting` first: it is cheap."""
    return [_lowered(operand) for operand in operands]


def _lowered(operand: Any) -> Any:
    # The Dynamo of an older torch cannot trace a union of types.
    if not isinstance(operand, (Tensor, TensorMeta)) or operand.dtype not in _LOWERED:
        return operand
    device_type = operand.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return operand
    dtype = torch.get_autocast_dtype(device_type)
    if isinstance(operand, Tensor):
        return operand.to(dtype)
    return operand if operand.dtype == dtype else operand.dense()._replace(dtype=dtype)
