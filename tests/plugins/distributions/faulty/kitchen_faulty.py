"""A backend whose kernel fails once it has started."""

from kitchen.backend import Backend, Kernel, hookimpl, ops

KITCHEN_API = 1


def gelu(x, approximate):
    raise FloatingPointError("the accelerator overflowed")


@hookimpl
def kitchen_backend():
    return Backend(
        "faulty", devices=("cpu",), priority=1000, kernels=lambda: [Kernel(ops.gelu, gelu)]
    )
