"""What `patch` replaced and what it left."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

_MAX_NAMES = 2


@dataclass(frozen=True)
class Entry:
    """One module.

    Attributes:
        name: As in `named_modules`.
        type: The name of its class.
        detail: The op that replaced it, or the reason why it was left.
    """

    name: str
    type: str
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `patch`. Printed, it has one row for each group of like modules.

    Attributes:
        replaced: The modules that now call Kitchen.
        left: The look-alikes that could not be confirmed, and the other modules that have
            parameters of their own or no children. After `quantize`, also each linear layer that
            stays in floats.
        deterministic: The guarantee that is bound to the replaced modules.
    """

    replaced: tuple[Entry, ...]
    left: tuple[Entry, ...]
    deterministic: str | None

    def __repr__(self) -> str:
        mode = f", bound to {self.deterministic} mode" if self.deterministic else ""
        sections = {
            f"Replaced {_count(self.replaced)}{mode}": _groups(self.replaced),
            f"Left {_count(self.left)}": _groups(self.left),
        }
        width = max((len(kind) for groups in sections.values() for kind, _ in groups), default=0)
        lines = []
        for heading, groups in sections.items():
            lines.append(heading)
            for (kind, detail), names in groups.items():
                lines.append(f"  {len(names):4}  {kind:{width}}  {detail}")
                # Where a class has several fates, its name does not say which modules are meant.
                if sum(other == kind for rows in sections.values() for other, _ in rows) > 1:
                    lines.append(f"  {'':4}  {'':{width}}  at {some(names)}")
        return "\n".join(lines)


def _count(entries: tuple[Entry, ...]) -> str:
    return f"{len(entries)} module{'' if len(entries) == 1 else 's'}"


def _groups(entries: Iterable[Entry]) -> dict[tuple[str, str], list[str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        groups.setdefault((entry.type, entry.detail), []).append(entry.name)
    return groups


def some(names: list[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
