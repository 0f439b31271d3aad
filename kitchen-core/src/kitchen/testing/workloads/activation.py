"""Activations and sums at Qwen3-8B's MLP size."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import kitchen
from kitchen.testing.benchmark import MemoryWorkload, Shape, Target, Tensors, Workload, overhead
from kitchen.testing.benchmark.targets import FUSED, NO_SLOWER, bandwidth_bound
from kitchen.testing.workloads.models import HIDDEN, MEMORY_TOKENS, MLP, TOKENS

Function = Callable[..., Any]

# Spellings


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _sigmoid_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate * torch.sigmoid(gate) * up


def _geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(gate, approximate=approximate) * up


def _sigmoid_gelu(x: Tensor, approximate: str) -> Tensor:
    """The tanh form, through `(1 + tanh(z)) / 2 = sigmoid(2z)`, which compiles to faster code."""
    return x * torch.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


def _sigmoid_geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    return _sigmoid_gelu(gate, approximate) * up


def _silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


def _add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


# Rows


class _Activation(NamedTuple):
    """A function of `inputs` tensors of one shape."""

    function: Function
    inputs: int
    target: Target
    spellings: dict[str, Function]
    approximate: str | None = None

    def arguments(self, make: Tensors, shape: Shape) -> list[Tensor]:
        return [make.normal(*shape) for _ in range(self.inputs)]

    def row(
        self, tokens: int, backward: bool, kind: type[Workload] = Workload, **more: Any
    ) -> Workload:
        return kind(
            self.function,
            f"{self.approximate or ''} {tokens}x{MLP}".strip(),
            (tokens, MLP),
            self.arguments,
            self.spellings,
            options={"approximate": self.approximate} if self.approximate else {},
            gradients=tuple(range(self.inputs)) if backward else (),
            **more,
        )


def _with_bias(make: Tensors, shape: Shape) -> list[Tensor]:
    return [make.normal(*shape), make.normal(shape[-1])]


_SWIGLU = _Activation(kitchen.swiglu, 2, FUSED, {"fused": _swiglu, "sigmoid": _sigmoid_swiglu})
_GEGLU = _Activation(kitchen.geglu, 2, FUSED, {"fused": _geglu})
_TANH_GEGLU = _GEGLU._replace(
    spellings={"fused": _geglu, "sigmoid": _sigmoid_geglu}, approximate="tanh"
)
_SILU = _Activation(kitchen.silu, 1, NO_SLOWER, {"fused": _silu})
_GELU = _Activation(kitchen.gelu, 1, NO_SLOWER, {"fused": _gelu})
_TANH_GELU = _GELU._replace(
    spellings={"fused": _gelu, "sigmoid": _sigmoid_gelu}, approximate="tanh"
)
_ADD = _Activation(kitchen.add, 2, NO_SLOWER, {"fused": _add})

WORKLOADS = [
    *(
        activation.row(
            tokens,
            backward,
            target=bandwidth_bound(activation.target) if tokens > 1 else activation.target,
            headline=activation is _SWIGLU and tokens > 1,
        )
        for activation in (_SWIGLU, _GEGLU, _TANH_GEGLU, _SILU, _GELU, _TANH_GELU)
        for backward in (False, True)
        for tokens in TOKENS
    ),
    *(_ADD.row(tokens, backward=False) for tokens in TOKENS),
    # The backward pass of a sum has work to do only where an addend was broadcast.
    *(
        Workload(
            kitchen.add,
            f"bias 512x{HIDDEN}",
            (512, HIDDEN),
            _with_bias,
            _ADD.spellings,
            gradients=gradients,
        )
        for gradients in ((), (0, 1))
    ),
    *overhead(kitchen.swiglu, _SWIGLU.arguments),
    *overhead(kitchen.add, _ADD.arguments),
    *(_SWIGLU.row(MEMORY_TOKENS // 4, backward, MemoryWorkload) for backward in (False, True)),
]
