"""Folds a tensor and its RoPE table into the four axes that npu_rotary_mul takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kitchen_ascend.operators.axes import Order, memory_order

_MAX_BATCH = 999
_BLOCK_BYTES = 32
# The most that a 910B or a 910C has. Fewer would admit more.
_VECTOR_CORES = 50

# The vendor's layouts, each with the axes along which a table may vary: batch, heads, sequence.
_INTERLEAVED = (("BNS", "S"), ("BSN", "S"), ("SBN", "S"))
_HALVES = (*_INTERLEAVED, ("BNS", "BS"), ("BSN", "BS"), ("SBN", "BS"))

_Shape = tuple[int, ...]


class Folding(NamedTuple):
    """Put the axes in `order`, and then view all but the last as `rows`, or as `table_rows`."""

    order: Order
    rows: _Shape
    table_rows: _Shape


class _Axis(NamedTuple):
    size: int
    stride: int
    varies: bool


def _cuts(axes: list[_Axis]) -> Iterator[tuple[list[_Axis], ...]]:
    """Yield each way to cut the axes into three runs. A run may be empty."""
    for first, second in itertools.combinations_with_replacement(range(len(axes) + 1), 2):
        yield axes[:first], axes[first:second], axes[second:]


def _needs_copy(runs: tuple[list[_Axis], ...]) -> bool:
    pairs = (pair for run in runs for pair in itertools.pairwise(run))
    return any(outer.stride != inner.stride * inner.size for outer, inner in pairs)


def _crowded(rows: int, tokens: int, channels: int, item_size: int) -> str | None:
    """In BNSD, split-half refuses many heads of few tokens, on which it would be slow."""
    if channels // 2 * item_size % _BLOCK_BYTES == 0:
        most = 8 * tokens
    else:
        most = rows if channels >= 80 else -(-tokens // _VECTOR_CORES) // 2
    if rows <= most:
        return None
    return f"in BNSD, npu_rotary_mul takes batch * heads up to {most} for this length, not {rows}"


@functools.lru_cache(maxsize=1024)
def fold(
    shape: _Shape, strides: _Shape, table: _Shape, interleaved: bool, item_size: int
) -> Folding | str:
    """Return a folding within the vendor's limits, or the limit that rules them all out.

    `table` has the table's size on each axis of the tensor, and last the channels that it rotates.
    """
    order = memory_order(shape, strides)
    axes = [_Axis(shape[a], strides[a], table[a] != 1) for a in order.axes[:-1] if shape[a] != 1]
    counts, crowded = [], None
    for runs in sorted(_cuts(axes), key=_needs_copy):
        for layout, varying in _INTERLEAVED if interleaved else _HALVES:
            named = dict(zip(layout, runs, strict=True))
            if any(axis.varies != (name in varying) for name in layout for axis in named[name]):
                continue
            sizes = {name: math.prod(axis.size for axis in named[name]) for name in layout}
            count = sizes["B"] * sizes["N"] if interleaved else max(sizes["B"], sizes["N"])
            if count > _MAX_BATCH:
                counts.append(count)
                continue
            if layout == "BNS" and not interleaved:
                reason = _crowded(sizes["B"] * sizes["N"], sizes["S"], table[-1], item_size)
                if reason is not None:
                    crowded = reason
                    continue
            table_rows = tuple(sizes[name] if name in varying else 1 for name in layout)
            return Folding(order, tuple(sizes.values()), table_rows)
    if crowded:
        return crowded
    if counts:
        what = "batch * heads" if interleaved else "a batch and a number of heads"
        return f"npu_rotary_mul takes {what} below {_MAX_BATCH + 1}, not {min(counts)}"
    if interleaved:
        return "in interleave mode, npu_rotary_mul takes a table that varies along one axis only"
    return "npu_rotary_mul takes a table that varies along the sequence and the batch only"
