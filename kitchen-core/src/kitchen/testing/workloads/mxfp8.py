"""MXFP8: hidden states to it and back, and its products."""

from torch import Tensor

from kitchen import quant
from kitchen.testing.benchmark import Shape, Tensors
from kitchen.testing.benchmark.quantized import conversion
from kitchen.testing.workloads.blocks import products
from kitchen.testing.workloads.fp8 import SHAPE, to_run_dtype


def _floats(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.normal(*shape)]


def _codes(make: Tensors, shape: Shape) -> list[Tensor]:
    return list(quant.quantize_mxfp8(make.normal(*shape)))


def _operands(make: Tensors, shape: Shape, pad: bool = False) -> list[Tensor]:
    rows, inputs, outputs = shape
    a, a_scales = quant.quantize_mxfp8(make.normal(rows, inputs), pad_32x=pad)
    b, b_scales = quant.quantize_mxfp8(make.matrix(outputs, inputs))
    return [a, b, a_scales, b_scales]


WORKLOADS = [
    *conversion(quant.quantize_mxfp8, SHAPE, _floats),
    *conversion(quant.dequantize_mxfp8, SHAPE, _codes, options=to_run_dtype),
    *products(quant.scaled_mm_mxfp8, _operands, b_scales=3),
]
