"""Which tensors a patched module may hand to Kitchen's ops."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

#: The dtypes that kernels take. Others would reach the reference, which is slower than stock code.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

#: Any other class of tensor, quantized or sharded, has its own idea of a product or a look-up.
PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)


def is_plain(value: object) -> bool:
    """Is this an ordinary tensor, of a dtype that kernels take?"""
    return (
        isinstance(value, Tensor) and type(value) in PLAIN_TENSORS and value.dtype in KERNEL_DTYPES
    )


def is_sharded(module: nn.Module) -> bool:
    """Has a style of `kitchen.distributed` made its weight a DTensor?"""
    return "_kitchen_sharded" in vars(module)


def describe_weight(weight: Tensor) -> str:
    if hasattr(weight, "device_mesh"):
        return (
            "its weight is a DTensor, which PyTorch sums over in its own order. Patch first, and"
            " then shard with FSDP2 or the styles of kitchen.distributed"
        )
    return f"its weight is a {type(weight).__name__} of {weight.dtype}"
