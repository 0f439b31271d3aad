"""The `kitchen_select` plugin that follows the tuning file, which it reads when first asked."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
from torch.utils.data import get_worker_info

from kitchen.dispatch import registry
from kitchen.dispatch.call import Call
from kitchen.dispatch.hooks import hookimpl
from kitchen.dispatch.inputs import InputError
from kitchen.dispatch.kernel import API_VERSION, Candidate
from kitchen.dispatch.op import Op
from kitchen.tuning import identity, winners
from kitchen.tuning.nearness import REACH, Place, place_of
from kitchen.tuning.winners import Entry, Section

#: The measured calls, by their default kernel and their form.
_Table = dict[tuple[str, Hashable], list[tuple[Place, Entry]]]


def _installed() -> object:
    """Return what changes when a plugin comes or goes, or an op is defined."""
    return registry.plugins(), len(registry.ops)


class _Device:
    """What the file says of one device, with the plugins that the process has now."""

    def __init__(self, sections: Sequence[Section], device: torch.device) -> None:
        self.installed = _installed()
        self.is_cpu = device.type == "cpu"
        self.sections = [s for s in sections if s.identity[identity.DEVICE] == device.type]
        self.identity: identity.Identity = {}
        self.fault: str | None = None
        self.ops_with_winners: set[Op] = set()
        #: By the number of threads, which only the CPU has.
        self.tables: dict[str | None, _Table] = {}
        if not self.sections:
            return
        try:
            self.identity = identity.of_device(device)
        except Exception as error:  # A backend's fingerprint may raise anything.
            self.fault = f"{device} cannot be identified ({type(error).__name__}: {error})"
            return
        for section in self.sections:
            stored = dict(section.identity)
            threads = stored.pop(identity.THREADS, None)
            if stored != self.identity:
                continue
            try:
                entries = section.entries(device)
            except InputError as error:
                self.fault = str(error)
            else:
                self._add(self.tables.setdefault(threads, {}), entries)

    def _add(self, table: _Table, entries: Sequence[Entry]) -> None:
        for entry in entries:
            place = place_of(entry.call)
            table.setdefault((entry.default, place.form), []).append((place, entry))
            if entry.winner != entry.default:
                self.ops_with_winners.add(entry.call.op)

    def table(self) -> _Table | None:
        return self.tables.get(str(torch.get_num_threads()) if self.is_cpu else None)


class Tuner:
    """Chooses the winner of the nearest measured call. Selection decides when it has a say."""

    KITCHEN_API = API_VERSION

    def __init__(self, file: Path) -> None:
        self._file = file
        self._devices: dict[torch.device, _Device] = {}
        self._has_warned = False
        self._sections: list[Section] | None = None

    def _read(self) -> list[Section]:
        if self._sections is None:
            try:
                stored, host = winners.read(self._file), identity.of_host()
                sections = [section for section in stored if section.is_of(host)]
                if stored and not sections:
                    raise InputError(_foreign(stored, host))
            except InputError as error:
                self._sections = []
                self._ignore(str(error))
            else:
                self._sections = sections
        return self._sections

    def _ignore(self, reason: str) -> None:
        # A DataLoader's workers have one thread, and each would say so again in every epoch.
        if not self._has_warned and get_worker_info() is None:
            self._has_warned = True
            warnings.warn(
                f"Kitchen ignores the tuning file {self._file}: {reason}. Run `kitchen tune`"
                " here, or set KITCHEN_TUNING=off.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _table(self, known: _Device) -> _Table:
        table = known.table()
        if table is None and known.sections and not self._has_warned:
            self._ignore(
                known.fault or _foreign(known.sections, identity.with_threads(known.identity))
            )
        return table or {}

    def has_winners(self, op: Op, device: torch.device) -> bool:
        known = self._devices.get(device)
        if known is None or known.installed != _installed():
            known = self._devices[device] = _Device(self._read(), device)
        self._table(known)  # It warns if the results do not hold here.
        return op in known.ops_with_winners

    def _choice(
        self, call: Call, candidates: Sequence[Candidate]
    ) -> tuple[Candidate, Entry] | None:
        if len(candidates) < 2 or (known := self._devices.get(call.device)) is None:
            return None
        # A winner has beaten one default, and says nothing of a call that has another.
        place, least, nearest = place_of(call), math.inf, None
        for other, entry in self._table(known).get((candidates[0].name, place.form), ()):
            if (distance := place.distance(other, REACH)) < least:
                least, nearest = distance, entry
        for candidate in candidates[1:]:
            if nearest is not None and candidate.name == nearest.winner:
                return candidate, nearest
        return None

    @hookimpl(trylast=True)
    def kitchen_select(self, call: Call, candidates: Sequence[Candidate]) -> Candidate | None:
        choice = self._choice(call, candidates)
        return choice and choice[0]

    def reasons(self, call: Call, candidates: Sequence[Candidate]) -> tuple[str, str] | None:
        if (choice := self._choice(call, candidates)) is None:
            return None
        _, entry = choice
        return (
            f"tuned: {entry.gain:.2f}x as fast as {entry.default}",
            f"Tuning made this choice, from the times of {entry.call} in {self._file}",
        )


def _foreign(sections: Sequence[Section], here: identity.Identity) -> str:
    return f"it is of another machine or set-up ({winners.mismatch(sections, here)})"
