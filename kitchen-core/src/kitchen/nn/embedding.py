"""`Embedding` is its PyTorch namesake with another `forward`, so state dicts carry over."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.ops.tokens import embedding


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` on `kitchen.embedding`, whose gradient sums in a fixed order.

    It refuses `max_norm`, `scale_grad_by_freq` and `sparse`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name, needed in (("max_norm", None), ("scale_grad_by_freq", False), ("sparse", False)):
            if getattr(self, name) != needed:
                raise ValueError(f"`{name}` is {getattr(self, name)}, but must be {needed}")

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, padding_idx=self.padding_idx)
