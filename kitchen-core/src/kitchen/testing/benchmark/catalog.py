"""Finds the rows of every op.

An op whose samples are `package.samples.family:name` has its rows in the list `WORKLOADS` of
`package.workloads.family`. An op that has none there is timed on its samples.
"""

import importlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

import torch

from kitchen.dispatch import modes, registry
from kitchen.dispatch.inputs import summary
from kitchen.dispatch.op import Op, ops
from kitchen.testing.benchmark import matrix_units, targets
from kitchen.testing.benchmark.sampled import sampled_rows
from kitchen.testing.benchmark.settings import CPU
from kitchen.testing.benchmark.startup import ImportTime
from kitchen.testing.benchmark.workload import Row, Workload
from kitchen.testing.scope import listed_names


class Named(Protocol):
    """A row, or its result."""

    @property
    def name(self) -> str: ...


NamedT = TypeVar("NamedT", bound=Named)


def _family_rows(op: Op) -> Sequence[Row]:
    parts = (op.samples or "").partition(":")[0].split(".")
    if "samples" not in parts:
        return ()
    module = ".".join("workloads" if part == "samples" else part for part in parts)
    try:
        return importlib.import_module(module).WORKLOADS
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return ()
        raise


def _rows_for(op: Op) -> Sequence[Row]:
    family = _family_rows(op)
    covered = {modes.op_name(row.function) for row in family if isinstance(row, Workload)}
    return family if op.name in covered else sampled_rows(op)


def rows(more: Iterable[Row] = (), *, device: torch.device | str = CPU) -> list[Row]:
    """Return the rows of every op and any `more`, in the order of the report."""
    device = torch.device(device)
    found: dict[str, Row] = {row.name: row for row in more}
    for op in ops:
        try:
            found.update({row.name: row for row in _rows_for(op)})
        except Exception as error:  # Whatever one plugin's data raises, the others go on.
            message = f"the benchmark leaves {op.name} out: {summary(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    twins_of = {"cpu": matrix_units.default_mode_rows, "cuda": matrix_units.invariant_rows}
    twins = twins_of[device.type](found.values()) if device.type in twins_of else []
    every = [*found.values(), *twins, ImportTime()]
    return sorted(every, key=lambda row: targets.rank(row.target))


def served_by(backends: Sequence[str], device: torch.device, among: Sequence[Row]) -> list[Row]:
    """Return the rows of the ops for which these backends, or kernels, have a kernel here.

    A backward row also needs a kernel for a backward op of its family, if the family has any.
    """
    served = {
        candidate.kernel.op
        for plugin in registry.plugins()
        for candidate in plugin.kernels_on(device.type)
        if candidate.name in backends or candidate.backend in backends
    }

    def is_served(row: Workload) -> bool:
        op = ops[modes.op_name(row.function)]
        backward = {other for other in ops if other.family == op.family and not other.samples}
        return op in served and not (row.gradients and backward and served.isdisjoint(backward))

    return [row for row in among if isinstance(row, Workload) and is_served(row)]


def matches(row: Named, pattern: str) -> bool:
    """Does the row's name contain every word of the pattern, in any case?"""
    return all(word in row.name.lower() for word in pattern.lower().split())


def matching(among: Sequence[NamedT], patterns: Iterable[str]) -> list[NamedT]:
    """Return the rows that match any pattern. A row's whole name matches that row alone."""
    names: set[str] = set()
    for pattern in patterns:
        found = [row.name for row in among if matches(row, pattern)]
        names.update([name for name in found if name.lower() == pattern.lower()] or found)
    return [row for row in among if row.name in names]


def select(patterns: Iterable[str] | str = (), *, headline: bool = False) -> list[Row]:
    """Return the rows that match any pattern, or all. `headline` keeps those of a quick run."""
    among = [row for row in rows() if row.headline or not headline]
    return matching(among, listed_names(patterns) or [""])
