"""What `install` took over, as data and as text for a log."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """The result of `install`. It prints as a few lines.

    Attributes:
        version: That of comfy-kitchen, or None if it has no metadata.
        ops: For each device type, the ops of comfy-kitchen that Kitchen took over. The key "*"
            stands for a backend that serves all types.
        warnings: What was left out or is untried, and what to do about it.
    """

    version: str | None
    ops: Mapping[str, tuple[str, ...]]
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        library = f"comfy-kitchen {self.version}" if self.version else "comfy-kitchen"
        lines = []
        for device, names in self.ops.items():
            place = "any device" if device == "*" else device
            limit = "" if device == "cpu" else ", where it has no native kernel for a call"
            lines.append(f"Kitchen took over {len(names)} ops of {library} on {place}{limit}:")
            lines += textwrap.wrap(
                ", ".join(names), 100, initial_indent="  ", subsequent_indent="  "
            )
        return "\n".join([*(lines or [f"Kitchen took over no op of {library}."]), *self.warnings])
