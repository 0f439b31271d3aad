"""Times several calls in turns, so that whatever disturbs the machine disturbs them all."""

import itertools
import math
import random
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

Run = Callable[[], object]

#: Takes a call and a count, and returns the seconds for that many calls.
Stopwatch = Callable[[Run, int], float]

_Key = TypeVar("_Key", bound=Hashable)

# Long enough to hide the clock, and short enough that most samples escape a context switch.
SAMPLE_SECONDS = 2e-3
# A call that takes longer than this has forgotten its predecessor long before it ends.
LEAD_IN_SECONDS = 50e-3


def wall_clock(device: torch.device) -> Stopwatch:
    """Return a stopwatch that waits for the device's work."""
    synchronize = torch.get_device_module(device).synchronize

    def stopwatch(run: Run, count: int) -> float:
        calls = itertools.repeat(None, count)
        synchronize(device)
        start = time.perf_counter()
        for _ in calls:
            run()
        synchronize(device)
        return time.perf_counter() - start

    return stopwatch


class Recorder:
    """A long call that times itself whenever it runs, so that no run of it is wasted."""

    def __init__(self, run: Run, stopwatch: Stopwatch) -> None:
        self._run, self._stopwatch = run, stopwatch
        self.samples: list[float] = []

    def __call__(self) -> object:
        results = []
        self.samples.append(self._stopwatch(lambda: results.append(self._run()), 1))
        return results[0]


def _estimate(run: Run, stopwatch: Stopwatch) -> float:
    """Warm a call up, and return roughly the seconds that it takes."""
    count = 1
    while (elapsed := stopwatch(run, count)) < SAMPLE_SECONDS:
        count *= 4
    if elapsed < LEAD_IN_SECONDS:  # One stall must not pass for the cost of a short call.
        elapsed = min(elapsed, stopwatch(run, count), stopwatch(run, count))
    return elapsed / count


def interleave(
    runs: Mapping[_Key, Run],
    stopwatch: Stopwatch,
    *,
    rounds: int,
    seconds: float,
    patience: float = math.inf,
) -> dict[_Key, list[float]]:
    """Return samples of the seconds for one call of each run: at least `rounds` of them.

    A run stops short rather than take more than `patience` seconds in all. So the first call of a
    very slow one is its only sample.
    """
    estimates = {key: _estimate(run, stopwatch) for key, run in runs.items()}
    samples: dict[_Key, list[float]] = {key: [] for key in runs}
    for key, estimate in estimates.items():
        if 2 * estimate > patience:
            samples[key].append(estimate)
    order, shuffler = [key for key in runs if not samples[key]], random.Random(0)
    done, spent = 0, 0.0
    while order and (done < rounds or spent < seconds):
        shuffler.shuffle(order)
        for key in order:
            # Each is timed with the caches and the allocator as it leaves them itself.
            if estimates[key] < LEAD_IN_SECONDS:
                spent += stopwatch(runs[key], 1)
            count = math.ceil(SAMPLE_SECONDS / estimates[key])
            elapsed = stopwatch(runs[key], count)
            samples[key].append(elapsed / count)
            spent += elapsed
        done += 1
        order = [key for key in order if (done + 2) * min(samples[key]) <= patience]
    return samples
