"""The check that PyTorch's compilers and tracers rely on: `torch.library.opcheck`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from kitchen.dispatch import modes
from kitchen.dispatch.tracing import trace
from kitchen.testing.case import Case
from kitchen.testing.checks.trial import Finding, Material, Trial, each
from kitchen.testing.memory import FINITE, Memory
from kitchen.testing.subject import Subject


def _opcheck(case: Case, subject: Subject) -> Finding:
    problem, op = case.problem, case.problem.call.op
    tensors = problem.sample.place(problem.values, Memory(subject.device, FINITE), case.layouts)
    for name in case.gradients:
        tensors[name].requires_grad_()
    ordered = [tensors.get(problem.names.get(p.name, "")) for p in op.signature.tensors]
    with torch.enable_grad(), trace() as records:
        torch.library.opcheck(op.torch_op, (*ordered, *problem.call.scalars, modes.state.mode))
    return Finding(records)


def opcheck(material: Material, subject: Subject) -> Iterator[Trial]:
    """The schema, the fake implementation and the traced backward pass agree with the kernel."""

    def merit(case: Case) -> tuple[int, bool]:
        try:
            served = {r.op for r in subject.run(case).records if subject.served(r)}
        except Exception:  # The other checks report it.
            served = set()
        return len(served), case.name.endswith(".transposed")

    # Tracing takes far longer than a kernel, so one case stands for all.
    cases = material.cases("base", "layout")
    varied = [case for case in cases if case.problem.sample.varied]
    yield from each([max([*varied, *cases], key=merit)], _opcheck, subject)
