"""Matrix products: csrc/product.h on the cube unit, and csrc/det_gemm.h on the vector unit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kitchen.backend import View
from kitchen_ascend.families.activation import copy
from kitchen_ascend.families.sums import PARTS, join
from kitchen_ascend.families.tiling import MOST_ROWS, divide_up, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


class Product(NamedTuple):
    a: View
    b: View
    sums: View
    entries: int
    parts: int


class DetGemm(NamedTuple):
    a: View
    b: View
    out: View
    entries: int


_MULTIPLY_PARTS = Function("product.h", "multiply_parts", Product, cube=True)
_DET_GEMM = Function("det_gemm.h", "det_gemm", DetGemm)

#: The side of a tile on the cube unit.
SIDE = 128
#: The most elements in an arena, unless one row of tiles has more. They are 64 MiB in fp32, so the
#: parts of a product can stay in the L2 cache until they are joined.
AT_A_TIME = 1 << 24
_COLUMNS_IN_DET_GEMM = 64


def chunks(total: int, most: int, tile: int = SIDE) -> Iterator[tuple[int, int]]:
    """Yield the start and the size of each chunk. It has whole tiles, and at least one."""
    size = max(1, most // tile) * tile
    return ((first, min(size, total - first)) for first in range(0, total, size))


def _is_readable(operand: View, dtype: torch.dtype) -> bool:
    """The cube unit converts nothing, and transposes only 16-bit elements."""
    transposes = dtype.itemsize == 2 and operand.transposed().adjacent
    return operand.dtype == dtype and (operand.adjacent or transposes)


def _readable(program: Program, arena: str, operand: View, dtype: torch.dtype) -> View:
    if _is_readable(operand, dtype):
        return operand
    return copy(program, operand, program.scratch(arena, *operand.shape, dtype=dtype))


def _most_lines(operand: View, dtype: torch.dtype) -> int:
    if _is_readable(operand, dtype):
        return operand.shape[-2]
    return AT_A_TIME // max(1, math.prod(operand.shape[:-2]) * operand.width)


def multiply(
    program: Program,
    a: View,
    b: View,
    out: View,
    c: View | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    parts: int = PARTS,
) -> None:
    """Make `a @ b.mT * alpha + c * beta`. The dtypes alone decide in which one it multiplies."""
    if 0 in out.shape:
        return
    dtype = a.dtype if a.dtype == b.dtype else torch.float32
    c = c and c.expand(out.shape)
    if math.prod(b.shape[:-2]) == 1:  # The entries share b, so they are just more rows.
        b = b.take([-2, -1])
        a, out, c = together(out.shape[:-1], a, out, c)
    *batch, height, width = out.shape
    entries = math.prod(batch)
    one_tile = parts * min(height, SIDE) * min(width, SIDE)
    if entries > 1 and entries * one_tile > AT_A_TIME:
        axis = next(axis for axis, size in enumerate(batch) if size > 1)
        most = AT_A_TIME // (entries // batch[axis] * one_tile)
        views = [view and view.expand((*batch, *view.shape[-2:])) for view in (a, b, out, c)]
        for first, count in chunks(batch[axis], most, 1):
            some: list[Any] = [view and view.narrow(axis, first, count) for view in views]
            multiply(
                program, some[0], some[1], some[2], some[3], alpha=alpha, beta=beta, parts=parts
            )
        return
    results = AT_A_TIME // (parts * entries)
    # Square chunks read the operands least often.
    widest = max(math.isqrt(results), results // height)
    for column, columns in chunks(width, min(widest, _most_lines(b, dtype) + SIDE - 1)):
        right = _readable(program, "right", b.narrow(-2, column, columns), dtype)
        for row, rows in chunks(height, min(results // columns, _most_lines(a, dtype)) + SIDE - 1):
            left = _readable(program, "left", a.narrow(-2, row, rows), dtype)
            sums = program.scratch("parts", parts, entries, rows, columns)
            call = Product._make((*together(batch, left, right, keep=2), sums, entries, parts))
            tiles = divide_up(rows, SIDE) * divide_up(columns, SIDE)
            program.launch(_MULTIPLY_PARTS, call, parts * entries * tiles)
            own_out = out.narrow(-2, row, rows).narrow(-1, column, columns)
            own_c = c and c.narrow(-2, row, rows).narrow(-1, column, columns)
            sums = program.scratch("parts", parts, *batch, rows, columns)
            join(program, sums, a.width, own_out, alpha, own_c, beta)


def linear(program: Program) -> None:
    x, weight, bias, _, parts = program.given.values()
    multiply(program, x, weight, program.results[0], bias, parts=parts)


def gemm(program: Program) -> None:
    a, b, c, alpha, beta, _ = program.given.values()
    multiply(
        program, a, b.transposed(), program.results[0], c if beta else None, alpha=alpha, beta=beta
    )


def _over_tokens(program: Program, arena: str, view: View) -> View:
    """Return a matrix with a column for each token."""
    if len(view.flat_rows().shape) > 2:
        view = copy(program, view, program.scratch(arena, *view.shape, dtype=view.dtype))
    return view.flat_rows().transposed()


def linear_weight_backward(program: Program) -> None:
    grad, x = (_over_tokens(program, name, program.given[name]) for name in ("grad", "x"))
    multiply(program, grad, x, program.results[0])


def det_gemm(program: Program) -> None:
    (out,) = program.results
    *batch, height, width = out.shape
    views = together(batch, program.given["a"], program.given["b"], out, keep=2)
    tiles = divide_up(height, MOST_ROWS) * divide_up(width, _COLUMNS_IN_DET_GEMM)
    program.launch(_DET_GEMM, DetGemm._make((*views, math.prod(batch))), math.prod(batch) * tiles)
