"""Norms at Qwen3-8B's hidden size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import kitchen
from kitchen.testing.benchmark import MemoryWorkload, Shape, Target, Tensors, Workload, overhead
from kitchen.testing.benchmark.targets import FUSED, NO_SLOWER, bandwidth_bound
from kitchen.testing.workloads.models import HIDDEN, MEMORY_TOKENS, TOKENS

Function = Callable[..., Any]

# Spellings


def _fused_rms(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _plain_rms(x: Tensor, weight: Tensor) -> Tensor:
    """Apply the weight after rounding, as language models do."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def _after_add(norm: Function) -> Function:
    def function(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, *parameters), total

    return function


def _adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def _rms_adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.rms_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


def _plain_rms_adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return _plain_rms(x, 1 + scale) + shift


# Rows


class _Norm(NamedTuple):
    """A function of `inputs` tensors of one shape, and `vectors` with one value for each column."""

    function: Function
    inputs: int
    vectors: int
    target: Target
    spellings: dict[str, Function]

    def arguments(self, make: Tensors, shape: Shape) -> list[Tensor]:
        inputs = [make.normal(*shape) for _ in range(self.inputs)]
        return inputs + [make.weight(shape[-1]) for _ in range(self.vectors)]

    def row(
        self, tokens: int, backward: bool, kind: type[Workload] = Workload, **more: Any
    ) -> Workload:
        return kind(
            self.function,
            f"{tokens}x{HIDDEN}",
            (tokens, HIDDEN),
            self.arguments,
            self.spellings,
            gradients=tuple(range(self.inputs + self.vectors)) if backward else (),
            **more,
        )


_RMS = {"fused": _fused_rms, "plain": _plain_rms}
_RMS_NORM = _Norm(kitchen.rms_norm, 1, 1, FUSED, dict(_RMS))
_ADD_RMS_NORM = _Norm(
    kitchen.add_rms_norm, 2, 1, FUSED, {n: _after_add(f) for n, f in _RMS.items()}
)
_RMS_ADALN = _Norm(kitchen.rms_adaln, 1, 2, FUSED, {"fused": _rms_adaln, "plain": _plain_rms_adaln})
_LAYER_NORM = _Norm(kitchen.layer_norm, 1, 2, NO_SLOWER, {"fused": _layer})
_ADD_LAYER_NORM = _Norm(kitchen.add_layer_norm, 2, 2, NO_SLOWER, {"fused": _after_add(_layer)})
_ADALN = _Norm(kitchen.adaln, 1, 2, NO_SLOWER, {"fused": _adaln})

WORKLOADS = [
    *(
        norm.row(
            tokens,
            backward,
            target=bandwidth_bound(norm.target) if tokens > 1 else norm.target,
            headline=norm in (_RMS_NORM, _ADD_RMS_NORM) and tokens > 1 and not backward,
        )
        for norm in (_RMS_NORM, _ADD_RMS_NORM, _RMS_ADALN, _LAYER_NORM, _ADD_LAYER_NORM, _ADALN)
        for backward in (False, True)
        for tokens in TOKENS
    ),
    *overhead(kitchen.rms_norm, _RMS_NORM.arguments),
    *overhead(kitchen.add_rms_norm, _ADD_RMS_NORM.arguments),
    *overhead(kitchen.layer_norm, _LAYER_NORM.arguments),
    *(
        norm.row(MEMORY_TOKENS, backward, MemoryWorkload)
        for norm in (_RMS_NORM, _ADD_LAYER_NORM, _RMS_ADALN)
        for backward in (False, True)
    ),
]
