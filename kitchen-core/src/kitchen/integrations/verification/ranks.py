"""Runs the tensor-parallel cells in processes of their own. This is the side of the caller.

The model and the job go through files in a temporary folder, and the runs come back through it. The
launcher reads a degree from each line of its input, and answers with a line that lists failures.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from kitchen.integrations.verification import subject
from kitchen.integrations.verification.running import Run, could_not_run
from kitchen.integrations.verification.settings import Settings
from kitchen.integrations.verification.tokens import Tokens

_LAUNCHER = "kitchen.integrations.verification.launcher"
_LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME")
_LOG_LINES = 5
_PARTING_SECONDS = 10
NEEDS_CLOUDPICKLE = "To carry classes and hooks of your own script there: pip install cloudpickle"

#: Each rank's run, for the cell that trains and for the one that decodes.
Outcome = tuple[list[Run], list[Run]]


class Job(NamedTuple):
    settings: Settings
    tokens: Tokens
    batch_size: int


class Folder(NamedTuple):
    """Only its owner can write there, so its pickles can be trusted."""

    path: Path

    def save(self, name: str, value: object, pickler: Any = pickle) -> None:
        torch.save(value, self.path / name, pickle_module=pickler)

    def load(self, name: str, mapped: bool = False) -> Any:
        return torch.load(self.path / name, "cpu", weights_only=False, mmap=mapped)


def cell_names(degree: int) -> tuple[str, str]:
    return f"tp={degree}", f"tp={degree} decode"


def runs_file(degree: int, rank: int) -> str:
    return f"runs-{degree}-{rank}"


def has_cloudpickle() -> bool:
    return importlib.util.find_spec("cloudpickle") is not None


def failed(*problems: str) -> Outcome:
    return [Run(problems=list(problems))], [Run(problems=list(problems))]


class Launcher:
    """A process that starts the ranks of each degree. Leaving the block ends it and all of them."""

    def __init__(self, source: nn.Module, dtype: torch.dtype | None, job: Job) -> None:
        self._source, self._dtype, self._job = source, dtype, job
        self._stack = contextlib.ExitStack()
        self._started: tuple[subprocess.Popen[str], Folder] | None = None

    def __enter__(self) -> Launcher:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def run(self, degree: int) -> Outcome:
        try:
            self._check_devices(degree)
            return self._run(degree)
        except Exception as error:  # It makes the cells red, and the next degree starts afresh.
            self._stack.close()
            self._started = None
            return failed(could_not_run(error))

    def _check_devices(self, degree: int) -> None:
        device = self._job.settings.device
        if device.type != "cpu":
            present = torch.get_device_module(device).device_count() - device.index
            if present < degree:
                raise RuntimeError(f"it needs {degree} devices from {device} on, but has {present}")

    def _run(self, degree: int) -> Outcome:
        process, folder = self._started = self._started or self._start()
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):  # On Windows, a closed pipe is no BrokenPipeError.
            print(degree, file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            log = (folder.path / "log").read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
            raise RuntimeError("\n".join([f"the ranks' launcher {ending(process.wait())}", *log]))
        if problems := json.loads(answer):
            return failed(*problems)
        runs = [folder.load(runs_file(degree, rank)) for rank in range(degree)]
        return [trained for trained, _ in runs], [decoded for _, decoded in runs]

    def _start(self) -> tuple[subprocess.Popen[str], Folder]:
        # Windows cannot delete a file that a dying rank still maps.
        temporary = tempfile.TemporaryDirectory(
            prefix="kitchen-verify-", ignore_cleanup_errors=True
        )
        folder = Folder(Path(self._stack.enter_context(temporary)))
        folder.save("job", self._job)
        self._save_model(folder)
        environment = os.environ | dict.fromkeys(_INTERFACES, _LOOPBACK)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        environment["PYTHONIOENCODING"] = "utf-8:backslashreplace"
        environment.setdefault("OMP_WAIT_POLICY", "passive")  # Ranks may outnumber the cores.
        threads, method = str(torch.get_num_threads()), _start_method(self._job.settings.device)
        with (folder.path / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _LAUNCHER, folder.path, threads, method],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                encoding="utf-8",
                env=environment,
                start_new_session=True,
            )
        self._stack.callback(_end, process)
        return process, folder

    def _save_model(self, folder: Folder) -> None:
        """The ranks map this one file. cloudpickle also stores classes that they cannot import."""
        model = subject.on(self._source, torch.device("cpu"), self._dtype)
        pickler = importlib.import_module("cloudpickle") if has_cloudpickle() else pickle
        try:
            folder.save("model", model, pickler)
        except (pickle.PicklingError, AttributeError) as error:
            if pickler is pickle:
                error.add_note(NEEDS_CLOUDPICKLE)
            raise


def _start_method(device: torch.device) -> str:
    """A fork cannot use a device once an import has as much as asked whether it is there."""
    return "fork" if sys.platform == "linux" and device.type == "cpu" else "spawn"


def ending(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def _end(process: subprocess.Popen[str]) -> None:
    if sys.platform == "win32":  # There is no group to kill. At the end of its input, it ends them.
        assert process.stdin
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            process.stdin.close()
            process.wait(_PARTING_SECONDS)
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # The ranks are in its group.
    with contextlib.suppress(OSError), process:
        pass  # This closes the pipes, and waits.
