"""The check of invalid inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from kitchen.testing.checks.trial import Finding, Material, Trial
from kitchen.testing.memory import Memory
from kitchen.testing.sample import Invalid, Sample
from kitchen.testing.subject import Subject


def refusal(
    call: Callable[[], object], memory: Memory, error: type[Exception], message: str
) -> Finding:
    """The call must raise this error, and write nothing."""
    memory.remember()
    needed = f"{error.__name__} with {message!r}"
    try:
        call()
    except Exception as raised:
        if not isinstance(raised, error) or message not in str(raised):
            return Finding((), f"it raised {raised!r}, but must raise {needed}")
    else:
        return Finding((), f"it was accepted, but must raise {needed}")
    if any(region.changed(outside_only=False) for region in memory.regions.values()):
        return Finding((), "it was refused, but only after a write")
    return Finding(())


def _invalid(refused: Invalid, subject: Subject) -> Finding:
    sample, memory = (
        Sample(refused.name, refused.function, refused.arguments),
        Memory(subject.device),
    )
    arguments = {**sample.arguments, **sample.place(sample.values(torch.float32), memory)}
    return refusal(lambda: sample.function(**arguments), memory, refused.error, refused.message)


def invalid(material: Material, subject: Subject) -> Iterator[Trial]:
    """Invalid inputs raise the spec's error."""
    if material.op.name in subject.kernels:
        for refused in material.samples.invalid:
            if subject.device.type == "cpu" or not refused.reads_data:
                yield refused.name, functools.partial(_invalid, refused, subject)
