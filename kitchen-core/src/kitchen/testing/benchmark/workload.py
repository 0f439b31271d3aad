"""Workloads: the rows that time one call of a public function."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

import torch

from kitchen.dispatch import plan
from kitchen.dispatch.op import Op
from kitchen.dispatch.tracing import trace
from kitchen.testing.benchmark import clocks, contest, gauge, machine, targets
from kitchen.testing.benchmark.case import Case, Function, describe
from kitchen.testing.benchmark.peers import COMFY, STANDARD, TINY_ADD, Peer
from kitchen.testing.benchmark.results import Figure, Result
from kitchen.testing.benchmark.settings import Settings
from kitchen.testing.benchmark.tensors import Shape, Tensors
from kitchen.testing.benchmark.timing import Recorder, Run, Stopwatch, wall_clock

Arguments = Callable[[Tensors, Shape], Sequence[Any]]
Options = Mapping[str, Any]

TINY_SHAPE = (1, 1, 2, 64)
_WARM_UP_SIZE = 8


class Row(Protocol):
    """One line of the report. `Workload` describes the attributes."""

    @property
    def name(self) -> str: ...
    @property
    def target(self) -> targets.Target: ...
    @property
    def peers(self) -> tuple[Peer, ...]: ...
    @property
    def headline(self) -> bool: ...
    @property
    def has_dtype(self) -> bool: ...

    def describe(self, dtype: torch.dtype) -> str:
        """Say what it runs, and run nothing."""

    def measure(self, dtype: torch.dtype, settings: Settings, result: Result) -> None:
        """Fill in `result`."""


@dataclass(frozen=True)
class Workload:
    """One call to time.

    Attributes:
        function: The public function, or an op that has none.
        label: Tells this row from the function's others.
        shape: Handed to `arguments`, usually as the shape of the first tensor.
        arguments: Makes the positional arguments.
        spellings: The function in plain PyTorch, with the same arguments, in each way that may be
            the fastest, eager or compiled.
        options: Keyword arguments, or a function like `arguments` that makes them.
        gradients: Time the backward pass, for the arguments with these positions or names.
        target: What it must reach.
        peers: What it is timed against.
        translations: For a library that has the function in another form, by the peer's name.
            Takes the library's module and the arguments, and returns the call to time.
        headline: It is one of the few rows of a quick run.
        has_dtype: False if the run's dtype does not change it, so that it runs only once.
        long: On a CPU each call takes a tenth of a second or more, so every call is a sample.
        host_time: On an accelerator, time the host and not the device.
        streamed: The positions of a forward call's arguments that must not come from a cache.
        with_peak: Also report the memory of Kitchen's first call.
        small: A small shape for warm-ups and tests, where not every shape will do.
    """

    function: Function | Op
    label: str
    shape: Shape
    arguments: Arguments
    spellings: Mapping[str, Function] = field(default_factory=dict)
    _: KW_ONLY
    options: Options | Callable[[Tensors, Shape], Options] = field(default_factory=dict)
    gradients: tuple[int | str, ...] = ()
    target: targets.Target = targets.NO_SLOWER
    peers: tuple[Peer, ...] = STANDARD
    translations: Mapping[str, Function] = field(default_factory=dict)
    headline: bool = False
    has_dtype: bool = True
    long: bool = False
    host_time: bool = False
    streamed: int | tuple[int, ...] | None = None
    with_peak: bool = False
    small: Shape | None = None

    @property
    def name(self) -> str:
        function = self.function.name if isinstance(self.function, Op) else self.function.__name__
        return f"{function} {self.label}{' backward' if self.gradients else ''}"

    def _options(self, make: Tensors, shape: Shape) -> Options:
        return self.options(make, shape) if callable(self.options) else self.options

    def describe(self, dtype: torch.dtype) -> str:
        make = Tensors(dtype, torch.device("meta"))
        return describe(self.arguments(make, self.shape), self._options(make, self.shape))

    def shrunk(self, most: Shape) -> Shape:
        """Return `small`, or else the shape with its last axes cut to the sizes of `most`.

        :meta private:
        """
        return self.small or tuple(map(min, self.shape, most[-len(self.shape) :]))

    def case(self, make: Tensors, shape: Shape) -> Case:
        """Make the tensors.

        :meta private:
        """
        return Case(
            self.function,
            make,
            shape,
            self.arguments(make, shape),
            self._options(make, shape),
            self.gradients,
            self.spellings,
            self.translations,
        )

    def timed(self, case: Case) -> tuple[Run, int]:
        """Return Kitchen's run, and how many calls it makes.

        :meta private:
        """
        return case.run, 1

    def _stopwatch(self, device: torch.device) -> Stopwatch:
        if device.type == "cpu":
            return wall_clock(device)
        return clocks.host_clock(device) if self.host_time else clocks.event_clock(device)

    def measure(self, dtype: torch.dtype, settings: Settings, result: Result) -> None:
        """:meta private:"""
        long = self.long and settings.device.type == "cpu"
        if long:  # What a process does only once must not count, such as imports.
            small = self.shrunk((_WARM_UP_SIZE,) * len(self.shape))
            self.case(Tensors(dtype, settings.device), small).run()
        case = self.case(Tensors(dtype, settings.device), self.shape)
        if self.streamed is not None:
            positions = (self.streamed,) if isinstance(self.streamed, int) else self.streamed
            case.stream(positions, machine.beyond_the_caches(settings.device))
        stopwatch = self._stopwatch(settings.device)
        first = Recorder(case.noting_saved(), stopwatch) if long else case.noting_saved()
        self._survey(case, first, result)
        peers = [peer for peer in self.peers if peer.name not in settings.without]
        if long:
            entered = contest.enter(case, [contest.recorded(p, stopwatch) for p in peers], result)
            samples, result.peers = contest.long_race(first, entered, stopwatch, settings)
            result.kitchen = Figure.of(samples)
        else:
            entered = contest.enter(case, peers, result)
            run, calls = self.timed(case)
            samples, result.peers = contest.race(run, entered, stopwatch, settings)
            result.kitchen = Figure.of([sample / calls for sample in samples])

    def _survey(self, case: Case, run: Run, result: Result) -> None:
        def gauged() -> object:
            held, returned = gauge.peak_if_possible(run, case.make.device)
            if held is not None:
                result.peak_bytes = max(0, held - sum(case.fresh_sizes(returned)))
            return returned

        case.survey(gauged if self.with_peak else run)
        result.kernels, result.bytes_moved = case.kernels, case.bytes_moved


class _NewShapes(Workload):
    """Goes round more tiny shapes than the dispatcher remembers, so that every call misses."""

    def timed(self, case: Case) -> tuple[Run, int]:
        sizes = list(itertools.product(range(1, 5), repeat=3))
        shapes = ((*leading, width) for width in itertools.count(2, 2) for leading in sizes)
        calls = [
            self.arguments(case.make, shape)
            for shape in itertools.islice(shapes, plan.MAX_MISSES + 1)
        ]

        def run() -> None:
            collections.deque(itertools.starmap(case.function, calls), maxlen=0)

        run()
        with trace() as records:
            run()
            run()
        # A hit reuses its plan's description of the call, and a miss makes a new one.
        if len({id(record.call) for record in records}) < len(records):
            raise RuntimeError("some calls hit the dispatcher's cache, so their shape is not new")
        return run, len(calls)


def overhead(function: Function, arguments: Arguments) -> list[Workload]:
    """Return the rows for the cost of a whole call: with one tiny shape, and with ever new ones.

    `arguments` gets shapes of four axes, of which the last is even.
    """
    return [
        kind(function, label, TINY_SHAPE, arguments, target=target, peers=peers, host_time=True)
        for kind, label, target, peers in (
            (Workload, "tiny", targets.TINY, (COMFY, TINY_ADD)),
            (_NewShapes, "new shape", targets.NEW_SHAPE, (TINY_ADD,)),
        )
    ]
