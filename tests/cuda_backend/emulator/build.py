"""Compiles the kernels' unchanged sources for the host, into a library for each header."""

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import kitchen_cuda.kernels  # noqa: F401 (it declares the functions)
from kitchen.backend import Program
from kitchen_cuda.runtime import function

HERE = Path(__file__).parent
#: Libraries are named by all that enters them, and kept here between runs.
FOLDER = Path(__file__).parents[3] / "build" / "emulator"

# A GPU does not tell types apart in memory either. Fibers switch stacks behind the compiler's back.
_FLAGS = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
_FLAGS += ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized"]
_FLAGS += ["-O2", "-U_FORTIFY_SOURCE", "-fno-gnu-unique"]
if " fma " in Path("/proc/cpuinfo").read_text():
    _FLAGS += ["-mfma", "-fcf-protection=none"]
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    _FLAGS += ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# A library's only variables are its `__shared__` ones. What one block left there must not help the
# next. The stores are volatile so that they become no memset, which ASan would check.
_SPOIL = """
extern "C" [[gnu::visibility("hidden")]] char __bss_start[], _end[];
extern "C" [[gnu::no_sanitize_address]] void spoil_shared_memory() {
  for (auto at = (uintptr_t(__bss_start) + 7) / 8 * 8; at + 8 <= uintptr_t(_end); at += 8) {
    *reinterpret_cast<volatile int64_t*>(at) = -1;
  }
}
"""


def _library(source, headers):
    files = {**headers, "cuda_names.h": (HERE / "cuda_names.h").read_text(), "main.cpp": source}
    target = FOLDER / f"{hashlib.sha256(repr((files, _FLAGS)).encode()).hexdigest()[:24]}.so"
    if not target.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            for name, text in files.items():
                Path(scratch, name).parent.mkdir(exist_ok=True)
                Path(scratch, name).write_text(text)
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            command = ["c++", *_FLAGS, "-I.", "main.cpp", "-o", "main.so"]
            subprocess.run(command, cwd=scratch, env=environment, check=True)
            Path(scratch, "main.so").rename(target)
    return target


@functools.cache
def scheduler():
    """It keeps the GIL, since it can run only one grid at a time."""
    path = _library((HERE / "scheduler.cpp").read_text(), {})
    launch = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL).emulated_launch
    launch.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_uint] * 3, ctypes.c_bool]
    launch.restype = ctypes.c_char_p
    return launch


def _with_wrappers(header):
    """Return the kernels of a header. The build fails if a field is not where the host puts it."""
    lines = ['#pragma GCC diagnostic ignored "-Winvalid-offsetof"']
    lines += ['#include "cuda_names.h"', f'#include "{header}"', "using namespace kitchen::gpu;"]
    lines += [_SPOIL]
    for declared in function.FUNCTIONS:
        struct = declared.parameters.__name__
        for entry in declared.entries.values():
            if entry.header == header:
                call = f"{entry.name}(*static_cast<const {struct}*>(given))"
                lines += [
                    entry.definition,
                    f'extern "C" void run_{entry.name}(const void* given) {{ {call}; }}',
                    *(
                        f"static_assert(offsetof({struct}, {path}) == {offset});"
                        for path, offset in Program.layout(declared.parameters)[1].items()
                    ),
                ]
    return "\n".join(lines)


def _included(header, headers):
    """Return a header and those that it needs, so that an edit rebuilds no more than it must."""
    found = {header: headers[header]}
    for name in headers:
        if f'#include "{name}"' in headers[header]:
            found |= _included(name, headers)
    return found


def path_of(header, headers):
    return _library(_with_wrappers(header), _included(header, headers))


def kernels(header, headers):
    scheduler()
    return ctypes.CDLL(path_of(header, headers))


def everything():
    """Build ahead, on all cores."""
    needed = {entry.header for f in function.FUNCTIONS for entry in f.entries.values()}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda header: path_of(header, function.headers()), sorted(needed)))
