"""The check that PyTorch's compilers and tracers rely on: `torch.library.opcheck`."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from kitchen.dispatch import modes
from kitchen.dispatch.tracing import trace
from kitchen.testing.case import Case
from kitchen.testing.checks.trial import Finding, Material, Trial, each
from kitchen.testing.memory import FINITE, Memory, is_real
from kitchen.testing.subject import Subject

_TESTS = ("test_faketensor", "test_aot_dispatch_dynamic")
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
    # The test of the schema does arithmetic on the inputs, which fp8 lacks. The checks `inputs` and
    # `layout` look for the same faults: a write to an input, and a result that shares its memory.
    if all(is_real(t.dtype) or not t.is_floating_point() for t in tensors.values()):
        tests = ("test_schema", *tests)
    with torch.enable_grad(), trace() as records:
        torch.library.opcheck(op.torch_op, arguments, test_utils=tests)
    return Finding(records)


def _widest(cases: list[Case], subject: Subject, most: int) -> Case:
    """Return the first case that the most kernels serve. A run may cost a compilation."""
    best, served_best = cases[0], 0
    for case in cases:
        try:
            served = len({r.op for r in subject.run(case).records if subject.served(r)})
        except Exception:  # The other checks report it.
            continue
        if served > served_best:
            best, served_best = case, served
        if served >= most:
            break
    return best


def opcheck(material: Material, subject: Subject) -> Iterator[Trial]:
    """The schema, the fake implementation and the traced backward pass agree with the kernel."""
    # Tracing takes far longer than a kernel, so one case stands for all.
    cases = sorted(
        material.cases("base", "layout"),
        key=lambda case: (not case.name.endswith(".transposed"), not case.problem.sample.varied),
    )
    most = len(material.reach.intersection(subject.kernels))
    yield from each([_widest(cases, subject, most)], _opcheck, subject)
