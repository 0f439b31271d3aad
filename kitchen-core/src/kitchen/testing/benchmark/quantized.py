"""Builds the rows that every quantized format has: its conversions, and its products."""

import dataclasses
import functools
from typing import Any

import torch
from torch.nn import functional

from kitchen.ops.product import linear
from kitchen.testing.benchmark import machine, targets
from kitchen.testing.benchmark.case import Case, Function, tensors_in
from kitchen.testing.benchmark.memory import MemoryWorkload
from kitchen.testing.benchmark.peers import COMFY, COPY, FP32, WARM_COPY, Entries, Peer
from kitchen.testing.benchmark.tensors import Shape
from kitchen.testing.benchmark.timing import Run
from kitchen.testing.benchmark.workload import Arguments, Workload

#: Features that suit every format: whole blocks, and one of ConvRot's groups.
_SMALL_WIDTH = 256


def _float_product(case: Case, function: Function, dtype: torch.dtype) -> Run:
    """Return a product of the row's sizes, whose weights are streamed if the row's are."""
    make, (rows, inputs, outputs) = case.make, case.shape
    operands = [make.normal(rows, inputs, dtype=dtype), make.matrix(outputs, inputs, dtype)]
    unquantized = Case(linear, make, case.shape, operands, {}, (), {}, {})
    if len(case.twins) > 1:
        unquantized.stream([1], machine.beyond_the_caches(make.device))
    return unquantized.in_turn(function)


def _fp32(case: Case) -> Entries:
    return {"": functools.partial(_float_product, case, functional.linear, torch.float32)}


def _bf16(case: Case) -> Entries:
    return {"": functools.partial(_float_product, case, linear, torch.bfloat16)}


FP32_PRODUCT = dataclasses.replace(FP32, entries=_fp32, unquantized=True)
BF16_PRODUCT = Peer("bf16", "its own unquantized bf16", _bf16, unquantized=True)


def _label(shape: Shape, suffix: str) -> str:
    return " ".join(["x".join(map(str, shape)), *suffix.split()])


def conversion(
    function: Function, shape: Shape, arguments: Arguments, suffix: str = "", **more: Any
) -> list[Workload]:
    """Return the rows for the time and the memory of a quantizer or a dequantizer.

    `shape` is that of the unquantized matrix, and `more` are fields of `Workload`.
    """
    given = (function, _label(shape, suffix), shape, arguments)
    more = {"small": (32, _SMALL_WIDTH), **more}
    timed = {"target": targets.CONVERSION, "peers": (COMFY, COPY, WARM_COPY), **more}
    return [Workload(*given, **timed), MemoryWorkload(*given, **{**more, "peers": (COMFY,)})]


def _product_fields(shape: Shape) -> dict[str, Any]:
    return {"small": (min(shape[0], 32), _SMALL_WIDTH, 64)}


def product(
    function: Function, shape: Shape, arguments: Arguments, suffix: str = "", **more: Any
) -> Workload:
    """Return the row of a product, whose `shape` is (rows, inputs, outputs).

    With one row, the weights are streamed: the second argument, unless `streamed` names others.
    """
    fields = {"target": targets.QUANTIZED_PRODUCT, "peers": (FP32_PRODUCT, BF16_PRODUCT, COMFY)}
    if shape[0] == 1:
        fields = {"target": targets.QUANTIZED_ONE_ROW, "peers": (BF16_PRODUCT, COMFY)}
        more = {"streamed": 1, **more}
    more = {**_product_fields(shape), **fields, "with_peak": True, **more}
    return Workload(function, _label(shape, suffix), shape, arguments, **more)


def _half_of_the_weights(case: Case) -> int:
    return max(tensor.nbytes for tensor in tensors_in(case.arguments)) // 2


def product_memory(
    function: Function, shape: Shape, arguments: Arguments, suffix: str = "", **more: Any
) -> Workload:
    """Return a row that a product misses if it expands its weights whole. Give it few rows."""
    fields = {"target": targets.QUANTIZED_MEMORY, "peers": (), "allowed": _half_of_the_weights}
    more = {**_product_fields(shape), **fields, **more}
    return MemoryWorkload(function, _label(shape, suffix), shape, arguments, **more)
