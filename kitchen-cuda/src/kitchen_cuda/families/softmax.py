"""The causal softmax: csrc/softmax.cuh."""

from __future__ import annotations

from typing import NamedTuple

from kitchen.backend import View
from kitchen_cuda.runtime.access import rows
from kitchen_cuda.runtime.function import TYPES, Function, typed
from kitchen_cuda.runtime.program import WARP, Program


class Softmax(NamedTuple):
    x: View
    grad: View | None
    out: View
    rows: int
    queries: int


_FORWARD = Function("softmax.cuh", "causal_softmax", Softmax, TYPES)
_BACKWARD = Function("softmax.cuh", "causal_softmax_backward", Softmax, TYPES)


def _launch(program: Program, function: Function, x: View, grad: View | None, out: View) -> None:
    kind = typed([x], all(view.adjacent for view in (x, grad, out) if view))
    call = Softmax(x.flat_rows(), rows(grad), out.flat_rows(), x.rows, x.shape[-2])
    program.launch(function, (kind,), call, x.rows * WARP)


def causal_softmax(program: Program, scores: View, out: View) -> None:
    _launch(program, _FORWARD, scores, None, out)


def causal_softmax_backward(program: Program, grad: View, weights: View, out: View) -> None:
    _launch(program, _BACKWARD, weights, grad, out)
