"""out = ((a @ b) * (a_scale * b_scale) + bias) * gate + residual

The sums are exact, in int32, so neither the tile nor the chip changes a bit.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import load_line, load_tile, offsets, tile_at
from kitchen_uc.tiles.source.arithmetic import add_integers
from kitchen_uc.tiles.source.portable import store_canonical
from kitchen_uc.tiles.source.product import place_of


@triton.jit(do_not_specialize=["first_program", "rows"])
def int8_product(
    first_program: tensor,
    a: tensor, a_row: tensor, a_depth: tensor, a_odd: tensor,
    b: tensor, b_column: tensor, b_depth: tensor,
    a_scale: tensor, a_scale_row: tensor,
    b_scale: tensor, b_scale_column: tensor,
    bias: tensor, bias_column: tensor,
    gate: tensor, gate_column: tensor,
    residual: tensor, residual_row: tensor, residual_column: tensor,
    out: tensor, rows: tensor, columns: tensor, depth: tensor,
    A_UNMASKED: constexpr, A_SCALE_UNMASKED: constexpr, RESIDUAL_UNMASKED: constexpr,
    UNIT: constexpr, ROWS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """`depth` counts the bytes of a column of b, and `out` is contiguous.

    Without `b_scale_column`, all columns have one scale.

    With `a_odd`, a byte of b holds two codes, and the high ones meet the codes of a that lie so
    much further on. Each goes to the matrix unit as 16 times itself, so no sign is extended.
    """
    _, row, column = place_of(first_program + tl.program_id(0), rows, columns, ROWS, ROWS)
    has_row = row < rows
    has_column = column < columns
    a_rows = offsets(row, a_row, has_row, UNIT)
    b_columns = offsets(column, b_column)

    sums = tl.zeros((ROWS, ROWS), tl.int32)
    for first in range(0, depth, DEPTH):
        k = first + tl.arange(0, DEPTH)
        has_k = k < depth
        left = load_tile(a, a_rows, has_row, offsets(k, a_depth), has_k, 0, A_UNMASKED)
        right = load_tile(b, b_columns, has_column, offsets(k, b_depth), has_k, 0, False)
        if a_odd is not None:
            sums = add_integers(left, right << 4, sums)
            left = load_tile(a + a_odd, a_rows, has_row, offsets(k, a_depth), has_k, 0, A_UNMASKED)
            sums = add_integers(left, right & -16, sums)
        else:
            sums = add_integers(left, right, sums)
    if a_odd is not None:
        sums >>= 4

    of_rows = load_line(
        a_scale, offsets(row, a_scale_row, has_row, UNIT), has_row, A_SCALE_UNMASKED
    )
    if b_scale_column is None:
        of_columns = tl.load(b_scale).to(tl.float32)
    else:
        of_columns = load_line(b_scale, offsets(column, b_scale_column), has_column)[None, :]
    result = sums.to(tl.float32) * (of_rows[:, None] * of_columns)
    if bias is not None:
        result += load_line(bias, offsets(column, bias_column), has_column)[None, :]
    if residual is not None:
        result *= load_line(gate, offsets(column, gate_column), has_column)[None, :]
        result += load_tile(
            residual, offsets(row, residual_row, has_row, UNIT), has_row,
            offsets(column, residual_column), has_column, 0.0, RESIDUAL_UNMASKED,
        ).to(tl.float32)  # fmt: skip
    at = tile_at(out, offsets(row, columns), column)
    store_canonical(at, result, has_row[:, None] & has_column[None, :])
