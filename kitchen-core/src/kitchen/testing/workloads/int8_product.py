"""Integer products at the sizes of Qwen3-8B's projections. A label is rows x inputs x outputs."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kitchen import quant
from kitchen.testing.benchmark import Shape, Target, Tensors, Workload, faster, targets
from kitchen.testing.benchmark.quantized import product, product_memory
from kitchen.testing.benchmark.timing import Run
from kitchen.testing.workloads.convrot import packed
from kitchen.testing.workloads.models import HIDDEN, MLP

# With AVX2 alone, PyTorch has no fast product of int8 for comfy-kitchen to call.
_OVER_COMFY = 20 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 1

MANY_ROWS = Target(
    "int8 products of 512 rows",
    (faster(1.5, "fp32"), faster(_OVER_COMFY, "comfy")),
    cpu_only=True,
    after=targets.CONVERSION,
)
ONE_ROW = Target(
    "One row times int8 weights", (faster(1.6, "bf16"),), cpu_only=True, after=targets.CONVERSION
)


def _projection(make: Tensors, shape: Shape, halves: int = 1) -> list[Tensor]:
    rows, inputs, outputs = shape
    return [make.normal(rows, halves * inputs), make.codes(outputs, inputs), make.scales(outputs)]


def _codes(make: Tensors, shape: Shape) -> list[Tensor]:
    rows, inputs, outputs = shape
    codes = [make.codes(rows, inputs), make.codes(outputs, inputs)]
    return [*codes, make.scales(rows, 1), make.scales(outputs)]


def _packed(make: Tensors, shape: Shape) -> list[Tensor]:
    rows, inputs, outputs = shape
    return [make.normal(rows, inputs), *packed(make, (outputs, inputs))]


def _gemm_in_comfy(
    library: ModuleType, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, **options: Any
) -> Run:
    return lambda: (library.mm_int8(a, b.T) * (a_scale * b_scale)).to(options["out_dtype"])


def _int8(function: Any, shape: Shape, *given: Any, **options: Any) -> Workload:
    return product(
        function,
        shape,
        *given,
        options=lambda make, shape: {"out_dtype": make.dtype, **options},
        target=ONE_ROW if shape[0] == 1 else MANY_ROWS,
        translations={"comfy": _gemm_in_comfy} if function is quant.quant_gemm else {},
    )


_SQUARE, _UP, _DOWN = (512, HIDDEN, HIDDEN), (1, HIDDEN, MLP), (1, MLP, HIDDEN)
_GATED = functools.partial(_projection, halves=2)

WORKLOADS = [
    _int8(quant.int8_linear, _SQUARE, _projection),
    _int8(quant.int8_linear, _SQUARE, _GATED, "swiglu ConvRot", input_act="swiglu", convrot=True),
    _int8(quant.quant_gemm, _SQUARE, _codes),
    _int8(quant.int8_linear, _UP, _projection),
    _int8(quant.int8_linear, _DOWN, _projection, "ConvRot", convrot=True),
    product(quant.int8_linear, (16, HIDDEN, HIDDEN), _projection, streamed=1),
    product(quant.convrot_w4a4_linear, _SQUARE, _packed),
    product(quant.convrot_w4a4_linear, _UP, _packed),
    product_memory(quant.int8_linear, (16, HIDDEN, MLP), _projection),
    product_memory(quant.convrot_w4a4_linear, (16, HIDDEN, MLP), _packed),
]
