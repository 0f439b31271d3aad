"""Runs Python in a process in which the emulators build their kernels with ASan and UBSan."""

import os
import subprocess
import sys
from pathlib import Path


def run(*arguments):
    def library(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    environment = os.environ | {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python and PyTorch keep memory until the end, and fibers have no fake stacks.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
