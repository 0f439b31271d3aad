"""Device functions, and the source text that makes a kernel of each of their variants."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from kitchen.backend import Program, View, digest_of_files

_SOURCES = Path(__file__).parents[1] / "csrc"

TYPE_NAMES = {torch.float32: "float", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
ANY = "Any"
TYPES = (*TYPE_NAMES.values(), ANY)


class Entry(NamedTuple):
    """A kernel: its symbol, the header that it needs, and its definition."""

    name: str
    header: str
    definition: str

    @property
    def source(self) -> str:
        return f'#include "{self.header}"\n{self.definition}'


class Function:
    """A device function template in `header`, and each list of arguments that a launch may ask for.

    `threads` is the most in a block. With `blocks`, the compiler leaves registers for so many on a
    multiprocessor, or for one fewer in a variant for fp32, whose loads take twice the registers.
    `any_blocks` takes its place in the variant for any dtype.
    """

    def __init__(
        self,
        header: str,
        name: str,
        parameters: type,
        variants: Iterable[str | tuple[str, ...]] = ((),),
        *,
        threads: int = 256,
        blocks: int = 1,
        any_blocks: int | None = None,
    ) -> None:
        self.parameters = parameters
        self.threads = threads
        self.entries: dict[tuple[str, ...], Entry] = {}
        for variant in variants:
            arguments = (variant,) if isinstance(variant, str) else variant
            symbol = re.sub(r"\W+", "_", "_".join(("kitchen", name, *arguments)))
            template = f"<{', '.join(arguments)}>" if arguments else ""
            resident = max(1, blocks - (arguments[:1] == ("float",)))
            if any_blocks and arguments[:1] == (ANY,):
                resident = any_blocks
            struct = parameters.__name__
            definition = (
                "namespace kitchen::gpu {\n"
                f"static_assert(sizeof({struct}) == {Program.layout(parameters)[0]});\n"
                f'extern "C" __global__ void KITCHEN_BOUNDS({threads}, {resident})\n'
                f"{symbol}(KITCHEN_BY_VALUE {struct} call) {{ {name}{template}(call); }}\n"
                "}\n"
            )
            self.entries[arguments] = Entry(symbol, header, definition)
        FUNCTIONS.append(self)


#: Every function that has been declared.
FUNCTIONS: list[Function] = []


def typed(views: Sequence[View | None], fits: bool) -> str:
    """Return the template argument for some tensors: their one type if the layout `fits`."""
    dtypes = {view.dtype for view in views if view}
    return TYPE_NAMES[dtypes.pop()] if fits and len(dtypes) == 1 else ANY


def header_paths() -> list[Path]:
    return sorted([*_SOURCES.glob("*.cuh"), *(_SOURCES / "kitchen").glob("*.h")])


@functools.cache
def headers() -> Mapping[str, str]:
    """Return the text of each header, by the name under which it is included."""
    paths = header_paths()
    return {path.relative_to(_SOURCES).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def headers_digest() -> str:
    return digest_of_files(header_paths())
