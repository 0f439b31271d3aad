"""What the kit found."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "declined"]

_SHOWN = 20


@dataclass(frozen=True)
class Outcome:
    """One check of one case. A verdict on a whole kernel or backend leaves later fields empty.

    Attributes:
        kernel: The full name of the kernels under test.
        op: The op whose samples were used.
        detail: What is wrong, or why the kernel declined.
        served: The ops whose kernels under test really ran, backward ops included.
        declined: The ops whose kernels under test declined, each with its reason.
        error: The largest error, in ulps beyond one rounding, where one was measured.
    """

    kernel: str
    op: str
    check: str
    case: str
    status: Status
    detail: str = ""
    served: tuple[str, ...] = ()
    declined: Mapping[str, str] = field(default_factory=dict)
    error: float | None = None

    @property
    def id(self) -> str:
        """`kernel/op/check/case`. Give it to `check` or `kitchen check` to run this one again."""
        return "/".join(filter(None, (self.kernel, self.op, self.check, self.case)))


@dataclass
class KernelSummary:
    """The outcomes that one kernel had a part in. `declined` counts them by reason."""

    kernel: str
    op: str
    guarantee: str
    passed: int = 0
    failed: int = 0
    declined: collections.Counter[str] = field(default_factory=collections.Counter)
    error: float | None = None


class Report:
    """The outcomes of a run, and a summary for each kernel, also for one that never ran."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.outcomes: list[Outcome] = []
        self.kernels: dict[tuple[str, str], KernelSummary] = {}

    def add(self, outcome: Outcome) -> None:
        """:meta private:"""
        self.outcomes.append(outcome)
        for op, reason in outcome.declined.items():
            if summary := self.kernels.get((outcome.kernel, op)):
                summary.declined[reason] += 1
        failed = outcome.status == "failed"
        for op in outcome.served or [outcome.op] * failed:
            if summary := self.kernels.get((outcome.kernel, op)):
                summary.failed += failed
                summary.passed += not failed
                if outcome.error is not None:
                    summary.error = max(summary.error or 0.0, outcome.error)

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def counts(self) -> dict[Status, int]:
        statuses: tuple[Status, ...] = ("passed", "failed", "declined")
        return {status: sum(o.status == status for o in self.outcomes) for status in statuses}

    def assert_passed(self) -> None:
        """Raise `AssertionError` with the failures, if there are any."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def to_json(self) -> dict[str, Any]:
        """Return the counts, the summaries, and every outcome but those that passed."""

        def fields(record: Outcome | KernelSummary) -> dict[str, Any]:
            values = {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}
            finite = record.error is not None and math.isfinite(record.error)
            return values | {"error": record.error if finite else None}

        return {
            "format_version": 1,
            "device": self.device,
            "passed": self.passed,
            "counts": self.counts,
            "kernels": [fields(summary) for summary in self.kernels.values()],
            "failures": [{"id": outcome.id, **fields(outcome)} for outcome in self.failures],
            "declined": [
                {"id": outcome.id, "reasons": dict(outcome.declined)}
                for outcome in self.outcomes
                if outcome.status == "declined"
            ],
        }

    def __str__(self) -> str:
        failures = self.failures
        lines = [", ".join(f"{n} {status}" for status, n in self.counts.items())]
        lines[0] += f" on {self.device}"
        lines += [f"{failure.id}\n    {failure.detail}" for failure in failures[:_SHOWN]]
        if len(failures) > _SHOWN:
            lines.append(f"and {len(failures) - _SHOWN} more")
        return "\n".join(lines)
