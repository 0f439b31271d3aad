"""To fp8 and back, on a training batch of Qwen3-8B's hidden states."""

from typing import Any

import torch
from torch import Tensor

from kitchen import quant
from kitchen.testing.benchmark import Shape, Tensors
from kitchen.testing.benchmark.quantized import conversion
from kitchen.testing.workloads.models import HIDDEN, MEMORY_TOKENS

SHAPE = (MEMORY_TOKENS, HIDDEN)


def scale(make: Tensors, value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=make.device)


def to_run_dtype(make: Tensors, shape: Shape) -> dict[str, Any]:
    return {"output_type": make.dtype}


def _floats(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.normal(*shape), scale(make, 6 / 448)]


def _with_noise(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.normal(*shape), make.codes(shape[0], shape[1], torch.uint8)]


def _codes(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.codes(shape[0], shape[1], torch.float8_e4m3fn), scale(make, 6 / 448)]


WORKLOADS = [
    *conversion(quant.quantize_per_tensor_fp8, SHAPE, _floats),
    *conversion(quant.stochastic_rounding_fp8, SHAPE, _with_noise),
    *conversion(quant.dequantize_per_tensor_fp8, SHAPE, _codes, options=to_run_dtype),
]
