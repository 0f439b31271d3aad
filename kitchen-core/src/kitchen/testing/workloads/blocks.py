"""The products that NVFP4 and MXFP8 share, at the sizes of Qwen3-8B's projections."""

import functools
from collections.abc import Callable
from typing import Any

from kitchen.testing.benchmark import Shape, Tensors, Workload
from kitchen.testing.benchmark.quantized import BF16_PRODUCT, FP32_PRODUCT, product, product_memory
from kitchen.testing.workloads.models import HIDDEN, MLP


def _to_run_dtype(make: Tensors, shape: Shape) -> dict[str, Any]:
    return {"out_dtype": make.dtype}


def products(function: Callable[..., Any], operands: Any, b_scales: int) -> list[Workload]:
    """Return a product's rows. comfy-kitchen is no peer: its products raise on a CPU.

    `operands` takes `pad` as well, and puts the block scales of b at the position `b_scales`.
    """

    def row(shape: Shape, *given: Any, peers: Any = (BF16_PRODUCT,), **more: Any) -> Workload:
        return product(function, shape, *given, peers=peers, options=_to_run_dtype, **more)

    weights, padded = (1, b_scales), functools.partial(operands, pad=True)
    return [
        row((512, HIDDEN, HIDDEN), operands, peers=(FP32_PRODUCT, BF16_PRODUCT)),
        row((1, HIDDEN, MLP), operands, streamed=weights),
        row((1, MLP, HIDDEN), padded, "padded", streamed=weights),
        row((16, HIDDEN, HIDDEN), operands, streamed=weights),
        product_memory(function, (16, HIDDEN, MLP), operands, options=_to_run_dtype),
    ]
