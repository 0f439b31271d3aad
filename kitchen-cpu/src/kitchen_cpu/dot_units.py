"""The instructions that multiply int8, where a CPU has more than its instruction set promises."""

from __future__ import annotations

from kitchen_cpu import _native

#: For each instruction set, its lanes and its units in the order of `DotUnit`, after the first.
_UNITS = {
    "avx512": (16, ("AVX-512 VNNI", "AMX")),
    "avx2": (8, ("AVX-VNNI",)),
    "neon": (4, ("the dot product extension",)),
}


def present(instruction_set: str) -> tuple[str, ...]:
    """Name those that this CPU has. The kernels use the last."""
    lanes, names = _UNITS.get(instruction_set, (0, ()))
    return names[: _native.dot_unit(lanes)]
