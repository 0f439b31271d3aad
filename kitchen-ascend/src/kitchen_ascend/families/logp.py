"""Log-probabilities: csrc/logp.h."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kitchen.backend import View
from kitchen_ascend.families.sums import PARTS
from kitchen_ascend.families.tiling import Tiling, divide_up, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


class Targets(NamedTuple):
    ids: View
    vocabulary: int
    ignore_index: int
    temperature: float
    factor: float

    @classmethod
    def of(cls, program: Program, ids: View, vocabulary: int) -> Targets:
        ignored, temperature = program.given["ignore_index"], program.given["temperature"]
        return cls(ids, vocabulary, ignored, temperature, math.log2(math.e) / temperature)


class Logp(NamedTuple):
    targets: Targets
    logits: View
    logp: View
    entropy: View | None
    statistics: View | None
    tiling: Tiling


class LogpBackward(NamedTuple):
    targets: Targets
    logits: View
    grad: View
    grad_entropy: View | None
    entropy: View | None
    statistics: View
    out: View
    tiling: Tiling
    first_id: int
    span: int


class CountedRows(NamedTuple):
    targets: Targets
    x: View
    out: View
    tiling: Tiling


_FORWARD = Function("logp.h", "logp", Logp)
_BACKWARD = Function("logp.h", "logp_backward", LogpBackward)
_COUNTED_ROWS = Function("logp.h", "counted_rows", CountedRows)
# A leaf of this many rows fills the four tiles that the kernel holds.
_LEAF, _ROWS_IN_BAND = 1024, 8
_TILES_IN_TASK = 16


def _columns(*views: View | None) -> list[View | None]:
    return [view and view.as_column() for view in views]


def forward_views(program: Program) -> list[View | None]:
    """Return what the forward kernel has for each token, as rows: the targets and the results."""
    out, entropy, statistics = program.results
    return [*_columns(program.given["targets"], out, entropy), statistics]


def backward_views(program: Program) -> list[View | None]:
    """Return what the backward kernel has for each token, as rows."""
    views = map(program.given.get, ("targets", "grad", "grad_entropy", "entropy"))
    return [*_columns(*views), program.given["statistics"]]


def find(program: Program, logits: View, views: Sequence[View | None]) -> None:
    logits, ids, *results = together(logits.shape[:-1], logits, *views)
    longest_leaf = min(_LEAF, divide_up(logits.width, PARTS))
    tiling = Tiling.of(program, logits.narrow(-1, 0, longest_leaf), _ROWS_IN_BAND)
    tiling = tiling._replace(width=logits.width)
    call = Logp._make((Targets.of(program, ids, logits.width), logits, *results, tiling))
    program.launch(_FORWARD, call, tiling.bands)


def logit_gradients(
    program: Program,
    logits: View,
    views: Sequence[View | None],
    out: View,
    vocabulary: int,
    first_id: int = 0,
) -> None:
    """Make the gradients of the logits of the ids from `first_id` on."""
    ids, *kept, logits, out = together(logits.shape[:-1], *views, logits, out)
    tiling = Tiling.by_rows(program, logits)
    span = tiling.pitch * _TILES_IN_TASK
    targets = Targets.of(program, ids, vocabulary)
    call = LogpBackward._make((targets, logits, *kept, out, tiling, first_id, span))
    program.launch(_BACKWARD, call, tiling.bands * divide_up(logits.width, span))


def copy_counted(program: Program, x: View, out: View, vocabulary: int) -> None:
    """Copy the rows of the tokens that are not ignored, and clear the others."""
    ids, x, out = together(x.shape[:-1], program.given["targets"].as_column(), x, out)
    tiling = Tiling.by_rows(program, x)
    call = CountedRows(Targets.of(program, ids, vocabulary), x, out, tiling)
    program.launch(_COUNTED_ROWS, call, tiling.tiles)


def logp(program: Program) -> None:
    find(program, program.given["logits"], forward_views(program))


def logp_backward(program: Program) -> None:
    logits = program.given["logits"]
    logit_gradients(program, logits, backward_views(program), program.results[0], logits.width)
