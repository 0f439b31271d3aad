"""The code of a kernel for one architecture, from the disk if it has been compiled before."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from kitchen.backend import cached
from kitchen_cuda.runtime.function import Entry, headers_digest


class Compiler(Protocol):
    def version(self) -> str: ...

    def options(self, architecture: str) -> tuple[str, ...]: ...

    def build(self, source: str, options: Sequence[str]) -> tuple[bytes, str]: ...


def compiled(compiler: Compiler, architecture: str, entry: Entry) -> bytes:
    options = compiler.options(architecture)
    key = repr((compiler.version(), options, headers_digest(), entry.source))
    return cached("cuda", key, lambda: compiler.build(entry.source, options)[0])
