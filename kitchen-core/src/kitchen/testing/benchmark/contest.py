"""Enters Kitchen and its peers for one case, and times them together."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

from kitchen.dispatch.inputs import summary
from kitchen.testing.benchmark.case import Case
from kitchen.testing.benchmark.peers import Entries, Peer, UnavailableError
from kitchen.testing.benchmark.results import Figure, Result
from kitchen.testing.benchmark.settings import Settings
from kitchen.testing.benchmark.timing import Recorder, Run, Stopwatch, interleave

#: For each peer, its spellings that run and agree with Kitchen.
Field = Mapping[str, Mapping[str, Run]]

# A spelling that is this much slower than its peer's best in a short heat misses the final.
_HEAT_MARGIN = 1.25
_HEAT_ROUNDS = 3
# No contender of an ordinary row gets more than this share of a long row's time.
_PATIENCE = 1 / 3


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, UnavailableError) else summary(error)


def enter(case: Case, peers: Iterable[Peer], result: Result) -> Field:
    """Set up each peer. Whatever goes wrong with one becomes a note in `result`."""
    field: dict[str, dict[str, Run]] = {}
    agreed = disagreed = False
    for peer in peers:
        try:
            entries = peer.entries(case)
        except Exception as error:  # A peer's trouble never ends the run.
            result.notes[peer.name] = _reason(error)
            continue
        compared = not (peer.yardstick or peer.unquantized)
        for spelling, set_up in entries.items():
            try:
                run = set_up()
                problem = case.disagreement(run, peer.widens) if compared else None
                disagreed |= problem is not None
            except Exception as error:
                problem = _reason(error)
            if problem is None:
                field.setdefault(peer.name, {})[spelling] = run
                agreed |= compared
            else:
                result.notes[peer.name] = problem
        if peer.name in field and peer.name in result.notes:
            result.notes[peer.name] = f"a spelling was left out: {result.notes[peer.name]}"
    if disagreed and not agreed:
        result.failed = True
        result.notes["Kitchen"] = "no peer agrees with its results"
    return field


def race(
    kitchen: Run, field: Field, stopwatch: Stopwatch, settings: Settings
) -> tuple[list[float], dict[str, Figure]]:
    """Return Kitchen's samples, and each peer's figure at its fastest spelling."""
    finalists: dict[tuple[str, str] | None, Run] = {None: kitchen}
    timed = functools.partial(interleave, patience=_PATIENCE * settings.long_seconds)
    for peer, runs in field.items():
        kept = list(runs)
        if len(runs) > 1:
            heat = timed(runs, stopwatch, rounds=_HEAT_ROUNDS, seconds=0)
            best = min(map(min, heat.values()))
            kept = [spelling for spelling in runs if min(heat[spelling]) <= _HEAT_MARGIN * best]
        finalists.update({(peer, spelling): runs[spelling] for spelling in kept})

    samples = timed(finalists, stopwatch, rounds=settings.rounds, seconds=settings.seconds)
    return _figures(samples)


def recorded(peer: Peer, stopwatch: Stopwatch) -> Peer:
    """Return the peer with a `Recorder` round each of its runs, for `long_race`."""

    def record(set_up: Callable[[], Run]) -> Run:
        return Recorder(set_up(), stopwatch)

    def entries(case: Case) -> Entries:
        return {name: functools.partial(record, s) for name, s in peer.entries(case).items()}

    return dataclasses.replace(peer, entries=entries)


def long_race(
    kitchen: Run, field: Field, stopwatch: Stopwatch, settings: Settings
) -> tuple[list[float], dict[str, Figure]]:
    """Like `race`, for calls too long to need a warm-up. What a `Recorder` has timed counts.

    Rounds follow while they fit into `settings.long_seconds`.
    """
    runs: dict[tuple[str, str] | None, Run] = {None: kitchen}
    runs.update({(peer, name): run for peer in field for name, run in field[peer].items()})
    recorders = {
        key: run if isinstance(run, Recorder) else Recorder(run, stopwatch)
        for key, run in runs.items()
    }
    samples = {key: recorder.samples for key, recorder in recorders.items()}
    for done in range(1, settings.rounds + 1):
        for recorder in recorders.values():
            if len(recorder.samples) < done:
                recorder()
        spent = sum(map(sum, samples.values()))
        if spent + spent / done > settings.long_seconds:
            break
    return _figures(samples)


def _figures(
    samples: Mapping[tuple[str, str] | None, list[float]],
) -> tuple[list[float], dict[str, Figure]]:
    figures: dict[str, Figure] = {}
    for key in filter(None, samples):
        peer, figure = key[0], Figure.of(samples[key], key[1] or None)
        if peer not in figures or figure.value < figures[peer].value:
            figures[peer] = figure
    return samples[None], figures
