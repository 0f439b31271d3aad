"""The rules of in-place ops."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from kitchen.dispatch.tracing import trace
from kitchen.testing.case import Case
from kitchen.testing.checks.refusals import refusal
from kitchen.testing.checks.trial import Finding, Material, Trial, each
from kitchen.testing.layouts import contiguous
from kitchen.testing.memory import FINITE, Memory
from kitchen.testing.oracle import listed
from kitchen.testing.subject import Subject


def _placed(case: Case, subject: Subject) -> tuple[Memory, dict[str, Tensor]]:
    memory = Memory(subject.device, FINITE)
    return memory, case.problem.sample.place(case.problem.values, memory, case.layouts)


def _call(case: Case, tensors: dict[str, Tensor]) -> list[Tensor | None]:
    sample = case.problem.sample
    return listed(sample.function(**{**sample.arguments, **tensors}))


def _returns_targets(case: Case, subject: Subject) -> Finding:
    _, tensors = _placed(case, subject)
    versions = {name: tensors[name]._version for name in case.problem.targets}
    with trace() as records:
        results = _call(case, tensors)
    if [id(result) for result in results] != [id(tensors[name]) for name in versions]:
        return Finding(records, "it must return the very tensors that it wrote")
    for name, version in versions.items():
        if tensors[name]._version == version:
            return Finding(records, f"the version of `{name}` must rise, but is still {version}")
    return Finding(records)


def _refuses_gradient(case: Case, subject: Subject, name: str) -> Finding:
    memory, tensors = _placed(case, subject)
    tensors[name].requires_grad_()
    with torch.enable_grad():
        return refusal(lambda: _call(case, tensors), memory, RuntimeError, "inference-only")


def _refuses_expanded(case: Case, subject: Subject, name: str) -> Finding:
    memory, tensors = _placed(case, subject)
    tensors[name] = tensors[name].as_strided(tensors[name].shape, [0] * tensors[name].ndim)
    return refusal(lambda: _call(case, tensors), memory, ValueError, "internal overlap")


def _refuses_overlap(case: Case, subject: Subject, *names: str) -> Finding:
    memory, tensors = _placed(case, subject)
    region = memory.region("shared", max(tensors[name].nbytes for name in names))
    for name in names:
        shape, dtype = tensors[name].shape, tensors[name].dtype
        tensors[name] = region.view(shape, *contiguous(shape), dtype)
    return refusal(lambda: _call(case, tensors), memory, ValueError, "share memory")


def in_place(material: Material, subject: Subject) -> Iterator[Trial]:
    """Targets come back with a new version. Overlap and gradients are refused before any write."""
    if not material.op.writes:
        return
    yield from each(material.cases("base"), _returns_targets, subject)
    for case in material.cases("base"):
        if not case.problem.sample.varied:
            continue
        rules = {}
        for name, value in case.problem.values.items():
            if value.is_floating_point():
                rules[f"{name}_needs_gradient"] = (_refuses_gradient, name)
        for target in case.problem.targets:
            rules[f"{target}_overlaps_itself"] = (_refuses_expanded, target)
        for label, (rule, name) in rules.items():
            yield f"{case.name}.{label}", functools.partial(rule, case, subject, name)
        for target in case.problem.targets:
            for other in case.problem.values:
                if other != target:
                    judge = functools.partial(_refuses_overlap, case, subject, target, other)
                    yield f"{case.name}.{target}_overlaps_{other}", judge
