"""The tuning file. It has one section for each identity, so machines can share a home folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kitchen.dispatch import disk
from kitchen.dispatch.call import Call
from kitchen.tuning import calls, files, identity
from kitchen.tuning.files import InputError, field, shown, within
from kitchen.tuning.identity import Identity
from kitchen.tuning.nearness import Place, place_of

FORMAT = files.Format("kitchen tuning", 1, "sections")

_LOCK = "tuning"
_HEAD_BYTES = 256


class Entry(NamedTuple):
    """One measured call. If `winner` is the `default`, it keeps other winners from its place."""

    call: Call
    default: str
    winner: str
    seconds: Mapping[str, float]

    @property
    def gain(self) -> float:
        return self.seconds[self.default] / self.seconds[self.winner]

    def to_json(self) -> dict[str, Any]:
        seconds = {name: float(f"{value:.4g}") for name, value in self.seconds.items()}
        outcome = {"default": self.default, "winner": self.winner, "seconds": seconds}
        return calls.to_json(self.call) | outcome


class Section(NamedTuple):
    """The results for one identity. They stay JSON, since another version may have other ops."""

    identity: Identity
    results: list[Any]

    def entries(self, device: torch.device) -> list[Entry]:
        """Return the results, but for those of ops that are not installed."""
        found = []
        for number, record in enumerate(self.results, 1):
            with within(f"it is damaged: result {number}"):
                if entry := _entry(record, device):
                    found.append(entry)
        return found

    def is_of(self, part: Identity) -> bool:
        return part.items() <= self.identity.items()


def _entry(record: object, device: torch.device) -> Entry | None:
    default, winner = field(record, "default", str), field(record, "winner", str)
    seconds = field(record, "seconds", dict)
    for name in (default, winner, *seconds):
        time = seconds.get(name)
        if not isinstance(time, int | float) or isinstance(time, bool) or not 0 < time < 1e9:
            raise InputError(f"`seconds` has {shown(time)} for {shown(name)}, but needs a time")
    call = calls.from_json(record, device)
    return None if call is None else Entry(call, default, winner, seconds)


def location() -> Path:
    """Return the file that this process would follow."""
    file, named = disk.tuning_file()
    if file is None:
        cause = "KITCHEN_TUNING switches tuning off" if named else "there is no home folder"
        raise InputError(f"{cause}, so there is no tuning file: set KITCHEN_TUNING to a path")
    return file


def read(file: Path) -> list[Section]:
    """Return the sections. The results of those that are of this host have been checked."""
    sections, host = [], identity.of_host()
    for number, record in enumerate(FORMAT.read(file), 1):
        with within(f"it is damaged: section {number}"):
            stored = field(record, "identity", dict)
            for name in (identity.DEVICE, *stored):
                if not name.isprintable():
                    raise InputError(f"`identity` has {shown(name)}, but needs plain names")
                field(stored, name, str)
            sections.append(Section(stored, field(record, "results", list)))
        if sections[-1].is_of(host):
            sections[-1].entries(torch.device("meta"))
    return sections


def check_replaceable(file: Path) -> None:
    """Refuse to overwrite another kind of file, which KITCHEN_TUNING may name by mistake."""
    files.check_writable(file)
    if not os.path.exists(file) or not disk.tuning_file()[1]:
        return
    with contextlib.suppress(InputError):
        FORMAT.read(file)
        return
    with contextlib.suppress(OSError), file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
        if not head or f'"{FORMAT.name}"'.encode() in head:
            return
    raise InputError(
        f"KITCHEN_TUNING names {file}, which is not a tuning file: name another, or delete it"
    )


def merge(file: Path, here: Identity, entries: Sequence[Entry]) -> str | None:
    """Add results to what the file holds now. If that is lost, say why."""
    with disk.locked(_LOCK, os.path.realpath(file)):
        check_replaceable(file)
        sections, lost = [], None
        try:
            sections = read(file) if os.path.exists(file) else []
        except InputError as error:
            lost = f"{file} was replaced, since {error}"
        fresh = [(entry.default, place_of(entry.call)) for entry in entries]
        older = [record for s in sections if s.identity == here for record in s.results]
        kept = [record for record in older if not _is_superseded(record, fresh)]
        sections = [section for section in sections if section.identity != here]
        sections.append(Section(here, kept + [entry.to_json() for entry in entries]))
        FORMAT.write(file, [section._asdict() for section in sections])
    return lost


def _is_superseded(record: object, fresh: Sequence[tuple[str, Place]]) -> bool:
    if (entry := _entry(record, torch.device("meta"))) is None:
        return False
    place = place_of(entry.call)
    return any(default == entry.default and place.is_same(other) for default, other in fresh)


def remove(file: Path) -> bool:
    """Delete the file, and say whether there was one."""
    if not os.path.lexists(file):
        return False
    with disk.locked(_LOCK, os.path.realpath(file)):
        check_replaceable(file)
        try:
            file.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{file} cannot be removed: {error.strerror}") from None
    return True


def mismatch(sections: Sequence[Section], here: Identity) -> str:
    """Say how the nearest of some sections differs from an identity, or from its host's part."""
    whole = identity.DEVICE in here
    stored = [{k: v for k, v in s.identity.items() if whole or k in here} for s in sections]
    return min((identity.differences(each, here) for each in stored), key=len)[0]
