"""Runs rows, and gathers their results."""

import contextlib
from collections.abc import Sequence

import torch

from kitchen.dispatch import modes
from kitchen.dispatch.inputs import summary
from kitchen.dispatch.meta import dtype_name
from kitchen.dispatch.selection import NoKernelError
from kitchen.testing import tf32, thread_count
from kitchen.testing.benchmark import catalog, machine, matrix_units, targets
from kitchen.testing.benchmark.memory import MemoryWorkload
from kitchen.testing.benchmark.peers import UnavailableError
from kitchen.testing.benchmark.results import Report, Result
from kitchen.testing.benchmark.settings import QUICK, Settings
from kitchen.testing.benchmark.workload import Row
from kitchen.testing.progress import Progress, silent


def _steps(rows: Sequence[Row], settings: Settings) -> list[tuple[Row, torch.dtype]]:
    """Return each row with each dtype that it runs in."""
    pairs = [
        (row, dtype)
        for index, dtype in enumerate(settings.dtypes)
        for row in rows
        if row.has_dtype or index == 0
    ]
    # Memory comes first, while no kernel holds scratch from an earlier row.
    return sorted(pairs, key=lambda pair: not isinstance(pair[0], MemoryWorkload))


def _measure(row: Row, dtype: torch.dtype, settings: Settings) -> Result:
    target = row.target.on(settings.device, dtype)
    result = Result(row.name, dtype_name(dtype) if row.has_dtype else None, target)
    try:
        result.arguments = row.describe(dtype)
        with modes.deterministic(target.deterministic):
            row.measure(dtype, settings, result)
    except UnavailableError as error:
        result.notes["Kitchen"] = str(error)
    except NoKernelError:
        result.notes["Kitchen"] = "no allowed kernel serves the call; `kitchen explain` says why"
    except Exception as error:  # The row fails, and the others go on.
        result.notes["Kitchen"], result.failed = summary(error), True
    return result


def run(rows: Sequence[Row], settings: Settings, *, progress: Progress | None = None) -> Report:
    """Measure the rows.

    Unless the peer `compile` is left out, this empties torch.compile's caches in memory.

    Args:
        progress: Takes the number of steps, and yields a function to call with each one's label.
    """
    results, steps = [], _steps(rows, settings)
    with contextlib.ExitStack() as stack:
        if settings.backends:
            stack.enter_context(modes.use(*settings.backends))
        if settings.threads is not None:
            stack.enter_context(thread_count.set_to(settings.threads))
        if settings.device.type != "cpu":
            stack.enter_context(torch.accelerator.device_index(settings.device.index))
        stack.enter_context(tf32.turned_off(settings.device))
        stack.enter_context(torch.enable_grad())
        described = machine.describe(settings)
        advance = stack.enter_context((progress or silent)(len(steps)))
        for row, dtype in steps:
            advance(row.name)
            results.append(_measure(row, dtype, settings))
    results.sort(key=lambda result: targets.rank(result.target))
    peers = {p.name: matrix_units.described_on(settings.device, p) for r in rows for p in r.peers}
    return Report(described, results, [p for p in peers.values() if p.name not in settings.without])


def quick(*, progress: Progress | None = None) -> Report:
    """Measure the rows of `select(headline=True)`, briefly and without torch.compile."""
    return run(catalog.select(headline=True), QUICK, progress=progress)
