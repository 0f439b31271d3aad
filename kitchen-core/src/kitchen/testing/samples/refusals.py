"""Calls that an op must refuse, each stated as a change to a valid one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kitchen.testing.sample import Invalid


def refuser(function: Callable[..., Any], **valid: Any) -> Callable[..., Invalid]:
    def refused(
        name: str, error: type[Exception], message: str, *, reads_data: bool = False, **changes: Any
    ) -> Invalid:
        return Invalid(name, function, {**valid, **changes}, error, message, reads_data=reads_data)

    return refused
