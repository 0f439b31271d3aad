"""Norms over the last axis: csrc/norm.cuh."""

from __future__ import annotations

from typing import Any, NamedTuple

from kitchen.backend import View
from kitchen_cuda.families.sums import sum_to
from kitchen_cuda.runtime.access import LANES, all_wide, rows
from kitchen_cuda.runtime.function import ANY, TYPE_NAMES, Function
from kitchen_cuda.runtime.program import WARP, Program, divide_up

_Optional = View | None


class Norm(NamedTuple):
    x: View
    residual: View | None
    weight: View | None
    bias: View | None
    out: View
    sum: View | None
    rows: int
    eps: float
    weight_offset: float
    centred: bool


class NormBackward(NamedTuple):
    grad: View
    x: View
    weight: View | None
    grad_sum: View | None
    grad_x: View | None
    statistics: View | None
    rows: int
    eps: float
    weight_offset: float
    centred: bool


_TEAMS = [(kind, team) for kind in TYPE_NAMES.values() for team in ("Quad", "Block")]
_GRADIENTS = [(kind, kind, team) for kind, team in _TEAMS]
# RMS-RoPE hands its gradient over in fp32.
_GRADIENTS += [(kind, "float", "Quad") for kind in ("Float16", "BFloat16")]
_GRADIENTS += [(ANY, ANY, "Warp")]
_VARIANTS = [(*team, adds) for team in [*_TEAMS, (ANY, "Warp")] for adds in ("true", "false")]
_FORWARD = Function("norm.cuh", "norm", Norm, _VARIANTS, blocks=3)
_BACKWARD = Function("norm.cuh", "norm_backward", NormBackward, _GRADIENTS, blocks=2)

_WIDEST_FOR_QUAD = 256
_LOADS_IN_THREAD = 4
_HEADER_BYTES = 16


def _launch(
    program: Program,
    function: Function,
    call: Norm | NormBackward,
    types: tuple[View, ...],
    kept_bytes: int,
    *flags: str,
) -> None:
    """Choose the team. A block keeps so many bytes of each element in shared memory."""
    width = call.x.width
    shared_bytes = _HEADER_BYTES + width * kept_bytes
    team = "Quad" if width <= _WIDEST_FOR_QUAD else "Block"
    variant = (*(TYPE_NAMES[view.dtype] for view in types), team, *flags)
    tensors: list[Any] = [*call[:5]]
    fits = all_wide(*tensors) and shared_bytes <= program.device.shared_bytes
    if not fits or variant not in function.entries:
        program.launch(function, (*[ANY] * len(types), "Warp", *flags), call, call.rows * WARP)
    elif team == "Quad":
        program.launch(function, variant, call, call.rows * WARP // LANES)
    else:
        threads = min(function.threads, WARP * divide_up(width, WARP * LANES * _LOADS_IN_THREAD))
        program.launch_blocks(function, variant, call, call.rows, threads, shared_bytes)


def _forward(
    program: Program,
    x: View,
    out: View,
    eps: float,
    *,
    centred: bool,
    weight: _Optional,
    bias: _Optional = None,
    offset: float = 0.0,
    residual: _Optional = None,
    total: _Optional = None,
) -> None:
    views = [rows(view, x.shape) for view in (x, residual, weight, bias, out, total)]
    call = Norm._make((*views, x.rows, eps, offset, centred))
    _launch(program, _FORWARD, call, (x,), x.dtype.itemsize, "true" if residual else "false")


def backward(
    program: Program,
    grad: View,
    x: View,
    weight: _Optional,
    grad_sum: _Optional,
    grad_x: _Optional,
    grad_weight: _Optional,
    eps: float,
    offset: float = 0.0,
    *,
    centred: bool = False,
) -> None:
    statistics = program.scratch(*x.shape[:-1], 4) if grad_weight else None
    if grad_x or grad_weight:
        views = [rows(view, x.shape) for view in (grad, x, weight, grad_sum, grad_x)]
        call = NormBackward._make((*views, rows(statistics), x.rows, eps, offset, centred))
        _launch(program, _BACKWARD, call, (x, grad), x.dtype.itemsize + 4)
    if grad_weight:
        sum_to(program, grad_weight, grad, x, statistics)


def rms_norm(
    program: Program, x: View, weight: _Optional, out: View, eps: float, offset: float
) -> None:
    _forward(program, x, out, eps, centred=False, weight=weight, offset=offset)


def layer_norm(
    program: Program, x: View, weight: _Optional, bias: _Optional, out: View, eps: float
) -> None:
    _forward(program, x, out, eps, centred=True, weight=weight, bias=bias)


def add_rms_norm(
    program: Program,
    x: View,
    residual: View,
    weight: _Optional,
    out: View,
    total: View,
    eps: float,
    offset: float,
) -> None:
    added: dict[str, Any] = {"residual": residual, "total": total}
    _forward(program, x, out, eps, centred=False, weight=weight, offset=offset, **added)


def add_layer_norm(
    program: Program,
    x: View,
    residual: View,
    weight: _Optional,
    bias: _Optional,
    out: View,
    total: View,
    eps: float,
) -> None:
    added: dict[str, Any] = {"residual": residual, "total": total}
    _forward(program, x, out, eps, centred=True, weight=weight, bias=bias, **added)


def adaptive(
    program: Program, x: View, scale: View, shift: View, out: View, eps: float, *, centred: bool
) -> None:
    _forward(program, x, out, eps, centred=centred, weight=scale, bias=shift, offset=1.0)


def rms_norm_backward(
    program: Program,
    grad: View,
    x: View,
    weight: _Optional,
    grad_sum: _Optional,
    grad_x: _Optional,
    grad_weight: _Optional,
    eps: float,
    offset: float,
    *wanted: bool,
) -> None:
    backward(program, grad, x, weight, grad_sum, grad_x, grad_weight, eps, offset)


def layer_norm_backward(
    program: Program,
    grad: View,
    x: View,
    weight: _Optional,
    bias: _Optional,
    grad_sum: _Optional,
    grad_x: _Optional,
    grad_weight: _Optional,
    grad_bias: _Optional,
    eps: float,
    *wanted: bool,
) -> None:
    backward(program, grad, x, weight, grad_sum, grad_x, grad_weight, eps, centred=True)
    if grad_bias:
        sum_to(program, grad_bias, grad)


def adaptive_backward(
    program: Program,
    grad: View,
    x: View,
    scale: View,
    grad_x: _Optional,
    grad_scale: _Optional,
    eps: float,
    *wanted: bool,
    centred: bool,
) -> None:
    backward(program, grad, x, scale, None, grad_x, grad_scale, eps, 1.0, centred=centred)
