"""The RMS norms, through npu_rms_norm. PyTorch's own layer_norm reaches the vendor's operator."""

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, floats, max_rank, ops, same_dtype
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.axes import MAX_RANK, order_of
from kitchen_ascend.operators.routes import direct, staged


def _gamma(x: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    """The operators take a weight in the dtype of x or in fp32."""
    if weight is None:
        return x.new_ones(x.shape[-1])
    if offset:
        return weight.float() + offset
    return weight if weight.dtype == x.dtype else weight.float()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    if x.ndim == 1:  # The operator takes at least two axes.
        return rms_norm(x[None], weight, eps, weight_offset)[0]
    order = order_of(x)
    normed, _ = vendor.RMS_NORM(order.apply(x), _gamma(x, weight, weight_offset), epsilon=eps)
    return order.undo(normed)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    order = order_of(x)
    addends = order.apply(x), order.apply(residual)
    normed, _, total = vendor.ADD_RMS_NORM(*addends, _gamma(x, weight, weight_offset), epsilon=eps)
    return order.undo(normed), order.undo(total)


def add_then_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, weight_offset), total


def gradients(grad: Tensor, x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the gradient of x in its dtype, and that of gamma in fp32."""
    if x.ndim == 1:
        of_x, of_gamma = gradients(grad[None], x[None], gamma, eps)
        return of_x[0], of_gamma
    order = order_of(x)
    rows = order.apply(x)
    # The spec saves no statistics, so that any backward kernel follows any forward kernel.
    _, rstd = vendor.RMS_NORM(rows, gamma, epsilon=eps)
    of_x, of_gamma = vendor.RMS_NORM_BACKWARD(order.apply(grad), rows, gamma, rstd)
    return order.undo(of_x), of_gamma


def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor | None,
    eps: float,
    weight_offset: float,
    want_x: bool,
    want_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    dtype = x.dtype
    if grad_sum is not None and want_x:  # The sum of the two gradients is rounded once.
        grad, x = grad.float(), x.float()
    of_x, of_weight = gradients(grad, x, _gamma(x, weight, weight_offset), eps)
    if grad_sum is not None and want_x:
        of_x = of_x.add_(grad_sum).to(dtype)
    return of_x, of_weight.to(weight.dtype) if want_weight and weight is not None else None


def _decline_halves(call: Call) -> str | None:
    if call["x"].dtype == torch.float32:
        return None
    return "in fp16 and bf16, npu_add_rms_norm rounds before it multiplies by the weight"


def _decline_empty(call: Call) -> str | None:
    return None if call["x"].numel else "x is empty, and the vendor's norms take no empty weight"


def _decline_sum(call: Call) -> str | None:
    plain = call["grad_sum"] is None or not call["want_x"]
    return None if plain else "npu_rms_norm_backward adds no second gradient"


def _decline_plain(call: Call) -> str | None:
    return None if _decline_sum(call) else "there is no second gradient, so nothing needs staging"


#: For a backward op. A gradient of the weight is due even if there is no row.
GRADIENTS = (
    Predicate("x not empty", _decline_empty)
    & vendor.has(vendor.RMS_NORM)
    & vendor.has(vendor.RMS_NORM_BACKWARD)
)


def kernels() -> list[Kernel]:
    rows = floats() & max_rank("x", rank=MAX_RANK)
    norm = rows & vendor.has(vendor.RMS_NORM)
    fused = rows & Predicate("x: fp32", _decline_halves) & vendor.has(vendor.ADD_RMS_NORM)
    backward = rows & same_dtype("x", "grad") & GRADIENTS
    alone = backward & Predicate("no grad_sum", _decline_sum)
    with_sum = backward & Predicate("with grad_sum", _decline_plain)
    return [
        direct(ops.rms_norm, rms_norm, norm),
        direct(ops.add_rms_norm, add_rms_norm, fused),
        staged(ops.add_rms_norm, add_then_rms_norm, norm),
        direct(ops.rms_norm_backward, rms_norm_backward, alone, one_pass=False),
        staged(ops.rms_norm_backward, rms_norm_backward, with_sum),
    ]
