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

_TESTS = ("test_schema", "test_faketensor", "test_aot_dispatch_dynamic")
# PyTorch's test of the autograd registration refuses any other device. That registration is the
# core's, and the same for all.
_AUTOGRAD_DEVICES = ("cpu", "cuda", "xpu")


def _opcheck(case: Case, subject: Subject) -> Finding:
    problem, op = case.problem, case.problem.call.op
    tensors = problem.sample.place(problem.values, Memory(subject.device, FINITE), case.layouts)
    for name in case.gradients:
        tensors[name].requires_grad_()
    ordered = [tensors.get(problem.names.get(p.name, "")) for p in op.signature.tensors]
    arguments = (*ordered, *problem.call.scalars, modes.state.mode)
    tests = _TESTS + ("test_autograd_registration",) * (subject.device.type in _AUTOGRAD_DEVICES)
    with torch.enable_grad(), trace() as records:
        torch.library.opcheck(op.torch_op, arguments, test_utils=tests)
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
