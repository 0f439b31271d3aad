"""NVFP4 and MXFP8: csrc/quant_blocks.cuh."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.runtime.access import LANES, runs
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import Program


class BlockScaled(NamedTuple):
    values: View
    codes: View
    scales: View
    tensor_scale: View | None = None
    high_first: bool = False


#: The elements in a block of each format.
_BLOCKS = {"Nvfp4": 16, "Mxfp8": 32}
_QUANTIZE = Function("quant_blocks.cuh", "quantize_blocks", BlockScaled, _BLOCKS, blocks=6)
_DEQUANTIZE = Function("quant_blocks.cuh", "dequantize_blocks", BlockScaled, _BLOCKS, blocks=6)


def _quantize(program: Program, name: str, call: BlockScaled) -> None:
    # A tile of scales takes whole blocks of threads, so no thread lies past the last.
    threads = math.prod(call.scales.shape) * _BLOCKS[name] // LANES
    program.launch(_QUANTIZE, (name,), call, threads)


def _dequantize(program: Program, name: str, call: BlockScaled) -> None:
    call = call._replace(scales=call.scales.as_column().flat_rows())
    program.launch(_DEQUANTIZE, (name,), call, runs(call.values))


def quantize_nvfp4(
    program: Program, x: View, scale: View, codes: View, scales: View, pad: bool, hi_first: bool
) -> None:
    _quantize(program, "Nvfp4", BlockScaled(x, codes, scales, scale, hi_first))


def quantize_mxfp8(program: Program, x: View, codes: View, scales: View, pad: bool) -> None:
    _quantize(program, "Mxfp8", BlockScaled(x, codes, scales))


def dequantize_nvfp4(
    program: Program,
    codes: View,
    scale: View,
    scales: View,
    out: View,
    dtype: torch.dtype,
    hi_first: bool,
) -> None:
    _dequantize(program, "Nvfp4", BlockScaled(out, codes, scales, scale, hi_first))


def dequantize_mxfp8(
    program: Program, codes: View, scales: View, out: View, dtype: torch.dtype
) -> None:
    _dequantize(program, "Mxfp8", BlockScaled(out, codes, scales))
