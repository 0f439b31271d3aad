"""What a check is given, and what it gives back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kitchen.dispatch import modes
from kitchen.dispatch.op import Op
from kitchen.dispatch.tracing import Record
from kitchen.testing import variants
from kitchen.testing.case import Case, Kind
from kitchen.testing.memory import Memory
from kitchen.testing.oracle import REFERENCE
from kitchen.testing.subject import Subject, execute
from kitchen.testing.suite import Samples


class Material:
    """The cases of one op, made when a check first needs them."""

    def __init__(self, op: Op, samples: Samples) -> None:
        self.op = op
        self.samples = samples

    @functools.cached_property
    def _cases(self) -> list[Case]:
        return list(variants.cases(self.samples))

    def cases(self, *kinds: Kind) -> list[Case]:
        """Return the cases of these kinds, or all."""
        return [case for case in self._cases if not kinds or case.kind in kinds]

    @property
    def reach(self) -> frozenset[str]:
        """The ops that the samples call, forward and backward."""
        return _reach(self.op, self.samples)


@functools.cache
def _reach(op: Op, samples: Samples) -> frozenset[str]:
    names = {op.name}
    if op.backward is not None:
        with modes.use(REFERENCE):
            for sample in samples.valid:
                run = execute(variants.base_case(samples, sample, sample.dtypes[0]), Memory("cpu"))
                names.update(record.op for record in run.backward)
    return frozenset(names)


class Finding(NamedTuple):
    """The verdict of one check on one case.

    Attributes:
        records: The calls that it speaks of. They tell whether the kernel under test served.
        fault: What is wrong, or None.
        error: The largest error in ulps, where one was measured.
    """

    records: Sequence[Record]
    fault: str | None = None
    error: float | None = None


class StrayWriteError(Exception):
    """A kernel wrote outside its tensors. To run it again could end the process."""


#: The name of a case, and the function that judges it. That gives None if the check does not apply.
Trial = tuple[str, Callable[[], Finding | None]]
Check = Callable[[Material, Subject], Iterator[Trial]]


def each(
    cases: Sequence[Case], judge: Callable[[Case, Subject], Finding | None], subject: Subject
) -> Iterator[Trial]:
    for case in cases:
        yield case.name, functools.partial(judge, case, subject)
