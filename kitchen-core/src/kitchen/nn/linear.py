"""`Linear` is its PyTorch namesake with another `forward`, so state dicts carry over."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.ops.checks import result_dtype
from kitchen.ops.product import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `kitchen.linear`. With `out_dtype=torch.float32` it is an LM head."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        result_dtype(out_dtype, torch.float32)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.out_dtype = out_dtype

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, out_dtype=self.out_dtype)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", out_dtype={self.out_dtype}" if self.out_dtype else "")
