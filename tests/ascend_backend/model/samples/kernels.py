"""Makes kernels for the model's own tests out of the few lines that matter, and launches them."""

import ctypes
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ascend_backend.model import build

HEADERS = {path.name: path.read_text() for path in Path(__file__).parent.glob("*.h")}
#: Of each of x, y and z.
BYTES = 8192

_UNUSED = "[[maybe_unused]]"
_ALWAYS = f"""
const Arguments& given = *static_cast<const Arguments*>(address);
{_UNUSED} const bool bug = given.bug;
{_UNUSED} GlobalTensor<float> in = InGlobal<float>(given.x);
{_UNUSED} GlobalTensor<float> out = InGlobal<float>(given.z);
"""
#: What a kernel has in scope, besides `given`, `bug`, `in` and `out`.
_SETTINGS = {
    "vector": f"""VectorBench bench(given);
        {_UNUSED} auto& [pipe, inputs, outputs, result, x, y, z] = bench;""",
    "cube": f"CubeBench bench; {_UNUSED} auto& [pipe, staged, a, b, c] = bench;",
    "empty vector": "TPipe pipe;",
    "empty cube": "TPipe pipe;",
    "whole cube": "",
}


class Kernel(NamedTuple):
    body: str
    setting: str = "vector"
    blocks: int = 1


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in "xyz"),
        *((name, ctypes.c_int64) for name in ("bug", "m", "n", "k")),
    )


def source(kernels):
    lines = ['#include "product.h"']
    for index, kernel in enumerate(kernels):
        lines += [f'extern "C" __global__ __aicore__ void kernel_{index}(const void* address) {{']
        lines += [_ALWAYS, _SETTINGS[kernel.setting], kernel.body, "}"]
    return "\n".join(lines)


class Library:
    def __init__(self, kernels):
        self.kernels = list(dict.fromkeys(kernels))
        self.compiled = build.library(source(self.kernels), HEADERS)

    def run(self, kernel, x=None, y=None, *, bug=False, sizes=(), **options):
        """Return the bytes of z, and the counts."""
        x, y = (np.zeros(BYTES, np.uint8) if a is None else a for a in (x, y))
        z = np.zeros(8 * BYTES, np.uint8)
        arguments = Arguments(x.ctypes.data, y.ctypes.data, z.ctypes.data, bug, *sizes)
        function = getattr(self.compiled, f"kernel_{self.kernels.index(kernel)}")
        options.setdefault("cube", "cube" in kernel.setting)
        return z, build.run(function, ctypes.addressof(arguments), kernel.blocks, **options)
