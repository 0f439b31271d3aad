"""Matrix products: source/product.py."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kitchen.backend import View
from kitchen_uc.tiles.axes import WIDE, Axis, described, last_axes, table_options
from kitchen_uc.tiles.program import Program, divide_up
from kitchen_uc.tiles.source import product as source

PARTS = 8
# With fewer terms for each row of a tile, parts in memory cost more traffic than the operands.
_TERMS_FOR_A_ROW = 16
_LEAST_DEPTH_APART = 512
_JOINED_ROWS, _JOINED_COLUMNS = 4, 256
_OF_RESULTS = ("entry", "row", "column")


class Matrices(NamedTuple):
    """A batch of matrices."""

    view: View
    entry: Axis
    row: Axis
    column: Axis

    @classmethod
    def batch(cls, view: View) -> Matrices:
        return cls(view, *last_axes(view, 3))

    @classmethod
    def single(cls, view: View) -> Matrices:
        """All the leading axes are rows."""
        return cls(view, Axis(), *last_axes(view, 2))

    def transposed(self) -> Matrices:
        return self._replace(row=self.column, column=self.row)


def is_half(*views: View) -> bool:
    """Do these operands go to the matrix units as they are?"""
    return all(view.dtype == views[0].dtype != torch.float32 for view in views)


def multiply(
    program: Program,
    a: Matrices,
    b: Matrices,
    c: Matrices | None,
    out: Matrices,
    parts: int = PARTS,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> None:
    """Add the launches of `out = (a @ b) * alpha + beta * c`. `c` may be `out`."""
    chip = program.chip
    tile = (chip.halves if is_half(a.view, b.view) else chip.singles).product
    entries, rows, columns, depth = out.entry.size, out.row.size, out.column.size, a.column.size
    tiles = entries * divide_up(rows, tile.rows) * divide_up(columns, tile.rows)
    if not tiles:
        return
    tables = table_options(program, *a[1:], *b[1:])
    grain = WIDE if depth % (parts * WIDE) == 0 else 1
    sizes = {"rows": rows, "columns": columns, "PARTS": parts}
    operands: dict[str, Any] = {
        **described(program, "a", a.view, ("entry", "row", "depth"), a[1:], tables["UNIT"]),
        **described(program, "b", b.view, ("entry", "depth", "column"), b[1:], tables["UNIT"]),
        **sizes,
        **tables,
        "grains": depth // grain,
        "GRAIN": grain,
        "ROWS": tile.rows,
        "COLUMNS": tile.rows,
        "DEPTH": tile.depth,
        "LONGEST_RUN": chip.longest_run,
    }
    results = _results(program, c, out, alpha, beta)

    least_depth = max(_LEAST_DEPTH_APART, _TERMS_FOR_A_ROW * min(rows, columns, tile.rows))
    if parts == 1 or tiles > chip.few_programs or depth < least_depth:
        program.launch(source.product, tiles, {**operands, **results, "APART": False}, tile)
        return
    sums = program.passing_scratch(entries * parts, rows, columns)
    of_parts = _results(program, None, Matrices.batch(sums), 1.0, 1.0)
    program.launch(source.product, tiles * parts, {**operands, **of_parts, "APART": True}, tile)
    joins = entries * divide_up(rows, _JOINED_ROWS) * divide_up(columns, _JOINED_COLUMNS)
    shape = {"ROWS": _JOINED_ROWS, "COLUMNS": _JOINED_COLUMNS}
    program.launch(source.join_parts, joins, {"parts": sums, **results, **sizes, **shape})


def _results(
    program: Program, c: Matrices | None, out: Matrices, alpha: float, beta: float
) -> dict[str, Any]:
    return {
        **described(program, "c", c and c.view, _OF_RESULTS, c[1:] if c else ()),
        **described(program, "out", out.view, _OF_RESULTS, out[1:]),
        "alpha": float(alpha),
        "beta": float(beta),
    }


def linear(
    program: Program,
    x: View,
    weight: View,
    bias: View | None,
    out: View,
    out_dtype: torch.dtype | None = None,
    parts: int = PARTS,
) -> None:
    a, b = Matrices.single(x), Matrices.single(weight).transposed()
    c = bias and Matrices.single(bias.expand(out.shape))
    multiply(program, a, b, c, Matrices.single(out), parts)


def linear_weight_backward(
    program: Program, grad: View, x: View, out: View, out_dtype: torch.dtype | None = None
) -> None:
    a, b = Matrices.single(grad).transposed(), Matrices.single(x)
    multiply(program, a, b, None, Matrices.single(out))


def gemm(
    program: Program,
    a: View,
    b: View,
    c: View | None,
    out: View,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
) -> None:
    a, b = (view.expand((*out.shape[:-2], *view.shape[-2:])) for view in (a, b))
    c = c.expand(out.shape) if c and beta else None
    # Entries that share b are just more rows, which fill the tiles better.
    as_rows = not any(b.strides[:-2]) and a.adjacent and (not c or len(c.flat_rows().shape) == 2)
    form = Matrices.single if as_rows else Matrices.batch
    right = Matrices.batch(b.take([-2, -1]) if as_rows else b)
    multiply(program, form(a), right, c and form(c), form(out), PARTS, alpha, beta)
