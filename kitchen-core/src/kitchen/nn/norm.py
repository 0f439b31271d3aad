"""Norm modules. Each is its PyTorch namesake with another `forward`, so state dicts carry over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen.ops.norm import layer_norm, rms_norm


def _over_last_axes(
    norm: Callable[..., Tensor], shape: Sequence[int], x: Tensor, *parameters: Tensor | None
) -> Tensor:
    """Run a norm of the last axis over the last `len(shape)` axes."""
    if tuple(x.shape[-len(shape) :]) != tuple(shape):
        needed = ", ".join(map(str, shape))
        raise ValueError(f"`x` has shape {list(x.shape)}, but must be [..., {needed}]")
    if len(shape) == 1:
        return norm(x, *parameters)
    flat = [None if parameter is None else parameter.flatten() for parameter in parameters]
    return norm(x.flatten(-len(shape)), *flat).unflatten(-1, shape)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `kitchen.rms_norm`.

    `eps` defaults to 1e-6, and None means PyTorch's default. With `weight_offset=1` it is Gemma's
    norm, and the weight starts at zero.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-6,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        if weight_offset and not elementwise_affine:
            raise ValueError(f"`weight_offset` is {weight_offset}, but must be 0 without a weight")
        self.weight_offset = weight_offset
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        return _over_last_axes(self._norm, self.normalized_shape, x, self.weight)

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        eps = self.eps
        if eps is None:
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        return rms_norm(x, weight, eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        offset = f", weight_offset={self.weight_offset}" if self.weight_offset else ""
        return super().extra_repr() + offset


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `kitchen.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return _over_last_axes(self._norm, self.normalized_shape, input, self.weight, self.bias)

    def _norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return layer_norm(x, weight, bias, self.eps)
