"""What a run found."""

import statistics
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from kitchen.testing.benchmark.peers import Peer
from kitchen.testing.benchmark.targets import Status, Target

#: The name and version of a report's JSON. `stored` reads it.
FORMAT = "kitchen benchmark"
FORMAT_VERSION = 1


class Figure(NamedTuple):
    """The median of some samples, their quartiles, and the peer's spelling that gave them."""

    value: float
    low: float
    high: float
    samples: int
    spelling: str | None = None

    @classmethod
    def of(cls, samples: Sequence[float], spelling: str | None = None) -> "Figure":
        """:meta private:"""
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0], 1, spelling)
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, low, high, len(samples), spelling)


@dataclass
class Result:
    """One row in one dtype.

    Attributes:
        kitchen: Kitchen's figure, or None if it could not be measured.
        peers: The figure of each peer that was measured.
        notes: For each contender that has no figure, or lost a spelling, why.
        kernels: What served Kitchen's call, according to `kitchen.trace`.
        peak_bytes: The most bytes that Kitchen's first call held beyond its outputs, if measured.
        failed: Kitchen raised, or no peer agrees with its results.
    """

    name: str
    dtype: str | None
    target: Target
    unit: Literal["seconds", "bytes"] = "seconds"
    arguments: str = ""
    kitchen: Figure | None = None
    peers: dict[str, Figure] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    kernels: tuple[str, ...] = ()
    bytes_moved: int | None = None
    peak_bytes: int | None = None
    failed: bool = False

    @property
    def _figures(self) -> dict[str, float]:
        return {name: figure.value for name, figure in self.peers.items()}

    @property
    def status(self) -> Status:
        if self.failed:
            return "failed"
        if self.kitchen is None:
            return "not judged"
        return self.target.judge(self.kitchen.value, self._figures)

    @property
    def missed_peers(self) -> set[str]:
        """The peers against which a missed target fell short.

        :meta private:
        """
        if self.kitchen is None or self.status != "missed":
            return set()
        return {
            peer
            for limit in self.target.limits
            for peer, value in self._figures.items()
            if limit.judge(self.kitchen.value, {peer: value}) == "missed"
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype,
            "arguments": self.arguments,
            "kernels": self.kernels,
            "bytes_moved": self.bytes_moved,
            "peak_bytes": self.peak_bytes,
            "unit": self.unit,
            "kitchen": self.kitchen and self.kitchen._asdict(),
            "peers": {name: figure._asdict() for name, figure in self.peers.items()},
            "notes": self.notes,
            "target": {
                "title": self.target.title,
                "deterministic": self.target.deterministic,
                "needs": self.target.needs,
                "limits": [asdict(limit) for limit in self.target.limits],
            },
            "status": self.status,
        }


@dataclass(frozen=True)
class Report:
    """The results of one run, the machine that gave them, and the peers that were asked."""

    machine: Mapping[str, Any]
    results: Sequence[Result]
    peers: Sequence[Peer] = ()

    @property
    def counts(self) -> dict[Status, int]:
        """How many results have each status."""
        found = [result.status for result in self.results]
        return {status: found.count(status) for status in get_args(Status)}

    def without(self, peers: Container[str]) -> "Report":
        """Return the report as if these peers had been left out of the run.

        :meta private:
        """
        results = [
            replace(
                result,
                peers={name: figure for name, figure in result.peers.items() if name not in peers},
                notes={name: note for name, note in result.notes.items() if name not in peers},
            )
            for result in self.results
        ]
        return Report(self.machine, results, [p for p in self.peers if p.name not in peers])

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "machine": dict(self.machine),
            "results": [result.to_json() for result in self.results],
            "peers": [
                {"name": peer.name, "description": peer.description, "yardstick": peer.yardstick}
                for peer in self.peers
            ],
            "counts": self.counts,
        }
