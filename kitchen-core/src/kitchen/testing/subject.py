"""The kernels under test, and runs of cases on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kitchen.dispatch import modes, registry
from kitchen.dispatch.call import Call
from kitchen.dispatch.hooks import hookimpl
from kitchen.dispatch.kernel import API_VERSION, Candidate
from kitchen.dispatch.tracing import Record, trace
from kitchen.testing.case import Case
from kitchen.testing.layouts import contiguous
from kitchen.testing.memory import Memory, is_real
from kitchen.testing.oracle import REFERENCE, listed
from kitchen.testing.sample import Input

_PLUGIN = "conformance_kit"


@dataclass
class Run:
    """What happened when a case ran. Tensors are named as in the sample."""

    memory: Memory
    tensors: dict[str, Tensor]
    results: list[Tensor] = field(default_factory=list)
    gradients: dict[str, Tensor | None] = field(default_factory=dict)
    forward: list[Record] = field(default_factory=list)
    backward: list[Record] = field(default_factory=list)
    backward_error: Exception | None = None

    @property
    def records(self) -> list[Record]:
        return self.forward + self.backward

    def checked_gradients(self) -> dict[str, Tensor | None]:
        if self.backward_error is not None:
            raise self.backward_error
        return self.gradients


class Subject:
    """The kernels that share one full name, at most one for each op, on one device.

    The reference serves whatever they do not, so a forward kernel can be tested without its
    backward kernel, and the reverse.
    """

    KITCHEN_API = API_VERSION

    def __init__(self, candidates: Sequence[Candidate], device: torch.device) -> None:
        self.name = candidates[0].name
        self.backend = candidates[0].backend
        self.kernels = {candidate.kernel.op.name: candidate for candidate in candidates}
        self.device = device
        self._runs: dict[Case, Run] = {}

    @hookimpl
    def kitchen_select(self, call: Call, candidates: Sequence[Candidate]) -> Candidate | None:
        """`use` alone cannot tell `vendor` from `vendor.c`, and a tuner could overrule it."""
        names = {candidate.name: candidate for candidate in candidates}
        own = names.get(self.name) if call.op.name in self.kernels else None
        return own or names.get(REFERENCE)

    @contextlib.contextmanager
    def chosen(self) -> Iterator[None]:
        registry.register(self, _PLUGIN)
        try:
            with modes.without_first_use(), modes.use(self.name, REFERENCE):
                yield
        finally:
            registry.unregister(_PLUGIN)
            self._runs.clear()

    def served(self, record: Record) -> bool:
        return record.kernel == self.name

    def run(self, case: Case) -> Run:
        """Run a case once, however many checks look at it."""
        if case not in self._runs:
            self._runs[case] = execute(case, Memory(self.device))
        return self._runs[case]


def execute(case: Case, memory: Memory) -> Run:
    """Run a case through its public function, forward and then backward."""
    problem, turn = case.problem, len(case.problem.values)
    run = Run(memory, problem.sample.place(problem.values, memory, case.layouts))
    upstream = {}
    for index, grad in enumerate(problem.upstream if case.gradients else ()):
        if grad is not None:
            layout = (
                case.layouts[(turn + index) % len(case.layouts)] if case.layouts else contiguous
            )
            upstream[index] = memory.place(f"upstream gradient {index}", grad, layout)
    if case.reused:
        _rehearse(case, Run(memory, run.tensors), upstream)
    memory.remember()
    _call(case, run, upstream)
    return run


def _rehearse(case: Case, run: Run, upstream: dict[int, Tensor]) -> None:
    """Run on other data, and put the true data back. Through `data`, no version changes."""
    kept = [(tensor, tensor.clone()) for tensor in (*run.tensors.values(), *upstream.values())]
    for tensor, _ in kept:
        if is_real(tensor.dtype):
            tensor.data.mul_(0.5)
    for name, given in case.problem.sample.arguments.items():
        if isinstance(given, Input) and given.below:  # Other integers may have to add up.
            run.tensors[name].data.zero_()
    _call(case, run, upstream)
    for tensor, values in kept:
        tensor.data.copy_(values)


def _call(case: Case, run: Run, upstream: dict[int, Tensor]) -> None:
    problem = case.problem
    leaves = [run.tensors[name].requires_grad_() for name in case.gradients]
    with torch.enable_grad(), trace() as run.forward:
        function = case.function or problem.sample.function
        results = function(**{**problem.sample.arguments, **run.tensors})
    run.results = [result for result in listed(results) if result is not None]
    if leaves:
        try:
            with trace() as run.backward:
                outputs = [run.results[index] for index in upstream]
                found = torch.autograd.grad(
                    outputs, leaves, [*upstream.values()], allow_unused=True
                )
            run.gradients = dict(zip(case.gradients, found, strict=True))
        except Exception as error:  # The forward results can still be judged.
            run.backward_error = error


def subjects(backend: str, device: torch.device) -> list[Subject]:
    """Return a subject for each name among a backend's kernels."""
    plugin = next(plugin for plugin in registry.plugins() if plugin.name == backend)
    named: dict[str, list[Candidate]] = {}
    for candidate in plugin.kernels_on(device.type):
        named.setdefault(candidate.name, []).append(candidate)
    return [Subject(candidates, device) for candidates in named.values()]
