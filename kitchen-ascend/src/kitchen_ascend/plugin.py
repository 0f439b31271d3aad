"""The entry point. It loads no vendor's library until an NPU's tensor is seen."""

from __future__ import annotations

import torch

from kitchen.backend import Backend, Kernel, hookimpl

KITCHEN_API = 1


def _probe() -> str | None:
    try:
        import torch_npu  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "torch_npu":
            raise
        return (
            "torch_npu is not installed; install CANN first, since without it torch_npu breaks"
            " `import torch`, and then kitchen-ascend's extra `npu`"
        )
    except ImportError as error:
        return f"torch_npu cannot load CANN ({error}); install CANN and source its set_env.sh"
    if not torch.get_device_module("npu").is_available():
        return "torch_npu finds no NPU; check the driver, and ASCEND_RT_VISIBLE_DEVICES"
    return None


def _kernels() -> list[Kernel]:
    from kitchen_ascend import operators

    return operators.table()


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "ascend", devices=("npu",), priority=100, probe=_probe, kernels=_kernels, offline=True
    )
