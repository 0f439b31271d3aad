"""Activations, gated activations and `add`: csrc/activation.cuh."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from kitchen.backend import View
from kitchen_cuda.runtime.access import all_wide
from kitchen_cuda.runtime.function import TYPES, Function, typed
from kitchen_cuda.runtime.program import Program, lanes


class Activation(NamedTuple):
    gate: View
    up: View | None
    grad: View | None
    out: View | None
    grad_up: View | None
    rows: int
    limit: float
    limited: bool


class Add(NamedTuple):
    a: View
    b: View
    out: View
    rows: int
    alpha: float


_GELU = {"none": "Gelu", "tanh": "GeluTanh"}
_VARIANTS = list(itertools.product(TYPES, ("Silu", *_GELU.values())))
_FORWARD = Function("activation.cuh", "activation", Activation, _VARIANTS, blocks=6)
_BACKWARD = Function("activation.cuh", "activation_backward", Activation, _VARIANTS, blocks=4)
_ADD = Function("activation.cuh", "add", Add, TYPES, blocks=6)


def _arranged(out: View, *views: View | None) -> tuple[list[Any], str, int]:
    """Return the views in the order of a result's memory, their type and the number of threads."""
    order = out.memory_order()
    flat = iter(View.merged([view.expand(out.shape).take(order) for view in views if view]))
    arranged = [view and next(flat) for view in views]
    kind = typed(arranged, all_wide(*arranged))
    return arranged, kind, out.as_column().rows // lanes(kind)


def _activate(
    program: Program,
    formula: str,
    gate: View,
    up: View | None,
    grad: View | None,
    out: View | None,
    grad_up: View | None = None,
    limit: float | None = None,
) -> None:
    views, kind, threads = _arranged(out or grad_up or gate, gate, up, grad, out, grad_up)
    call = Activation._make((*views, views[0].rows, limit or 0.0, limit is not None))
    program.launch(_BACKWARD if grad else _FORWARD, (kind, formula), call, threads)


def silu(program: Program, x: View, out: View) -> None:
    _activate(program, "Silu", x, None, None, out)


def gelu(program: Program, x: View, out: View, approximate: str) -> None:
    _activate(program, _GELU[approximate], x, None, None, out)


def swiglu(program: Program, gate: View, up: View, out: View, limit: float | None) -> None:
    _activate(program, "Silu", gate, up, None, out, None, limit)


def geglu(program: Program, gate: View, up: View, out: View, approximate: str) -> None:
    _activate(program, _GELU[approximate], gate, up, None, out)


def silu_backward(program: Program, grad: View, x: View, grad_x: View) -> None:
    _activate(program, "Silu", x, None, grad, grad_x)


def gelu_backward(program: Program, grad: View, x: View, grad_x: View, approximate: str) -> None:
    _activate(program, _GELU[approximate], x, None, grad, grad_x)


def swiglu_backward(
    program: Program,
    grad: View,
    gate: View,
    up: View,
    grad_gate: View | None,
    grad_up: View | None,
    limit: float | None,
    *wanted: bool,
) -> None:
    _activate(program, "Silu", gate, up, grad, grad_gate, grad_up, limit)


def geglu_backward(
    program: Program,
    grad: View,
    gate: View,
    up: View,
    grad_gate: View | None,
    grad_up: View | None,
    approximate: str,
    *wanted: bool,
) -> None:
    _activate(program, _GELU[approximate], gate, up, grad, grad_gate, grad_up)


def add(program: Program, a: View, b: View, out: View, alpha: float) -> None:
    (a, b, out), kind, threads = _arranged(out, a, b, out)
    program.launch(_ADD, (kind,), Add(a, b, out, out.rows, alpha), threads)
