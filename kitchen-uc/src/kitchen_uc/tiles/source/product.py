"""out = (a @ b) * alpha + beta * c

K is cut into parts at floor(s * K / parts). A part starts at +0 and takes its terms in ascending
blocks of `DEPTH` from its own start. The parts join as ((p0 + p1) + (p2 + p3)) + ((p4 + p5) +
(p6 + p7)), in one program or, where there are too few tiles to fill the chip, in `join_parts`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import load_tile, offsets, tile_at
from kitchen_uc.tiles.source.arithmetic import multiply_add

# Programs go down so many tiles before they move right, so that neighbours share operands in L2.
_BAND = constexpr(8)


@triton.jit
def place_of(
    program: tensor, rows: tensor, columns: tensor, ROWS: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Return a program's entry of the batch, its rows and its columns."""
    down = tl.cdiv(rows, ROWS)
    across = tl.cdiv(columns, COLUMNS)
    tile = program % (down * across)
    top = tile // across // _BAND * _BAND
    height = tl.minimum(down - top, _BAND)
    within = tile - top * across
    row = (top + within % height) * ROWS + tl.arange(0, ROWS)
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)
    return program // (down * across), row, column


@triton.jit
def _edge(part: tensor, grains: tensor, PARTS: constexpr, GRAIN: constexpr) -> tensor:
    """Edges are counted in grains, so the compiler knows that the loads there are aligned."""
    return (part * (grains // PARTS) + part * (grains % PARTS) // PARTS) * GRAIN


@triton.jit
def _run_of_parts(
    a: tensor, a_rows: tensor, has_row: tensor, a_depth: tensor,
    b: tensor, b_columns: tensor, has_column: tensor, b_depth: tensor,
    part: tensor, grains: tensor, RUN: constexpr, PARTS: constexpr, GRAIN: constexpr,
    UNIT: constexpr, UNMASKED: constexpr, DEPTH: constexpr,
) -> tensor:  # fmt: skip
    """Sum 1, 2 or 4 parts in one loop, so that the loads run ahead over their edges."""
    steps = tl.cdiv(tl.cdiv(grains, PARTS) * GRAIN, DEPTH)
    zeros = tl.zeros((a_rows.shape[0], b_columns.shape[0]), tl.float32)
    sums = zeros
    of_two = zeros
    of_four = zeros
    step = 0
    for _ in range(RUN * steps):
        k = _edge(part, grains, PARTS, GRAIN) + step * DEPTH + tl.arange(0, DEPTH)
        has_k = k < _edge(part + 1, grains, PARTS, GRAIN)
        a_terms = offsets(k, a_depth, has_k, UNIT)
        b_terms = offsets(k, b_depth, has_k, UNIT)
        left = load_tile(a, a_rows, has_row, a_terms, has_k, 0.0, UNMASKED)
        right = load_tile(b, b_terms, has_k, b_columns, has_column, 0.0, UNMASKED)
        sums = multiply_add(left, right, sums)
        step += 1
        if RUN > 1:
            ends = step == steps
            if ends:
                of_two += sums
                sums = zeros
                if (part % 2 == 1) & (RUN > 2):
                    of_four += of_two
                    of_two = zeros
            part += ends.to(tl.int32)
            step = tl.where(ends, 0, step)
    return of_four if RUN > 2 else of_two if RUN > 1 else sums


@triton.jit
def _finish(
    sums: tensor, entry: tensor, row: tensor, column: tensor, inside: tensor,
    c: tensor, c_entry: tensor, c_row: tensor, c_column: tensor,
    out: tensor, out_entry: tensor, out_row: tensor, out_column: tensor,
    alpha: tensor, beta: tensor,
) -> None:  # fmt: skip
    if c is None:
        result = sums * alpha
    else:
        at = tile_at(c + offsets(entry, c_entry), offsets(row, c_row), offsets(column, c_column))
        result = tl.fma(sums, alpha, tl.load(at, inside).to(tl.float32) * beta)
    start = out + offsets(entry, out_entry)
    tl.store(tile_at(start, offsets(row, out_row), offsets(column, out_column)), result, inside)


@triton.jit(do_not_specialize=["first_program", "grains"])
def product(
    first_program: tensor,
    a: tensor, a_entry: tensor, a_row: tensor, a_depth: tensor,
    b: tensor, b_entry: tensor, b_depth: tensor, b_column: tensor,
    c: tensor, c_entry: tensor, c_row: tensor, c_column: tensor,
    out: tensor, out_entry: tensor, out_row: tensor, out_column: tensor,
    rows: tensor, columns: tensor, grains: tensor, alpha: tensor, beta: tensor,
    PARTS: constexpr, APART: constexpr, LONGEST_RUN: constexpr, GRAIN: constexpr,
    UNIT: constexpr, UNMASKED: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """K is `grains * GRAIN`. With `APART`, each part has its own program and entry of `out`."""
    OWN_PARTS: constexpr = 1 if APART else PARTS
    SHARERS: constexpr = PARTS // OWN_PARTS
    place, row, column = place_of(first_program + tl.program_id(0), rows, columns, ROWS, COLUMNS)
    entry = place // SHARERS
    has_row = row < rows
    has_column = column < columns
    a += offsets(entry, a_entry, None, UNIT)
    b += offsets(entry, b_entry, None, UNIT)
    a_rows = offsets(row, a_row, has_row, UNIT)
    b_columns = offsets(column, b_column)

    RUN: constexpr = OWN_PARTS if OWN_PARTS < LONGEST_RUN else LONGEST_RUN
    RUNS: constexpr = OWN_PARTS // RUN
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_two = zeros
    of_four = zeros
    of_eight = zeros
    for run in range(RUNS):
        of_two += _run_of_parts(
            a, a_rows, has_row, a_depth, b, b_columns, has_column, b_depth,
            place % SHARERS + run * RUN, grains, RUN, PARTS, GRAIN, UNIT, UNMASKED, DEPTH,
        )  # fmt: skip
        if (run % 2 == 1) & (RUNS > 2):
            of_four += of_two
            of_two = zeros
        if (run % 4 == 3) & (RUNS > 4):
            of_eight += of_four
            of_four = zeros

    _finish(
        of_eight if RUNS > 4 else of_four if RUNS > 2 else of_two,
        place, row, column, has_row[:, None] & has_column[None, :],
        c, c_entry, c_row, c_column, out, out_entry, out_row, out_column, alpha, beta,
    )  # fmt: skip


@triton.jit
def _two_parts(at: tensor, stride: tensor, inside: tensor) -> tensor:
    return tl.load(at, inside) + tl.load(at + stride, inside)


@triton.jit(do_not_specialize=["first_program", "rows"])
def join_parts(
    first_program: tensor,
    parts: tensor,
    c: tensor, c_entry: tensor, c_row: tensor, c_column: tensor,
    out: tensor, out_entry: tensor, out_row: tensor, out_column: tensor,
    rows: tensor, columns: tensor, alpha: tensor, beta: tensor,
    PARTS: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """`parts` is a contiguous (entry, part, row, column)."""
    entry, row, column = place_of(first_program + tl.program_id(0), rows, columns, ROWS, COLUMNS)
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    size = offsets(rows, columns)
    at = tile_at(parts + entry * PARTS * size, offsets(row, columns), column)
    sums = _two_parts(at, size, inside)
    if PARTS > 2:
        sums += _two_parts(at + 2 * size, size, inside)
    if PARTS > 4:
        sums += _two_parts(at + 4 * size, size, inside) + _two_parts(at + 6 * size, size, inside)
    _finish(
        sums, entry, row, column, inside,
        c, c_entry, c_row, c_column, out, out_entry, out_row, out_column, alpha, beta,
    )  # fmt: skip
