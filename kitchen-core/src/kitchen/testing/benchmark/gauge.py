"""Measures the most memory that a call holds at once.

PyTorch's allocator does not see what a native CPU kernel takes from `malloc`. The peak of the
process's resident memory sees everything.
"""

import contextlib
import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from kitchen.testing.benchmark.peers import UnavailableError
from kitchen.testing.benchmark.timing import Run

# The system counts resident pages in batches, and Python allocates a little too.
RESOLUTION = 1 << 20
_PROBE_BYTES = 8 << 20
_RESET_PEAK = "5"
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


def _resident() -> tuple[int, int]:
    """Return the peak of resident bytes, and how many of those now resident are mapped files."""
    fields = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text("latin-1")))
    return int(fields["VmHWM"]) << 10, int(fields["RssFile"]) << 10


@contextlib.contextmanager
def small_pages(device: torch.device) -> Iterator[None]:
    """On the CPU, turn huge pages off. One would count megabytes that nobody touched."""

    def control(option: int, value: int) -> int:
        if sys.platform != "linux" or device.type != "cpu":
            return -1
        return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    changed = control(_PR_GET_THP_DISABLE, 0) == 0 and control(_PR_SET_THP_DISABLE, 1) == 0
    try:
        yield
    finally:
        if changed:
            control(_PR_SET_THP_DISABLE, 0)


def _resident_peak(run: Run) -> tuple[int, object]:
    if sys.platform != "linux":
        raise UnavailableError("the peak of resident memory can be reset only on Linux")
    gc.collect()
    try:
        # Freed memory that stayed resident would be used again unseen.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK, "ascii")
        before, code_before = _resident()
    except (AttributeError, KeyError, OSError) as error:
        raise UnavailableError(f"the peak of resident memory cannot be reset: {error}") from error
    returned = run()
    after, code_after = _resident()
    return after - before - (code_after - code_before), returned


def peak(run: Run, device: torch.device) -> tuple[int, object]:
    """Return the most bytes that a call held at once, and its results."""
    if device.type == "cpu":
        return _resident_peak(run)
    module = torch.get_device_module(device)  # torch.accelerator has these only from 2.9 on.
    if not hasattr(module, "reset_peak_memory_stats"):
        raise UnavailableError(f"torch keeps no peak of memory for {device.type}")
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    returned = run()
    return module.max_memory_allocated(device) - before, returned


def check_gauge(device: torch.device) -> None:
    """An allocator that keeps freed memory would make every kernel look frugal."""

    def temporary() -> None:
        torch.ones(_PROBE_BYTES, dtype=torch.uint8, device=device)

    temporary()
    if peak(temporary, device)[0] < _PROBE_BYTES - RESOLUTION:
        raise UnavailableError("this allocator hides temporary memory from the measurement")


def peak_if_possible(run: Run, device: torch.device) -> tuple[int | None, object]:
    """Like `peak`, but where the gauge does not work the call still runs, and has no figure."""
    try:
        check_gauge(device)
    except UnavailableError:
        return None, run()
    return peak(run, device)
