"""The PyTorch operators whose every result has the same bits at any shape and on any machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# These move, select or compare numbers.
_EXACT = """
    _unsafe_view _reshape_copy clone copy cat stack split_with_sizes_copy constant_pad_nd flip roll
    repeat repeat_interleave index index_select index_copy gather embedding masked_select tril triu
    where masked_fill masked_scatter index_fill fill zero lift_fresh_copy _local_scalar_dense
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros
    ones ones_like new_ones full full_like new_full scalar_tensor
    slice_backward select_backward slice_scatter select_scatter threshold_backward
    neg abs sign sgn relu clamp clamp_min clamp_max hardtanh hardtanh_backward minimum maximum
    amax amin max min argmax argmin floor ceil trunc round
    eq ne lt le gt ge equal isnan isinf isposinf isneginf any all nonzero _assert_async
"""
# IEEE 754 fixes the result of one such operation. PyTorch's `sqrt` may come from a vendor library.
_CORRECTLY_ROUNDED = "add sub rsub mul div _to_copy"
_SAME_EVERYWHERE = frozenset((_EXACT + _CORRECTLY_ROUNDED).split())
# For complex numbers each of these is several operations, which only some machines fuse.
_OF_BOTH_PARTS = ("mul", "div", "abs", "sgn")


def objection(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], floats: bool, portable: bool
) -> str | None:
    """Return how to name a call whose bits may vary. `floats` says if it takes or gives any."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
        return f"random numbers (`{name}`)"
    if operator.namespace == "kitchen" or not floats:
        return None
    if name == "embedding" and args[0].requires_grad:  # A real backward pass is not watched.
        return "`embedding`, whose gradient is a sum"
    if name == "index_put":
        sums = len(args) > 3 and args[3] and not _one_for_each_row(args[0], args[1])
        return "`index_put` that accumulates" if sums else None
    if name == "scatter" and not isinstance(args[3], Tensor) and "reduce" not in kwargs:
        return None  # Each place gets the same number, however often it comes.
    if name == "sort" and kwargs.get("stable"):
        return None
    if operator.namespace != "aten" or name not in _SAME_EVERYWHERE:
        return f"`{name}`"
    if name in _OF_BOTH_PARTS and any(isinstance(t, Tensor) and t.is_complex() for t in args):
        return f"`{name}` of complex numbers"
    if name in ("add", "sub", "rsub") and kwargs.get("alpha", [*args, 1][2]) != 1:
        return f"`{name}` with `alpha`"  # Only some machines fuse the product with the sum.
    if name == "div" and portable and not isinstance(args[1], Tensor):
        # A GPU multiplies by the reciprocal, which is the same only for a power of two.
        return None if abs(math.frexp(args[1])[0]) == 0.5 else "`div` by a Python number"
    return None


def _one_for_each_row(target: Tensor, indices: Sequence[Tensor | None]) -> bool:
    """Is this `target[arange(rows), chosen]`? Then no place comes twice, whatever is chosen."""
    vectors = [
        each
        for each in indices
        if each is not None and each.dtype == torch.int64 and each.shape == target.shape[:1]
    ]
    return len(vectors) == len(indices) > 1 and vectors[0].tolist() == list(range(len(target)))
