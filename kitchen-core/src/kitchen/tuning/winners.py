"""The tuning file. It has one section for each identity, so machines can share a home folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kitchen.dispatch import disk
from kitchen.dispatch.call import Call
from kitchen.dispatch.inputs import InputError, shown
from kitchen.tuning import calls, files, identity
from kitchen.tuning.files import UnreadableError, field, within
from kitchen.tuning.identity import Identity
from kitchen.tuning.nearness import place_of

FORMAT = files.Format("kitchen tuning", 1, "sections")

_META = torch.device("meta")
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
        """Return the results, but for those of ops that are not installed in that form."""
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
    try:
        return Entry(calls.from_json(record, device), default, winner, seconds)
    except calls.UnknownOpError:
        return None


def _section(record: object) -> Section:
    stored = field(record, "identity", dict)
    for name in (identity.DEVICE, *stored):
        if not name.isprintable():
            raise InputError(f"`identity` has {shown(name)}, but needs plain names")
        field(stored, name, str)
    return Section(stored, field(record, "results", list))


def location() -> Path:
    """Return the file that this process would follow."""
    file, named = disk.tuning_file()
    if file is None:
        cause = "KITCHEN_TUNING switches tuning off" if named else "there is no home folder"
        raise InputError(f"{cause}, so there is no tuning file: set KITCHEN_TUNING to a path")
    return file


def read(file: Path) -> list[Section]:
    """Return the sections. Only its own set-up can judge a section's results."""
    sections = []
    for number, record in enumerate(FORMAT.read(file), 1):
        with within(f"it is damaged: section {number}"):
            sections.append(_section(record))
    return sections


def check_replaceable(file: Path) -> None:
    """Refuse to overwrite a file whose contents could not be carried over, unless it is damaged."""
    files.check_writable(file)
    if not os.path.exists(file):
        return
    try:
        FORMAT.read(file)
    except UnreadableError as error:
        raise InputError(
            f"no results can be added to {file}, since {error}: set KITCHEN_TUNING to another path"
        ) from None
    except InputError:
        _check_kind(file)


def _check_kind(file: Path) -> None:
    """Refuse another kind of file, which KITCHEN_TUNING may name by mistake."""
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


def _locked(file: Path) -> contextlib.AbstractContextManager[None]:
    """The lock lies beside the file, since those who share that need not share a cache."""
    return disk.locked_by(Path(f"{os.path.realpath(file)}.lock"))


def merge(
    file: Path, here: Identity, entries: Sequence[Entry], faulty: Container[tuple[str, str]] = ()
) -> str | None:
    """Add results to what the file holds now. Other set-ups' sections stay as they are.

    Each pair of an op and a kernel in `faulty` loses what it had won. If damaged parts of the file
    were left out, return a note.
    """
    damage: list[str] = []
    with _locked(file):
        check_replaceable(file)
        records, others, older = [], [], []
        with _noting(damage):
            records = FORMAT.read(file) if os.path.exists(file) else []
        for number, record in enumerate(records, 1):
            with _noting(damage), within(f"section {number}"):
                if (section := _section(record)).identity == here:
                    older += section.results
                else:
                    others.append(record)
        fresh, kept = [(entry.default, place_of(entry.call)) for entry in entries], []
        for number, record in enumerate(older, 1):
            with _noting(damage), within(f"result {number}"):
                if (old := _entry(record, _META)) is not None:
                    place = place_of(old.call)
                    if any(name == old.default and place.is_same(at) for name, at in fresh):
                        continue
                    if (old.call.op.name, old.winner) in faulty:
                        record["winner"] = old.default
                kept.append(record)
        copy = _copy(file) if damage else None
        own = Section(here, kept + [entry.to_json() for entry in entries])
        FORMAT.write(file, [*others, own._asdict()])
    return copy and f"Damaged contents were left out ({damage[0]}). The old file is now {copy}"


@contextlib.contextmanager
def _noting(damage: list[str]) -> Iterator[None]:
    try:
        yield
    except UnreadableError:
        raise
    except InputError as error:
        damage.append(str(error))


def _copy(file: Path) -> str:
    """Keep a damaged file, which its owner may be able to mend, under a name of its own."""
    try:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()[:8]
        return shutil.copyfile(file, f"{os.path.realpath(file)}.damaged-{digest}")
    except OSError as error:
        raise InputError(f"{file} is damaged, and cannot be copied: {error.strerror}") from None


def remove(file: Path) -> bool:
    """Delete the file, and say whether there was one."""
    if not os.path.lexists(file):
        return False
    files.check_writable(file)
    _check_kind(file)
    with _locked(file):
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
