"""Checks of where a kernel reads and writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kitchen.dispatch import modes, plan, registry, selection, tracing
from kitchen.dispatch.call import Call
from kitchen.dispatch.kernel import DeclinedError
from kitchen.dispatch.meta import TensorMeta
from kitchen.testing.case import Case
from kitchen.testing.checks.results import gradient_pairs, result_pairs
from kitchen.testing.checks.trial import Finding, Material, StrayWriteError, Trial, each
from kitchen.testing.memory import FINITE, NAN, POISON, Memory, bits
from kitchen.testing.oracle import listed
from kitchen.testing.subject import Run, Subject, execute

_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "clone"}


class _GuardedAllocations(TorchDispatchMode):
    """Moves what a kernel allocates through torch into guarded memory."""

    def __init__(self, allocate: plan.Allocator, device: torch.device) -> None:
        super().__init__()
        self._allocate = allocate
        self._device = device

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if (name not in _UNFILLED and name not in _FILLED) or result.device != self._device:
            return result
        guarded = self._allocate(result.shape, result.stride(), result.dtype)
        return guarded.copy_(result) if name in _FILLED else guarded


class _GuardedOutputs(TorchDispatchMode):
    """Runs each call that the subject serves, forward or backward, on poisoned, guarded outputs."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject = subject
        self.stray: list[str] = []
        self.unwritten: list[str] = []

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function.namespace == "kitchen":
            op = registry.ops[function.overloadpacket.__name__]
            tensors, scalars = args[: op.signature.tensor_count], args[op.signature.tensor_count :]
            call = Call(
                op,
                tuple(None if tensor is None else TensorMeta.of(tensor) for tensor in tensors),
                tuple(tuple(value) if type(value) is list else value for value in scalars[:-1]),
            )
            route = selection.route(call, modes.joined(modes.state.mode, scalars[-1]), False)
            candidate = route.choose(call)
            if candidate is not None and candidate.name == self._subject.name:
                with contextlib.suppress(DeclinedError):
                    return self._run(call, tensors)
        return function(*args, **kwargs or {})

    def _run(self, call: Call, tensors: Sequence[Tensor | None]) -> Any:
        outputs = Memory(call.device, POISON, margins=True)

        def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
            name = str(len(outputs.regions))
            # The region's own memory must not be moved into another.
            with _disable_current_modes():
                tensor = outputs.allocate(name, shape, strides, dtype)
                outputs.regions[name].remember()
            return tensor

        candidate = self._subject.kernels[call.op.name]
        runner: Callable[..., Any] = plan.bind(call, candidate, allocate)
        tracing.record(plan.Plan(runner, call, candidate))
        with _GuardedAllocations(allocate, call.device):
            results = runner(*tensors)

        for region in outputs.regions.values():
            if region.changed(outside_only=True):
                self.stray.append(f"{call} wrote outside {TensorMeta.of(region.tensors[0])}")
        for index, result in enumerate(() if results is None else listed(results)):
            if result is not None and (count := _count_poisoned(result)):
                self.unwritten.append(f"{call} left {count} elements of result {index} unwritten")
        return results


def _count_poisoned(result: Tensor) -> int:
    """Narrow integers could hold the pattern by right. The `values` check covers those."""
    if result.element_size() < (2 if result.is_floating_point() else 4):
        return 0
    pattern = torch.full((4,), POISON, dtype=torch.int16).view(bits(result).dtype)[0].item()
    return int((bits(result) == pattern).sum())


def _changed(case: Case, run: Run, *, outside_only: bool) -> list[str]:
    """Name the regions that changed. An in-place op may write the elements of its targets."""
    return [
        name
        for name, region in run.memory.regions.items()
        if region.changed(outside_only=outside_only or name in case.problem.targets)
    ]


def _memory(case: Case, subject: Subject) -> Finding:
    # A NaN beside a target would be the same NaN after a kernel had worked on it.
    for fill in (FINITE, NAN) if case.problem.targets else (NAN,):
        with _GuardedOutputs(subject) as guarded:
            run = execute(case, Memory(subject.device, fill, margins=True))
        outside = [
            f"memory next to `{n}` was written" for n in _changed(case, run, outside_only=True)
        ]
        if guarded.stray or outside:
            raise StrayWriteError("; ".join(guarded.stray + outside))
    if guarded.unwritten:
        return Finding(run.records, "; ".join(guarded.unwritten))
    for label, (expected, found) in (result_pairs(case, run) | gradient_pairs(case, run)).items():
        if found is not None and (found.isnan().cpu() & expected.exact.isfinite()).any():
            return Finding(run.records, f"{label} has a NaN, as has the memory round the inputs")
    return Finding(run.records)


def memory(material: Material, subject: Subject) -> Iterator[Trial]:
    """Every element of an output is written, and nothing round a tensor is written or used."""
    yield from each(material.cases("base", "layout", "shape", "backward"), _memory, subject)


def _inputs(case: Case, subject: Subject) -> Finding:
    run = subject.run(case)
    faults = [f"`{name}` was written" for name in _changed(case, run, outside_only=False)]
    return Finding(run.records, "; ".join(faults) or None)


def inputs(material: Material, subject: Subject) -> Iterator[Trial]:
    """Inputs and upstream gradients are left as they were."""
    yield from each(material.cases(), _inputs, subject)
