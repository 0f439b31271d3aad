"""Runs the first-use check on demand."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from kitchen.dispatch import modes, registry
from kitchen.dispatch.examination import Status
from kitchen.dispatch.first_use import Ledger, label
from kitchen.dispatch.inputs import present_device
from kitchen.testing.progress import Progress, silent
from kitchen.testing.scope import listed_names


@dataclass(frozen=True)
class FirstUse:
    """What the first-use check made of one kernel."""

    kernel: str
    op: str
    status: Status
    detail: str


def _present(device: torch.device | str) -> torch.device:
    """Allocate nothing on an accelerator. One that is exclusive would be lost to the child."""
    with contextlib.suppress(RuntimeError):  # `present_device` words the error.
        found, accelerator = torch.device(device), torch.accelerator.current_accelerator()
        is_accelerator = accelerator is not None and found.type == accelerator.type
        if is_accelerator and (found.index or 0) < torch.accelerator.device_count():
            return found
    return present_device(device)


def check_first_use(
    *backends: str,
    device: torch.device | str = "cpu",
    ops: Iterable[str | Callable[..., Any]] | str = (),
    progress: Progress | None = None,
) -> list[FirstUse]:
    """Check the untested kernels now, in a child process, and replace their stored verdicts.

    Args:
        backends: Names of backends or of their kernels. The default is every available backend
            that serves the device.
        device: Where the kernels run.
        ops: Only the kernels for these ops.
        progress: Shows how far the run has come.
    """
    device = _present(device)
    for name in backends:
        modes.check_backend_name(name)
    op_names = {modes.op_name(op) for op in listed_names(ops)}
    named = {name.partition(".")[0] for name in backends}

    work = []
    for plugin in registry.plugins():
        if plugin.name in named and not plugin.serves(device.type):
            raise ValueError(f"{plugin.name} does not serve {device.type}: name its device")
        if plugin.name in named and not (info := plugin.info()).available:
            raise ValueError(f"{plugin.name} is {info.status}: {info.reason}")
        if plugin.name in named or (not named and plugin.serves(device.type)):
            ledger = Ledger.of(plugin, device)
            candidates = [
                candidate
                for candidate in ledger.untested()
                if (not backends or candidate.backend in backends or candidate.name in backends)
                and (not op_names or candidate.kernel.op.name in op_names)
            ]
            work += [(ledger, candidates)] if candidates else []

    results = []
    total = sum(len(candidates) for _, candidates in work)
    try:
        with (progress or silent)(total) as advance:
            for ledger, candidates in work:
                found = ledger.check(candidates, again=True, advance=advance)
                results += [
                    FirstUse(c.name, c.kernel.op.name, *found[label(c)]) for c in candidates
                ]
    finally:
        registry.forget_choices()
    return results
