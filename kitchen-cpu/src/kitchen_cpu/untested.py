"""The kernels that have run only under emulation. The core checks them before their first use."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from kitchen.backend import Kernel, cpu_capabilities, digest_of_files
from kitchen_cpu import _native, dot_units


def _only_emulated(family: str, instruction_set: str) -> bool:
    if family == "int8_product" and "AMX" in dot_units.present(instruction_set):
        return True
    return instruction_set == "neon"


def marked(kernels: Iterable[Kernel], instruction_set: str) -> list[Kernel]:
    """Return the kernels, with `untested` set where it applies."""
    return [
        dataclasses.replace(kernel, untested=True)
        if _only_emulated(kernel.op.family, instruction_set)
        else kernel
        for kernel in kernels
    ]


def fingerprint(instruction_set: str) -> str:
    """Name the processor, the instruction set and the build."""
    build = digest_of_files([Path(_native.__file__), *Path(__file__).parent.glob("*.py")])
    processor = cpu_capabilities().get("cpu_name", "unknown processor")
    return f"{processor}, {instruction_set} kernels, build {build}"
