"""Norms over the last axis: csrc/norm.h."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kitchen.backend import View
from kitchen_ascend.families.sums import sum_to
from kitchen_ascend.families.tiling import Tiling, alike, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


class Norm(NamedTuple):
    x: View
    residual: View | None
    weight: View | None
    bias: View | None
    out: View
    sum: View | None
    tiling: Tiling
    eps: float
    weight_offset: float
    centred: bool


class NormBackward(NamedTuple):
    grad: View
    x: View
    weight: View | None
    grad_sum: View | None
    grad_x: View | None
    moments: View | None
    tiling: Tiling
    eps: float
    weight_offset: float
    centred: bool


_FORWARD = Function("norm.h", "norm", Norm)
_BACKWARD = Function("norm.h", "norm_backward", NormBackward)
# The tiles of a band that each kernel keeps in registers.
_HELD_FORWARD, _HELD_BACKWARD = 8, 3


def _weight(given: Mapping[str, Any]) -> tuple[View | None, float]:
    """Return it with its offset. An adaptive norm calls it `scale`."""
    if "scale" in given:
        return given["scale"], 1.0
    return given["weight"], given.get("weight_offset", 0.0)


def forward(program: Program, *, centred: bool) -> None:
    normalise(program, program.given, program.results, centred=centred)


def normalise(
    program: Program, given: Mapping[str, Any], results: Sequence[Any], *, centred: bool
) -> None:
    """`given` and `results` are as in the norms' ops."""
    (weight, offset), bias = _weight(given), given.get("bias") or given.get("shift")
    out, total = results[0], results[1] if len(results) > 1 else None
    views = alike(out.shape, given["x"], given.get("residual"), weight, bias, out, total)
    tiling = Tiling.by_rows(program, views[0], _HELD_FORWARD)
    call = Norm._make((*views, tiling, given["eps"], offset, centred))
    program.launch(_FORWARD, call, tiling.bands)


def gradients(
    program: Program, given: Mapping[str, Any], results: Sequence[View | None], *, centred: bool
) -> None:
    """`given` and `results` are as in the norms' backward ops."""
    grad, x, (weight, offset) = given["grad"], given["x"], _weight(given)
    grad_x, grad_weight, grad_bias = [*results, None][:3]
    moments = grad_weight and program.scratch("moments", *x.shape[:-1], 3 if centred else 1)
    if grad_x or grad_weight:
        weight = weight and weight.expand(x.shape)
        views = together(x.shape[:-1], grad, x, weight, given.get("grad_sum"), grad_x, moments)
        tiling = Tiling.by_rows(program, views[0], _HELD_BACKWARD)
        call = NormBackward._make((*views, tiling, given["eps"], offset, centred))
        program.launch(_BACKWARD, call, tiling.bands)
    if grad_weight:
        sum_to(program, grad_weight, grad, x, moments)
    if grad_bias:
        sum_to(program, grad_bias, grad)


def backward(program: Program, *, centred: bool) -> None:
    gradients(program, program.given, program.results, centred=centred)
