"""Compiles unchanged Ascend C sources against the CPU model, and runs them block by block."""

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
#: Libraries are named by all that enters them, and kept here between runs.
FOLDER = Path(__file__).parents[3] / "build" / "ascend_model"

# A core does not tell types apart in memory either. A fault leaves the kernel by longjmp.
_FLAGS = ["-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions"]
_FLAGS += ["-Wall", "-Wextra", "-Werror", "-Werror=narrowing", "-Wno-unknown-pragmas"]
_FLAGS += ["-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-fno-semantic-interposition", "-Iinclude"]
_SANITIZERS = []
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    _SANITIZERS = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# The time goes into the model, not into the kernels that call it. None of these changes a result.
_KERNEL_FLAGS = [*_FLAGS, "-O1", *_SANITIZERS]
_MODEL_FLAGS = [*_FLAGS, "-O2", "-fvect-cost-model=dynamic", "-fno-math-errno"]
_MODEL_FLAGS += ["-fno-trapping-math"]
if {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
    _MODEL_FLAGS += ["-mavx2", "-mfma"]
#: Only these touch global memory. The rest check their own bounds, and sanitizers would keep their
#: loops from being vectorised.
_SANITIZED = {"src/copies.cpp", "src/cube_copies.cpp", "src/global_memory.cpp", "src/core.cpp"}

_loading = threading.Lock()


class Fault(RuntimeError):
    """A kernel broke a rule of the hardware, or called `Trap`."""


class Counts(NamedTuple):
    """What a launch did, summed over its blocks."""

    #: Of global memory.
    bytes_read: int
    bytes_written: int
    #: All that runs on the vector pipe, which includes `DataCopy` within the unified buffer.
    vector_instructions: int
    vector_repeats: int
    #: To and from global memory, and from L1 to L0.
    copies: int
    scalar_accesses: int
    cube_instructions: int


def _texts(folder):
    paths = sorted(path for path in (HERE / folder).rglob("*") if path.is_file())
    return {str(path.relative_to(HERE)): path.read_text() for path in paths}


def _compiler(arguments, folder):
    environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
    done = subprocess.run(
        ["c++", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"the build for the CPU model failed:\n{done.stderr}")


def _built(files, units):
    """Return the library made of `units`, which gives the flags for each source among `files`."""
    target = FOLDER / f"{hashlib.sha256(repr((files, units)).encode()).hexdigest()[:24]}.so"
    if not target.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            for name, text in files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_text(text)
            commands = [[*flags, "-c", name, "-o", f"{name}.o"] for name, flags in units.items()]
            with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(_compiler, commands, [scratch] * len(commands)))
            objects = [f"{name}.o" for name in units]
            _compiler(
                ["-shared", "-Wl,-Bsymbolic", *_SANITIZERS, *objects, "-o", "all.so"], scratch
            )
            Path(scratch, "all.so").rename(target)
    return target


def model_path():
    files = _texts("include") | _texts("src")
    units = {
        name: _MODEL_FLAGS + (_SANITIZERS if name in _SANITIZED else [])
        for name in files
        if name.endswith(".cpp")
    }
    return _built(files, units)


@functools.cache
def _load_model():
    """It keeps the GIL, since it can run only one launch at a time."""
    launch = ctypes.PyDLL(model_path(), ctypes.RTLD_GLOBAL).ascend_model_launch
    pointer = ctypes.c_void_p
    launch.argtypes = [pointer, pointer, ctypes.c_int64, *[ctypes.c_bool] * 3, pointer]
    launch.restype = ctypes.c_char_p
    return launch


def _model():
    with _loading:
        return _load_model()


def library(source: str, headers: Mapping[str, str]) -> ctypes.CDLL:
    """Compile a source that includes "kernel_operator.h" and `headers`. Threads may share this."""
    files = _texts("include") | {f"kernel/{name}": headers[name] for name in sorted(headers)}
    path = _built(files | {"main.cpp": source}, {"main.cpp": [*_KERNEL_FLAGS, "-Ikernel"]})
    _model()
    return ctypes.CDLL(path)


def run(function, parameters: int, blocks: int, *, cube=False, reverse=False, fused=True) -> Counts:
    """Call an `extern "C" void f(const void*)` with the address `parameters`, once for each block.

    The blocks run on cube cores if `cube`, and from the last if `reverse`. `fused` says whether
    a multiply-add rounds once or twice, which the vendor does not document.
    """
    counts = (ctypes.c_int64 * len(Counts._fields))()
    message = _model()(function, parameters, blocks, cube, reverse, fused, counts)
    if message is not None:
        raise Fault(message.decode())
    return Counts(*counts)
