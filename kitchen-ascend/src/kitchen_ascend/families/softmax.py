"""The causal softmax: csrc/softmax.h."""

from __future__ import annotations

from typing import NamedTuple

from kitchen.backend import View
from kitchen_ascend.families.tiling import NUMBERED, Tiling, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


class Softmax(NamedTuple):
    x: View
    grad: View | None
    out: View
    tiling: Tiling


_FORWARD = Function("softmax.h", "causal_softmax", Softmax)
_BACKWARD = Function("softmax.h", "causal_softmax_backward", Softmax)


def causal_softmax(program: Program) -> None:
    """Serve it forward or backward."""
    given, (out,) = program.given, program.results
    views = (given.get("scores") or given["weights"], given.get("grad"), out)
    x, grad, out = together(out.shape[:-2], *views, keep=2)
    tiling = Tiling.by_rows(program, x, widest=NUMBERED)
    program.launch(_BACKWARD if grad else _FORWARD, Softmax(x, grad, out, tiling), tiling.bands)
