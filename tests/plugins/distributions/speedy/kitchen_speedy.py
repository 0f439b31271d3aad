"""A third party's backend that outranks every other for one op, and defines an op of its own."""

import torch
from torch import Tensor

from kitchen.backend import Backend, Kernel, Op, dtypes, hookimpl, ops

KITCHEN_API = 1


def silu(x):
    return x * torch.sigmoid(x)


def cube(x: Tensor) -> Tensor:
    return x * x * x


@hookimpl
def kitchen_ops():
    return [Op("speedy_cube", family="speedy", reference=cube, check=lambda x: x.dense())]


@hookimpl
def kitchen_backend():
    return Backend(
        "speedy",
        devices=("cpu",),
        priority=1000,
        kernels=lambda: [Kernel(ops.silu, silu, accepts=dtypes(among=[torch.float32]))],
    )
