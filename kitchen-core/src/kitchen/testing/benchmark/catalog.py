"""Finds the rows of every op.

An op whose samples are `package.samples.family:name` has its rows in the list `WORKLOADS` of
`package.workloads.family`. An op that has none there is timed on its samples.
"""

import importlib
import warnings
from collections.abc import Iterable, Sequence

from kitchen.dispatch import modes
from kitchen.dispatch.op import Op, ops
from kitchen.testing.benchmark import targets
from kitchen.testing.benchmark.results import summary
from kitchen.testing.benchmark.sampled import sampled_rows
from kitchen.testing.benchmark.startup import ImportTime
from kitchen.testing.benchmark.workload import Row, Workload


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


def rows() -> list[Row]:
    """Return every row, in the order of the report."""
    found: dict[str, Row] = {}
    for op in ops:
        try:
            found.update({row.name: row for row in _rows_for(op)})
        except Exception as error:  # Whatever one plugin's data raises, the others go on.
            message = f"the benchmark leaves {op.name} out: {summary(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return sorted([*found.values(), ImportTime()], key=lambda row: targets.rank(row.target))


def matches(row: Row, pattern: str) -> bool:
    """Does the row's name contain every word of the pattern, in any case?"""
    return all(word in row.name.lower() for word in pattern.lower().split())


def select(patterns: Iterable[str] = (), *, headline: bool = False) -> list[Row]:
    """Return the rows that match any pattern, or all. `headline` keeps those of a quick run."""
    wanted = list(patterns) or [""]
    kept = [row for row in rows() if row.headline or not headline]
    return [row for row in kept if any(matches(row, pattern) for pattern in wanted)]
