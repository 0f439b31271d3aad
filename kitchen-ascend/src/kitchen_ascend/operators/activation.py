"""GELU, GEGLU and SwiGLU. PyTorch's own silu reaches the vendor's operator.

Its gelu does not serve: on an NPU it takes the tanh form, whatever it is asked for.
"""

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, TensorMeta, floats, ops, same_dtype
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.axes import MAX_RANK, Order, memory_order, order_of
from kitchen_ascend.operators.routes import direct, staged

_ROW_BYTES = 64

_Gradients = tuple[Tensor | None, Tensor | None]


def _elementwise(operator: vendor.Operator, approximate: str, *tensors: Tensor) -> Tensor:
    """Run an operator on tensors of any rank. The result lies like the last of them."""
    order = order_of(tensors[-1], keep_last=False)
    ordered = [order.apply(tensor) for tensor in tensors]
    if ordered[0].ndim <= MAX_RANK:
        return order.undo(operator(*ordered, approximate=approximate))
    flat = operator(*(tensor.flatten() for tensor in ordered), approximate=approximate)
    return order.undo(flat.view(ordered[0].shape))


def gelu(x: Tensor, approximate: str) -> Tensor:
    return _elementwise(vendor.GELU, approximate, x)


def gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    return _elementwise(vendor.GELU_BACKWARD, approximate, grad, x)


def geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    return gelu(gate.float(), approximate).mul_(up).to(gate.dtype)


def geglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, approximate: str, want_gate: bool, want_up: bool
) -> _Gradients:
    wide = gate.float()
    of_gate = of_up = None
    if want_gate:
        of_gate = gelu_backward(grad.float() * up, wide, approximate).to(gate.dtype)
    if want_up:
        of_up = gelu(wide, approximate).mul_(grad).to(gate.dtype)
    return of_gate, of_up


def _lie_like_halves(gate: TensorMeta, up: TensorMeta) -> bool:
    """Have they the strides of the two halves of each row of one dense tensor?"""
    if not gate.ndim or gate.strides != up.strides:
        return False
    if gate.strides[-1] != 1 and gate.shape[-1] != 1:
        return False
    expected = 2 * gate.shape[-1]
    for axis in reversed(memory_order(tuple(gate.shape), gate.strides).axes[:-1]):
        if gate.shape[axis] != 1 and gate.strides[axis] != expected:
            return False
        expected *= gate.shape[axis]
    return True


def _joined(gate: Tensor, up: Tensor, order: Order) -> Tensor:
    """Return a matrix with gate and up side by side. If they lie so already, it is a view."""
    width = gate.shape[-1] if gate.ndim else 1
    adjacent = (
        up.storage_offset() == gate.storage_offset() + width
        and up.untyped_storage() is gate.untyped_storage()
    )
    if adjacent and _lie_like_halves(TensorMeta.of(gate), TensorMeta.of(up)):
        return gate.as_strided((gate.numel() // width, 2 * width), (2 * width, 1))
    halves = [torch.atleast_1d(order.apply(half)) for half in (gate, up)]
    return torch.cat(halves, -1).reshape(-1, 2 * width)


def _like(gate: Tensor, matrix: Tensor, order: Order) -> Tensor:
    return order.undo(matrix.view([gate.shape[axis] for axis in order.axes]))


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    order = order_of(gate)
    joined = _joined(gate, up, order)
    if limit is None:
        return _like(gate, vendor.SWIGLU(joined), order)
    options = {"alpha": 1.0, "limit": limit, "bias": 0.0, "interleaved": False}
    return _like(gate, vendor.CLIPPED_SWIGLU(joined.contiguous(), **options), order)


def swiglu_backward(
    grad: Tensor, gate: Tensor, up: Tensor, limit: float | None, want_gate: bool, want_up: bool
) -> _Gradients:
    order = order_of(gate)
    joined = _joined(gate, up, order)
    upstream = order.apply(grad).reshape(len(joined), -1)
    of_gate, of_up = vendor.SWIGLU_BACKWARD(upstream, joined).chunk(2, -1)
    return _like(gate, of_gate, order), _like(gate, of_up, order)


def _decline_apart(call: Call) -> str | None:
    if _lie_like_halves(call["gate"], call["up"]):
        return None
    return "npu_swiglu takes one tensor, and gate and up do not lie like its halves"


def _decline_gradients(call: Call) -> str | None:
    if call["limit"] is not None:
        return "npu_swiglu_backward has no limit"
    gate = call["gate"]
    size = 2 * (gate.shape[-1] if gate.ndim else 1) * gate.dtype.itemsize
    if size % _ROW_BYTES:
        return f"npu_swiglu_backward takes rows of a multiple of {_ROW_BYTES} bytes, not {size}"
    return None


def kernels() -> list[Kernel]:
    alike = floats() & same_dtype()
    forward, backward = vendor.has(vendor.GELU), vendor.has(vendor.GELU_BACKWARD)
    gated = alike & vendor.has(vendor.SWIGLU, when=lambda call: call["limit"] is None)
    gated &= vendor.has(vendor.CLIPPED_SWIGLU, when=lambda call: call["limit"] is not None)
    packed = Predicate("gate and up as the halves of one tensor", _decline_apart)
    rows = Predicate(
        "no limit; gate and up fill rows of a multiple of 64 bytes", _decline_gradients
    )
    return [
        direct(ops.gelu, gelu, alike & forward),
        direct(ops.gelu_backward, gelu_backward, alike & backward),
        staged(ops.geglu, geglu, alike & forward),
        staged(ops.geglu_backward, geglu_backward, alike & forward & backward),
        direct(ops.swiglu, swiglu, gated & packed),
        staged(ops.swiglu, swiglu, gated),
        staged(
            ops.swiglu_backward, swiglu_backward, alike & rows & vendor.has(vendor.SWIGLU_BACKWARD)
        ),
    ]
