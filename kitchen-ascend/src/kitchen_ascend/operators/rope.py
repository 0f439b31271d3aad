"""RoPE, through npu_rotary_mul: `r1 * x + r2 * turned(x)`, where a pair (a, b) turns to (-b, a).

Its tables have an entry for each channel, so it applies any matrix `[[p, q], [r, s]]` to a pair
when r1 holds (p, s) and r2 holds (-q, r). It computes in fp32, but first rounds the tables to the
dtype of x. So where they have more digits, x is widened instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, TensorMeta, floats, max_rank, ops
from kitchen_ascend.operators import norm, vendor
from kitchen_ascend.operators.axes import MAX_RANK
from kitchen_ascend.operators.folding import Folding, fold
from kitchen_ascend.operators.routes import direct, staged

_MAX_CHANNELS = 894
# The spec cuts a table of matrices that is too long on this axis.
_CUT_AXIS = 2

_Results = tuple[Tensor, Tensor | None]


def _used_rows(table: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    """Given the leading axes of a table, return the size that is used on each of a tensor's."""
    padded = (1,) * len(shape) + tuple(table)
    return tuple(map(min, padded[len(padded) - len(shape) + 1 :], shape))


def _must_widen(x: Tensor | TensorMeta, table: Tensor | TensorMeta) -> bool:
    return x.dtype not in (table.dtype, torch.float32)


def _item_size(x: Tensor | TensorMeta, table: Tensor | TensorMeta) -> int:
    return 4 if _must_widen(x, table) else x.dtype.itemsize


class _Rotation(NamedTuple):
    """The vendor's two tables, which q and k share, and the channels that they rotate."""

    r1: Tensor
    r2: Tensor
    interleaved: bool
    offset: int

    def _span(self, x: Tensor) -> Tensor:
        channels = self.r1.shape[-1]
        return x if channels == x.shape[-1] else x.narrow(-1, self.offset, channels)

    def of_span(self, x: Tensor) -> Tensor:
        """Return the rotated channels, in fp32 if x had to be widened."""
        rows, channels = _used_rows(self.r1.shape[:-1], x.shape), self.r1.shape[-1]
        item_size = _item_size(x, self.r1)
        folding = fold(x.shape, x.stride(), (*rows, channels), self.interleaved, item_size)
        assert isinstance(folding, Folding), "the predicate has found one"
        ordered = folding.order.apply(self._span(x))
        if _must_widen(x, self.r1):
            ordered = ordered.to(torch.float32, memory_format=torch.contiguous_format)

        def folded(table: Tensor) -> Tensor:
            if table.numel() != channels * math.prod(rows):  # The other of q and k is longer.
                table = table.narrow(_CUT_AXIS, 0, rows[_CUT_AXIS + x.ndim - table.ndim])
            table = folding.order.apply(table.reshape(*rows, channels))
            return table.reshape(*folding.table_rows, channels).to(ordered.dtype)

        tensors = ordered.reshape(*folding.rows, channels), folded(self.r1), folded(self.r2)
        if self.interleaved:
            rotated = vendor.ROTATE_NEIGHBOURS(*tensors, rotary_mode="interleave")
        else:
            rotated = vendor.ROTATE_HALVES(*tensors)
        return folding.order.undo(rotated.view(ordered.shape))

    def of(self, x: Tensor) -> Tensor:
        if x.numel() and self.r1.shape[-1] == x.shape[-1]:
            return self.of_span(x).to(x.dtype)
        return self.into(torch.empty_like(x), x)

    def into(self, target: Tensor, x: Tensor) -> Tensor:
        """Write the result for x into `target`, which may be x."""
        if not x.numel():
            return target
        start, end = self.offset, self.offset + self.r1.shape[-1]
        if start < end:
            self._span(target).copy_(self.of_span(x))
        if target is not x:
            for rest in (slice(0, start), slice(end, x.shape[-1])):
                if rest.start < rest.stop:
                    target[..., rest].copy_(x[..., rest])
        return target


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    """Give each channel of a pair its own entry."""
    return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)


def _for(table: Tensor, *tensors: Tensor | None) -> Tensor:
    """Widen a table once for q and k, unless one of them takes it as it is."""
    return (
        table if any(x is not None and x.dtype == table.dtype for x in tensors) else table.float()
    )


def _by_matrices(q: Tensor, k: Tensor | None, table: Tensor, interleaved: bool) -> _Rotation:
    if table.ndim - 3 > _CUT_AXIS:
        from_end = _CUT_AXIS - (table.ndim - 2)
        used = [x.shape[from_end] for x in (q, k) if x is not None and x.ndim >= -from_end]
        table = table[:, :, : max(used, default=1)]
    top_left, top_right, bottom_left, bottom_right = (
        entry for row in _for(table, q, k).unbind(-2) for entry in row.unbind(-1)
    )
    r1 = _joined(top_left, bottom_right, interleaved)
    return _Rotation(r1, _joined(-top_right, bottom_left, interleaved), interleaved, 0)


def _by_angles(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> _Rotation:
    cos, sin = _for(cos, q, k), _for(-sin if inverse else sin, q, k)
    r1, r2 = _joined(cos, cos, interleaved), _joined(sin, sin, interleaved)
    return _Rotation(r1, r2, interleaved, offset)


def _each(function: Callable[[Tensor], Tensor], q: Tensor, k: Tensor | None) -> _Results:
    return function(q), None if k is None else function(k)


def rope(q: Tensor, k: Tensor | None, freqs_cis: Tensor, interleaved: bool) -> _Results:
    return _each(_by_matrices(q, k, freqs_cis, interleaved).of, q, k)


def rope_(q: Tensor, k: Tensor | None, freqs_cis: Tensor, interleaved: bool) -> None:
    rotation = _by_matrices(q, k, freqs_cis, interleaved)
    _each(lambda x: rotation.into(x, x), q, k)


def rotary(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> _Results:
    return _each(_by_angles(q, k, cos, sin, interleaved, offset, inverse).of, q, k)


def rotary_(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> None:
    rotation = _by_angles(q, k, cos, sin, interleaved, offset, inverse)
    _each(lambda x: rotation.into(x, x), q, k)


def _normed(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    return norm.rms_norm(x.flatten(-scale.ndim), scale.flatten(), epsilon, 0.0).view_as(x)


def rms_rope(
    q: Tensor,
    k: Tensor | None,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None,
    epsilon: float,
    interleaved: bool,
    rot_dim: int,
) -> _Results:
    rotation = _by_matrices(q, k, freqs_cis, interleaved)

    def one(x: Tensor, scale: Tensor) -> Tensor:
        normed = _normed(x, scale, epsilon)
        partial = 0 < rot_dim < x.shape[-1]
        return rotation.into(normed, normed) if partial else rotation.of(normed)

    return one(q, q_scale), None if k is None else one(k, q_scale if k_scale is None else k_scale)


def rms_rope_(
    q: Tensor,
    k: Tensor | None,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None,
    epsilon: float,
    interleaved: bool,
    rot_dim: int,
) -> None:
    rotation = _by_matrices(q, k, freqs_cis, interleaved)
    rotation.into(q, _normed(q, q_scale, epsilon))
    if k is not None:
        rotation.into(k, _normed(k, q_scale if k_scale is None else k_scale, epsilon))


def rms_rope_backward(
    grad: Tensor,
    x: Tensor,
    freqs_cis: Tensor,
    scale: Tensor,
    epsilon: float,
    interleaved: bool,
    want_x: bool,
    want_scale: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradient stays in fp32 between the rotation and the norm, as the spec has it."""
    unrotated, _ = rope(grad.float(), None, freqs_cis.mT, interleaved)
    of_x, of_scale = norm.gradients(unrotated, x.float(), scale.float(), epsilon)
    return of_x.to(x.dtype) if want_x else None, of_scale.to(scale.dtype) if want_scale else None


# Limits


def _table(call: Call) -> tuple[TensorMeta, tuple[int, ...], int]:
    """Return the table, its leading axes and the number of channels that it rotates."""
    if "cos" in call.op.signature.names:
        return call["cos"], call["cos"].shape[:-1], 2 * call["cos"].shape[-1]
    table = call["freqs_cis"]
    return table, table.shape[:-3], 2 * table.shape[-3]


def _rotated(call: Call) -> Iterator[tuple[str, TensorMeta]]:
    names = ("grad",) if call.op is ops.rms_rope_backward else ("q", "k")
    return ((name, call[name]) for name in names if call[name] is not None)


def _decline_shapes(call: Call) -> str | None:
    table, leading, channels = _table(call)
    if channels > _MAX_CHANNELS:
        return f"npu_rotary_mul rotates fewer than {_MAX_CHANNELS + 2} channels, not {channels}"
    for name, x in _rotated(call):
        if x.numel:
            used = (*_used_rows(leading, x.shape), channels)
            item_size = 4 if call.op is ops.rms_rope_backward else _item_size(x, table)
            folding = fold(tuple(x.shape), x.strides, used, call["interleaved"], item_size)
            if isinstance(folding, str):
                return f"for {name}, {folding}"
    return None


def _decline_widening(call: Call) -> str | None:
    table, _, _ = _table(call)
    name = next((name for name, x in _rotated(call) if _must_widen(x, table)), None)
    return name and f"npu_rotary_mul would round the table to the dtype of {name}"


def _decline_copies(call: Call) -> str | None:
    _, _, channels = _table(call)
    for name, x in _rotated(call):
        if channels != x.shape[-1]:
            return f"only a part of {name} is rotated, which npu_rotary_mul would copy"
        if x.numel and (x.strides[-1] != 1 or x.dense().strides != x.strides):
            return f"{name} has gaps, so npu_rotary_mul would copy it"
    return _decline_widening(call)


def _unless(direct: Predicate) -> Predicate:
    def decline(call: Call) -> str | None:
        return None if direct.decline(call) else "nothing needs staging"

    return Predicate("what ascend.torch_npu leaves", decline)


def kernels() -> list[Kernel]:
    shapes = "fewer than 896 channels, a batch and heads below 1000, and the vendor's table shapes"
    rotates = floats() & Predicate(shapes, _decline_shapes) & vendor.has(vendor.ROTATE_HALVES)
    rotates &= vendor.has(vendor.ROTATE_NEIGHBOURS, when=lambda call: call["interleaved"])
    norms = rotates & max_rank("q", "k", rank=MAX_RANK) & vendor.has(vendor.RMS_NORM)
    own_dtype = Predicate("q, k: fp32, or the table's dtype", _decline_widening)
    as_they_lie = Predicate(f"{own_dtype}; dense, and wholly rotated", _decline_copies)

    def both(function: Callable[..., Any], accepts: Predicate, *, one_pass: bool) -> list[Kernel]:
        op, unstaged = ops[function.__name__], as_they_lie if one_pass else own_dtype
        return [
            direct(op, function, accepts & unstaged, one_pass=one_pass),
            staged(op, function, accepts & _unless(unstaged)),
        ]

    backward = rotates & max_rank("x", rank=MAX_RANK) & norm.GRADIENTS
    return [
        *both(rope, rotates, one_pass=True),
        *both(rotary, rotates, one_pass=True),
        *both(rope_, rotates, one_pass=False),
        *both(rotary_, rotates, one_pass=False),
        *both(rms_rope, norms, one_pass=False),
        *both(rms_rope_, norms, one_pass=False),
        staged(ops.rms_rope_backward, rms_rope_backward, backward),
    ]
