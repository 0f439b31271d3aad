"""The entry point. It loads no vendor's library until an NPU's tensor is seen."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from kitchen.backend import Backend, Kernel, digest_of_files, hookimpl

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


def _describe() -> str:
    from kitchen_ascend import operators
    from kitchen_ascend.runtime import npu

    lacking = [f"it lacks {', '.join(missing)}"] if (missing := operators.missing()) else []
    return "; ".join([_versions(), *lacking, npu.obstacle() or "Ascend C kernels by bisheng"])


def _versions() -> str:
    import torch_npu

    return f"torch_npu {torch_npu.__version__}"


def _fingerprint(device: torch.device) -> str:
    from kitchen_ascend.runtime import bisheng, function

    code = digest_of_files([*function.header_paths(), *Path(__file__).parent.rglob("*.py")])
    compiler = bisheng.version() if bisheng.path() else "no compiler"
    model = torch.get_device_module("npu").get_device_name(device)
    return f"{model}, {_versions()}, {_installation()}, {compiler}, code {code}"


def _installation() -> str:
    """CANN and the driver each record their version in a file."""
    home = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/cann")).resolve()
    records = [*home.glob("*/version.info"), *Path("/usr/local/Ascend").glob("driver/version.info")]
    return f"CANN in {home} ({digest_of_files(r for r in records if os.access(r, os.R_OK))})"


def _kernels() -> list[Kernel]:
    from kitchen_ascend import kernels, operators
    from kitchen_ascend.runtime import npu

    # Without an NPU the table only serves `explain`, which answers for a machine that is ready.
    obstacle = None if _probe() else npu.obstacle()
    return [*operators.table(), *kernels.table(npu.of, obstacle)]


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "ascend",
        devices=("npu",),
        priority=100,
        probe=_probe,
        kernels=_kernels,
        describe=_describe,
        fingerprint=_fingerprint,
        offline=True,
    )
