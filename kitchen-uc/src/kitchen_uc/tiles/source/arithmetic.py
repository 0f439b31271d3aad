"""Arithmetic whose bits do not depend on how the compiler spreads a tile over threads.

That changes with the strides and the alignment of the inputs, and the order of `tl.sum` with it.
A sum of two terms has only one order, so these trees are made of such sums.

An NPU has no threads. There a tile lies in a buffer in one way, and `tl.sum` has one order.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

INFINITY = constexpr(float("inf"))
LOWEST = constexpr(-3.4028234663852886e38)
LOG2_E = constexpr(1.4426950408889634)
LN_2 = constexpr(0.6931471805599453)
NEAR_ZERO = constexpr(0.625)

# No tile is wider than 2 to this power.
_LEVELS = constexpr(12)


@triton.jit
def row_sums(terms: tensor, NPU: constexpr) -> tensor:
    """Add neighbours, then neighbouring pairs, and so on."""
    for _ in tl.static_range(0 if NPU else _LEVELS):
        if terms.shape[1] > 2:
            terms = tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // 2, 2)), 2)
    return tl.sum(terms, 1)


@triton.jit
def folded(terms: tensor, WIDTH: constexpr) -> tensor:
    """Add the right half of each row to the left, until `WIDTH` columns remain.

    Down to 8 columns, the results of NVIDIA's matrix units do so without leaving their thread.
    """
    for _ in tl.static_range(_LEVELS):
        if terms.shape[1] > WIDTH:
            terms = tl.sum(tl.reshape(terms, (terms.shape[0], 2, terms.shape[1] // 2)), 1)
    return terms


@triton.jit
def multiply_add(left: tensor, right: tensor, sums: tensor) -> tensor:
    """sums + left @ right. Matrix units take two operands of one 16-bit dtype, and never TF32."""
    if left.dtype != right.dtype:
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def add_integers(left: tensor, right: tensor, sums: tensor) -> tensor:
    """sums + left @ right.T for int8, exactly. Matrix units want the terms of both side by side."""
    return tl.dot(left, tl.trans(right), sums, out_dtype=tl.int32)


@triton.jit
def is_finite(values: tensor) -> tensor:
    return tl.abs(values.to(tl.float32)) < INFINITY


@triton.jit
def not_a_number() -> tensor:
    """Triton takes a global NaN for one that has changed since it compiled the kernel."""
    return tl.full((), float("nan"), tl.float32)


@triton.jit
def tanh_near_zero(x: tensor) -> tensor:
    """A polynomial up to `NEAR_ZERO`, where the formula through exp would cancel."""
    square = x * x
    series = tl.fma(square, -0.00569446804, 0.0206298362)
    series = tl.fma(series, square, -0.0537369177)
    series = tl.fma(series, square, 0.133314088)
    series = tl.fma(series, square, -0.333332807)
    return tl.fma(x * square, series, x)


@triton.jit
def tanh(x: tensor) -> tensor:
    size = tl.abs(x)
    large = 1.0 - 2.0 / (tl.exp2(size * (2 * LOG2_E)) + 1.0)
    return tl.where(size <= NEAR_ZERO, tanh_near_zero(x), tl.where(x < 0, -large, large))
