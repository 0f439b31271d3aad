"""The kernels that have run only under emulation. The core checks them before their first use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import torch

from kitchen.backend import Kernel, digest_of_files
from kitchen_cpu import _native

_ONLY_EMULATED = ("neon",)


def marked(kernels: Iterable[Kernel], instruction_set: str) -> list[Kernel]:
    """Return the kernels, with `untested` set where it applies."""
    if instruction_set not in _ONLY_EMULATED:
        return list(kernels)
    return [dataclasses.replace(kernel, untested=True) for kernel in kernels]


def fingerprint(instruction_set: str) -> str:
    """Name the processor, the instruction set and the build."""
    build = digest_of_files([Path(_native.__file__), *Path(__file__).parent.glob("*.py")])
    processor = torch.cpu.get_capabilities().get("cpu_name", "unknown processor")
    return f"{processor}, {instruction_set} kernels, build {build}"
