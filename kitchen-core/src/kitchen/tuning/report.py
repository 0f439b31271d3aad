"""What a run of the tuner found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kitchen.dispatch.call import Call
from kitchen.tuning import calls


@dataclass(frozen=True)
class Result:
    """One call that several kernels can serve.

    Attributes:
        count: How often it, or a call near it, was made.
        default, winner: Names of kernels. They are the same unless another was clearly faster.
        seconds: For one call, by kernel. It is empty if the call could not be measured.
        notes: Why a kernel or the call was left out.
        failed: A kernel or the measurement raised an error, or a kernel gave a wrong result.
        faulty: The kernels that did so. They win no call of this op.
        disturbed: The default's samples were far apart, as on a busy machine.
    """

    call: Call
    count: int
    default: str
    winner: str
    seconds: Mapping[str, float]
    notes: tuple[str, ...] = ()
    failed: bool = False
    faulty: tuple[str, ...] = ()
    disturbed: bool = False

    @property
    def gain(self) -> float:
        """How many times as fast as the default the winner is."""
        if self.winner == self.default:
            return 1.0
        return self.seconds[self.default] / self.seconds[self.winner]

    def to_json(self) -> dict[str, Any]:
        return {
            **calls.to_json(self.call),
            "device": str(self.call.device),
            "count": self.count,
            "default": self.default,
            "winner": self.winner,
            "seconds": dict(self.seconds),
            "notes": list(self.notes),
            "failed": self.failed,
            "faulty": list(self.faulty),
            "disturbed": self.disturbed,
        }


@dataclass(frozen=True, repr=False)
class Report:
    """The results of `kitchen.tune`, with the most work first. Print it.

    Attributes:
        uncontested: The number of further calls, which only one kernel can serve.
        file: Where the results were stored, if they were.
    """

    results: tuple[Result, ...]
    uncontested: int
    file: Path | None
    notes: tuple[str, ...] = ()

    @property
    def changed(self) -> tuple[Result, ...]:
        """The results whose winner is not the default."""
        return tuple(result for result in self.results if result.winner != result.default)

    def remarks(self) -> list[str]:
        """Return the notes of each result, and then those of the run.

        :meta private:
        """
        remarks = [*(f"{r.call}: {note}" for r in self.results for note in r.notes), *self.notes]
        if (disturbed := sum(r.disturbed for r in self.results)) > len(self.results) / 4:
            remarks.append(
                f"The times of {disturbed} of {len(self.results)} calls were unsteady. If the"
                " machine was busy, tune again when it is idle."
            )
        return remarks

    def summary(self) -> str:
        """:meta private:"""
        measured = [result for result in self.results if result.seconds]
        text = f"Calls measured: {len(measured)}. With a faster kernel: {len(self.changed)}."
        if self.uncontested:
            text += f" With only one kernel: {self.uncontested}."
        if self.changed:
            before = sum(r.count * r.seconds[r.default] for r in measured)
            after = sum(r.count * r.seconds[r.winner] for r in measured)
            text += f"\nThe measured calls take {1 - after / before:.1%} less time."
        return f"{text}\n{f'Stored in {self.file}' if self.file else 'Nothing was stored.'}"

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.file and str(self.file),
            "results": [result.to_json() for result in self.results],
            "uncontested": self.uncontested,
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        rows = [
            f"{result.call}: {result.winner} is {result.gain:.2f}x as fast as {result.default}"
            for result in self.changed
        ]
        return "\n".join([*rows, *self.remarks(), self.summary()])
