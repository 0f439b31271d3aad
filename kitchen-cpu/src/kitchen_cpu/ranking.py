"""Where PyTorch is faster: products and attention on many 16-bit rows, with matrix instructions.

Those instructions round in their own way, so a portable kernel cannot use them. On a CPU that has
them, such a kernel ranks below `torch`, and comes again as `cpu.vector` for the calls that it wins.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from kitchen.backend import BELOW_TORCH, Call, Kernel, Predicate

# Up to here the weights' memory is the limit, and not arithmetic.
_FEW_ROWS = 4

#: The names that `torch.cpu.get_capabilities` gives to the matrix instructions for each dtype.
_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16",)}

#: The ops that `torch` serves with them, each with the argument whose rows count.
_ROWS_OF = {
    "linear": "x",
    "linear_weight_backward": "x",
    "gemm": "a",
    "attention": "q",
    "attention_backward": "q",
}

# Even with these, PyTorch's attention takes two to four times as long as ours.
_ONLY_FOR_PRODUCTS = {"avx512_bf16"}


def _wins(name: str, accelerated: set[torch.dtype]) -> Predicate:
    def decline(call: Call) -> str | None:
        meta = call[name]
        rows = math.prod(meta.shape[:-1]) if name == "x" else meta.shape[-2]
        if rows <= _FEW_ROWS or meta.dtype not in accelerated:
            return None
        return f"{name} has {rows} rows, for which matrix instructions are faster"

    return Predicate(f"{name}: at most {_FEW_ROWS} rows for matrix instructions", decline, (name,))


def ranked(kernels: Iterable[Kernel], capabilities: Mapping[str, Any]) -> Iterator[Kernel]:
    """Return the kernels for a CPU with these capabilities."""
    present = {name for name, found in capabilities.items() if found}
    for kernel in kernels:
        useful = present - _ONLY_FOR_PRODUCTS if "attention" in kernel.op.name else present
        accelerated = {
            dtype for dtype, names in _INSTRUCTIONS.items() if useful.intersection(names)
        }
        if accelerated and (name := _ROWS_OF.get(kernel.op.name)):
            accepts = kernel.accepts & _wins(name, accelerated)
            yield dataclasses.replace(kernel, name="vector", accepts=accepts)
            yield dataclasses.replace(kernel, priority=BELOW_TORCH)
        else:
            yield kernel
