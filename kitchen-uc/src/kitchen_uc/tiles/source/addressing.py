"""From indices to offsets, in 64 bits.

An axis is given by its stride. Where it stands for several axes of a tensor that no stride steps
through, it is given by a table with the offset of each index instead, so no input is ever copied.

Ascend's compiler silently drops a mask unless it compares consecutive indices with a scalar, and
the mask of any load from gathered addresses. So there, all masks are of that form, and such a load
is `UNMASKED`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def offsets(index: tensor, axis: tensor, inside: tensor = None, UNIT: constexpr = 1) -> tensor:
    """A table is read where `inside` holds. It counts in `UNIT`s, which keeps loads wide."""
    wide = index.to(tl.int64)
    if (axis + wide).dtype.is_ptr():
        entry = tl.load(axis + wide) if inside is None else tl.load(axis + wide, inside, 0)
        found = entry * UNIT
    else:
        found = wide * axis
    return found


@triton.jit
def tile_at(start: tensor, row_offsets: tensor, column_offsets: tensor) -> tensor:
    return start + row_offsets[:, None] + column_offsets[None, :]


@triton.jit
def load_tile(
    start: tensor, row_offsets: tensor, has_row: tensor, column_offsets: tensor, has_column: tensor,
    other: constexpr, UNMASKED: constexpr,
) -> tensor:  # fmt: skip
    """Load a tile, with `other` where it overhangs. Without a mask, index 0 is read there."""
    inside = has_row[:, None] & has_column[None, :]
    if UNMASKED:
        row_offsets = tl.where(has_row, row_offsets, 0)
        read = tl.load(tile_at(start, row_offsets, tl.where(has_column, column_offsets, 0)))
        tile = tl.where(inside, read, tl.full(read.shape, other, read.dtype))
    else:
        tile = tl.load(tile_at(start, row_offsets, column_offsets), inside, other)
    return tile


@triton.jit
def load_line(start: tensor, at: tensor, inside: tensor, UNMASKED: constexpr = False) -> tensor:
    """Load floats as fp32. Without a mask, index 0 is read where the line overhangs."""
    line = (
        tl.load(start + tl.where(inside, at, 0)) if UNMASKED else tl.load(start + at, inside, 0.0)
    )
    return line.to(tl.float32)


@triton.jit(do_not_specialize=["first_program", "count", "size", "stride"])
def tabulate(
    first_program: tensor,
    table: tensor, count: tensor,
    outer: tensor, size: tensor, stride: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """table[i * size + j] = offsets(i, outer) + j * stride"""
    index = (first_program + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    found = offsets(index // size, outer, inside) + offsets(index % size, stride)
    tl.store(table + index, found, inside)
