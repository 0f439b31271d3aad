"""The entry point. It loads no vendor's library until a GPU's tensor is seen."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from kitchen.backend import Backend, Kernel, digest_of_files, hookimpl

KITCHEN_API = 1


def _probe() -> str | None:
    if not torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} has no GPU support; install a CUDA or ROCm build of it"
    if not torch.cuda.is_available():
        return "torch finds no GPU; check the driver, and CUDA_VISIBLE_DEVICES"
    return _check_nvrtc(torch.version.cuda) if torch.version.cuda else None


def _check_nvrtc(cuda: str) -> str | None:
    """The driver that runs torch may not load the code of a newer major version."""
    from kitchen_cuda.runtime import nvrtc

    major = cuda.partition(".")[0]
    # Double quotes hold in cmd.exe too, and ComfyUI's own Python is not on the path.
    install = f'{sys.executable} -m pip install "cuda-bindings=={major}.*"'
    advice = f"torch has CUDA {cuda}, so run `{install}`"
    try:
        found = nvrtc.version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC cannot be loaded ({error}); {advice}"
    if int(found.removeprefix("NVRTC ").partition(".")[0]) > int(major):
        return f"cuda-bindings found {found}; {advice}"
    return None


def _describe() -> str:
    from kitchen_cuda.runtime import gpu

    return f"compiled by {gpu.compiler().version()}"


def _fingerprint(device: torch.device) -> str:
    from kitchen_cuda.runtime import function, gpu

    # A fault may lie in the launches as well as in the kernels.
    code = digest_of_files([*function.header_paths(), *Path(__file__).parent.rglob("*.py")])
    model = f"{torch.cuda.get_device_name(device)} ({gpu.architecture(device)})"
    software = f"driver {gpu.driver().version()}, {gpu.compiler().version()}"
    return f"{model}, {software}, code {code}"


def _kernels() -> list[Kernel]:
    from kitchen_cuda import kernels
    from kitchen_cuda.runtime import gpu

    return kernels.table(gpu.of, untested=True)


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "cuda",
        devices=("cuda",),
        priority=100,
        probe=_probe,
        kernels=_kernels,
        describe=_describe,
        fingerprint=_fingerprint,
        offline=True,
    )
