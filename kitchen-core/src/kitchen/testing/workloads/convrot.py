"""To ConvRot's 4-bit weights and back, at the size of one of Qwen3-8B's projections."""

from torch import Tensor

from kitchen import quant
from kitchen.testing.benchmark import Shape, Tensors
from kitchen.testing.benchmark.quantized import conversion
from kitchen.testing.workloads.models import HIDDEN

_SHAPE = (HIDDEN, HIDDEN)


def _weight(make: Tensors, shape: Shape) -> list[Tensor]:
    rows, width = shape
    return [make.matrix(rows, width)]


def packed(make: Tensors, shape: Shape) -> list[Tensor]:
    rows, width = shape
    return [make.codes(rows, width // 2), make.scales(rows)]


WORKLOADS = [
    *conversion(quant.quantize_convrot_w4a4_weight, _SHAPE, _weight),
    *conversion(
        quant.dequantize_convrot_w4a4_weight,
        _SHAPE,
        packed,
        options=lambda make, shape: {"output_dtype": make.dtype},
    ),
]
