"""The kernels that have run only under emulation. The core checks them before their first use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import torch

from kitchen.backend import Kernel, digest_of_files
from kitchen_cpu import _native

#: For each instruction set that has such kernels, the families that have run on hardware.
_RUN_ON_HARDWARE = {"avx512": ("rope", "positions", "norm", "activation"), "neon": ()}


def marked(kernels: Iterable[Kernel], instruction_set: str) -> list[Kernel]:
    """Return the kernels, with `untested` set where it applies."""
    families = _RUN_ON_HARDWARE.get(instruction_set)
    if families is None:
        return list(kernels)
    return [dataclasses.replace(k, untested=k.op.family not in families) for k in kernels]


def fingerprint(instruction_set: str) -> str:
    """Name the processor, the instruction set and the build."""
    build = digest_of_files([Path(_native.__file__), *Path(__file__).parent.glob("*.py")])
    processor = torch.cpu.get_capabilities().get("cpu_name", "unknown processor")
    return f"{processor}, {instruction_set} kernels, build {build}"
