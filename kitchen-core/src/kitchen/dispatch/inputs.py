"""What the tools share in checking a user's options and files, and in quoting them."""

from __future__ import annotations

from typing import Any

import torch

#: Beyond the system's limit, OpenMP ends the process.
MOST_THREADS = 1024

_SHOWN = 60


class InputError(ValueError):
    """An argument or a file cannot be used. The message says what came and what is needed."""


def shown(value: object) -> str:
    """Return a value on one line, short, and with no control character."""
    text = repr(value)
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def summary(error: BaseException, most: int | None = None) -> str:
    """Return an error's type and at most so many characters of its first line."""
    return f"{type(error).__name__}: {first_line(error)[:most]}"


def present_device(value: Any, named: str = "`device` is") -> torch.device:
    """Return a device that computes, with its index, as its tensors give it."""
    try:
        found = torch.empty(1, device=value).device
    except Exception as error:  # Each build of PyTorch has its own error for a device it lacks.
        cause = first_line(error).partition(". ")[0]  # Pages of advice may follow.
        raise InputError(
            f"{named} {shown(str(value))}, but must be a device that is here: {cause}"
        ) from error
    if found.type == "meta":
        raise InputError(f"{named} 'meta', but must be a device that is here, and computes")
    return found
