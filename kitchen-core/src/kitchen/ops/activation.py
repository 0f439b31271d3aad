"""Activations, gated activations and the sum of two tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from kitchen.dispatch.autograd import Backward, Gradients, Saved
from kitchen.dispatch.meta import TensorMeta, is_one
from kitchen.dispatch.op import Op
from kitchen.ops.checks import (
    check_alike,
    check_broadcasts,
    check_finite,
    check_float,
    check_float_choice,
    check_same_dtype,
)
from kitchen.ops.precision import widen

_SAMPLES = "kitchen.testing.samples.activation:"

_Pair = tuple[TensorMeta | None, TensorMeta | None]


# References


def _silu(x: Tensor) -> Tensor:
    return functional.silu(widen(x)).to(x.dtype)


def _may_ignore_approximate(x: Tensor) -> bool:
    """PyTorch's operators may take the tanh form on an outside device, whatever is asked for."""
    return x.device.type == torch._C._get_privateuse1_backend_name()


def _wide_gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none" and _may_ignore_approximate(x):
        return 0.5 * x * torch.erfc(-x / math.sqrt(2))
    return functional.gelu(x, approximate=approximate)


def _gelu(x: Tensor, approximate: str) -> Tensor:
    return _wide_gelu(widen(x), approximate).to(x.dtype)


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    if limit is None:
        return widen(gate), widen(up)
    return widen(gate).clamp(max=limit), widen(up).clamp(-limit, limit)


def _swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    clamped_gate, clamped_up = _clamped(gate, up, limit)
    return (functional.silu(clamped_gate) * clamped_up).to(gate.dtype)


def _geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    return (_wide_gelu(widen(gate), approximate) * widen(up)).to(gate.dtype)


def _add(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    if alpha == 1:  # PyTorch adds in fp32 and rounds once, but would round alpha to the dtype.
        return a + b
    return torch.add(widen(a), widen(b), alpha=alpha).to(a.dtype)


def _silu_slope(x: Tensor) -> Tensor:
    sigmoid = torch.sigmoid(x)
    return sigmoid * (1 + x * (1 - sigmoid))


def _gelu_slope(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * torch.erfc(-x / math.sqrt(2)) + x * density
    factor = 2 * math.sqrt(2 / math.pi)
    sigmoid = torch.sigmoid(factor * x * (1 + 0.044715 * x * x))
    return sigmoid * (1 + x * (1 - sigmoid) * factor * (1 + 3 * 0.044715 * x * x))


def _through_gelu(wide_grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    # PyTorch's operator compiles to faster code than erfc, but is close enough only for 16 bits.
    if approximate == "none" and x.dtype.itemsize == 2 and not _may_ignore_approximate(x):
        gradient: Tensor = torch.ops.aten.gelu_backward(wide_grad, widen(x))
        return gradient.to(x.dtype)
    return (wide_grad * _gelu_slope(widen(x), approximate)).to(x.dtype)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (widen(grad) * _silu_slope(widen(x))).to(x.dtype)


def _gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    return _through_gelu(widen(grad), x, approximate)


def _swiglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None, want_gate: bool, want_up: bool
) -> tuple[Tensor | None, Tensor | None]:
    clamped_gate, clamped_up = _clamped(gate, up, limit)

    def unless_clamped(gradient: Tensor, bounded: Tensor) -> Tensor:
        passed = gradient if limit is None else torch.where(widen(bounded) <= limit, gradient, 0)
        return passed.to(gate.dtype)

    grad_gate = grad_up = None
    if want_gate:
        grad_gate = unless_clamped(widen(grad) * clamped_up * _silu_slope(clamped_gate), gate)
    if want_up:
        grad_up = unless_clamped(widen(grad) * functional.silu(clamped_gate), up.abs())
    return grad_gate, grad_up


def _geglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, approximate: str, want_gate: bool, want_up: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad_gate = None
    if want_gate:
        grad_gate = _through_gelu(widen(grad) * widen(up), gate, approximate)
    return grad_gate, _geglu(gate, grad, approximate) if want_up else None


def _broadcast_backward(
    grad: Tensor, shape: tuple[int, ...], dtype: torch.dtype, alpha: float
) -> Tensor:
    return (alpha * widen(grad).sum_to_size(shape)).to(dtype)


# Checks


def _check_approximate(approximate: str) -> None:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"`approximate` is {approximate!r}, but must be 'none' or 'tanh'")


def _check_silu(x: TensorMeta) -> TensorMeta:
    check_float("x", x)
    return x.dense()


def _check_gelu(x: TensorMeta, approximate: str) -> TensorMeta:
    _check_approximate(approximate)
    return _check_silu(x)


def _check_swiglu(gate: TensorMeta, up: TensorMeta, limit: float | None) -> TensorMeta:
    check_float("gate", gate)
    check_alike("up", up, "gate", gate)
    if limit is not None and not limit >= 0:
        raise ValueError(f"`limit` is {limit}, but must be at least 0, or None")
    return gate.dense()


def _check_geglu(gate: TensorMeta, up: TensorMeta, approximate: str) -> TensorMeta:
    _check_approximate(approximate)
    return _check_swiglu(gate, up, None)


def _check_add(a: TensorMeta, b: TensorMeta, alpha: float) -> TensorMeta:
    check_float("a", a)
    check_same_dtype("b", b, "a", a)
    check_finite("alpha", alpha)
    if a.ndim == b.ndim and a.shape == b.shape:
        return a.dense()
    rank = max(a.ndim, b.ndim)
    a_shape = (1,) * (rank - a.ndim) + tuple(a.shape)
    b_shape = (1,) * (rank - b.ndim) + tuple(b.shape)
    a_strides = (0,) * (rank - a.ndim) + tuple(a.strides)
    shape, strides = [], []
    for a_size, b_size, stride in zip(a_shape, b_shape, a_strides, strict=True):
        if not is_one(a_size) and not is_one(b_size) and a_size != b_size:
            raise ValueError(
                f"`b` has shape {list(b.shape)}, but must broadcast with {list(a.shape)},"
                " the shape of `a`"
            )
        shape.append(b_size if is_one(a_size) else a_size)
        strides.append(0 if is_one(a_size) else stride)
    return TensorMeta(tuple(shape), tuple(strides), a.dtype, a.device).dense()


def _check_silu_backward(grad: TensorMeta, x: TensorMeta) -> TensorMeta:
    check_alike("grad", grad, "x", x)
    return _check_silu(x)


def _check_gelu_backward(grad: TensorMeta, x: TensorMeta, approximate: str) -> TensorMeta:
    _check_approximate(approximate)
    return _check_silu_backward(grad, x)


def _check_swiglu_backward(
    grad: TensorMeta,
    gate: TensorMeta,
    up: TensorMeta,
    limit: float | None,
    want_gate: bool,
    want_up: bool,
) -> _Pair:
    grad_gate = _check_swiglu(gate, up, limit)
    check_alike("grad", grad, "gate", gate)
    return grad_gate if want_gate else None, up.dense() if want_up else None


def _check_geglu_backward(
    grad: TensorMeta,
    gate: TensorMeta,
    up: TensorMeta,
    approximate: str,
    want_gate: bool,
    want_up: bool,
) -> _Pair:
    _check_approximate(approximate)
    return _check_swiglu_backward(grad, gate, up, None, want_gate, want_up)


def _check_broadcast_backward(
    grad: TensorMeta, shape: tuple[int, ...], dtype: torch.dtype, alpha: float
) -> TensorMeta:
    check_float("grad", grad)
    check_broadcasts("shape", shape, "grad", grad.shape)
    check_finite("alpha", alpha)
    check_float_choice("dtype", dtype)
    return TensorMeta.contiguous(shape, dtype, grad.device)


# Backward passes

silu_backward_op = Op(
    "silu_backward",
    family="activation",
    reference=_silu_backward,
    check=_check_silu_backward,
)
gelu_backward_op = Op(
    "gelu_backward",
    family="activation",
    reference=_gelu_backward,
    check=_check_gelu_backward,
)
swiglu_backward_op = Op(
    "swiglu_backward",
    family="activation",
    reference=_swiglu_backward,
    check=_check_swiglu_backward,
)
geglu_backward_op = Op(
    "geglu_backward",
    family="activation",
    reference=_geglu_backward,
    check=_check_geglu_backward,
)
broadcast_backward_op = Op(
    "broadcast_backward",
    family="activation",
    reference=_broadcast_backward,
    check=_check_broadcast_backward,
)


def summed_to(grad: Tensor, operand: TensorMeta, alpha: float = 1.0) -> Tensor:
    """Return the gradient of an operand that was broadcast, multiplied by alpha and added."""
    same_shape = grad.ndim == operand.ndim and grad.shape == operand.shape
    if same_shape and grad.dtype == operand.dtype and alpha == 1:
        return grad
    summed: Tensor = broadcast_backward_op.call(grad, tuple(operand.shape), operand.dtype, alpha)
    return summed


def _silu_gradients(saved: Saved, grad: Tensor) -> Gradients:
    return {"x": silu_backward_op.call(grad, saved.x)}


def _gelu_gradients(saved: Saved, grad: Tensor) -> Gradients:
    return {"x": gelu_backward_op.call(grad, saved.x, saved.approximate)}


def _swiglu_gradients(saved: Saved, grad: Tensor) -> Gradients:
    gate, up = swiglu_backward_op.call(
        grad, saved.gate, saved.up, saved.limit, saved.wants("gate"), saved.wants("up")
    )
    return {"gate": gate, "up": up}


def _geglu_gradients(saved: Saved, grad: Tensor) -> Gradients:
    gate, up = geglu_backward_op.call(
        grad, saved.gate, saved.up, saved.approximate, saved.wants("gate"), saved.wants("up")
    )
    return {"gate": gate, "up": up}


def _add_gradients(saved: Saved, grad: Tensor) -> Gradients:
    return {
        name: summed_to(grad, saved.meta(name), alpha)
        for name, alpha in (("a", 1.0), ("b", saved.alpha))
        if saved.wants(name)
    }


# Ops and public functions

silu_op = Op(
    "silu",
    family="activation",
    reference=_silu,
    check=_check_silu,
    backward=Backward(_silu_gradients, saves=("x",)),
    samples=_SAMPLES + "silu",
)
gelu_op = Op(
    "gelu",
    family="activation",
    reference=_gelu,
    check=_check_gelu,
    backward=Backward(_gelu_gradients, saves=("x",)),
    samples=_SAMPLES + "gelu",
)
swiglu_op = Op(
    "swiglu",
    family="activation",
    reference=_swiglu,
    check=_check_swiglu,
    backward=Backward(_swiglu_gradients, saves=("gate", "up")),
    samples=_SAMPLES + "swiglu",
)
geglu_op = Op(
    "geglu",
    family="activation",
    reference=_geglu,
    check=_check_geglu,
    backward=Backward(_geglu_gradients, saves=("gate", "up")),
    samples=_SAMPLES + "geglu",
)
add_op = Op(
    "add",
    family="activation",
    reference=_add,
    check=_check_add,
    backward=Backward(_add_gradients, describes=("a", "b")),
    samples=_SAMPLES + "add",
)


@silu_op.function
def silu(x: Tensor) -> Tensor:
    """Return `x * sigmoid(x)`. It equals `swiglu(x, ones)` bit for bit."""
    return silu_op.call(x)


@gelu_op.function
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Return `x * Phi(x)`, where Phi is the normal distribution function.

    With `approximate="tanh"`, `Phi(x)` is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.
    """
    return gelu_op.call(x, approximate)


@swiglu_op.function
def swiglu(gate: Tensor, up: Tensor, *, limit: float | None = None) -> Tensor:
    """Return `silu(gate) * up`, rounded once. Both have one shape and dtype.

    `limit` first caps `gate` from above, and clamps `up` on both sides.
    """
    return swiglu_op.call(gate, up, limit)


@geglu_op.function
def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """Return `gelu(gate, approximate) * up`, rounded once. Both have one shape and dtype."""
    return geglu_op.call(gate, up, approximate)


@add_op.function
def add(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    """Return `a + alpha * b`. The two have one dtype, and their shapes broadcast."""
    return add_op.call(a, b, alpha)
