"""logp = (x[target] - peak) / temperature - log(sum(2^t)), with t = (x - peak) * factor

The vocabulary is cut into leaves. `summarise` sums each about its own peak, in the tree of
`row_sums`, so the logits are read once. `join_leaves` brings the leaves to the row's peak. Leaf i
goes to lane i mod `WIDTH`, a lane adds in ascending order, and the lanes join in the same tree.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.addressing import load_tile, offsets, tile_at
from kitchen_uc.tiles.source.arithmetic import INFINITY, LN_2, LOWEST, not_a_number, row_sums

# What stands for the target of a row that takes no part. An unknown one gives NaN.
_IGNORED = constexpr(-1)
_UNKNOWN = constexpr(-2)


@triton.jit
def _place(
    program: tensor, columns: tensor, ROWS: constexpr, WIDTH: constexpr
) -> tuple[tensor, tensor]:
    """Return a program's rows, and the number of its block of columns."""
    blocks = tl.cdiv(columns, WIDTH)
    return program // blocks * ROWS + tl.arange(0, ROWS), program % blocks


@triton.jit
def _of_rows(start: tensor, axis: tensor, row: tensor, has_row: tensor) -> tensor:
    return tl.load(start + tl.where(has_row, offsets(row, axis, has_row), 0))


@triton.jit
def _counted_rows(
    start: tensor, row_offsets: tensor, has_row: tensor, target: tensor,
    column_offsets: tensor, has_column: tensor, UNMASKED: constexpr, NPU: constexpr,
) -> tensor:  # fmt: skip
    """A GPU does not read the rows that take no part. Their results are selected away later."""
    reads = has_row if NPU else target >= 0
    tile = load_tile(start, row_offsets, reads, column_offsets, has_column, -INFINITY, UNMASKED)
    return tile.to(tl.float32)


@triton.jit
def _bounded(exponents: tensor) -> tensor:
    """As a factor of its own power of 0, minus infinity would give NaN. A NaN stays."""
    return tl.where(exponents < -256.0, -256.0, exponents)


@triton.jit(do_not_specialize=["first_program", "rows", "ignore_index", "vocabulary"])
def read_targets(
    first_program: tensor,
    targets: tensor, targets_row: tensor, found: tensor,
    rows: tensor, ignore_index: tensor, vocabulary: tensor,
    ROWS: constexpr,
) -> None:  # fmt: skip
    """found = targets, as contiguous int32, and negative for a row that takes no part."""
    row = (first_program + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    has_row = row < rows
    target = _of_rows(targets, targets_row, row, has_row).to(tl.int64)
    counts = has_row & (target != ignore_index)
    known = (target >= 0) & (target < vocabulary)
    tl.device_assert(known | ~counts, "`targets` must lie within the vocabulary, or be ignored")
    target = tl.where(counts, tl.where(known, target, _UNKNOWN), _IGNORED)
    tl.store(found + row, target.to(tl.int32), has_row)


@triton.jit(do_not_specialize=["first_program", "rows", "first_id", "leaves"])
def summarise(
    first_program: tensor,
    logits: tensor, logits_row: tensor, logits_column: tensor,
    targets: tensor, chosen: tensor, peaks: tensor, totals: tensor, moments: tensor,
    rows: tensor, columns: tensor, first_id: tensor, leaves: tensor, factor: tensor,
    UNIT: constexpr, UNMASKED: constexpr, NPU: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """Store each leaf's peak, sum(2^t) and sum(2^t * t), and its logit nearest to the target."""
    row, block = _place(first_program + tl.program_id(0), columns, ROWS, WIDTH)
    column = block * WIDTH + tl.arange(0, WIDTH)
    has_row = row < rows
    target = tl.load(targets + row, has_row, _IGNORED)
    row_offsets = offsets(row, logits_row, has_row, UNIT)
    values = _counted_rows(
        logits, row_offsets, has_row, target,
        offsets(column, logits_column), column < columns, UNMASKED, NPU,
    )  # fmt: skip

    peak = tl.maximum(tl.max(values, 1), LOWEST)
    exponents = (values - peak[:, None]) * factor
    powers = tl.exp2(exponents)
    leaf = offsets(row, leaves) + first_id // WIDTH + block
    tl.store(peaks + leaf, peak, has_row)
    tl.store(totals + leaf, row_sums(powers, NPU), has_row)
    if moments is not None:
        tl.store(moments + leaf, row_sums(powers * _bounded(exponents), NPU), has_row)

    last = tl.minimum((block + 1) * WIDTH, columns) - 1
    nearest = tl.minimum(tl.maximum(target - first_id, block * WIDTH), last)
    logit = tl.load(logits + tl.where(has_row, row_offsets + offsets(nearest, logits_column), 0))
    tl.store(chosen + leaf, logit.to(tl.float32), has_row)


@triton.jit(do_not_specialize=["first_program", "rows", "leaves"])
def join_leaves(
    first_program: tensor,
    targets: tensor, chosen: tensor, peaks: tensor, totals: tensor, moments: tensor,
    logp: tensor, entropy: tensor, statistics: tensor,
    rows: tensor, leaves: tensor, factor: tensor, temperature: tensor,
    NPU: constexpr, LEAF: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """entropy = log(sum(2^t)) - ln(2) * sum(2^t * t) / sum(2^t)"""
    row = (first_program + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    has_row = row < rows
    peak = tl.full((ROWS,), LOWEST, tl.float32)
    for first in range(0, leaves, WIDTH):
        leaf = first + tl.arange(0, WIDTH)
        at = tile_at(peaks, offsets(row, leaves), leaf)
        inside = has_row[:, None] & (leaf < leaves)[None, :]
        peak = tl.maximum(peak, tl.max(tl.load(at, inside, LOWEST), 1))

    lane_totals = tl.zeros((ROWS, WIDTH), tl.float32)
    lane_moments = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, leaves, WIDTH):
        leaf = first + tl.arange(0, WIDTH)
        place = offsets(row, leaves)[:, None] + leaf[None, :]
        inside = has_row[:, None] & (leaf < leaves)[None, :]
        shifts = _bounded((tl.load(peaks + place, inside, LOWEST) - peak[:, None]) * factor)
        scales = tl.exp2(shifts)
        scaled = tl.load(totals + place, inside, 0.0) * scales
        lane_totals += scaled
        if moments is not None:
            lane_moments += tl.fma(shifts, scaled, tl.load(moments + place, inside, 0.0) * scales)

    target = tl.load(targets + row, has_row, _IGNORED)
    counts = target >= 0
    logit = tl.load(chosen + tl.where(counts, offsets(row, leaves) + target // LEAF, 0))
    total = row_sums(lane_totals, NPU)
    logarithm = tl.log(total)
    shifted = tl.div_rn(logit - peak, temperature)
    instead = tl.where(target == _UNKNOWN, not_a_number(), 0.0)
    tl.store(logp + row, tl.where(counts, shifted - logarithm, instead), has_row)
    if entropy is not None:
        found = tl.fma(tl.div_rn(row_sums(lane_moments, NPU), total), -LN_2, logarithm)
        tl.store(entropy + row, tl.where(counts, found, 0.0), has_row)
    if statistics is not None:
        side = tl.arange(0, 2)
        both = tl.where(side[None, :] == 0, peak[:, None], total[:, None])
        to = tile_at(statistics, offsets(row, 2), side)
        tl.store(to, tl.where(counts[:, None], both, 0.0), has_row[:, None])


@triton.jit(do_not_specialize=["first_program", "rows"])
def row_factors(
    first_program: tensor,
    grad: tensor, grad_row: tensor,
    grad_entropy: tensor, grad_entropy_row: tensor,
    entropy: tensor, entropy_row: tensor,
    statistics: tensor, statistics_row: tensor, statistics_column: tensor,
    peaks: tensor, bases: tensor, slopes: tensor, at_targets: tensor,
    rows: tensor, temperature: tensor,
    ROWS: constexpr,
) -> None:  # fmt: skip
    """Store what `logit_gradients` needs of each row, which takes divisions and a logarithm."""
    row = (first_program + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    has_row = row < rows
    total = _of_rows(statistics + statistics_column, statistics_row, row, has_row)
    at_target = tl.div_rn(_of_rows(grad, grad_row, row, has_row), temperature)
    base = tl.div_rn(-at_target, total)
    if grad_entropy is not None:
        pull = tl.div_rn(_of_rows(grad_entropy, grad_entropy_row, row, has_row), temperature)
        pull = tl.div_rn(-pull, total)
        base = tl.fma(pull, _of_rows(entropy, entropy_row, row, has_row) - tl.log(total), base)
        tl.store(slopes + row, pull * LN_2, has_row)
    tl.store(peaks + row, _of_rows(statistics, statistics_row, row, has_row), has_row)
    tl.store(bases + row, base, has_row)
    tl.store(at_targets + row, at_target, has_row)


@triton.jit(do_not_specialize=["first_program", "rows", "first_id"])
def logit_gradients(
    first_program: tensor,
    logits: tensor, logits_row: tensor, logits_column: tensor,
    out: tensor, out_row: tensor, out_column: tensor,
    targets: tensor, peaks: tensor, bases: tensor, slopes: tensor, at_targets: tensor,
    rows: tensor, columns: tensor, first_id: tensor, factor: tensor,
    UNIT: constexpr, UNMASKED: constexpr, NPU: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """out = 2^t * fma(t, slope, base), plus `at_target` at the target. `out` may be `logits`."""
    row, block = _place(first_program + tl.program_id(0), columns, ROWS, WIDTH)
    column = block * WIDTH + tl.arange(0, WIDTH)
    has_row = row < rows
    target = tl.load(targets + row, has_row, _IGNORED)
    values = _counted_rows(
        logits, offsets(row, logits_row, has_row, UNIT), has_row, target,
        offsets(column, logits_column), column < columns, UNMASKED, NPU,
    )  # fmt: skip

    exponents = (values - tl.load(peaks + row, has_row)[:, None]) * factor
    pull = tl.load(bases + row, has_row)[:, None]
    if slopes is not None:
        pull = tl.fma(_bounded(exponents), tl.load(slopes + row, has_row)[:, None], pull)
    spread = tl.exp2(exponents) * pull
    at_target = tl.load(at_targets + row, has_row)[:, None]
    is_target = (first_id + column)[None, :] == target[:, None]
    gradient = tl.where(is_target, spread + at_target, spread)
    to = tile_at(out, offsets(row, out_row, has_row, UNIT), offsets(column, out_column))
    inside = has_row[:, None] & (column < columns)[None, :]
    tl.store(to, tl.where(target[:, None] >= 0, gradient, 0.0), inside)


@triton.jit(do_not_specialize=["first_program", "rows"])
def select_rows(
    first_program: tensor,
    given: tensor, given_row: tensor, given_column: tensor,
    out: tensor, out_row: tensor, out_column: tensor,
    targets: tensor, rows: tensor, columns: tensor,
    UNIT: constexpr, UNMASKED: constexpr, NPU: constexpr, ROWS: constexpr, WIDTH: constexpr,
) -> None:  # fmt: skip
    """out = given, with zeros in the rows that take no part, whatever those hold."""
    row, block = _place(first_program + tl.program_id(0), columns, ROWS, WIDTH)
    column = block * WIDTH + tl.arange(0, WIDTH)
    has_row = row < rows
    target = tl.load(targets + row, has_row, _IGNORED)
    values = _counted_rows(
        given, offsets(row, given_row, has_row, UNIT), has_row, target,
        offsets(column, given_column), column < columns, UNMASKED, NPU,
    )  # fmt: skip
    to = tile_at(out, offsets(row, out_row, has_row, UNIT), offsets(column, out_column))
    inside = has_row[:, None] & (column < columns)[None, :]
    tl.store(to, tl.where(target[:, None] >= 0, values, 0.0), inside)
