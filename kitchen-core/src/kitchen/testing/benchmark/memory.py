"""The rows that measure how much memory a call takes beyond its outputs.

PyTorch's allocator does not see what a native CPU kernel takes from `malloc`. The peak of the
process's resident memory sees everything.
"""

import contextlib
import ctypes
import gc
import re
import sys
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import torch

from kitchen.testing.benchmark import targets
from kitchen.testing.benchmark.case import Case
from kitchen.testing.benchmark.peers import EAGER, Peer, UnavailableError
from kitchen.testing.benchmark.results import Figure, Result
from kitchen.testing.benchmark.settings import Settings
from kitchen.testing.benchmark.tensors import Tensors
from kitchen.testing.benchmark.timing import Run
from kitchen.testing.benchmark.workload import TINY_SHAPE, Workload

SCRATCH_PER_THREAD = 256 << 10
# The system counts resident pages in batches, and Python allocates a little too.
RESOLUTION = 1 << 20
_PROBE_BYTES = 8 << 20
_RESET_PEAK = "5"
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


def _resident() -> tuple[int, int]:
    """Return the peak of resident bytes, and how many of those now resident are mapped files."""
    fields = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return int(fields["VmHWM"]) << 10, int(fields["RssFile"]) << 10


@contextlib.contextmanager
def _small_pages() -> Iterator[None]:
    """Turn huge pages off for the process. One would count megabytes that nobody touched."""

    def control(option: int, value: int) -> int:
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
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
        before, code_before = _resident()
    except (AttributeError, KeyError, OSError) as error:
        raise UnavailableError(f"the peak of resident memory cannot be reset: {error}") from error
    with _small_pages():
        returned = run()
    after, code_after = _resident()
    return after - before - (code_after - code_before), returned


def peak(run: Run, device: torch.device) -> tuple[int, object]:
    """Return the most bytes that a call held at once, and its results."""
    if device.type == "cpu":
        return _resident_peak(run)
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    returned = run()
    return torch.accelerator.max_memory_allocated(device) - before, returned


def _check_gauge(device: torch.device) -> None:
    """An allocator that keeps freed memory would make every kernel look frugal."""

    def temporary() -> None:
        torch.ones(_PROBE_BYTES, dtype=torch.uint8, device=device)

    temporary()
    if peak(temporary, device)[0] < _PROBE_BYTES - RESOLUTION:
        raise UnavailableError("this allocator hides temporary memory from the measurement")


def _beyond_outputs(case: Case, run: Run) -> int:
    held, returned = peak(run, case.make.device)
    return max(0, held - sum(case.fresh_sizes(returned)))


@dataclass(frozen=True)
class MemoryWorkload(Workload):
    """One call whose peak memory is measured. Its tensors should have tens of megabytes."""

    _: KW_ONLY
    target: targets.Target = targets.MEMORY
    peers: tuple[Peer, ...] = (EAGER,)

    @property
    def name(self) -> str:
        return f"{super().name} memory"

    def measure(self, dtype: torch.dtype, settings: Settings, result: Result) -> None:
        result.unit = "bytes"
        _check_gauge(settings.device)
        make = Tensors(dtype, settings.device)
        # A small call loads the backend. The first large one is measured, since a kernel may keep
        # its scratch for the next.
        self.case(make, TINY_SHAPE[-len(self.shape) :]).run()
        case = self.case(make, self.shape)
        result.kitchen = Figure.of([_beyond_outputs(case, case.run)])
        case.survey()
        result.kernels = case.kernels
        for peer in self.peers:
            if peer.name not in settings.without:
                entries = peer.entries(case).items()
                figures = [Figure.of([_beyond_outputs(case, s())], name) for name, s in entries]
                if figures:
                    result.peers[peer.name] = min(figures, key=lambda figure: figure.value)
        allowed = RESOLUTION + SCRATCH_PER_THREAD * torch.get_num_threads()
        result.peers["allowed"] = Figure.of([allowed])
