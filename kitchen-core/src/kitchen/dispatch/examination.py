"""Runs the first-use check in child processes, which a kernel may crash or hang.

The child reads a `Request` from stdin. Among whatever else it prints, it says which case of which
kernel it is on, and gives each kernel's `Standing`.
"""

from __future__ import annotations

import collections
import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import IO, Literal, NamedTuple

from kitchen.dispatch import registry

# The conformance kit is a layer above this one, so only the child imports it.
_CHILD = "kitchen.testing.examiner"
_MARK = "kitchen first use: "

#: One case may take this long. It may have to compile its kernels, on a busy machine.
CASE_SECONDS = 180.0
# Importing torch from a cold network disk can take minutes.
_SILENT_SECONDS = 600.0
_LINES_KEPT = 200
_LINES_SHOWN = 12
# faulthandler begins with one of these, and prints the innermost frame first.
_STACK_DUMP = re.compile(r"Fatal Python error|Windows fatal exception|Timeout \(\d+:")
# Any other signal comes from a user, a scheduler or a machine that is out of memory.
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP")
# Windows has only exit codes. These tell of a fault.
_WINDOWS_FAULTS = {
    3: "abort()",
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "abort()",
}
_WINDOWS_OUTSIDE = {0xC0000017: "a lack of memory", 0xC000013A: "Ctrl-C"}
# Task Manager and taskkill, psutil, and Stop-Process. Python exits with 1 too, but says why.
_WINDOWS_KILLED = (1, 15, 0xFFFFFFFF)
_MODES = ("KITCHEN_BACKENDS", "KITCHEN_DETERMINISTIC", "PYTHONWARNINGS", "PYTHONINSPECT")
# Container images set these. The reference would miss its bounds, and a right kernel be blamed.
_TF32 = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE", "HIPBLASLT_ALLOW_TF32")

Status = Literal["untested", "passed", "withdrawn", "unreached", "unchecked"]


class Standing(NamedTuple):
    """What is known of an untested kernel on one device.

    `unreached` means that it accepts no sample, and `unchecked` that the check could not run.
    """

    status: Status
    detail: str = ""


class Request(NamedTuple):
    """What a child is to check. A kernel is written `NAME/OP`.

    Attributes:
        module: Holds the plugin, if no entry point does.
        identity: The parent's `Ledger.identity`. With another, the child would judge other code.
        passed: Untested kernels that may serve the other calls of a sample.
    """

    backend: str
    module: str | None
    device: str
    identity: str
    kernels: list[str]
    passed: list[str]
    case_seconds: float


def tell(kernel: str, status: Status | Literal["running"], detail: str) -> None:
    """Send a message from the child."""
    os.write(1, f"\n{_MARK}{json.dumps([kernel, status, detail[:1500]])}\n".encode())


def examine(request: Request) -> Iterator[tuple[str, Standing]]:
    """Yield the standing of each kernel. When one ends a child, another child goes on."""
    pending, passed = list(request.kernels), list(request.passed)
    while pending:
        for kernel, standing in _one_child(request._replace(kernels=pending[:], passed=passed[:])):
            pending.remove(kernel)
            passed += [kernel] * (standing.status == "passed")
            yield kernel, standing


def _one_child(request: Request) -> Iterator[tuple[str, Standing]]:
    """Yield the standing of at least one kernel."""
    pending = list(request.kernels)
    running: tuple[str, str] | None = None
    output: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
    try:
        child = _start()
    except OSError as error:
        cause = f"no child process could be started: {error}"
        yield from ((kernel, Standing("unchecked", cause)) for kernel in pending)
        return
    try:
        for line in _converse(child, request):
            if not line.startswith(_MARK):
                output.extend(filter(str.strip, [line.rstrip()[-300:]]))
                continue
            kernel, status, detail = json.loads(line.removeprefix(_MARK))
            output.clear()
            running = (kernel, detail) if status == "running" else None
            if running is None:
                pending.remove(kernel)
                yield kernel, Standing(status, detail)
                if not pending:
                    return
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(10)
        code = child.poll()
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A driver may not let it go.
            child.wait(10)

    ending, blameless = _ending(code, list(output), request)
    if running is not None and not blameless:
        yield running[0], Standing("withdrawn", f"{running[1]}: the process {ending}")
    elif blameless or pending == request.kernels:
        cause = f"the child process {ending}"
        yield from ((kernel, Standing("unchecked", cause)) for kernel in pending)


def _start() -> subprocess.Popen[bytes]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to run")
    environment = {name: value for name, value in os.environ.items() if name not in _MODES + _TF32}
    disabled = [name for name in registry.names_in("KITCHEN_DISABLE") if name != "reference"]
    environment["KITCHEN_DISABLE"] = ",".join(disabled)
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    environment["PYTHONIOENCODING"] = "utf-8:backslashreplace"
    return subprocess.Popen(
        [sys.executable, "-P", "-X", "faulthandler", "-m", _CHILD],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # The parent may have no console.
    )


def _converse(child: subprocess.Popen[bytes], request: Request) -> Iterator[str]:
    """Send the request, and yield the child's lines until it ends or falls silent."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def relay(stdin: IO[bytes], stdout: IO[bytes]) -> None:
        with contextlib.suppress(OSError), stdin:
            stdin.write(json.dumps(request).encode())
        with stdout:
            for line in stdout:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=relay, args=(child.stdin, child.stdout), daemon=True).start()
    with contextlib.suppress(queue.Empty):
        while line := lines.get(timeout=_SILENT_SECONDS):
            yield line.decode(errors="replace")


def _ending(code: int | None, output: list[str], request: Request) -> tuple[str, bool]:
    """Say how a child ended, and whether the cause lay outside it."""
    dumps = [i for i, line in enumerate(output) if _STACK_DUMP.search(line)]
    start = max(dumps[-1] - 2, 0) if dumps else -_LINES_SHOWN
    shown = "".join(f"\n    {line}" for line in output[start:][:_LINES_SHOWN])
    if code is None:
        return f"was silent for {_SILENT_SECONDS:g} s{shown}", False
    if dumps and "Timeout" in output[dumps[-1]]:
        return f"hung for {request.case_seconds:g} s{shown}", False
    if sys.platform == "win32":
        if cause := _WINDOWS_FAULTS.get(code) or _WINDOWS_OUTSIDE.get(code):
            return f"was ended by {cause}{shown}", code in _WINDOWS_OUTSIDE
        if code in _WINDOWS_KILLED and not any("Traceback" in line for line in output):
            return f"was ended with the code {code}{shown}", True
    if code >= 0:
        return f"exited with the code {code}{shown}", False
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    return f"was ended by {name}{shown}", name not in _FAULTS
