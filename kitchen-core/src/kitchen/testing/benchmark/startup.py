"""The row that times `import kitchen`."""

import os
import subprocess
import sys
from dataclasses import dataclass

import torch

from kitchen.testing.benchmark import targets
from kitchen.testing.benchmark.peers import Peer
from kitchen.testing.benchmark.results import Figure, Result
from kitchen.testing.benchmark.settings import Settings

_PROGRAM = """
import time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import kitchen
print(middle - start, time.perf_counter() - middle)
"""
_MOST_PROCESSES = 5


def _import_once() -> tuple[float, float]:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    # -P keeps a directory named `kitchen` in the working directory from being imported.
    command = [sys.executable, "-P", "-c", _PROGRAM]
    done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    torch_seconds, kitchen_seconds = done.stdout.split()[-2:]
    return float(torch_seconds), float(kitchen_seconds)


@dataclass(frozen=True)
class ImportTime:
    """Imports torch and then Kitchen, in fresh processes."""

    name: str = "import kitchen"
    target: targets.Target = targets.IMPORT
    peers: tuple[Peer, ...] = ()
    headline: bool = False
    has_dtype: bool = False

    def describe(self, dtype: torch.dtype) -> str:
        return "fresh processes with warm bytecode"

    def measure(self, dtype: torch.dtype, settings: Settings, result: Result) -> None:
        _import_once()  # It writes the bytecode and fills the file cache.
        samples = [_import_once() for _ in range(min(settings.rounds, _MOST_PROCESSES))]
        result.peers["torch"] = Figure.of([sample[0] for sample in samples])
        result.kitchen = Figure.of([sample[1] for sample in samples])
