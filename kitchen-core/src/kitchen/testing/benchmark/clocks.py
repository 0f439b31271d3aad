"""Stopwatches for an accelerator, where the host queues a call and the device runs it later."""

import itertools
import time

import torch

from kitchen.testing.benchmark.timing import Run, Stopwatch

# Enough calls to hide the events' own cost, and few enough for the driver's queue of launches.
_MOST_CALLS = 32
# The cycles to wait for each second that the host needs: twice as long, on a clock of 3 GHz.
_CYCLES_PER_SECOND = 6e9
# The host also has to queue the events.
_EVENT_SECONDS = 50e-6
# A host that took longer was compiling, or waiting for the device.
_MOST_HOST_SECONDS = 50e-3
# Events resolve no less, and calls that launch nothing must still take some time.
_RESOLUTION_SECONDS = 0.5e-6


def _queue(run: Run, count: int, device: torch.device) -> float:
    """Return the seconds that the host takes to queue the calls on an idle device."""
    calls = itertools.repeat(None, count)
    torch.accelerator.synchronize(device)
    start = time.perf_counter()
    for _ in calls:
        run()
    return time.perf_counter() - start


def host_clock(device: torch.device) -> Stopwatch:
    """Return a stopwatch for the host's time alone. It makes one more call than it counts."""

    def stopwatch(run: Run, count: int) -> float:
        run()  # The first launch of a kernel loads it.
        return _queue(run, count, device)

    return stopwatch


def event_clock(device: torch.device) -> Stopwatch:
    """Return a stopwatch for the device's time alone. It scales up from a batch of calls.

    Events round a short kernel would time its launch, for which the device waits. So the batch runs
    once to learn the host's time, and again behind a kernel that spins until all of it is queued.
    """
    # torch_npu has this function too, but the 910B lacks its operator, and says so only later.
    spin = getattr(torch.cuda if device.type == "cuda" else None, "_sleep", lambda cycles: None)

    def stopwatch(run: Run, count: int) -> float:
        calls = min(count, _MOST_CALLS)
        host_seconds = min(_queue(run, calls, device), _MOST_HOST_SECONDS)
        stream = torch.accelerator.current_stream(device)
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        spin(int(_CYCLES_PER_SECOND * (host_seconds + _EVENT_SECONDS)))
        start.record(stream)
        for _ in range(calls):
            run()
        end.record(stream)
        end.synchronize()
        return max(start.elapsed_time(end) / 1e3, _RESOLUTION_SECONDS) * count / calls

    return stopwatch
