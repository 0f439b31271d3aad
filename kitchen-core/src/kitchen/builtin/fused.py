"""The `torch` backend calls PyTorch's own fused operator where one exists.

It keeps Kitchen as fast as PyTorch on a device that has no backend. It gives no guarantee.
"""

import torch
from torch import Tensor
from torch.nn import functional

from kitchen.backend import Backend, Kernel, floats, hookimpl, ops, same_dtype

KITCHEN_API = 1


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


# PyTorch's backward passes of gelu and layer_norm miss the specs' error bounds, so they are absent.
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(grad, x)


def kernels() -> list[Kernel]:
    return [
        Kernel(ops.layer_norm, layer_norm, accepts=floats() & same_dtype()),
        Kernel(ops.silu, silu, accepts=floats()),
        Kernel(ops.gelu, gelu, accepts=floats()),
        Kernel(ops.silu_backward, silu_backward, accepts=floats()),
    ]


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "torch",
        devices=None,
        priority=50,
        kernels=kernels,
        describe=lambda: f"fused operators of PyTorch {torch.__version__}",
    )
