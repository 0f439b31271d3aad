"""Rotary position embeddings: a 2x2 matrix applied to each pair of channels.

The public functions, all thin spellings of these ops, are in `rope_functions.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Backward, Gradients, Saved
from kitchen.dispatch.meta import TensorMeta, is_one
from kitchen.dispatch.op import Op
from kitchen.ops.checks import (
    check_alike,
    check_at_least_zero,
    check_float,
    check_rows,
    check_shape,
    check_vector,
)
from kitchen.ops.norm import norm_gradients, parameter_gradient, rms_norm_backward_op, rms_norm_op
from kitchen.ops.precision import compute_dtype, widen

_SAMPLES = "kitchen.testing.samples.rope:"

# A table that is too long to broadcast on this axis is cut to fit.
_CUT_AXIS = 2

_Meta = TensorMeta | None
_Results = tuple[Tensor, Tensor | None]


# References


def _cut(table: Tensor, x: Tensor) -> Tensor:
    """Return the part of a table of matrices that x uses."""
    axis_of_x = _CUT_AXIS + x.ndim - (table.ndim - 2)
    if table.ndim - 3 > _CUT_AXIS and axis_of_x >= 0:
        return table[:, :, : x.shape[axis_of_x]]
    return table


def _pairs(x: Tensor, count: int, interleaved: bool, offset: int) -> tuple[Tensor, Tensor]:
    span = widen(x[..., offset : offset + 2 * count])
    if interleaved:
        return span[..., 0::2], span[..., 1::2]
    return span[..., :count], span[..., count:]


def _multiply(x: Tensor, matrix: Sequence[Tensor], interleaved: bool, offset: int) -> Tensor:
    """Multiply each pair by a 2x2 matrix, given as its four elements, row by row."""
    count = matrix[0].shape[-1]
    a, b = _pairs(x, count, interleaved, offset)
    extra = (0,) * (matrix[0].ndim - x.ndim)  # Such leading axes have size 1.
    top_left, top_right, bottom_left, bottom_right = (m[extra].to(a.dtype) for m in matrix)
    first = torch.addcmul(top_left * a, top_right, b)
    if interleaved:
        second = torch.addcmul(bottom_left * a, bottom_right, b)
        parts = [torch.stack((first, second), -1).flatten(-2).to(x.dtype)]
    else:
        second = torch.addcmul(bottom_right * b, bottom_left, a)
        parts = [first.to(x.dtype), second.to(x.dtype)]
    if 2 * count != x.shape[-1]:
        parts = [x[..., :offset], *parts, x[..., offset + 2 * count :]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _rotate(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    # Stacked, each element has a table of its own, which vector instructions can read.
    elements = torch.stack(_cut(table, x).flatten(-2).unbind(-1))
    return _multiply(x, elements.unbind(), interleaved, 0)


def _rope(
    q: Tensor, k: Tensor | None, freqs_cis: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor | None]:
    rotated_k = None if k is None else _rotate(k, freqs_cis, interleaved)
    return _rotate(q, freqs_cis, interleaved), rotated_k


def as_normalised(x: Tensor, scale: Tensor) -> Tensor:
    """Return x with one row for each norm. A scale of two axes spans all heads of a token."""
    return x.flatten(-scale.ndim)


def normalised(norm: Callable[..., Tensor], x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    return norm(as_normalised(x, scale), scale.flatten(), epsilon, 0.0).view_as(x)


def _rms_rope(
    q: Tensor,
    k: Tensor | None,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None,
    epsilon: float,
    interleaved: bool,
    rot_dim: int,
) -> tuple[Tensor, Tensor | None]:
    norm, k_scale = rms_norm_op.reference, q_scale if k_scale is None else k_scale
    normed_k = None if k is None else normalised(norm, k, k_scale, epsilon)
    return _rope(normalised(norm, q, q_scale, epsilon), normed_k, freqs_cis, interleaved)


def _rotary(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> tuple[Tensor, Tensor | None]:
    matrix = (cos, sin, -sin, cos) if inverse else (cos, -sin, sin, cos)
    rotated_k = None if k is None else _multiply(k, matrix, interleaved, offset)
    return _multiply(q, matrix, interleaved, offset), rotated_k


def _overwrite(q: Tensor, k: Tensor | None, results: _Results) -> None:
    for target, result in zip((q, k), results, strict=True):
        if target is not None and result is not None:
            target.copy_(result)


def _rope_(q: Tensor, k: Tensor | None, freqs_cis: Tensor, interleaved: bool) -> None:
    _overwrite(q, k, _rope(q, k, freqs_cis, interleaved))


def _rms_rope_(
    q: Tensor,
    k: Tensor | None,
    freqs_cis: Tensor,
    q_scale: Tensor,
    k_scale: Tensor | None,
    epsilon: float,
    interleaved: bool,
    rot_dim: int,
) -> None:
    _overwrite(q, k, _rms_rope(q, k, freqs_cis, q_scale, k_scale, epsilon, interleaved, rot_dim))


def _rotary_(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> None:
    _overwrite(q, k, _rotary(q, k, cos, sin, interleaved, offset, inverse))


def _rms_rope_backward(
    grad: Tensor,
    x: Tensor,
    freqs_cis: Tensor,
    scale: Tensor,
    epsilon: float,
    interleaved: bool,
    want_x: bool,
    want_scale: bool,
) -> tuple[Tensor | None, Tensor | None]:
    unrotated = _rotate(widen(grad), freqs_cis.mT, interleaved)
    wanted = {"want_x": want_x, "want_weight": want_scale}
    return norm_gradients(
        unrotated, x, scale, None, eps=epsilon, offset=0.0, centre=False, **wanted
    )


def _rope_table_backward(
    grad: Tensor, x: Tensor, shape: tuple[int, ...], interleaved: bool, offset: int
) -> Tensor:
    count = shape[-3]
    outputs = torch.stack(_pairs(grad, count, interleaved, offset), -1)
    inputs = torch.stack(_pairs(x, count, interleaved, offset), -1)
    products = outputs[..., :, None] * inputs[..., None, :]
    return products.sum_to_size(shape[-products.ndim :]).reshape(shape)


# Checks


def _check_leading_axes(
    name: str, shape: Sequence[int], inner: int, x_name: str, x: TensorMeta, cut_axis: int = -1
) -> None:
    """All but the `inner` last axes of a table must broadcast to all but the last axis of x."""
    x_shape, leading = x.shape, tuple(shape)[:-inner]
    shift = len(x_shape) - 1 - len(leading)
    for axis, size in enumerate(leading):
        if is_one(size):
            continue
        if axis + shift >= 0:
            needed = x_shape[axis + shift]
            if size == needed or (axis == cut_axis and size > needed):
                continue
        raise ValueError(
            f"`{name}` has shape {list(shape)}, but its leading axes {list(leading)} must"
            f" broadcast to {list(x_shape[:-1])}, the leading axes of `{x_name}`"
        )


def _check_matrices(name: str, shape: Sequence[int]) -> int:
    """Return the number of channels that a table of matrices rotates."""
    if len(shape) < 3 or shape[-1] != 2 or shape[-2] != 2:
        raise ValueError(f"`{name}` has shape {list(shape)}, but must be [..., pairs, 2, 2]")
    return 2 * shape[-3]


def _check_rotated(name: str, x: TensorMeta, freqs_cis: TensorMeta, rot_dim: int) -> TensorMeta:
    width = check_rows(name, x)
    if not rot_dim and width % 2:
        raise ValueError(f"`{name}` has shape {list(x.shape)}, but its last axis must be even")
    if rot_dim and (rot_dim % 2 or not 0 < rot_dim <= width):
        raise ValueError(
            f"`rot_dim` is {rot_dim}, but must be even and from 0 to {width}, the last axis"
            f" of `{name}`"
        )
    rotated = rot_dim or width
    if 2 * freqs_cis.shape[-3] != rotated:
        raise ValueError(
            f"`freqs_cis` has shape {list(freqs_cis.shape)}, but must be"
            f" [..., {rotated // 2}, 2, 2] to rotate {rotated} channels of `{name}`"
        )
    _check_leading_axes("freqs_cis", freqs_cis.shape, 3, name, x, _CUT_AXIS)
    return x.dense()


def _check_rope(
    q: TensorMeta, k: _Meta, freqs_cis: TensorMeta, interleaved: bool, rot_dim: int = 0
) -> tuple[TensorMeta, _Meta]:
    check_float("freqs_cis", freqs_cis)
    _check_matrices("freqs_cis", freqs_cis.shape)
    rotated_q = _check_rotated("q", q, freqs_cis, rot_dim)
    return rotated_q, k and _check_rotated("k", k, freqs_cis, rot_dim)


def _check_scale(name: str, scale: TensorMeta, x_name: str, x: TensorMeta) -> None:
    if len(scale.shape) != 2 or len(x.shape) < 2:
        check_vector(name, scale, x.shape[-1], x_name)
    else:
        check_float(name, scale)
        check_shape(name, scale, x.shape[-2:], f"the heads and the channels of `{x_name}`")


def _check_rms_rope(
    q: TensorMeta,
    k: _Meta,
    freqs_cis: TensorMeta,
    q_scale: TensorMeta,
    k_scale: _Meta,
    epsilon: float,
    interleaved: bool,
    rot_dim: int,
) -> tuple[TensorMeta, _Meta]:
    results = _check_rope(q, k, freqs_cis, interleaved, rot_dim)
    check_at_least_zero("epsilon", epsilon)
    _check_scale("q_scale", q_scale, "q", q)
    if k is not None:
        _check_scale("k_scale" if k_scale else "q_scale", k_scale or q_scale, "k", k)
    return results


def _check_span(name: str, x: TensorMeta, offset: int, channels: int) -> None:
    if not 0 <= offset <= check_rows(name, x) - channels:
        raise ValueError(
            f"`offset` is {offset} and the table rotates {channels} channels, but they must lie"
            f" within the {x.shape[-1]} channels of `{name}`"
        )


def _check_rotary(
    q: TensorMeta,
    k: _Meta,
    cos: TensorMeta,
    sin: TensorMeta,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> tuple[TensorMeta, _Meta]:
    channels = 2 * check_rows("cos", cos)
    check_alike("sin", sin, "cos", cos)
    for name, x in (("q", q), ("k", k)):
        if x is not None:
            _check_span(name, x, offset, channels)
            _check_leading_axes("cos", cos.shape, 1, name, x)
    return q.dense(), k and k.dense()


def _without_results(check: Callable[..., object]) -> Callable[..., None]:
    def check_in_place(*arguments: object) -> None:
        check(*arguments)

    return check_in_place


def _check_rms_rope_backward(
    grad: TensorMeta,
    x: TensorMeta,
    freqs_cis: TensorMeta,
    scale: TensorMeta,
    epsilon: float,
    interleaved: bool,
    want_x: bool,
    want_scale: bool,
) -> tuple[_Meta, _Meta]:
    check_float("freqs_cis", freqs_cis)
    grad_x = _check_rotated("x", x, freqs_cis, _check_matrices("freqs_cis", freqs_cis.shape))
    check_alike("grad", grad, "x", x)
    check_vector("scale", scale, x.shape[-1], "x")
    check_at_least_zero("epsilon", epsilon)
    return grad_x if want_x else None, parameter_gradient(scale, want_scale)


def _check_rope_table_backward(
    grad: TensorMeta, x: TensorMeta, shape: tuple[int, ...], interleaved: bool, offset: int
) -> TensorMeta:
    _check_span("x", x, offset, _check_matrices("shape", shape))
    _check_leading_axes("shape", shape, 3, "x", x)
    check_alike("grad", grad, "x", x)
    return TensorMeta.contiguous(shape, compute_dtype(x.dtype), x.device)


# Backward passes. The gradient of a rotation is the rotation by the transposed matrix, so `rope`
# and `rotary` are their own backward ops.

rms_rope_backward_op = Op(
    "rms_rope_backward",
    family="rope",
    reference=_rms_rope_backward,
    check=_check_rms_rope_backward,
)
rope_table_backward_op = Op(
    "rope_table_backward",
    family="rope",
    reference=_rope_table_backward,
    check=_check_rope_table_backward,
)


def _present(grad_q: Tensor | None, grad_k: Tensor | None) -> dict[str, Tensor]:
    return {name: grad for name, grad in (("q", grad_q), ("k", grad_k)) if grad is not None}


def _rotated_back(saved: Saved, grads: dict[str, Tensor], op: Op, *arguments: object) -> Gradients:
    """Run `op` once, on those of the gradients that are wanted."""
    names = [name for name in grads if saved.wants(name)]
    if not names:
        return {}
    second = grads[names[1]] if len(names) == 2 else None
    return dict(zip(names, op.call(grads[names[0]], second, *arguments), strict=False))


def _table_gradient(
    uses: Sequence[tuple[Tensor, Tensor]], table: Tensor, interleaved: bool, offset: int = 0
) -> Tensor:
    """Add up, not yet rounded, the table's gradient from each (gradient, rotated input)."""
    total = table.new_zeros(table.shape, dtype=compute_dtype(uses[0][1].dtype))
    for grad, x in uses:
        used = _cut(total, x)
        used += rope_table_backward_op.call(grad, x, tuple(used.shape), interleaved, offset)
    return total


def _rope_gradients(saved: Saved, grad_q: Tensor | None, grad_k: Tensor | None) -> Gradients:
    grads, table = _present(grad_q, grad_k), saved.freqs_cis
    gradients = _rotated_back(saved, grads, rope_op, table.mT, saved.interleaved)
    if saved.wants("freqs_cis"):
        uses = [(grad, getattr(saved, name)) for name, grad in grads.items()]
        gradients["freqs_cis"] = _table_gradient(uses, table, saved.interleaved).to(table.dtype)
    return gradients


def _backward_across_heads(
    grad: Tensor,
    x: Tensor,
    table: Tensor,
    scale: Tensor,
    epsilon: float,
    interleaved: bool,
    *wanted: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """`rms_rope_backward` for a scale of two axes. Here too, each gradient is rounded once."""
    grad, rotated = widen(grad), 2 * table.shape[-3]
    unrotated, _ = rope_op.call(grad[..., :rotated], None, table.mT, interleaved)
    if rotated != grad.shape[-1]:
        unrotated = torch.cat((unrotated, grad[..., rotated:]), -1)
    of_x, of_scale = rms_norm_backward_op.call(
        unrotated.flatten(-2), widen(x).flatten(-2), scale.flatten(), None, epsilon, 0.0, *wanted
    )
    return (
        None if of_x is None else of_x.to(x.dtype).view_as(x),
        None if of_scale is None else of_scale.view_as(scale),
    )


def _rms_rope_gradients(saved: Saved, grad_q: Tensor | None, grad_k: Tensor | None) -> Gradients:
    gradients: Gradients = {}
    table, epsilon = saved.freqs_cis, saved.epsilon
    uses = []
    for name, grad in _present(grad_q, grad_k).items():
        scale_name = "k_scale" if name == "k" and saved.k_scale is not None else "q_scale"
        x, scale = getattr(saved, name), getattr(saved, scale_name)
        wanted = (saved.wants(name), saved.wants(scale_name))
        if any(wanted):
            # Where q and k share a scale, their two sums are added before they are rounded.
            shared = wanted[1] and saved.k is not None and saved.k_scale is None
            backward: Callable[..., Any] = (
                rms_rope_backward_op.call if scale.ndim == 1 else _backward_across_heads
            )
            gradients[name], grad_scale = backward(
                grad,
                x,
                table,
                widen(scale) if shared else scale,
                epsilon,
                saved.interleaved,
                *wanted,
            )
            earlier = gradients.get(scale_name)
            gradients[scale_name] = grad_scale if earlier is None else earlier + grad_scale
        if saved.wants("freqs_cis"):
            uses.append((grad, normalised(rms_norm_op.call, x, scale, epsilon)))
    if (grad_q_scale := gradients.get("q_scale")) is not None:
        gradients["q_scale"] = grad_q_scale.to(saved.q_scale.dtype)
    if uses:
        gradients["freqs_cis"] = _table_gradient(uses, table, saved.interleaved).to(table.dtype)
    return gradients


def _rotary_gradients(saved: Saved, grad_q: Tensor | None, grad_k: Tensor | None) -> Gradients:
    grads, cos, layout = _present(grad_q, grad_k), saved.cos, (saved.interleaved, saved.offset)
    gradients = _rotated_back(saved, grads, rotary_op, cos, saved.sin, *layout, not saved.inverse)
    if saved.wants("cos") or saved.wants("sin"):
        uses = [(grad, getattr(saved, name)) for name, grad in grads.items()]
        matrix = _table_gradient(uses, cos[..., None, None].expand(*cos.shape, 2, 2), *layout)
        matrix = matrix.mT if saved.inverse else matrix
        gradients["cos"] = (matrix[..., 0, 0] + matrix[..., 1, 1]).to(cos.dtype)
        gradients["sin"] = (matrix[..., 1, 0] - matrix[..., 0, 1]).to(cos.dtype)
    return gradients


def _with_inputs_for(tables: tuple[str, ...]) -> Callable[[frozenset[str]], tuple[str, ...]]:
    """Only the gradient of a table needs q and k, so a fixed table lets them be freed."""
    return lambda wanted: ("q", "k", *tables) if wanted.intersection(tables) else tables


# Ops

rope_op: Op = Op(
    "rope",
    family="rope",
    reference=_rope,
    check=_check_rope,
    backward=Backward(_rope_gradients, saves=_with_inputs_for(("freqs_cis",))),
    samples=_SAMPLES + "rope",
)
rms_rope_op = Op(
    "rms_rope",
    family="rope",
    reference=_rms_rope,
    check=_check_rms_rope,
    backward=Backward(_rms_rope_gradients, saves=("q", "k", "freqs_cis", "q_scale", "k_scale")),
    samples=_SAMPLES + "rms_rope",
)
rotary_op: Op = Op(
    "rotary",
    family="rope",
    reference=_rotary,
    check=_check_rotary,
    backward=Backward(_rotary_gradients, saves=_with_inputs_for(("cos", "sin"))),
    samples=_SAMPLES + "rotary",
)
rope_in_place_op = Op(
    "rope_",
    family="rope",
    reference=_rope_,
    check=_without_results(_check_rope),
    writes=("q", "k"),
    samples=_SAMPLES + "rope_",
)
rms_rope_in_place_op = Op(
    "rms_rope_",
    family="rope",
    reference=_rms_rope_,
    check=_without_results(_check_rms_rope),
    writes=("q", "k"),
    samples=_SAMPLES + "rms_rope_",
)
rotary_in_place_op = Op(
    "rotary_",
    family="rope",
    reference=_rotary_,
    check=_without_results(_check_rotary),
    writes=("q", "k"),
    samples=_SAMPLES + "rotary_",
)
