"""Activations, gated activations and `add`: csrc/activation.h."""

from __future__ import annotations

from typing import NamedTuple

from kitchen.backend import View
from kitchen_ascend.families.tiling import Tiling, elementwise
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


class Activation(NamedTuple):
    gate: View
    up: View | None
    grad: View | None
    out: View | None
    grad_up: View | None
    tiling: Tiling
    formula: int
    limit: float
    limited: bool


class Add(NamedTuple):
    a: View
    b: View | None
    out: View
    tiling: Tiling
    alpha: float


_FORWARD = Function("activation.h", "activation", Activation)
_BACKWARD = Function("activation.h", "activation_backward", Activation)
_ADD = Function("activation.h", "add", Add)

#: The values of `approximate` in the order of `Formula`. SiLU has no such argument.
_FORMULAS = (None, "none", "tanh")


def activation(program: Program) -> None:
    """Serve any of them, plain or gated, forward or backward."""
    given = program.given
    gate, grad, limit = given.get("gate") or given["x"], given.get("grad"), given.get("limit")
    out, grad_up = program.results[0], next(iter(program.results[1:]), None)
    result = next(filter(None, program.results))
    views, tiling = elementwise(program, result, gate, given.get("up"), grad, out, grad_up)
    formula = _FORMULAS.index(given.get("approximate"))
    call = Activation._make((*views, tiling, formula, limit or 0.0, limit is not None))
    program.launch(_BACKWARD if grad else _FORWARD, call, tiling.tiles)


def _combine(program: Program, a: View, b: View | None, out: View, alpha: float) -> None:
    (a, b, out), tiling = elementwise(program, out, a, b, out)
    program.launch(_ADD, Add(a, b, out, tiling, alpha), tiling.tiles)


def add(program: Program) -> None:
    given = program.given
    _combine(program, given["a"], given["b"], program.results[0], given["alpha"])


def copy(program: Program, source: View, out: View) -> View:
    """Give the values another layout or a wider dtype."""
    _combine(program, source, None, out, 0.0)
    return out
