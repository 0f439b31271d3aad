"""The sums that do not depend on the order of their addends: csrc/binned.cuh."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import Program


class BinnedSums(NamedTuple):
    highs: View
    lows: View
    bins: View
    floats: View


_ADD = Function("binned.cuh", "binned_add", BinnedSums)
_TOTAL = Function("binned.cuh", "binned_total", BinnedSums)


def binned_add(
    program: Program, addends: View, highs: View, lows: View, bins: View, *written: View
) -> None:
    program.launch(_ADD, (), BinnedSums(highs, lows, bins, addends), highs.width)


def binned_total(
    program: Program, highs: View, lows: View, bins: View, out: View, out_dtype: torch.dtype
) -> None:
    program.launch(_TOTAL, (), BinnedSums(highs, lows, bins, out), highs.width)
