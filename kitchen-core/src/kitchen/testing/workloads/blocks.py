"""The products that NVFP4 and MXFP8 share, at the sizes of Qwen3-8B's projections."""

import functools
from collections.abc import Callable
from typing import Any

from kitchen.testing.benchmark import Workload
from kitchen.testing.benchmark.quantized import BF16_PRODUCT, FP32_PRODUCT, product, product_memory
from kitchen.testing.workloads.models import HIDDEN, MLP


def products(function: Callable[..., Any], operands: Any, b_scales: int) -> list[Workload]:
    """Return a product's rows. comfy-kitchen is no peer: its products raise on a CPU.

    `operands` takes `pad` as well, and puts the block scales of b at the position `b_scales`.
    """
    options = {"options": lambda make, shape: {"out_dtype": make.dtype}}
    row = functools.partial(product, function, peers=(BF16_PRODUCT,), **options)
    few_rows = functools.partial(row, streamed=(1, b_scales))
    return [
        row((512, HIDDEN, HIDDEN), operands, peers=(FP32_PRODUCT, BF16_PRODUCT)),
        few_rows((1, HIDDEN, MLP), operands),
        few_rows((1, MLP, HIDDEN), functools.partial(operands, pad=True), "padded"),
        few_rows((16, HIDDEN, HIDDEN), operands),
        product_memory(function, (16, HIDDEN, MLP), operands, **options),
    ]
