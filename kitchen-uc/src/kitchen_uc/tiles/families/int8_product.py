"""Products of integer codes: source/row_codes.py, and then source/int8_product.py."""

from __future__ import annotations

from typing import Any

import torch

from kitchen.backend import View
from kitchen_uc.tiles.axes import Axis, described, table_options
from kitchen_uc.tiles.program import Program, divide_up, power_of_two
from kitchen_uc.tiles.source import int8_product as source
from kitchen_uc.tiles.source import row_codes

# Rows of scratch start at multiples of the widest load.
_WIDE_BYTES = 16
# It holds the largest group. An NPU rotates no more at a time.
_LEAST_BLOCK = 1024
_LINES = ("b_scale", "bias", "gate")


def _line(name: str, view: View | None) -> dict[str, Any]:
    """Describe a tensor with an element for each column, or one for all."""
    axes = zip(view.shape, view.strides, strict=True) if view else ()
    return {name: view, f"{name}_column": sum(stride for size, stride in axes if size > 1)}


def _multiply(
    program: Program,
    a: View,
    weight: View,
    a_scale: View,
    weight_scale: View,
    bias: View | None,
    out: View,
    residual: View | None = None,
    gate: View | None = None,
    a_odd: int | None = None,
) -> None:
    """`a_scale` broadcasts to the rows of `a`. For a packed weight, `a` holds the even codes."""
    chip, rows, columns = program.chip, out.rows, out.width

    def tiles(size: int) -> int:
        return divide_up(rows, size) * divide_up(columns, size)

    lines = _line("b_scale", weight_scale) | _line("bias", bias) | _line("gate", gate)
    lines["b_scale_column"] = lines["b_scale_column"] or None
    # Beside a large tile, an NPU has no room for a line whose elements lie apart.
    is_apart = any(lines[name] and lines[f"{name}_column"] not in (1, None) for name in _LINES)
    large, small = chip.codes
    is_few = rows <= small.rows or tiles(large.rows) <= chip.few_programs
    tile = small if is_few or (chip.is_npu and is_apart) else large
    a_scale = a_scale.expand((*a.shape[:-1], 1))
    residual = residual and residual.expand(out.shape)
    unit = table_options(program, *(Axis.of(v, 0, -1) for v in (a, a_scale, residual) if v))["UNIT"]
    arguments: dict[str, Any] = {"out": out, "rows": rows, "columns": columns, "UNIT": unit}
    for name, view, labels in [
        ("a", a, ("row", "depth")),
        ("b", weight, ("column", "depth")),
        ("a_scale", a_scale, ("row", "column")),
        ("residual", residual, ("row", "column")),
    ]:
        arguments |= described(program, name, view, labels, unit=unit)
        arguments[f"{name.upper()}_UNMASKED"] = (
            chip.is_npu and type(arguments[f"{name}_{labels[0]}"]) is View
        )
    arguments |= lines | {"depth": weight.width, "a_odd": a_odd, "ROWS": tile.rows}
    arguments["DEPTH"] = tile.depth if a_odd is None else tile.depth // 2
    program.launch(source.int8_product, tiles(tile.rows), arguments, tile)


def _quantized(
    program: Program,
    x: View,
    width: int,
    group: int | None,
    *,
    most: int = 127,
    parted: bool = False,
    activation: str = "none",
    gain: View | None = None,
    eps: float = 0.0,
) -> tuple[View, View]:
    """Return the codes and the scales of the rows of x."""
    x, gain = program.loadable(x), gain and program.loadable(gain)
    group, leading = group or 1, x.shape[:-1]
    pitch = divide_up(width, _WIDE_BYTES) * _WIDE_BYTES
    codes, scales = program.scratch(*leading, pitch, dtype=torch.int8), program.scratch(*leading, 1)
    largest = _LEAST_BLOCK if program.chip.is_npu and group > 1 else program.chip.elements
    block = min(max(power_of_two(width), _LEAST_BLOCK), largest)
    unit = table_options(program, Axis.of(x, 0, -1))["UNIT"]
    arguments = described(program, "x", x, ("row", "column"), unit=unit) | _line("gain", gain)
    arguments |= {"codes": codes, "codes_row": pitch, "scales": scales, "width": width}
    arguments |= {"ACTIVATION": activation, "eps": float(eps), "GROUP": group}
    arguments |= {"MOST": most, "PARTED": parted, "UNIT": unit}
    arguments |= {"LONG": width > block, "BLOCK": block, "NPU": program.chip.is_npu}
    program.launch(row_codes.quantize_rows, x.rows, arguments)
    return codes.narrow(-1, 0, width), scales


def quant_gemm(
    program: Program,
    a: View,
    weight: View,
    a_scale: View,
    weight_scale: View,
    bias: View | None,
    out: View,
    out_dtype: torch.dtype,
) -> None:
    if a_scale.shape == a.shape[:-1]:
        a_scale = a_scale.as_column()
    _multiply(program, a, weight, a_scale, weight_scale, bias, out)


def int8_linear(
    program: Program,
    x: View,
    weight: View,
    weight_scale: View,
    bias: View | None,
    input_act_weight: View | None,
    residual: View | None,
    residual_scale: View | None,
    out: View,
    out_dtype: torch.dtype,
    group: int | None,
    input_act: str,
    eps: float,
) -> None:
    codes, scales = _quantized(
        program, x, weight.width, group, activation=input_act, gain=input_act_weight, eps=eps
    )
    _multiply(program, codes, weight, scales, weight_scale, bias, out, residual, residual_scale)


def convrot_w4a4_linear(
    program: Program,
    x: View,
    qweight: View,
    wscales: View,
    bias: View | None,
    out: View,
    group: int,
    linear_dtype: str,
) -> None:
    most = 7 if linear_dtype == "int4" else 127
    # A GPU needs the even codes side by side. An NPU lacks the memory to part them from the odd.
    parted = not program.chip.is_npu
    codes, scales = _quantized(program, x, x.width, group, most=most, parted=parted)
    step, odd = (1, qweight.width) if parted else (2, 1)
    even = codes.narrow(-1, 0, qweight.width, step)
    _multiply(program, even, qweight, scales, wscales, bias, out, a_odd=odd)
