"""Log-probabilities: source/logp.py."""

from __future__ import annotations

import math
from typing import Any

import torch

from kitchen.backend import View
from kitchen_uc.tiles.axes import described, last_axes, table_options
from kitchen_uc.tiles.program import Program, divide_up, power_of_two
from kitchen_uc.tiles.source import logp as source

LEAF = 1024
_LANES = 32
# Of a kernel that has one element for each row.
_ROWS = 512


def _over_rows(program: Program, kernel: Any, arguments: dict[str, Any], **options: Any) -> None:
    programs = divide_up(arguments["rows"], _ROWS)
    program.launch(kernel, programs, {**arguments, "ROWS": _ROWS}, **options)


def over_tiles(
    program: Program, kernel: Any, arguments: dict[str, Any], width: int, **matrices: View
) -> None:
    """Launch a kernel on tiles of this width, over matrices of one shape."""
    first = next(iter(matrices.values()))
    axes = [axis for view in matrices.values() for axis in last_axes(view, 2)]
    height = program.chip.elements // width
    arguments = arguments | table_options(program, *axes)
    arguments |= {"columns": first.width, "ROWS": height, "WIDTH": width}
    for name, view in matrices.items():
        arguments |= described(program, name, view, ("row", "column"), unit=arguments["UNIT"])
    program.launch(kernel, divide_up(first.rows, height) * divide_up(first.width, width), arguments)


def tile_width(columns: int) -> int:
    """Short rows take narrow tiles, and so more of them share one."""
    return min(LEAF, max(_LANES, power_of_two(columns)))


def read_targets(
    program: Program, targets: View, vocabulary: int, temperature: float, ignore_index: int
) -> dict[str, Any]:
    """Check the targets, and return the arguments that all the other kernels share."""
    rows = math.prod(targets.shape)
    found = program.scratch(rows, dtype=torch.int32)
    arguments = described(program, "targets", targets, ("row",))
    arguments |= {"rows": rows, "ignore_index": ignore_index, "vocabulary": vocabulary}
    _over_rows(program, source.read_targets, {**arguments, "found": found}, asserts=True)
    return {
        "targets": found,
        "rows": rows,
        "factor": math.log2(math.e) / temperature,
        "temperature": float(temperature),
        "NPU": program.chip.is_npu,
    }


class Forward:
    """Takes the logits in slabs of whole leaves, and then finishes the rows."""

    def __init__(
        self, program: Program, targets: dict[str, Any], vocabulary: int, with_entropy: bool
    ) -> None:
        self._program = program
        self._width = tile_width(vocabulary)
        rows, leaves = targets["rows"], divide_up(vocabulary, self._width)
        self._arguments: dict[str, Any] = targets | {
            "leaves": leaves,
            "chosen": program.scratch(rows, leaves),
            "peaks": program.scratch(rows, leaves),
            "totals": program.scratch(rows, leaves),
            "moments": program.scratch(rows, leaves) if with_entropy else None,
        }

    def take(self, logits: View, first_id: int) -> None:
        arguments = {**self._arguments, "first_id": first_id}
        over_tiles(self._program, source.summarise, arguments, self._width, logits=logits)

    def finish(self, logp: View, entropy: View | None, statistics: View | None) -> None:
        height = self._program.chip.elements // _LANES // 4
        arguments: dict[str, Any] = {"logp": logp, "entropy": entropy, "statistics": statistics}
        arguments |= self._arguments
        arguments |= {"ROWS": height, "WIDTH": _LANES, "LEAF": self._width}
        self._program.launch(source.join_leaves, divide_up(arguments["rows"], height), arguments)


class Backward:
    """Turns slabs of logits into their gradients."""

    def __init__(
        self,
        program: Program,
        targets: dict[str, Any],
        grad: View,
        grad_entropy: View | None,
        entropy: View | None,
        statistics: View,
    ) -> None:
        self._program = program
        rows = targets["rows"]
        self._arguments: dict[str, Any] = targets | {
            "peaks": program.scratch(rows),
            "bases": program.scratch(rows),
            "slopes": grad_entropy and program.scratch(rows),
            "at_targets": program.scratch(rows),
        }
        given = {
            **described(program, "grad", grad, ("row",)),
            **described(program, "grad_entropy", grad_entropy, ("row",)),
            **described(program, "entropy", grad_entropy and entropy, ("row",)),
            **described(program, "statistics", statistics, ("row", "column")),
        }
        _over_rows(program, source.row_factors, self._arguments | given)

    def take(self, logits: View, first_id: int, out: View) -> None:
        arguments, width = {**self._arguments, "first_id": first_id}, tile_width(logits.width)
        over_tiles(self._program, source.logit_gradients, arguments, width, logits=logits, out=out)


def logp(
    program: Program,
    logits: View,
    targets: View,
    out: View,
    entropy: View | None,
    statistics: View | None,
    temperature: float,
    ignore_index: int,
    *wanted: bool,
) -> None:
    known = read_targets(program, targets, logits.width, temperature, ignore_index)
    forward = Forward(program, known, logits.width, entropy is not None)
    forward.take(logits, 0)
    forward.finish(out, entropy, statistics)


def logp_backward(
    program: Program,
    grad: View,
    grad_entropy: View | None,
    logits: View,
    targets: View,
    entropy: View | None,
    statistics: View,
    out: View,
    temperature: float,
    ignore_index: int,
) -> None:
    known = read_targets(program, targets, logits.width, temperature, ignore_index)
    Backward(program, known, grad, grad_entropy, entropy, statistics).take(logits, 0, out)
