"""What a tuning file holds, and which of it this machine would follow."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kitchen.dispatch.inputs import InputError
from kitchen.tuning import identity, winners
from kitchen.tuning.files import within
from kitchen.tuning.winners import Entry, Section


class Listed(NamedTuple):
    """A section. One that is `ignored`, for this reason, has no entries."""

    section: Section
    ignored: str | None
    entries: list[Entry]

    def heading(self) -> str:
        stored = self.section.identity
        name = stored.get("device_name", stored.get("cpu", "unknown"))
        threads = f", threads: {stored[identity.THREADS]}" if identity.THREADS in stored else ""
        head = f"{stored[identity.DEVICE]} ({name}{threads})."
        if self.ignored:
            return f"{head} Ignored here: {self.ignored}."
        changed = sum(entry.winner != entry.default for entry in self.entries)
        return f"{head} Calls measured: {len(self.entries)}. With a faster kernel: {changed}."

    def to_json(self) -> dict[str, Any]:
        return {"ignored": self.ignored, **self.section._asdict()}


def of(file: Path) -> list[Listed]:
    """List the sections. One that only needs another number of threads counts as followed."""
    with within(f"{file} is ignored"):
        return list(map(_listed, winners.read(file))) if os.path.exists(file) else []


def _devices(kind: str) -> list[torch.device]:
    if kind == "cpu":
        return [torch.device(kind)]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        return []
    return [torch.device(kind, index) for index in range(torch.accelerator.device_count())]


def _listed(section: Section) -> Listed:
    if not section.is_of(host := identity.of_host()):
        return Listed(section, winners.mismatch([section], host), [])
    stored = {name: value for name, value in section.identity.items() if name != identity.THREADS}
    reason = "there is no such device"
    for device in _devices(stored[identity.DEVICE]):
        if not (differences := identity.differences(stored, identity.of_device(device))):
            try:
                return Listed(section, None, section.entries(device))
            except InputError as error:
                return Listed(section, str(error), [])
        reason = differences[0]
    return Listed(section, reason, [])
