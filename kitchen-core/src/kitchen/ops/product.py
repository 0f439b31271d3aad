"""Matrix products: `linear`, `gemm`, and `det_gemm` with its own tree of bf16 sums.

A result is row-major whatever the layout of the operands, as in PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Backward, Gradients, Saved
from kitchen.dispatch.meta import TensorMeta, is_one
from kitchen.dispatch.op import Op
from kitchen.ops.activation import summed_to
from kitchen.ops.checks import (
    check_axes,
    check_broadcasts,
    check_choice,
    check_factor,
    check_float,
    check_rows,
    check_shape,
    result_dtype,
)
from kitchen.ops.precision import compute_dtype, is_autocasting, lowered, widen

_SAMPLES = "kitchen.testing.samples.product:"

#: A reduced axis is cut into this many parts. A rank of tensor parallelism holds some of them.
PARTS = 8
_DET_LEAF = 32

_Meta = TensorMeta | None


# References


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, parts: int
) -> Tensor:
    rows = widen(x)
    result = rows @ weight.to(rows.dtype).T
    if bias is not None:
        result = result + bias.to(rows.dtype)
    return result.to(out_dtype or x.dtype)


def _linear_weight_backward(grad: Tensor, x: Tensor, out_dtype: torch.dtype) -> Tensor:
    tokens = x.shape[:-1].numel()
    rows = widen(x).reshape(tokens, x.shape[-1])
    return (grad.to(rows.dtype).reshape(tokens, grad.shape[-1]).T @ rows).to(out_dtype)


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> Tensor:
    left = widen(a)
    result = alpha * (left @ b.to(left.dtype))
    if c is not None and beta != 0:
        result = result + beta * c.to(left.dtype)
    return result.to(out_dtype or a.dtype)


def _det_gemm(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def tree(begin: int, end: int) -> Tensor:
        leaves = -(-(end - begin) // _DET_LEAF)
        if leaves > 1:
            middle = begin + leaves // 2 * _DET_LEAF
            return tree(begin, middle) + tree(middle, end)
        leaf = a.new_zeros(shape, dtype=torch.float32)
        for k in range(begin, end):
            leaf = leaf + a[..., :, k, None].float() * b[..., None, k, :].float()
        return leaf.bfloat16()

    return tree(0, a.shape[-1]).to(out_dtype or a.dtype)


# Checks


def check_projection(name: str, x: TensorMeta, weight: TensorMeta, bias: _Meta) -> int:
    """Check `x @ weight.T + bias`, and return the number of columns of the result."""
    width = check_rows(name, x)
    check_float("weight", weight)
    if len(weight.shape) != 2 or weight.shape[1] != width:
        raise ValueError(
            f"`weight` has shape {list(weight.shape)}, but must be [N, {width}] to fit the last"
            f" axis of `{name}`"
        )
    if bias is not None:
        check_float("bias", bias)
        check_shape("bias", bias, weight.shape[:1], "one for each row of `weight`")
    return weight.shape[0]


def _check_linear(
    x: TensorMeta, weight: TensorMeta, bias: _Meta, out_dtype: torch.dtype | None, parts: int
) -> TensorMeta:
    shape = (*x.shape[:-1], check_projection("x", x, weight, bias))
    if parts not in (1, 2, 4, PARTS):
        raise ValueError(f"`parts` is {parts}, but must be 1, 2, 4 or 8")
    return TensorMeta.contiguous(shape, result_dtype(out_dtype, x.dtype), x.device)


def _check_linear_weight_backward(
    grad: TensorMeta, x: TensorMeta, out_dtype: torch.dtype
) -> TensorMeta:
    shape = (check_rows("grad", grad), check_rows("x", x))
    check_shape("grad", grad, (*x.shape[:-1], shape[0]), "one row for each row of `x`")
    return TensorMeta.contiguous(shape, result_dtype(out_dtype, x.dtype), x.device)


def _product_shape(a: TensorMeta, b: TensorMeta) -> tuple[int, ...]:
    for name, meta, axes in (("a", a, ("M", "K")), ("b", b, ("K", "N"))):
        check_float(name, meta)
        if meta.ndim < 2:
            check_axes(name, meta, "...", *axes)
    if b.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"`b` has shape {list(b.shape)}, but must be [..., {a.shape[-1]}, N] to fit the last"
            " axis of `a`"
        )
    batch: list[int] = []
    for axis in range(-max(a.ndim, b.ndim), -2):
        of_a, of_b = (meta.shape[axis] if axis >= -meta.ndim else 1 for meta in (a, b))
        if not is_one(of_a) and not is_one(of_b) and of_a != of_b:
            raise ValueError(
                f"`b` has the leading axes {list(b.shape[:-2])}, but they must broadcast with"
                f" {list(a.shape[:-2])}, those of `a`"
            )
        batch.append(of_b if is_one(of_a) else of_a)
    return (*batch, a.shape[-2], b.shape[-1])


def _check_gemm(
    a: TensorMeta, b: TensorMeta, c: _Meta, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> TensorMeta:
    shape = _product_shape(a, b)
    check_factor("alpha", alpha)
    check_factor("beta", beta)
    if c is not None:
        check_float("c", c)
        check_broadcasts("c", c.shape, "a @ b", shape)
    return TensorMeta.contiguous(shape, result_dtype(out_dtype, a.dtype), a.device)


def _check_det_gemm(a: TensorMeta, b: TensorMeta, out_dtype: torch.dtype | None) -> TensorMeta:
    for name, meta in (("a", a), ("b", b)):
        check_choice(name, meta.dtype, torch.bfloat16)
    if out_dtype is not None:
        check_choice("out_dtype", out_dtype, torch.bfloat16, torch.float32)
    return TensorMeta.contiguous(_product_shape(a, b), out_dtype or a.dtype, a.device)


# Backward passes

linear_weight_backward_op = Op(
    "linear_weight_backward",
    family="product",
    reference=_linear_weight_backward,
    check=_check_linear_weight_backward,
)


def linear_gradients(saved: Saved, grad: Tensor) -> Gradients:
    gradients: Gradients = {}
    if saved.wants("x"):
        gradients["x"] = linear_op.call(grad, saved.weight.T, None, saved.meta("x").dtype, PARTS)
    if saved.wants("weight"):
        weight = saved.meta("weight")
        # Autograd would copy a gradient that does not lie like its weight, as GPT-2's does not.
        if weight.strides[0] < weight.strides[1]:
            gradients["weight"] = linear_weight_backward_op.call(saved.x, grad, weight.dtype).T
        else:
            gradients["weight"] = linear_weight_backward_op.call(grad, saved.x, weight.dtype)
    if saved.wants("bias"):
        gradients["bias"] = summed_to(grad, saved.meta("bias"))
    return gradients


def _operand_gradient(left: Tensor, right: Tensor, operand: TensorMeta, alpha: float) -> Tensor:
    """Return `alpha * left @ right`, summed over the axes along which `operand` was broadcast."""
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if len(batch) == operand.ndim - 2 and batch == tuple(operand.shape[:-2]):
        gradient: Tensor = gemm_op.call(left, right, None, alpha, 0.0, operand.dtype)
        return gradient
    wide = compute_dtype(operand.dtype)
    if not all(map(is_one, operand.shape[:-2])):
        return summed_to(gemm_op.call(left, right, None, 1.0, 0.0, wide), operand, alpha)
    # One matrix serves the whole batch, so its gradient is that of a weight.
    factors = (factor.expand(*batch, -1, -1) for factor in (left.mT, right))
    summed = linear_weight_backward_op.call(*factors, operand.dtype if alpha == 1 else wide)
    return summed_to(summed.view(operand.shape), operand, alpha)


def _product_gradients(saved: Saved, grad: Tensor, alpha: float = 1.0) -> Gradients:
    gradients: Gradients = {}
    if saved.wants("a"):
        gradients["a"] = _operand_gradient(grad, saved.b.mT, saved.meta("a"), alpha)
    if saved.wants("b"):
        gradients["b"] = _operand_gradient(saved.a.mT, grad, saved.meta("b"), alpha)
    return gradients


def _gemm_gradients(saved: Saved, grad: Tensor) -> Gradients:
    gradients = _product_gradients(saved, grad, saved.alpha)
    if saved.wants("c"):
        c = saved.meta("c")
        unused = saved.beta == 0
        gradients["c"] = (
            grad.new_zeros(c.shape, dtype=c.dtype) if unused else summed_to(grad, c, saved.beta)
        )
    return gradients


def _each_for_the_other(
    first: str, second: str, formula: Callable[..., Gradients], *more: str
) -> Backward:
    """The gradient of each factor needs only the other, so a frozen weight frees the input."""

    def saves(wanted: frozenset[str]) -> tuple[str, ...]:
        return (first,) * (second in wanted) + (second,) * (first in wanted)

    return Backward(formula, saves=saves, describes=(first, second, *more))


# Ops and public functions

linear_op = Op(
    "linear",
    family="product",
    reference=_linear,
    check=_check_linear,
    backward=_each_for_the_other("x", "weight", linear_gradients, "bias"),
    samples=_SAMPLES + "linear",
)
gemm_op = Op(
    "gemm",
    family="product",
    reference=_gemm,
    check=_check_gemm,
    backward=_each_for_the_other("a", "b", _gemm_gradients, "c"),
    samples=_SAMPLES + "gemm",
)
# Its definition fixes its order, so it need not share one with the other products.
det_gemm_op = Op(
    "det_gemm",
    family="det_gemm",
    reference=_det_gemm,
    check=_check_det_gemm,
    backward=_each_for_the_other("a", "b", _product_gradients),
    samples=_SAMPLES + "det_gemm",
)


@linear_op.function
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Return `x @ weight.T + bias`, summed in fp32 and rounded once. `weight` is `(N, K)`.

    With `out_dtype=torch.float32` it is a language model's head, whose logits are never rounded.
    """
    if is_autocasting():
        x, weight = lowered(x, weight)
    return linear_op.call(x, weight, bias, out_dtype, PARTS)


@gemm_op.function
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `alpha * a @ b + beta * c`, summed in fp32 and rounded once.

    `a` is `(..., M, K)` and `b` is `(..., K, N)`, with leading axes that broadcast. To transpose,
    pass a view. `c` broadcasts to the result, and is not read if `beta` is 0.
    """
    if is_autocasting():
        a, b = lowered(a, b)
    return gemm_op.call(a, b, c, alpha, beta, out_dtype)


@det_gemm_op.function
def det_gemm(a: Tensor, b: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """Return `a @ b` for bf16 operands, summed in a tree whose every node is rounded to bf16.

    K is cut into L leaves of 32, and a list of leaves splits at `L // 2`. So two products over K,
    split at `32 * (L // 2)`, add up to the whole bit for bit. An fp32 `out_dtype` only widens the
    root. The gradients are those of `gemm`, since the tree's error is too large for training.
    """
    return det_gemm_op.call(a, b, out_dtype)
