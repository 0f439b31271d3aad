"""A norm that has not run yet, since the next step may fuse with it.

Such a value lives only in a variable of a rewritten function, which settles it before any line
that might read it as a tensor, or write to its input. No hook or child ever sees one.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.recognisers import norm
from kitchen.integrations.patching.tensors import KERNEL_DTYPES, is_plain


class Deferred(NamedTuple):
    """`module(x)`, or `module(x.float())` if `widened`. With `heads`, its rows are then split."""

    module: nn.Module
    x: Tensor
    widened: bool
    operands: norm.Operands
    heads: tuple[int, int] | None = None


class Joined(NamedTuple):
    """The concatenation of deferred norms."""

    parts: tuple[Deferred, ...]
    axis: int


def defer(module: Any, x: Any, widened: bool) -> Any:
    """Stand for the call of a child. Anything but a patched norm without hooks runs at once."""
    if is_plain(x) and x.ndim:
        operands = norm.operands_of(module, x, torch.float32 if widened else x.dtype)
        if operands is not None and operands.dtype in KERNEL_DTYPES:
            given = [each for each in (operands.weight, operands.bias) if each is not None]
            if all(is_plain(each) and each.shape == x.shape[-1:] for each in given):
                return Deferred(module, x, widened, operands)
    return module(x.float() if widened else x)


def settle(value: Any) -> Any:
    """Return the tensor that the stock code would hold."""
    if type(value) is Joined:
        return torch.cat([settle(part) for part in value.parts], value.axis)
    if type(value) is not Deferred:
        return value
    result = value.module(value.x.float() if value.widened else value.x)
    return result if value.heads is None else result.unflatten(-1, value.heads)


def unflatten(value: Any, axis: Any, sizes: Any) -> Any:
    if type(value) is Deferred and value.heads is None:
        shape = value.x.unflatten(axis, sizes).shape
        if axis in (-1, value.x.ndim - 1) and len(sizes) == 2:
            heads = (shape[-2], shape[-1])
            return Deferred(value.module, value.x, value.widened, value.operands, heads)
    return settle(value).unflatten(axis, sizes)


def join(parts: tuple[Any, ...], axis: int) -> Any:
    if all(type(part) is Deferred for part in parts):
        first = describe(parts[0])
        if -len(first[0]) <= axis < len(first[0]):
            axis %= len(first[0])
            if all(_across(describe(part), axis) == _across(first, axis) for part in parts):
                return Joined(parts, axis)
    return torch.cat([settle(part) for part in parts], axis)


Description = tuple[tuple[int, ...], torch.dtype, torch.device]


def describe(value: Tensor | Deferred | Joined) -> Description:
    """Return the shape, dtype and device that the value has once it is settled."""
    if isinstance(value, Tensor):
        return tuple(value.shape), value.dtype, value.device
    if isinstance(value, Joined):
        shape, dtype, device = describe(value.parts[0])
        length = sum([describe(part)[0][value.axis] for part in value.parts])
        return (*shape[: value.axis], length, *shape[value.axis + 1 :]), dtype, device
    shape = tuple(value.x.shape) if value.heads is None else (*value.x.shape[:-1], *value.heads)
    return shape, value.operands.dtype, value.x.device


def _across(description: Description, axis: int) -> tuple[object, ...]:
    shape, dtype, device = description
    return len(shape), shape[:axis], shape[axis + 1 :], dtype, device
