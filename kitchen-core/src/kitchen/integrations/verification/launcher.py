"""The program that starts tensor-parallel ranks for ranks.py, and outlives none of them.

It imports the libraries once and computes nothing, so each rank can be a fork of it. As a
program of its own, it makes `multiprocessing` import this module and never the user's script.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import multiprocessing
import os
import shutil
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from kitchen.integrations.verification import sharding
from kitchen.integrations.verification.ranks import Folder, ending
from kitchen.integrations.verification.running import could_not_run

_PRELOADED = ("transformers.modeling_utils", "transformers.modeling_layers")
_POLL_SECONDS = 0.2


def main(folder: Folder, threads: int, method: str) -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # What a model prints must not pass for an answer.
    for name in _PRELOADED:
        importlib.import_module(name)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while line := sys.stdin.readline():
            problems = _launch(folder, int(line), threads, method, answers.fileno())
            print(json.dumps(problems), file=answers, flush=True)
    shutil.rmtree(folder.path, ignore_errors=True)  # The caller was killed before it could.


def _launch(folder: Folder, degree: int, threads: int, method: str, answers: int) -> list[str]:
    """Return what went wrong. The first rank that fails ends the others."""
    context: Any = multiprocessing.get_context(method)
    shared = (folder, degree, max(1, threads // degree), answers if method == "fork" else None)
    processes = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(degree)]
    try:
        for process in processes:
            process.start()
        while running := [each.sentinel for each in processes if each.exitcode is None]:
            if any(each.exitcode for each in processes):
                break
            _wait_for_any(running)
        codes = {rank: each.exitcode for rank, each in enumerate(processes) if each.exitcode}
    finally:
        for process in processes:
            if process.pid is not None:
                process.kill()
                process.join()
    return _causes(folder, degree, codes)


def _wait_for_any(sentinels: list[int]) -> None:
    """Raise if the input ends first. No line comes before the answer."""
    if sys.platform == "win32":  # It cannot wait for such a pipe, but a look at a closed one fails.
        import _winapi
        import msvcrt

        while not wait(sentinels, _POLL_SECONDS):
            _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
    elif 0 in wait([0, *sentinels]):
        raise EOFError


def _causes(folder: Folder, degree: int, codes: dict[int, int]) -> list[str]:
    """Leave out the errors that only follow from another rank's end."""
    errors = {rank: _error_file(folder, degree, rank) for rank in range(degree)}
    errors = {rank: file for rank, file in errors.items() if file.exists() and file.stat().st_size}
    if died := [
        f"rank {rank} {ending(code)}" for rank, code in codes.items() if rank not in errors
    ]:
        return died
    if not errors:
        return []
    rank = min(errors, key=lambda rank: errors[rank].stat().st_mtime_ns)
    return [f"in rank {rank}, {errors[rank].read_text('utf-8', 'replace')}"]


def _error_file(folder: Folder, degree: int, rank: int) -> Path:
    return folder.path / f"error-{degree}-{rank}"


def _rank(rank: int, folder: Folder, degree: int, threads: int, answers: int | None) -> None:
    if answers is not None:  # Or the caller would not notice if the launcher died.
        os.close(answers)
    try:
        sharding.run(folder, rank, degree, threads)
    except Exception as error:  # The caller shows it in a red cell.
        _error_file(folder, degree, rank).write_text(could_not_run(error), "utf-8", "replace")
        os._exit(1)  # Closing the group would wait for the other ranks.


if __name__ == "__main__":
    main(Folder(Path(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
