"""ConvRot's 4-bit weights: csrc/convrot.cuh."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.families.quant import SIZES_BYTES
from kitchen_cuda.runtime.access import LANES
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import WARP, Program, divide_up


class Convrot(NamedTuple):
    values: View
    codes: View
    scales: View
    work: View | None
    first_row: int
    group: int
    seed: int
    factor: float


_QUANTIZE = Function("convrot.cuh", "quantize_convrot", Convrot, blocks=4)
_DEQUANTIZE = Function("convrot.cuh", "dequantize_convrot", Convrot, blocks=4)

_ROTATED_IN_WARP = WARP * LANES
#: Rows that shared memory cannot hold take turns in this much scratch, which an L2 cache can.
WORK_BYTES = 32 * 2**20


def _launch(program: Program, function: Function, call: Convrot, keeps_row: bool) -> None:
    rows, width = call.values.shape
    threads = min(function.threads, WARP * max(1, divide_up(width, 2 * _ROTATED_IN_WARP)))
    row_bytes = 4 * width if keeps_row else 0
    if SIZES_BYTES + row_bytes <= program.device.shared_bytes:
        program.launch_blocks(function, (), call, rows, threads, SIZES_BYTES + row_bytes)
        return
    work = program.scratch(min(rows, max(1, WORK_BYTES // row_bytes)), width)
    for first in range(0, rows, work.rows):
        turn = call._replace(work=work, first_row=first)
        blocks = min(work.rows, rows - first)
        program.launch_blocks(function, (), turn, blocks, threads, SIZES_BYTES)


def quantize(
    program: Program, weight: View, codes: View, scales: View, group: int, seed: int
) -> None:
    call = Convrot(weight, codes, scales, None, 0, group, seed, 1 / math.sqrt(group))
    _launch(program, _QUANTIZE, call, keeps_row=True)


def dequantize(
    program: Program, codes: View, scales: View, out: View, group: int, dtype: torch.dtype
) -> None:
    (scales,) = View.merged([scales])
    call = Convrot(out, codes, scales, None, 0, group, 0, 1 / math.sqrt(group))
    _launch(program, _DEQUANTIZE, call, keeps_row=group > _ROTATED_IN_WARP)
