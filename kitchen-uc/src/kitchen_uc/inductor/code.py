"""Compiled code for one form, as bytes and as a function. Loading it needs no Inductor on a CPU."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import io
import math
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

#: Of the stored bytes. It is part of their key, so other versions are never read.
FORMAT_VERSION = 1

#: Takes a list, which it empties: the tensors that are present, results included, and the numbers.
Function = Callable[[list[Any]], object]


@dataclass(frozen=True, eq=False)
class Code:
    """What Inductor made.

    Attributes:
        condition: A Python expression in the numbers `n`. The code is right where it holds.
        source: A module that defines `call`.
        libraries: The extension module of each C++ kernel, by its name in the source.
        constants: The tensors that the reference makes from literals, likewise.
        returned: The places in the list of those results that `call` returns, and does not write.
    """

    condition: str
    source: str
    libraries: dict[str, bytes]
    constants: dict[str, Tensor]
    returned: list[int]

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        torch.save(
            [self.condition, self.source, self.libraries, self.constants, self.returned], file
        )
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Code:
        return cls(*torch.load(io.BytesIO(data), weights_only=True))

    @functools.cached_property
    def suits(self) -> Callable[[Sequence[int]], bool]:
        return eval(f"lambda n: {self.condition}", {"math": math, "torch": torch})

    @functools.cached_property
    def function(self) -> Function:
        # Triton keeps its tuning beside a kernel's own file, so this module needs none.
        namespace: dict[str, Any] = {"__name__": "kitchen_uc.compiled"}
        exec(compile(self.source, "<kitchen-uc>", "exec"), namespace)
        namespace.update(self.constants)
        namespace.update({name: _kernel(library) for name, library in self.libraries.items()})
        call = namespace["call"]

        def adopting(arguments: list[Any]) -> None:
            targets = [arguments[place] for place in self.returned]
            for target, result in zip(targets, call(arguments), strict=True):
                if (storage := result.untyped_storage()).nbytes() == target.nbytes:
                    target.set_(storage, 0, target.shape, target.stride())
                else:  # A concatenation of one part may be a view of something larger.
                    target.as_strided(result.shape, result.stride()).copy_(result)

        return adopting if self.returned else call


@functools.cache
def _kernel(library: bytes) -> Callable[..., None]:
    """Import an extension module from bytes. It finds PyTorch's C function by this variable."""
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    with tempfile.TemporaryDirectory(prefix="kitchen-uc-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "kernel" + importlib.machinery.EXTENSION_SUFFIXES[-1])
        path.write_bytes(library)
        spec = importlib.util.spec_from_file_location("kitchen_uc.compiled.kernel", path)
        assert spec is not None
        return importlib.util.module_from_spec(spec).kernel
