"""The `reference` backend runs each spec's formula on any device. It is the last resort."""

from kitchen.backend import Backend, Kernel, hookimpl, ops

KITCHEN_API = 1


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "reference",
        devices=None,
        priority=0,
        kernels=lambda: [Kernel(op, op.reference) for op in ops],
        describe=lambda: "each op's formula in plain PyTorch",
    )
