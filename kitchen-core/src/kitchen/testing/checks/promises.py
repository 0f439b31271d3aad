"""Which tensors of a run a guarantee covers. Both checks of guarantees ask."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from kitchen.dispatch.kernel import Guarantee
from kitchen.dispatch.tracing import Record
from kitchen.testing.case import Case
from kitchen.testing.checks.trial import Material
from kitchen.testing.subject import Run, Subject


def claims(material: Material, subject: Subject, level: Guarantee) -> bool:
    return any(c.guarantee >= level for op, c in subject.kernels.items() if op in material.reach)


def _vouched(records: Sequence[Record], subject: Subject, level: Guarantee) -> bool:
    return all(subject.served(r) and subject.kernels[r.op].guarantee >= level for r in records)


def narrowed(case: Case, subject: Subject, level: Guarantee) -> Case:
    """Ask only for those gradients whose every step has a kernel with the guarantee."""
    if _vouched(subject.run(case).backward, subject, level):
        return case
    alone = {name: dataclasses.replace(case, wanted=(name,)) for name in case.gradients}
    kept = [n for n, one in alone.items() if _vouched(subject.run(one).backward, subject, level)]
    return dataclasses.replace(case, wanted=tuple(kept))


def promised(
    case: Case, run: Run, subject: Subject, level: Guarantee
) -> tuple[list[Record], dict[str, Tensor]]:
    """Return the calls that carry the guarantee, and their tensors on the CPU.

    A result's name is its number, and a gradient's is that of its input.
    """
    records: list[Record] = []
    tensors: dict[str, Tensor] = {}
    forward = _vouched(run.forward, subject, level)
    if forward:
        records += run.forward
        tensors |= {str(index): result.detach().cpu() for index, result in enumerate(run.results)}
    rule = case.problem.call.op.backward
    # A backward pass that reads a saved result is no steadier than the kernel that made it.
    steady = forward or (rule is not None and not rule.results and bool(run.backward))
    if steady and _vouched(run.backward, subject, level):
        records += run.backward
        for name, gradient in run.checked_gradients().items():
            if gradient is not None:
                # PyTorch's own sums and casts join some gradients, and keep no NaN's bits.
                tensors[name] = gradient.cpu().masked_fill(gradient.isnan().cpu(), torch.nan)
    return records, tensors


def label(name: str) -> str:
    return f"result {name}" if name.isdigit() else f"the gradient of `{name}`"
