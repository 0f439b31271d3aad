"""RoPE: csrc/rope.h. One launch rotates both q and k."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from kitchen.backend import View
from kitchen_ascend.families import norm
from kitchen_ascend.families.sums import sum_to
from kitchen_ascend.families.tiling import TILE, Tiling, padded, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


class Rotated(NamedTuple):
    x: View | None
    out: View | None
    table: View | None
    sin: View | None
    scale: View | None
    tiling: Tiling


class Rope(NamedTuple):
    q: Rotated
    k: Rotated
    offset: int
    pairs: int
    pairs_in_tile: int
    row_step: int
    column_step: int
    eps: float
    interleaved: bool
    transposed: bool


_ROPE = Function("rope.h", "rope", Rope)
_NOTHING = Rotated(None, None, None, None, None, Tiling(0, 0, 0, 1, 1))
# The matrices of so many pairs fill a tile.
_MOST_PAIRS = TILE // 4
# Fewer heads than this would leave a tile mostly empty, so it takes tokens instead.
_FEWEST_HEADS = 4


def _side(
    program: Program, x: View, out: View, scale: View | None, tables: list[View], pitch: int
) -> Rotated:
    tables = [table.expand((*x.shape[:-1], table.width)) for table in tables]
    leading = [axis for axis in out.memory_order() if axis != len(x.shape) - 1]
    sharing = [axis for axis in leading if not any(table.strides[axis] for table in tables)]
    heads = max(sharing, key=x.shape.__getitem__, default=None)
    if heads is not None and x.shape[heads] >= _FEWEST_HEADS:
        leading.sort(key=heads.__eq__)
    views = (view and view.take([*leading, -1]) for view in [x, out, *tables, None][:4])
    x, out, first, sin = together([x.shape[axis] for axis in leading], *views)
    # Rows with matrices of their own need four floats for a pair, and others two.
    floats = 4 if sin is None and first.strides[-2] else 2
    tiling = Tiling.of(program, x, TILE // max(floats * pitch, min(TILE, padded(x.width))))
    return Rotated(x, out, first, sin, scale, tiling)


def _rotate(
    program: Program, sides: Iterable[tuple[View | None, ...]], *, transposed: bool = False
) -> None:
    """Each side is an input, its result and its scale."""
    given = program.given
    if matrices := given.get("freqs_cis"):
        tables, steps = [matrices.take(range(len(matrices.shape) - 2))], matrices.strides[-2:]
    else:
        tables, steps = [given["cos"], given["sin"]], (0, 0)
    pairs = tables[0].width
    pitch = min(padded(pairs), _MOST_PAIRS)
    present = [
        _side(program, x, out, scale, tables, pitch)
        for x, out, scale in sides
        if x and out and 0 not in x.shape
    ]
    q, k = [*present, _NOTHING, _NOTHING][:2]
    options = (given.get("epsilon", 0.0), given["interleaved"], transposed)
    call = Rope._make((q, k, given.get("offset", 0), pairs, pitch, *steps, *options))
    program.launch(_ROPE, call, q.tiling.bands + k.tiling.bands)


def forward(program: Program) -> None:
    """Serve `rope`, `rms_rope` and `rotary`, in place or not."""
    given = program.given
    scales = (given.get("q_scale"), given.get("k_scale") or given.get("q_scale"))
    sides = []
    for name, out, scale in zip("qk", program.results, scales, strict=True):
        x = given[name]
        if x and out and scale and len(scale.shape) == 2 and 0 not in x.shape:
            # A tile may hold too few heads for a norm across them, so that is a launch of its own.
            normed = out if out.joined() else program.scratch(name, *x.shape, dtype=x.dtype)
            rows, weight, tokens = map(program.joined, (x, scale, normed))
            of_norm = {"x": rows, "weight": weight, "eps": given["epsilon"]}
            norm.normalise(program, of_norm, [tokens], centred=False)
            x, scale = normed, None
        sides.append((x, out, scale))
    _rotate(program, sides, transposed=given.get("inverse", False))


def rms_rope_backward(program: Program) -> None:
    given = program.given
    unrotated = program.scratch("unrotated", *given["x"].shape)
    _rotate(program, [(given["grad"], unrotated, None)], transposed=True)
    of_norm = {
        "grad": unrotated,
        "x": given["x"],
        "weight": given["scale"],
        "eps": given["epsilon"],
    }
    norm.gradients(program, of_norm, program.results, centred=False)


def table_backward(program: Program) -> None:
    """The gradient of entry (r, c) sums `grad[r] * x[c]` over the rows that use its matrix."""
    given, (out,) = program.given, program.results
    pairs = out.shape[-3]
    distance, step = (1, 2) if given["interleaved"] else (pairs, 1)
    grads, inputs = (
        [given[name].narrow(-1, given["offset"] + half * distance, pairs, step) for half in (0, 1)]
        for name in ("grad", "x")
    )
    for row, column in itertools.product((0, 1), repeat=2):
        entries = out.narrow(-2, row, 1).narrow(-1, column, 1).take(range(len(out.shape) - 2))
        sum_to(program, entries, grads[row], inputs[column])
