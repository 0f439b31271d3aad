"""`linear` with a weight that the ranks share out, with the bits of one rank.

One of the three products of each form sums over the sharded axis. A rank takes its parts of that
sum in fp32, and the tree over the ranks finishes it.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Gradients, Saved, Variant, describe
from kitchen.distributed.collectives import check_local
from kitchen.distributed.exchange import Group, parts_of, resolved, tree_sum
from kitchen.distributed.uncompiled import uncompiled
from kitchen.ops.precision import compute_dtype, is_autocasting, lowered
from kitchen.ops.product import PARTS, linear_gradients, linear_op


@uncompiled
def column_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return this rank's columns of `linear`, from its rows of the weight and of the bias.

    All ranks pass the same `x`, and get its whole gradient.
    """
    arguments = _arguments(x, weight, bias, out_dtype)
    group, parts = resolved(group), parts_of(group)

    def formula(saved: Saved, grad: Tensor) -> Gradients:
        gradients = linear_gradients(saved.without("x"), grad)
        if saved.wants("x"):
            dtype = saved.meta("x").dtype
            partial = linear_op.call(grad, saved.weight.T, None, compute_dtype(dtype), parts)
            gradients["x"] = tree_sum(partial, group, dtype)
        return gradients

    variant = Variant(lambda: linear_op.call(*arguments), formula, columns_across=group)
    return linear_op.nodes.varied(arguments, variant)


@uncompiled
def row_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return the whole of `linear`, from this rank's part of the last axis of `x` and `weight`.

    All ranks pass the whole bias, and must give the result the same gradient.
    """
    arguments = _arguments(x, weight, bias, out_dtype)
    x, weight = arguments[:2]
    dtype = linear_op.check(*map(describe, arguments[:3]), out_dtype, PARTS).dtype
    parts, wide = parts_of(group), compute_dtype(x.dtype)

    def forward() -> Tensor:
        partial = linear_op.call(x, weight, None, wide, parts)
        if bias is None:
            return tree_sum(partial, group, dtype)
        return tree_sum(partial, group).add_(bias.to(wide)).to(dtype)

    return linear_op.nodes.varied(arguments, Variant(forward, linear_gradients))


def _arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor | None, torch.dtype | None, int]:
    check_local("x", x)
    check_local("weight", weight)
    if bias is not None:
        check_local("bias", bias)
    if is_autocasting():
        x, weight = lowered(x, weight)
    return x, weight, bias, out_dtype, PARTS
