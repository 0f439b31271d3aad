"""The differentiable collectives. Their gradients are those of the sum of all ranks' losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.meta import dtype_name
from kitchen.distributed.exchange import Group, gathered, resolved, scattered_sum, tree_sum

_SUMMABLE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)


def all_reduce(x: Tensor, *, group: Group = None) -> Tensor:
    """Return the sum of all ranks' `x`, as a new tensor with the same bits on each.

    Neighbouring ranks add in pairs, then those sums, and so on, in at least fp32. The result is
    rounded once, and does not depend on an element's place in the tensor.
    """
    _check_summable(x)
    return _AllReduce.apply(x, resolved(group))


def reduce_scatter(x: Tensor, dim: int = 0, *, group: Group = None) -> Tensor:
    """Return this rank's piece of `all_reduce(x)`, cut into equal pieces along `dim`."""
    _check_summable(x)
    dim, group = _axis(x, dim), resolved(group)
    if x.shape[dim] % group.size():
        raise ValueError(
            f"`x` has shape {list(x.shape)}, but axis {dim} must be a multiple of the"
            f" {group.size()} ranks"
        )
    return _ReduceScatter.apply(x, dim, group)


def all_gather(x: Tensor, dim: int = 0, *, group: Group = None) -> Tensor:
    """Return all ranks' `x`, joined along `dim`. Its gradient is `reduce_scatter`."""
    check_local("x", x)
    return _AllGather.apply(x, _axis(x, dim), resolved(group))


def check_local(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"`{name}` must be a tensor, but is {type(x).__name__}")
    if hasattr(x, "device_mesh"):
        raise TypeError(f"`{name}` is a DTensor, but must be this rank's own: call to_local()")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"`{name}` must be a strided tensor, but is nested or sparse")


def _check_summable(x: Tensor) -> None:
    check_local("x", x)
    if x.dtype not in _SUMMABLE:
        raise TypeError(
            f"`x` is {dtype_name(x.dtype)}, but must be fp64, fp32, fp16, bf16 or an integer"
        )


def _axis(x: Tensor, dim: int) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"`dim` must be an int, but is {dim!r}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"`dim` is {dim}, but `x` has {x.ndim} axes")
    return dim % x.ndim


def joined(x: Tensor, dim: int, group: Group) -> Tensor:
    """Return all ranks' `x`, joined along `dim`, with no gradient."""
    # Axes of size 1 make `dim` a part of the shape, on which the ranks must agree.
    stacked = gathered(x.unsqueeze(dim), group).squeeze(dim + 1)
    return stacked.movedim(0, dim).flatten(dim, dim + 1)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tree_sum(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllReduce.apply(grad, ctx.group), None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Any) -> Tensor:
        ctx.dim, ctx.group = dim, group
        pieces = x.unflatten(dim, (group.size(), x.shape[dim] // group.size()))
        return scattered_sum(pieces.movedim(dim, 0).unsqueeze(dim + 1), group).squeeze_(dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllGather.apply(grad, ctx.dim, ctx.group), None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        # Autograd forbids writing to a view that is made here.
        return joined(x, dim, group).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _ReduceScatter.apply(grad, ctx.dim, ctx.group), None, None
