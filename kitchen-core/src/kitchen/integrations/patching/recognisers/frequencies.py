"""RoPE's frequencies, as they would be on a machine whose `pow` is correctly rounded.

A model computes them when it is built, and they are in no checkpoint. PyTorch's `pow` may differ
in its last bit between instruction sets and devices, and every angle would follow.
"""

from __future__ import annotations

import copy
import decimal
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

# Some ten units in the last place of fp32. Scaling rules magnify the error of the power.
_NEAR = 2.0**-20


def portable_frequencies(maker: nn.Module) -> dict[str, tuple[float, ...]]:
    """Build the module again from its config, and return its fp32 buffers by name."""
    try:
        config = copy.deepcopy(maker.config)
        with _RoundedPowers():
            buffers = type(maker)(config)._buffers
    except Exception:  # It is built in some other way, so its frequencies count as given data.
        return {}
    return {
        name: tuple(buffer.tolist())
        for name, buffer in buffers.items()
        if buffer is not None and buffer.ndim == 1 and buffer.dtype == torch.float32
    }


def snapped(frequencies: Tensor, portable: Tensor) -> Tensor:
    """Take the portable frequencies where the model's differ only by rounding."""
    if frequencies.shape != portable.shape or frequencies.requires_grad:
        return frequencies
    portable = portable.to(frequencies.device)
    return portable.where((frequencies - portable).abs() <= portable * _NEAR, frequencies)


class _RoundedPowers(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is not torch.ops.aten.pow or not result.is_floating_point():
            return result
        context = decimal.Context(prec=40)
        bases, exponents = (
            torch.as_tensor(operand, dtype=result.dtype).expand(result.shape).flatten().tolist()
            for operand in args
        )
        powers = [
            float(context.power(decimal.Decimal(base), decimal.Decimal(exponent)))
            for base, exponent in zip(bases, exponents, strict=True)
        ]
        return result.new_tensor(powers).view(result.shape)
