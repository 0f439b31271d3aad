"""Matrix products: csrc/product.cuh."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.families.sums import PARTS
from kitchen_cuda.runtime.access import LANES, all_wide, rows
from kitchen_cuda.runtime.function import TYPE_NAMES, Function
from kitchen_cuda.runtime.program import WARP, Program, divide_up


class Operand(NamedTuple):
    lines: View
    lines_in_entry: int
    along_k: bool


class Product(NamedTuple):
    a: Operand
    b: Operand
    c: View | None
    out: View
    carry: View | None
    rows: int
    columns: int
    depth: int
    parts: int
    alpha: float
    beta: float


_LARGE_TILE, _SMALL_TILE = 128, 64
_LARGE = Function("product.cuh", "product", Product, [(f"{_LARGE_TILE}", "InParts")])
_SMALL = Function(
    "product.cuh",
    "product",
    Product,
    [(f"{_SMALL_TILE}", o) for o in ("InParts", "Halving")],
    blocks=2,
)
_FEW_ROWS = Function("product.cuh", "few_rows", Product, TYPE_NAMES.values())
_ROWS_IN_BLOCK = 4
# A small tile would be three quarters empty.
_MOST_FEW_ROWS = 16
# A sample of the kit has more large tiles than this, so the first-use check runs them on any GPU.
_PLENTY = 128


def _operand(matrix: View, batched: bool = False) -> Operand:
    """Take a matrix `(..., rows, k)` along the axis on which its elements are adjacent.

    The leading axes are a batch, or else more rows.
    """
    matrix = matrix if batched else matrix.flat_rows()
    has_choice = batched or len(matrix.shape) == 2
    along_k = not has_choice or matrix.adjacent or not matrix.transposed().adjacent
    lines = matrix if along_k else matrix.transposed()
    return Operand(lines.flat_rows(), lines.shape[-2] if batched else 0, along_k)


def _multiply(program: Program, call: Product, batch: int = 1, order: str = "InParts") -> None:
    a, b = call.a.lines, call.b.lines

    def blocks(height: int, width: int) -> int:
        return batch * divide_up(call.rows, height) * divide_up(call.columns, width)

    along_k = call.a.along_k and call.b.along_k and a.dtype == b.dtype and all_wide(a, b)
    plain = order == "InParts" and not call.carry and call.depth % (LANES * call.parts) == 0
    if along_k and plain and call.rows <= _MOST_FEW_ROWS:
        count, variant = blocks(_ROWS_IN_BLOCK, WARP), (TYPE_NAMES[a.dtype],)
        program.launch_blocks(_FEW_ROWS, variant, call, count, call.parts * WARP)
        return
    fills = blocks(_LARGE_TILE, _LARGE_TILE) >= min(
        program.device.multiprocessors * 3 // 4, _PLENTY
    )
    large = order == "InParts" and fills and min(call.rows, call.columns) > _SMALL_TILE
    function, tile = (_LARGE, _LARGE_TILE) if large else (_SMALL, _SMALL_TILE)
    program.launch_blocks(function, (f"{tile}", order), call, blocks(tile, tile))


def linear(
    program: Program,
    x: View,
    weight: View,
    bias: View | None,
    out: View,
    out_dtype: torch.dtype | None = None,
    parts: int = PARTS,
    carry: View | None = None,
) -> None:
    tensors = (_operand(x), _operand(weight), rows(bias, out.shape), out.flat_rows(), carry)
    _multiply(program, Product(*tensors, out.rows, out.width, x.width, parts, 1.0, 1.0))


def linear_weight_backward(
    program: Program, grad: View, x: View, out: View, out_dtype: torch.dtype | None = None
) -> None:
    def over_tokens(view: View) -> Operand:
        flat = view.flat_rows()
        return _operand(flat.transposed()) if len(flat.shape) == 2 else Operand(flat, 0, False)

    tensors = (over_tokens(grad), over_tokens(x), None, out, None)
    _multiply(program, Product(*tensors, out.rows, out.width, x.rows, PARTS, 1.0, 1.0))


def gemm(
    program: Program,
    a: View,
    b: View,
    c: View | None,
    out: View,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None = None,
    order: str = "InParts",
) -> None:
    batch = out.shape[:-2]
    a, b = (view.expand((*batch, *view.shape[-2:])) for view in (a, b.transposed()))
    if a.adjacent and not any(b.strides[:-2]):  # The entries share b, so they are just more rows.
        operands, entries, height = (_operand(a), _operand(b.take([-2, -1]))), 1, out.rows
    else:
        operands = (_operand(a, batched=True), _operand(b, batched=True))
        entries, height = math.prod(batch), out.shape[-2]
    tensors = (*operands, rows(c if beta else None, out.shape), out.flat_rows(), None)
    call = Product(*tensors, height, out.width, a.width, PARTS, alpha, beta)
    _multiply(program, call, entries, order)


def det_gemm(program: Program, a: View, b: View, out: View, out_dtype: torch.dtype | None) -> None:
    gemm(program, a, b, None, out, 1.0, 0.0, order="Halving")
