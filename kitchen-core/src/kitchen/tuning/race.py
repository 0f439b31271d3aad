"""Times a call's kernels in turns. The default stays unless another beats it clearly, twice."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kitchen.dispatch import plan
from kitchen.dispatch.inputs import first_line
from kitchen.dispatch.kernel import DeclinedError
from kitchen.testing.benchmark.timing import Recorder, Run, interleave, wall_clock
from kitchen.tuning import agreement
from kitchen.tuning.entrants import Heat
from kitchen.tuning.inputs import Inputs, Pool
from kitchen.tuning.nearness import place_of
from kitchen.tuning.report import Result
from kitchen.tuning.values import UnknownDataError

# A winner is this many times as fast as the default, saves at least this much, and is the faster
# in this share of the rounds.
_MARGIN, _LEAST_SECONDS, _SHARE = 1.1, 1e-6, 0.75

_TRIAL_ROUNDS = 3
_TRIAL_SECONDS = 0.5
_FINAL_ROUNDS = 9
# Samples of one kernel that differ by more than this factor were disturbed.
_STEADY = 1.5
# Long calls even out their own noise.
_LONG_SECONDS, _LONG_ROUNDS = 0.2, 3
# A kernel that has always been this many times as slow is not run where it would take this long.
# One bf16 product of PyTorch's can take a minute, and Ctrl-C cannot end it.
_HOPELESS_LAG, _HOPELESS_SECONDS = 3.0, 1.0


def is_clear(default: Sequence[float], challenger: Sequence[float]) -> bool:
    """Do the samples of the same rounds show a gain that noise would not?"""
    slow, fast = statistics.median(default), statistics.median(challenger)
    won = sum(ours < theirs for ours, theirs in zip(challenger, default, strict=True))
    # Other work only ever adds time, so the best samples must show the gain too.
    margins = slow >= _MARGIN * fast and min(default) >= _MARGIN * min(challenger)
    return margins and slow - fast >= _LEAST_SECONDS and won >= _SHARE * len(default)


def _lags(heat: Heat, earlier: Sequence[Result]) -> dict[str, float]:
    """Return each kernel's best time over the default's, in calls that differ only in size."""
    call, default = heat.call, heat.kernels[0].name
    form, lags = place_of(call).form, dict[str, float]()
    for result in earlier:
        other = result.call
        is_alike = other.op is call.op and other.device == call.device
        if is_alike and result.default == default and place_of(other).form == form:
            for name, seconds in result.seconds.items():
                lags[name] = min(seconds / result.seconds[default], lags.get(name, math.inf))
    return lags


class _StopError(Exception):
    """The call cannot be measured."""


class _Race:
    def __init__(self, heat: Heat, pool: Pool, lags: Mapping[str, float]) -> None:
        self._heat, self._pool, self._call, self._lags = heat, pool, heat.call, lags
        self._runners: dict[str, plan.Runner] = {}
        self.default = self.winner = heat.kernels[0].name
        self.seconds: dict[str, float] = {}
        self.notes = list(heat.notes)
        self.faulty: list[str] = []
        self.failed = self.disturbed = False

    def run(self) -> None:
        inputs, names = self._enter([kernel.name for kernel in self._heat.kernels], full=True)
        trial = self._time(inputs, names, rounds=_TRIAL_ROUNDS, patience=_TRIAL_SECONDS)
        self.seconds = {name: min(samples) for name, samples in trial.items()}
        pace = self.seconds[self.default]
        self.disturbed = max(trial[self.default]) > _STEADY * pace
        if len(names := [name for name in names if self.seconds[name] <= pace]) < 2:
            return
        rounds = _LONG_ROUNDS if pace > _LONG_SECONDS else _FINAL_ROUNDS
        final = self._time(inputs, names, rounds=rounds)
        self.seconds |= {name: statistics.median(samples) for name, samples in final.items()}
        if not (clear := self._clear(final)):
            return

        # The best of several may have had luck, or may suit only this data.
        del inputs
        inputs, names = self._enter([self.default, *clear], full=False)
        if len(names) > 1 and (clear := self._clear(self._time(inputs, names, rounds=rounds))):
            self.winner = min(clear, key=self.seconds.__getitem__)

    def _clear(self, samples: Mapping[str, Sequence[float]]) -> list[str]:
        return [name for name in samples if is_clear(samples[self.default], samples[name])]

    def _enter(self, names: Sequence[str], *, full: bool) -> tuple[Inputs, list[str]]:
        """Run each kernel once, which warms it up. Return the default and those that agree."""
        try:
            inputs = Inputs(self._call, self._pool, full=full)
        except UnknownDataError as error:
            raise _StopError(str(error)) from None
        first = Recorder(lambda: self._attempt(self.default, inputs), wall_clock(self._call.device))
        due: Any = first()
        if due is None:
            raise _StopError("the default did not run")
        if agreement.has_nan(due):
            raise _StopError("the tuner's data gives NaN, so the results cannot be compared")
        entered = [self.default]
        for name in names[1:]:
            lag = self._lags.get(name, 0.0)
            if lag >= _HOPELESS_LAG and lag * first.samples[0] > _HOPELESS_SECONDS:
                self.notes.append(f"{name} was left out: it was {lag:.0f}x as slow at other sizes")
                continue
            if (found := self._attempt(name, inputs)) is None:
                continue
            if fault := agreement.fault(self._call, found, due):
                self._fail(name, f"does not agree with {self.default}: {fault}")
            else:
                entered.append(name)
        return inputs, entered

    def _attempt(self, name: str, inputs: Inputs) -> list[torch.Tensor | None] | None:
        try:
            if name not in self._runners:
                kernel = next(kernel for kernel in self._heat.kernels if kernel.name == name)
                self._runners[name] = plan.bind(self._call, kernel)
            return inputs.results(self._runners[name])
        except DeclinedError as error:
            self.notes.append(f"{name} declined: {error}")
        except Exception as error:  # It is reported, and the other kernels go on.
            self.report(name, error)
        return None

    def _time(
        self, inputs: Inputs, names: Sequence[str], *, rounds: int, patience: float = math.inf
    ) -> dict[str, list[float]]:
        clock = wall_clock(self._call.device)
        runs = {name: inputs.run(self._runners[name]) for name in names}

        def stopwatch(run: Run, count: int) -> float:
            inputs.restore()
            try:
                return clock(run, count)
            except Exception as error:
                self.report(next(name for name in names if runs[name] is run), error)
                raise _StopError("a kernel did not run again") from None

        return interleave(runs, stopwatch, rounds=rounds, seconds=0, patience=patience)

    def _fail(self, who: str, what: str) -> None:
        self.notes.append(f"{who} {what}")
        self.failed = True
        if any(kernel.name == who for kernel in self._heat.kernels):
            self.faulty.append(who)

    def report(self, who: str, error: Exception) -> None:
        text = first_line(error)
        # The CPU's allocator raises a plain RuntimeError.
        words = ("can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(w in text for w in words):
            self.notes.append(f"{who} ran out of memory")
        else:
            self._fail(who, f"raised {type(error).__name__}: {text}")


def race(heat: Heat, pool: Pool, earlier: Sequence[Result]) -> Result:
    """Measure a call that has at least two kernels."""
    running = _Race(heat, pool, _lags(heat, earlier))
    try:
        with torch.no_grad():
            running.run()
    except _StopError as error:
        running.seconds = {}
        running.notes.append(f"it was not measured: {error}")
    except Exception as error:  # In making the inputs, or in comparing the results.
        running.seconds = {}
        running.report("the measurement", error)
    return Result(
        heat.call,
        heat.times,
        running.default,
        running.winner,
        running.seconds,
        tuple(running.notes),
        running.failed,
        tuple(running.faulty),
        running.disturbed,
    )


def faults(results: Sequence[Result]) -> set[tuple[str, str]]:
    """Return each pair of an op and a kernel that has failed at it."""
    return {(result.call.op.name, name) for result in results for name in result.faulty}


def disqualified(results: Sequence[Result]) -> list[Result]:
    """Take its wins from a kernel that failed at any call of the op.

    A winner also serves shapes that were not measured, and may have the same fault there.
    """
    faulty = faults(results)

    def judged(result: Result) -> Result:
        if result.winner == result.default or (result.call.op.name, result.winner) not in faulty:
            return result
        note = f"{result.winner} was faster, but failed at another call"
        return dataclasses.replace(result, winner=result.default, notes=(*result.notes, note))

    return list(map(judged, results))
