"""RoPE's frequencies, as they would be on a machine whose `pow` is correctly rounded.

A model computes them when it is built, and they are in no checkpoint. PyTorch's `pow` may differ
in its last bit between instruction sets and devices, and every angle would follow.
`model.to(dtype)` rounds them further, which loading the same weights in that dtype does not.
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
# What rounding to bf16 and to fp16, one after the other, may do. The step is fp16's smallest.
_NEAR_IN_16_BITS, _STEP = 2.0**-8 + 2.0**-10, 2.0**-24
# The bits of an fp32 number that neither bf16 nor fp16 has.
_LOW_BITS = (1 << 13) - 1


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
    distance = (frequencies - portable).abs()
    short = (frequencies.view(torch.int32) & _LOW_BITS) == 0
    were_cast = (short & (distance <= portable * _NEAR_IN_16_BITS + _STEP)).all()
    return portable.where(were_cast | (distance <= portable * _NEAR), frequencies)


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
