"""The entry point. It loads no vendor's library until a GPU's tensor is seen."""

from __future__ import annotations

import hashlib
from pathlib import Path

import torch

from kitchen.backend import Backend, Kernel, hookimpl

KITCHEN_API = 1


def _probe() -> str | None:
    if not torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} has no GPU support; install a CUDA or ROCm build of it"
    if not torch.cuda.is_available():
        return "torch finds no GPU; check the driver, and CUDA_VISIBLE_DEVICES"
    if torch.version.cuda:
        import importlib.metadata

        needed = torch.version.cuda.partition(".")[0]
        try:
            found = importlib.metadata.version("cuda-bindings")
        except importlib.metadata.PackageNotFoundError:
            found = "missing"
        # It would look for the NVRTC of its own major version, which torch did not bring.
        if found.partition(".")[0] != needed:
            return (
                f"cuda-bindings is {found}, but torch has CUDA {torch.version.cuda};"
                f" run `pip install 'cuda-bindings=={needed}.*'`"
            )
    return None


def _describe() -> str:
    from kitchen_cuda.runtime import gpu

    return f"compiled by {gpu.compiler().version()}"


def _fingerprint(device: torch.device) -> str:
    from kitchen_cuda.runtime import function, gpu

    # A fault may lie in the launches as well as in the kernels.
    code = hashlib.sha256(function.headers_digest().encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        code.update(path.read_bytes())
    model = f"{torch.cuda.get_device_name(device)} ({gpu.architecture(device)})"
    software = f"driver {gpu.driver().version()}, {gpu.compiler().version()}"
    return f"{model}, {software}, code {code.hexdigest()[:16]}"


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
