"""Functions that Kitchen has no op for, composed of its ops and of exact arithmetic.

So they keep whatever guarantee the mode asks for, forward and backward. Each computes in fp32 and
rounds once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kitchen.dispatch.autograd import will_differentiate
from kitchen.ops.activation import add_op, silu_op
from kitchen.ops.precision import widen
from kitchen.ops.product import PARTS, linear_op
from kitchen.ops.softmax import causal_softmax_op
from kitchen.ops.tokens import embedding_op

# In fp32 a sigmoid is 1/2 nearer to zero than the first, and 0 or 1 further out than the second.
_FLAT, _SATURATED = 2.0**-26, 128.0
# The polynomial of the portable tanh in docs/numerics.md, from its highest power, and its range.
_TANH = tuple(
    float.fromhex(coefficient)
    for coefficient in (
        "-0x1.753152p-8",
        "0x1.51ffcep-6",
        "-0x1.b8367cp-5",
        "0x1.1106fap-3",
        "-0x1.555532p-2",
    )
)
_TANH_RANGE = 0.625
# A soft cap takes all the logits at once, and its formula has several temporaries.
_ELEMENTS_AT_A_TIME = 1 << 22


def _sigmoid(x: Tensor) -> Tensor:
    x = x.clamp(-_SATURATED, _SATURATED)
    return torch.where(x.abs() < _FLAT, 0.5, silu_op.call(x) / x)


def _tanh(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    near = square * _TANH[0]
    for coefficient in _TANH[1:]:
        near.add_(coefficient).mul_(square)
    far = (1 - 2 * _sigmoid(-2 * size)) * x.sign()
    return torch.where(size <= _TANH_RANGE, near.mul_(x).add_(x), far)


def _in_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if is_compiling() or x.numel() <= _ELEMENTS_AT_A_TIME:
        return function(x)
    result = x.new_empty(x.shape)
    parts = (each.flatten().split(_ELEMENTS_AT_A_TIME) for each in (result, x))
    for target, source in zip(*parts, strict=True):
        target.copy_(function(source))
    return result


class _Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = _sigmoid(x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (result,) = ctx.saved_tensors
        return grad * (result * (1 - result))


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = _in_parts(_tanh, x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (result,) = ctx.saved_tensors
        return grad * (1 - result * result)


def sigmoid(x: Tensor) -> Tensor:
    return _Sigmoid.apply(widen(x)).to(x.dtype)


def tanh(x: Tensor) -> Tensor:
    return _Tanh.apply(widen(x)).to(x.dtype)


def divided(x: Tensor, number: float) -> Tensor:
    """Given the number itself, a device would multiply by its reciprocal."""
    wide = widen(x)
    return (wide / wide.new_full((), number)).to(x.dtype)


def complex_product(x: Tensor, y: Tensor) -> Tensor:
    """Each real product is rounded, where PyTorch's vector code may fuse one with the sum."""
    (a, b), (c, d) = (torch.view_as_real(each.resolve_conj()).unbind(-1) for each in (x, y))
    return torch.view_as_complex(torch.stack((a * c - b * d, a * d + b * c), -1))


def spread(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast x, so that its gradient is summed in Kitchen's order."""
    if not will_differentiate(x) or x.shape == tuple(shape):
        return x
    # Adding minus zero changes no number, not even a zero.
    result: Tensor = add_op.call(x.new_full((), -0.0).expand(*shape), x, 1.0)
    return result


def softmax(x: Tensor) -> Tensor:
    """Along the last axis. A single query sees all keys."""
    weights: Tensor = causal_softmax_op.call(x.unsqueeze(-2))
    return weights.squeeze(-2)


def row_sums(x: Tensor) -> Tensor:
    """Along the last axis, which stays."""
    sums: Tensor = linear_op.call(x, x.new_ones(1, x.shape[-1]), None, None, PARTS)
    return sums


def taken(x: Tensor, places: Tensor) -> Tensor:
    """Return `x.flatten()[places]`. A place may come twice."""
    rows: Tensor = embedding_op.call(places, x.reshape(-1, 1), None)
    return rows.squeeze(-1)


def gathered(x: Tensor, indices: Tensor) -> Tensor:
    """Along the last axis."""
    if not will_differentiate(x):
        return x.gather(-1, indices)
    return taken(x, torch.arange(x.numel(), device=x.device).view(x.shape).gather(-1, indices))


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Along the last axis. Of equal values the first wins, where PyTorch's may take any."""
    indices = x.detach().sort(dim=-1, descending=True, stable=True).indices.narrow(-1, 0, k)
    indices = indices.contiguous()
    return gathered(x, indices), indices
