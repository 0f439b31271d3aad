"""Checks of what a call returns: values, gradients, NaN and infinity, and layout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from kitchen.dispatch.tracing import Record
from kitchen.testing.case import Case
from kitchen.testing.checks.trial import Finding, Material, Trial, each
from kitchen.testing.oracle import REFERENCE, Excuse, Expected
from kitchen.testing.subject import Run, Subject

Pairs = dict[str, tuple[Expected, Tensor | None]]


def result_pairs(case: Case, run: Run) -> Pairs:
    pairs = zip(case.oracle.results, run.results, strict=True)
    return {f"result {index}": pair for index, pair in enumerate(pairs)}


def gradient_pairs(case: Case, run: Run) -> Pairs:
    found = run.checked_gradients()
    if not found:
        return {}
    selects = case.kind == "nonfinite" and case.problem.accuracy.selects
    expected = case.oracle.selected_gradients if selects else case.oracle.gradients
    return {
        f"the gradient of `{name}`": (expected[parameter], found[name])
        for parameter, name in case.problem.names.items()
        if name in found
    }


def _judge(
    records: Sequence[Record], pairs: Pairs, excuses: Mapping[str, Excuse] | None = None
) -> Finding:
    worst, faults = 0.0, []
    for label, (expected, found) in pairs.items():
        error, fault = expected.judge(found, excused=(excuses or {}).get(label))
        worst = max(worst, error)
        faults += [f"{label} {fault}"] if fault else []
    return Finding(records, "; ".join(faults) or None, worst)


def _reused(material: Material) -> list[Case]:
    """These find a kernel that remembers a tensor's data by its address or identity."""
    return [
        dataclasses.replace(case, name=f"{case.name}.reused", reused=True)
        for case in material.cases("base")
        if case.problem.sample.varied
    ]


def _values(case: Case, subject: Subject) -> Finding:
    run = subject.run(case)
    return _judge(run.forward, result_pairs(case, run))


def values(material: Material, subject: Subject) -> Iterator[Trial]:
    """Results are within the spec's bound of float64."""
    if material.op.name in subject.kernels:
        cases = material.cases("base", "layout", "shape") + _reused(material)
        yield from each(cases, _values, subject)


def _gradients(case: Case, subject: Subject) -> Finding:
    run = subject.run(case)
    # With no backward kernel of its own, the subject still answers for what its forward saved.
    has_backward = any(record.op in subject.kernels for record in run.backward)
    return _judge(run.backward if has_backward else run.forward, gradient_pairs(case, run))


def gradients(material: Material, subject: Subject) -> Iterator[Trial]:
    """Gradients are within the spec's bound of float64 autograd."""
    cases = material.cases("base", "layout", "shape", "backward") + _reused(material)
    yield from each([case for case in cases if case.gradients], _gradients, subject)


def _spread(case: Case, records: Sequence[Record], subject: Subject) -> dict[str, Tensor | None]:
    """Mark where NaN is excused after these calls. The reference gets no excuse: it is the spec."""
    problem = case.problem
    lax = any(subject.served(r) and not subject.kernels[r.op].guarantee for r in records)
    if problem.accuracy.spreads is None or not lax or subject.name == REFERENCE:
        return {}
    marks = problem.accuracy.spreads(problem.oracle.arguments())
    numbers = [number for number, meta in enumerate(problem.call.outputs) if meta]
    return {f"result {index}": marks.get(number) for index, number in enumerate(numbers)} | {
        f"the gradient of `{name}`": marks.get(key) for key, name in problem.names.items()
    }


def _nonfinite(case: Case, subject: Subject) -> Finding:
    run = subject.run(case)

    def in_result(spread: Tensor | None, found: Tensor, exact: Tensor) -> Tensor:
        excused = exact.isinf() & case.problem.accuracy.nan_for_infinity & (case.clean is None)
        return found.isnan() & (excused if spread is None else excused | spread)

    # Whether inf - inf turns up in a gradient depends on how its formula is arranged.
    def in_gradient(spread: Tensor | None, found: Tensor, exact: Tensor) -> Tensor:
        excused = ~exact.isfinite()
        return ~found.isfinite() & (excused if spread is None else excused | spread)

    # An idle row has NaN for its own result.
    results = {} if case.kind == "idle" else result_pairs(case, run)
    for pairs, records, excuse in (
        (results, run.forward, in_result),
        (gradient_pairs(case, run), run.records, in_gradient),
    ):
        spread = _spread(case, records, subject)
        excuses = {label: functools.partial(excuse, spread.get(label)) for label in pairs}
        if fault := _judge(records, pairs, excuses).fault:
            return Finding(run.records, fault)
    return Finding(run.records)


def nonfinite(material: Material, subject: Subject) -> Iterator[Trial]:
    """NaN and infinity reach the elements that they reach in float64, and no others."""
    yield from each(material.cases("nonfinite", "unused", "idle"), _nonfinite, subject)


def _is_dense(tensor: Tensor) -> bool:
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def _ordered_like(result: Tensor, model: Tensor) -> bool:
    axes = [axis for axis, size in enumerate(model.shape) if size > 1 and model.stride(axis)]
    axes = [axis for axis in axes if result.shape[axis] > 1]
    return sorted(axes, key=model.stride) == sorted(axes, key=result.stride)


def _layout(case: Case, subject: Subject, row_major: bool) -> Finding:
    run = subject.run(case)
    inputs = list(run.tensors.values())
    taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    for index, result in enumerate(run.results):
        if not result.numel():
            continue
        if index:  # A later result may follow its own input, as that for k does.
            models = [t for t in inputs if t.shape == result.shape]
        else:  # The first may have rows of another length.
            alike = inputs[0].ndim == result.ndim and inputs[0].shape[:-1] == result.shape[:-1]
            models = inputs[:alike]
        found = f"result {index} has shape {list(result.shape)} and strides {list(result.stride())}"
        if not _is_dense(result):
            return Finding(run.forward, f"{found}, but must be dense")
        if row_major and not result.is_contiguous():
            return Finding(run.forward, f"{found}, but must be row-major")
        if not row_major and models and not any(_ordered_like(result, model) for model in models):
            needed = list(models[0].stride())
            return Finding(run.forward, f"{found}, but must have the axis order of {needed}")
        if result.untyped_storage().data_ptr() in taken:
            return Finding(run.forward, f"result {index} shares memory, but must have its own")
        taken.add(result.untyped_storage().data_ptr())
    return Finding(run.forward)


def layout(material: Material, subject: Subject) -> Iterator[Trial]:
    """Results are fresh and dense, with the axis order of the first input or else row-major."""
    if material.op.name in subject.kernels and not material.op.writes:
        judge = functools.partial(_layout, row_major=material.samples.row_major)
        yield from each(material.cases("base", "layout", "shape"), judge, subject)
