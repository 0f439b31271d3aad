from torch import Tensor

from kitchen.backend import Backend, Kernel, floats, hookimpl, multiple_of, ops
from kitchen_acme.capping import softcap_op

KITCHEN_API = 1


@hookimpl
def kitchen_backend() -> Backend:
    return Backend("acme", devices=("cpu",), priority=200, kernels=kernels)


def kernels() -> list[Kernel]:
    return [
        Kernel(ops.swiglu, swiglu_kernel, accepts=floats() & multiple_of("gate", size=8)),
        Kernel(softcap_op, softcap_kernel, accepts=floats()),
    ]


def swiglu_kernel(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    x, y = gate.float(), up.float()  # Compute in fp32, and round once.
    if limit is not None:
        x, y = x.clamp(max=limit), y.clamp(-limit, limit)
    return x.sigmoid().mul_(x).mul_(y).to(gate.dtype)


def softcap_kernel(x: Tensor, cap: float) -> Tensor:
    return x.float().div(cap).tanh_().mul_(cap).to(x.dtype)
