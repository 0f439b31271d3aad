"""Steps between sharded work and work that every rank repeats.

All ranks hold the same loss here, which counts once. So the gradient of a replicated tensor is
replicated too, unlike that of the public collectives.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.distributed.collectives import joined
from kitchen.distributed.exchange import Group, tree_sum


class Summed(torch.autograd.Function):
    """From each rank's addend to their sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        return tree_sum(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class Joined(torch.autograd.Function):
    """From each rank's piece of the last axis to the whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.piece = (-1, group.rank() * x.shape[-1], x.shape[-1])
        return joined(x, x.ndim - 1, group).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.narrow(*ctx.piece), None


class Shared(torch.autograd.Function):
    """From a replicated tensor to one that each rank uses on its own rows, in `dtype`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, group: Group) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dtype, ctx.shared_by = x.dtype, group
        return x.to(dtype).view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None if grad is None else tree_sum(grad, ctx.shared_by, ctx.dtype), None, None
