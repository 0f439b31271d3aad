"""Norms over the last axis: plain, after a residual sum, and adaptive.

Forward saves no statistics. Backward reads each row anyway and finds them again in that pass, so
any backward kernel follows any forward kernel, and inference needs no form of its own.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Backward, Gradients, Saved
from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.activation import summed_to
from kitchen.ops.checks import (
    check_alike,
    check_at_least_zero,
    check_broadcasts,
    check_finite,
    check_float,
    check_rows,
    check_vector,
)
from kitchen.ops.precision import widen

_SAMPLES = "kitchen.testing.samples.norm:"

_Meta = TensorMeta | None


# References


def _normalised(x: Tensor, eps: float, centre: bool) -> tuple[Tensor, Tensor]:
    """Return the normalised rows, not yet rounded, and the factor that made them."""
    rows = widen(x)
    if centre:
        rows = rows - rows.mean(-1, keepdim=True)
        rows = rows - rows.mean(-1, keepdim=True)  # What the rounding of a large mean left.
    rstd = torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return rows * rstd, rstd


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: float, centre: bool
) -> Tensor:
    """Return `normalised(x) * (weight + offset) + bias`."""
    result, _ = _normalised(x, eps, centre)
    if weight is not None:
        result = result * (weight.to(result.dtype) + offset)
    if bias is not None:
        result = result + bias.to(result.dtype)
    return result.to(x.dtype)


def norm_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor | None,
    *,
    eps: float,
    offset: float,
    centre: bool,
    want_x: bool,
    want_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of `_norm` for x, with `grad_sum` added, and for the weight."""
    normed, rstd = _normalised(x, eps, centre)
    upstream = grad.to(normed.dtype)
    grad_x = grad_weight = None
    if want_x:
        scaled = upstream if weight is None else upstream * (weight.to(normed.dtype) + offset)
        projected = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
        if centre:
            projected = projected - scaled.mean(-1, keepdim=True)
        total = projected * rstd if grad_sum is None else projected * rstd + widen(grad_sum)
        grad_x = total.to(x.dtype)
    if want_weight and weight is not None:
        grad_weight = (upstream * normed).sum_to_size(weight.shape).to(weight.dtype)
    return grad_x, grad_weight


def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    return _norm(x, weight, None, eps, weight_offset, centre=False)


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _norm(x, weight, bias, eps, 0.0, centre=True)


def _add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight, eps, weight_offset), total


def _add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _layer_norm(total, weight, bias, eps), total


def _adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return _norm(x, scale, shift, eps, 1.0, centre=True)


def _rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    return _norm(x, scale, shift, eps, 1.0, centre=False)


def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor | None,
    eps: float,
    weight_offset: float,
    want_x: bool,
    want_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    wanted = {"want_x": want_x, "want_weight": want_weight}
    return norm_gradients(
        grad, x, weight, grad_sum, eps=eps, offset=weight_offset, centre=False, **wanted
    )


def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    grad_sum: Tensor | None,
    eps: float,
    want_x: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    wanted = {"want_x": want_x, "want_weight": want_weight}
    gradients = norm_gradients(
        grad, x, weight, grad_sum, eps=eps, offset=0.0, centre=True, **wanted
    )
    if want_bias and bias is not None:
        return *gradients, widen(grad).sum_to_size(bias.shape).to(bias.dtype)
    return *gradients, None


def _adaln_backward(
    grad: Tensor, x: Tensor, scale: Tensor, eps: float, want_x: bool, want_scale: bool
) -> tuple[Tensor | None, Tensor | None]:
    wanted = {"want_x": want_x, "want_weight": want_scale}
    return norm_gradients(grad, x, scale, None, eps=eps, offset=1.0, centre=True, **wanted)


def _rms_adaln_backward(
    grad: Tensor, x: Tensor, scale: Tensor, eps: float, want_x: bool, want_scale: bool
) -> tuple[Tensor | None, Tensor | None]:
    wanted = {"want_x": want_x, "want_weight": want_scale}
    return norm_gradients(grad, x, scale, None, eps=eps, offset=1.0, centre=False, **wanted)


# Checks


def _check_rms_norm(x: TensorMeta, weight: _Meta, eps: float, weight_offset: float) -> TensorMeta:
    check_vector("weight", weight, check_rows("x", x), "x")
    check_at_least_zero("eps", eps)
    if weight_offset:
        check_finite("weight_offset", weight_offset)
        if weight is None:
            raise ValueError(
                f"`weight_offset` is {weight_offset}, but must be 0 without a `weight`"
            )
    return x.dense()


def _check_layer_norm(x: TensorMeta, weight: _Meta, bias: _Meta, eps: float) -> TensorMeta:
    result = _check_rms_norm(x, weight, eps, 0.0)
    check_vector("bias", bias, x.shape[-1], "x")
    return result


def _check_add_rms_norm(
    x: TensorMeta, residual: TensorMeta, weight: _Meta, eps: float, weight_offset: float
) -> tuple[TensorMeta, TensorMeta]:
    result = _check_rms_norm(x, weight, eps, weight_offset)
    check_alike("residual", residual, "x", x)
    return result, result


def _check_add_layer_norm(
    x: TensorMeta, residual: TensorMeta, weight: _Meta, bias: _Meta, eps: float
) -> tuple[TensorMeta, TensorMeta]:
    result = _check_layer_norm(x, weight, bias, eps)
    check_alike("residual", residual, "x", x)
    return result, result


def _check_adaln(x: TensorMeta, scale: TensorMeta, shift: _Meta, eps: float) -> TensorMeta:
    check_rows("x", x)
    check_at_least_zero("eps", eps)
    for name, meta in (("scale", scale), ("shift", shift)):
        if meta is not None:
            check_float(name, meta)
            check_broadcasts(name, meta.shape, "x", x.shape)
    return x.dense()


def parameter_gradient(parameter: _Meta, wanted: bool) -> _Meta:
    """Describe the gradient of a weight, or return None if there is to be none."""
    if parameter is None or not wanted:
        return None
    return TensorMeta.contiguous(parameter.shape, parameter.dtype, parameter.device)


def _check_rms_norm_backward(
    grad: TensorMeta,
    x: TensorMeta,
    weight: _Meta,
    grad_sum: _Meta,
    eps: float,
    weight_offset: float,
    want_x: bool,
    want_weight: bool,
) -> tuple[_Meta, _Meta]:
    grad_x = _check_rms_norm(x, weight, eps, weight_offset)
    check_alike("grad", grad, "x", x)
    check_alike("grad_sum", grad_sum, "x", x)
    return grad_x if want_x else None, parameter_gradient(weight, want_weight)


def _check_layer_norm_backward(
    grad: TensorMeta,
    x: TensorMeta,
    weight: _Meta,
    bias: _Meta,
    grad_sum: _Meta,
    eps: float,
    want_x: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[_Meta, _Meta, _Meta]:
    gradients = _check_rms_norm_backward(grad, x, weight, grad_sum, eps, 0.0, want_x, want_weight)
    check_vector("bias", bias, x.shape[-1], "x")
    return *gradients, parameter_gradient(bias, want_bias)


def _check_adaln_backward(
    grad: TensorMeta, x: TensorMeta, scale: TensorMeta, eps: float, want_x: bool, want_scale: bool
) -> tuple[_Meta, _Meta]:
    grad_x = _check_adaln(x, scale, None, eps)
    check_alike("grad", grad, "x", x)
    return grad_x if want_x else None, parameter_gradient(scale, want_scale)


# Backward passes

rms_norm_backward_op = Op(
    "rms_norm_backward",
    family="norm",
    reference=_rms_norm_backward,
    check=_check_rms_norm_backward,
)
layer_norm_backward_op = Op(
    "layer_norm_backward",
    family="norm",
    reference=_layer_norm_backward,
    check=_check_layer_norm_backward,
)
adaln_backward_op = Op(
    "adaln_backward",
    family="norm",
    reference=_adaln_backward,
    check=_check_adaln_backward,
)
rms_adaln_backward_op = Op(
    "rms_adaln_backward",
    family="norm",
    reference=_rms_adaln_backward,
    check=_check_adaln_backward,
)


def _rms_norm_gradients(
    saved: Saved, grad: Tensor, x: Tensor | None = None, grad_sum: Tensor | None = None
) -> Gradients:
    wanted = (saved.wants("x") or saved.wants("residual"), saved.wants("weight"))
    x = saved.x if x is None else x
    grad_x, grad_weight = rms_norm_backward_op.call(
        grad, x, saved.weight, grad_sum, saved.eps, saved.weight_offset, *wanted
    )
    return {"x": grad_x, "weight": grad_weight}


def _layer_norm_gradients(
    saved: Saved, grad: Tensor, x: Tensor | None = None, grad_sum: Tensor | None = None
) -> Gradients:
    want_x = saved.wants("x") or saved.wants("residual")
    wanted = (want_x, saved.wants("weight"), saved.wants("bias"))
    x = saved.x if x is None else x
    grad_x, grad_weight, grad_bias = layer_norm_backward_op.call(
        grad, x, saved.weight, saved.bias, grad_sum, saved.eps, *wanted
    )
    return {"x": grad_x, "weight": grad_weight, "bias": grad_bias}


def _after_add(norm: Callable[..., Gradients], *parameters: str) -> Backward:
    """The backward pass of a norm of `x + residual`. Both addends get the gradient of the sum."""

    def formula(saved: Saved, grad: Tensor | None, grad_sum: Tensor | None) -> Gradients:
        gradients = {"x": grad_sum} if grad is None else norm(saved, grad, saved.sum, grad_sum)
        return {**gradients, "residual": gradients["x"]}

    return Backward(formula, saves=("sum", *parameters), results=("normed", "sum"))


def _adaptive(backward_op: Op) -> Backward:
    def formula(saved: Saved, grad: Tensor) -> Gradients:
        gradients: Gradients = {}
        wanted = (saved.wants("x"), saved.wants("scale"))
        if any(wanted):
            gradients["x"], gradients["scale"] = backward_op.call(
                grad, saved.x, saved.scale, saved.eps, *wanted
            )
        if saved.wants("shift"):
            gradients["shift"] = summed_to(grad, saved.meta("shift"))
        return gradients

    return Backward(formula, saves=("x", "scale"), describes=("shift",))


# Ops and public functions

rms_norm_op = Op(
    "rms_norm",
    family="norm",
    reference=_rms_norm,
    check=_check_rms_norm,
    backward=Backward(_rms_norm_gradients, saves=("x", "weight")),
    samples=_SAMPLES + "rms_norm",
)
layer_norm_op = Op(
    "layer_norm",
    family="norm",
    reference=_layer_norm,
    check=_check_layer_norm,
    backward=Backward(_layer_norm_gradients, saves=("x", "weight", "bias")),
    samples=_SAMPLES + "layer_norm",
)
add_rms_norm_op = Op(
    "add_rms_norm",
    family="norm",
    reference=_add_rms_norm,
    check=_check_add_rms_norm,
    backward=_after_add(_rms_norm_gradients, "weight"),
    samples=_SAMPLES + "add_rms_norm",
)
add_layer_norm_op = Op(
    "add_layer_norm",
    family="norm",
    reference=_add_layer_norm,
    check=_check_add_layer_norm,
    backward=_after_add(_layer_norm_gradients, "weight", "bias"),
    samples=_SAMPLES + "add_layer_norm",
)
adaln_op = Op(
    "adaln",
    family="norm",
    reference=_adaln,
    check=_check_adaln,
    backward=_adaptive(adaln_backward_op),
    samples=_SAMPLES + "adaln",
)
rms_adaln_op = Op(
    "rms_adaln",
    family="norm",
    reference=_rms_adaln,
    check=_check_adaln,
    backward=_adaptive(rms_adaln_backward_op),
    samples=_SAMPLES + "rms_adaln",
)


@rms_norm_op.function
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """Return `x / sqrt(mean(x^2) + eps) * (weight + weight_offset)` over the last axis.

    The offset is added in fp32. Gemma's norm has `weight_offset=1`.
    """
    return rms_norm_op.call(x, weight, eps, weight_offset)


@layer_norm_op.function
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Return `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over the last axis.

    The variance is taken about the mean, so it stays right when the mean dwarfs the spread.
    """
    return layer_norm_op.call(x, weight, bias, eps)


@add_rms_norm_op.function
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Return `(rms_norm(x + residual, ...), x + residual)` from one pass.

    The sum is rounded to x's dtype before it is normalised, so fused equals unfused.
    """
    return add_rms_norm_op.call(x, residual, weight, eps, weight_offset)


@add_layer_norm_op.function
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Return `(layer_norm(x + residual, ...), x + residual)` from one pass.

    The sum is rounded to x's dtype before it is normalised, so fused equals unfused.
    """
    return add_layer_norm_op.call(x, residual, weight, bias, eps)


@adaln_op.function
def adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """Return `layer_norm(x) * (1 + scale) + shift`, rounded once. Both broadcast to x."""
    return adaln_op.call(x, scale, shift, eps)


@rms_adaln_op.function
def rms_adaln(x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    """Return `rms_norm(x) * (1 + scale) + shift`, rounded once. Both broadcast to x."""
    return rms_adaln_op.call(x, scale, shift, eps)
