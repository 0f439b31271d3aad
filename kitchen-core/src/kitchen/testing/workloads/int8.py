"""To int8 and back, on a training batch of Qwen3-8B's hidden states."""

from types import ModuleType

from torch import Tensor

from kitchen import quant
from kitchen.testing.benchmark import Shape, Tensors
from kitchen.testing.benchmark.quantized import conversion
from kitchen.testing.benchmark.timing import Run
from kitchen.testing.workloads.models import HIDDEN, MEMORY_TOKENS

_SHAPE = (MEMORY_TOKENS, HIDDEN)


def _floats(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.normal(*shape)]


def _smoothed(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.normal(*shape), make.weight(shape[-1])]


def _smoothed_in_comfy(library: ModuleType, x: Tensor, smooth: Tensor) -> Run:
    return lambda: library.quantize_int8_rowwise(x * smooth)


def _codes(make: Tensors, shape: Shape) -> list[Tensor]:
    rows, width = shape
    return [make.codes(rows, width), make.scales(rows, 1)]


WORKLOADS = [
    *conversion(quant.quantize_int8_rowwise, _SHAPE, _floats),
    *conversion(
        quant.dynamic_quant, _SHAPE, _smoothed, "smooth", translations={"comfy": _smoothed_in_comfy}
    ),
    *conversion(quant.quantize_int8_tensorwise, _SHAPE, _floats),
    *conversion(quant.dequantize_int8_simple, _SHAPE, _codes, has_dtype=False),
]
