"""A plugin for another version of the plugin API. It would win if it were let in."""

from kitchen.backend import Backend, Kernel, hookimpl, ops

KITCHEN_API = 999


@hookimpl
def kitchen_backend():
    return Backend(
        "futuristic",
        devices=("cpu",),
        priority=2000,
        kernels=lambda: [Kernel(op, op.reference) for op in ops],
    )
