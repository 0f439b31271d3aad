"""NVFP4 and MXFP8: csrc/quant_blocks.cuh."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import Program
from kitchen_cuda.runtime.stretches import Stretches, stretches


class BlockScaled(NamedTuple):
    values: View
    codes: View
    scales: View
    tensor_scale: View | None
    stretches: Stretches
    high_first: bool


#: The elements in a block of each format.
_BLOCKS = {"Nvfp4": 16, "Mxfp8": 32}
_QUANTIZE = Function("quant_blocks.cuh", "quantize_blocks", BlockScaled, _BLOCKS, blocks=4)
_DEQUANTIZE = Function("quant_blocks.cuh", "dequantize_blocks", BlockScaled, _BLOCKS, blocks=4)


def _quantize(
    program: Program,
    name: str,
    x: View,
    codes: View,
    scales: View,
    scale: View | None = None,
    hi_first: bool = False,
) -> None:
    cut = stretches(scales.rows, scales.width * _BLOCKS[name])
    program.launch(
        _QUANTIZE, (name,), BlockScaled(x, codes, scales, scale, cut, hi_first), cut.threads
    )


def _dequantize(
    program: Program,
    name: str,
    out: View,
    codes: View,
    scales: View,
    scale: View | None = None,
    hi_first: bool = False,
) -> None:
    cut = stretches(out.rows, out.width)
    call = BlockScaled(out, codes, scales.as_column().flat_rows(), scale, cut, hi_first)
    program.launch(_DEQUANTIZE, (name,), call, cut.threads)


def quantize_nvfp4(
    program: Program, x: View, scale: View, codes: View, scales: View, pad: bool, hi_first: bool
) -> None:
    _quantize(program, "Nvfp4", x, codes, scales, scale, hi_first)


def quantize_mxfp8(program: Program, x: View, codes: View, scales: View, pad: bool) -> None:
    _quantize(program, "Mxfp8", x, codes, scales)


def dequantize_nvfp4(
    program: Program,
    codes: View,
    scale: View,
    scales: View,
    out: View,
    dtype: torch.dtype,
    hi_first: bool,
) -> None:
    _dequantize(program, "Nvfp4", out, codes, scales, scale, hi_first)


def dequantize_mxfp8(
    program: Program, codes: View, scales: View, out: View, dtype: torch.dtype
) -> None:
    _dequantize(program, "Mxfp8", out, codes, scales)
