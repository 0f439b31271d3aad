"""CANN's compiler. It makes a library of each header's kernels, which does not link to torch."""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from kitchen.backend import cached
from kitchen_ascend.runtime import function

_FLAGS = (
    *("-x", "asc", "-std=c++17", "-O2", "-fPIC", "-shared"),
    "--npu-arch=dav-2201",  # The architecture of the 910B and the 910C.
    "--cce-aicore-input-parameter-size=4096",  # Attention's parameters have over 2 KiB.
    *("-mllvm", "-cce-aicore-jump-expand=true"),  # A plain jump reaches only 2^15 instructions.
)
MISSING = (
    "bisheng is not on PATH; install the toolkit of CANN 8.5 or later and source its set_env.sh"
)


@functools.cache
def path() -> str | None:
    return shutil.which("bisheng")


def _run(*arguments: str, folder: str | None = None) -> str:
    program = path()
    if program is None:
        raise RuntimeError(MISSING)
    done = subprocess.run(
        [program, *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise RuntimeError(f"bisheng failed with the code {done.returncode}:\n{done.stdout[:4000]}")
    return done.stdout


@functools.cache
def version() -> str:
    """The folder is part of it, since the headers of a toolkit change more than its compiler."""
    return f"{_run('--version').strip().splitlines()[0]} in {Path(path() or '').resolve().parent}"


def _compile(files: dict[str, str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text, "utf-8")
        _run(*_FLAGS, "-I.", "kernels.asc", "-o", "kernels.so", folder=folder)
        return Path(folder, "kernels.so").read_bytes()


@functools.cache
def library(header: str) -> ctypes.CDLL:
    """Load the launchers of a header's kernels, and compile them if no process has before."""
    launchers = "".join(declared.launcher for declared in function.functions_in(header))
    files = {**function.headers(), "kernels.asc": function.kernels_source(header) + launchers}
    code = cached("ascend", repr((version(), _FLAGS, files)), lambda: _compile(files))
    # A file in memory needs no folder that allows execution. It stays open, so that no later
    # library gets its name, which the loader would take for this one.
    descriptor = os.memfd_create(header)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
