"""The entry point. It imports neither Inductor nor Triton."""

from __future__ import annotations

from pathlib import Path

import torch

from kitchen.backend import Backend, Kernel, digest_of_files, hookimpl
from kitchen_uc import toolchains

KITCHEN_API = 1

_TILED = ("cuda", "npu")


def _reasons() -> dict[str, str | None]:
    """For each type of device that is here, say what it lacks."""
    present = filter(toolchains.is_present, toolchains.DEVICES)
    return {device_type: toolchains.missing(device_type) for device_type in present}


def _probe() -> str | None:
    # A CPU that can compile settles it, so that its first call need not wake a GPU's driver.
    if toolchains.missing("cpu") is None or None in _reasons().values():
        return None
    return "; ".join(filter(None, _reasons().values()))


def _describe() -> str:
    inductor = toolchains.missing("cpu") or f"C++ by {toolchains.cpp_compiler()}"
    devices = ", ".join(toolchains.triton_devices())
    return f"{inductor}; {f'Triton for {devices}' if devices else 'no Triton'}"


def _fingerprint(device: torch.device) -> str:
    code = digest_of_files(Path(__file__).parent.rglob("*.py"))
    return f"{toolchains.target(device)}, code {code}"


def _kernels() -> list[Kernel]:
    from kitchen_uc.inductor import kernels as inductor

    reached = toolchains.triton_devices()
    kernels = inductor.table(("cpu", *reached))
    if tiled := tuple(device_type for device_type in reached if device_type in _TILED):
        from kitchen_uc.tiles import kernels as tiles

        kernels += tiles.table(tiled)
    return kernels


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "uc",
        devices=toolchains.DEVICES,
        priority=10,
        probe=_probe,
        kernels=_kernels,
        describe=_describe,
        fingerprint=_fingerprint,
    )
