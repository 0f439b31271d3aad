"""Device functions, and the source text that makes kernels of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

from kitchen.backend import Program

_SOURCES = Path(__file__).parents[1] / "csrc"


class Function:
    """A function in `header` that takes the struct `parameters`, on vector cores or cube cores."""

    def __init__(self, header: str, name: str, parameters: type, *, cube: bool = False) -> None:
        self.header = header
        self.name = name
        self.parameters = parameters
        self.cube = cube
        FUNCTIONS.append(self)

    @property
    def kernel(self) -> str:
        """Its struct travels as plain words, like the tiling data in the vendor's examples."""
        struct, size = (
            f"kitchen::npu::{self.parameters.__name__}",
            Program.layout(self.parameters)[0],
        )
        return (
            f"struct Words_{self.name} {{ uint64_t words[{size // 8}]; }};\n"
            f"__global__ {'__cube__' if self.cube else '__vector__'} void "
            f"kitchen_{self.name}(Words_{self.name} given) {{\n"
            f"  kitchen::npu::{self.name}(__builtin_bit_cast({struct}, given));\n"
            "}\n"
        )

    @property
    def launcher(self) -> str:
        """A function of the host that queues the kernel. Only bisheng can read it."""
        return (
            f'extern "C" void launch_{self.name}(uint32_t blocks, void* stream, void** given) {{\n'
            f"  kitchen_{self.name}<<<blocks, 0, stream>>>("
            f"*static_cast<Words_{self.name}*>(*given));\n"
            "}\n"
        )


#: Every function that has been declared.
FUNCTIONS: list[Function] = []


def functions_in(header: str) -> list[Function]:
    return [function for function in FUNCTIONS if function.header == header]


def kernels_source(header: str) -> str:
    return f'#include "{header}"\n' + "".join(function.kernel for function in functions_in(header))


def header_paths() -> list[Path]:
    return sorted([*_SOURCES.glob("*.h"), *(_SOURCES / "kitchen").glob("*.h")])


@functools.cache
def headers() -> Mapping[str, str]:
    """Return the text of each header, by the name under which it is included."""
    return {p.relative_to(_SOURCES).as_posix(): p.read_text("utf-8") for p in header_paths()}
