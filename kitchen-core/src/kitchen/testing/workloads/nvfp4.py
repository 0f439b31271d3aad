"""NVFP4: hidden states to it and back, and its products."""

from torch import Tensor

from kitchen import quant
from kitchen.testing.benchmark import Shape, Tensors
from kitchen.testing.benchmark.quantized import conversion
from kitchen.testing.workloads.blocks import products
from kitchen.testing.workloads.fp8 import SHAPE, scale, to_run_dtype

# That of a tensor whose largest magnitude is 6.
_SCALE = 1 / 448


def _floats(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.normal(*shape), scale(make, _SCALE)]


def _codes(make: Tensors, shape: Shape) -> list[Tensor]:
    x, overall = _floats(make, shape)
    codes, scales = quant.quantize_nvfp4(x, overall)
    return [codes, overall, scales]


def _operands(make: Tensors, shape: Shape, pad: bool = False) -> list[Tensor]:
    rows, inputs, outputs = shape
    of_a, of_b = scale(make, _SCALE), scale(make, 0.02 * _SCALE)
    a, a_scales = quant.quantize_nvfp4(make.normal(rows, inputs), of_a, pad_16x=pad)
    b, b_scales = quant.quantize_nvfp4(make.matrix(outputs, inputs), of_b)
    return [a, b, of_a, of_b, a_scales, b_scales]


WORKLOADS = [
    *conversion(quant.quantize_nvfp4, SHAPE, _floats),
    *conversion(quant.dequantize_nvfp4, SHAPE, _codes, options=to_run_dtype),
    *products(quant.scaled_mm_nvfp4, _operands, b_scales=5),
]
