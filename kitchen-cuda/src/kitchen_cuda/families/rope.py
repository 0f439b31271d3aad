"""RoPE: csrc/rope.cuh. One launch rotates both q and k."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from kitchen.backend import View
from kitchen_cuda.families import norm
from kitchen_cuda.families.sums import sum_to
from kitchen_cuda.runtime.access import LANES, all_wide
from kitchen_cuda.runtime.function import ANY, TYPES, Function, typed
from kitchen_cuda.runtime.program import WARP, Program, divide_up, lanes

_Optional = View | None


class Rotated(NamedTuple):
    x: View | None
    out: View | None
    table: View | None
    sin: View | None
    scale: View | None
    rows: int
    heads: int
    head_stride: int
    out_head_stride: int


class Rope(NamedTuple):
    q: Rotated
    k: Rotated
    q_blocks: int
    offset: int
    row_step: int
    column_step: int
    eps: float
    transposed: bool


# An fp32 result of 16-bit inputs is the first step of RMS-RoPE's backward pass.
_TYPES = [*((kind, kind) for kind in TYPES), ("Float16", "float"), ("BFloat16", "float")]
_VARIANTS = [(*types, pairing) for types in _TYPES for pairing in ("true", "false")]
_ROPE = Function("rope.cuh", "rope", Rope, _VARIANTS, threads=128, blocks=3)
_HEADS_IN_TEAM = 4
_NOTHING = Rotated(None, None, None, None, None, 0, 0, 0, 0)


class _Table(NamedTuple):
    """Cosines and sines, or entry (0, 0) of matrices. The last axis counts the pairs."""

    first: View
    sin: View | None
    transposed: bool
    wide: bool
    steps: tuple[int, int] = (0, 0)

    @classmethod
    def of_matrices(cls, matrices: View, transposed: bool = False) -> _Table:
        if matrices.strides[-2:] == (1, 2):  # As the backward pass hands them over.
            matrices, transposed = matrices.transposed(), not transposed
        first = matrices.take(range(len(matrices.shape) - 2))
        in_a_row = first.laid_out(first.shape, (*first.strides[:-1], 1))
        wide = matrices.strides[-3:] == (4, 2, 1) and all_wide(in_a_row)
        return cls(first, None, transposed, wide, (matrices.strides[-2], matrices.strides[-1]))


def _side(x: View, out: View, scale: _Optional, table: _Table) -> Rotated:
    shape = (*x.shape[:-1], table.first.width)
    tables = [view.expand(shape) for view in (table.first, table.sin) if view]
    leading = [axis for axis in out.memory_order() if axis != len(shape) - 1]
    sharing = [axis for axis in leading if not any(view.strides[axis] for view in tables)]
    heads = max(sharing, key=shape.__getitem__, default=None)
    axes = [*(axis for axis in leading if axis != heads), -1]
    first, sin = [*(view.take(axes).flat_rows() for view in tables), None][:2]
    count = 1 if heads is None else shape[heads]
    strides = [0 if heads is None else view.strides[heads] for view in (x, out)]
    x, out = x.take(axes).flat_rows(), out.take(axes).flat_rows()
    return Rotated(x, out, first, sin, scale, x.rows, count, strides[0], strides[1])


def _rotate(
    program: Program,
    sides: list[tuple[_Optional, _Optional, _Optional]],
    table: _Table,
    interleaved: bool,
    offset: int = 0,
    eps: float = 0.0,
) -> None:
    """Each side is an input, its result and its scale."""
    present = [(x, out, scale) for x, out, scale in sides if x and out and 0 not in x.shape]
    if not present:
        return
    inputs, outputs, scales = zip(*present, strict=True)
    fits = table.wide and offset % LANES == 0 and all_wide(*inputs, *outputs, *scales)
    types = (typed(inputs, fits), typed(outputs, fits))
    types = types if types in _TYPES else (ANY, ANY)
    q, k = [*(_side(*side, table) for side in present), _NOTHING][:2]
    teams = [side.rows * divide_up(side.heads, _HEADS_IN_TEAM) for side in (q, k)]
    blocks = [divide_up(count * WARP // lanes(types[0]), _ROPE.threads) for count in teams]
    call = Rope(q, k, blocks[0], offset, *table.steps, eps, table.transposed)
    program.launch_blocks(_ROPE, (*types, str(interleaved).lower()), call, sum(blocks))


def rope(
    program: Program,
    q: View,
    k: _Optional,
    freqs_cis: View,
    q_out: View,
    k_out: _Optional,
    interleaved: bool,
) -> None:
    sides = [(q, q_out, None), (k, k_out, None)]
    _rotate(program, [*sides], _Table.of_matrices(freqs_cis), interleaved)


def rms_rope(
    program: Program,
    q: View,
    k: _Optional,
    freqs_cis: View,
    q_scale: View,
    k_scale: _Optional,
    q_out: View,
    k_out: _Optional,
    eps: float,
    interleaved: bool,
    rot_dim: int,
) -> None:
    sides: list[tuple[_Optional, _Optional, _Optional]] = []
    for x, out, scale in (q, q_out, q_scale), (k, k_out, k_scale or q_scale):
        if x and out and len(scale.shape) == 2 and 0 not in x.shape:
            # A team holds too few heads for a norm across them, so that is a launch of its own.
            normed = out if out.joined() else program.scratch(*x.shape, dtype=x.dtype)
            rows, weight, tokens = map(program.joined, (x, scale, normed))
            norm.rms_norm(program, rows, weight, tokens, eps, 0.0)
            sides.append((normed, out, None))
        else:
            sides.append((x, out, scale))
    _rotate(program, sides, _Table.of_matrices(freqs_cis), interleaved, eps=eps)


def rotary(
    program: Program,
    q: View,
    k: _Optional,
    cos: View,
    sin: View,
    q_out: View,
    k_out: _Optional,
    interleaved: bool,
    offset: int,
    inverse: bool,
) -> None:
    table = _Table(cos, sin, inverse, all_wide(cos, sin))
    _rotate(program, [(q, q_out, None), (k, k_out, None)], table, interleaved, offset)


def rms_rope_backward(
    program: Program,
    grad: View,
    x: View,
    freqs_cis: View,
    scale: View,
    grad_x: _Optional,
    grad_scale: _Optional,
    eps: float,
    interleaved: bool,
    *wanted: bool,
) -> None:
    unrotated = program.scratch(*x.shape)
    table = _Table.of_matrices(freqs_cis, transposed=True)
    _rotate(program, [(grad, unrotated, None)], table, interleaved)
    norm.backward(program, unrotated, x, scale, None, grad_x, grad_scale, eps)


def table_backward(
    program: Program,
    grad: View,
    x: View,
    out: View,
    shape: tuple[int, ...],
    interleaved: bool,
    offset: int,
) -> None:
    """The gradient of entry (r, c) sums `grad[r] * x[c]` over the rows that use its matrix."""
    pairs = shape[-3]

    def half(view: View, which: int) -> View:
        if interleaved:
            return view.narrow(-1, offset + which, pairs, step=2)
        return view.narrow(-1, offset + which * pairs, pairs)

    for row, column in itertools.product((0, 1), repeat=2):
        entries = out.narrow(-2, row, 1).narrow(-1, column, 1).take(range(len(shape) - 2))
        sum_to(program, entries, half(grad, row), half(x, column))
