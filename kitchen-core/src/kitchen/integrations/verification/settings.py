"""Checks the options of `verify`, before anything is loaded or run."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kitchen.dispatch.inputs import MOST_THREADS, InputError
from kitchen.integrations.patching.tensors import KERNEL_DTYPES

Guarantee = Literal["invariant", "portable"]

CELLS = (
    "batch",
    "single",
    "chunked",
    "left-padded",
    "right-padded",
    "permuted",
    "packed",
    "decode",
    "threads",
    "accuracy",
)
#: Each is a process, and they start before it is known whether their number divides the model.
MOST_RANKS = 64


@dataclass(frozen=True)
class Settings:
    """How the model runs, here and in each rank."""

    device: torch.device
    backends: tuple[str, ...]
    deterministic: Guarantee
    stock: bool


def is_whole(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int):
        return isinstance(value, float)
    return abs(value) <= sys.float_info.max


def count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not is_whole(value) or not least <= value <= most:
        limit = f" to {most}" if most < math.inf else ""
        raise InputError(f"`{name}` must be a whole number from {least}{limit}, but is {value!r}")
    return value


def _several(values: Any) -> tuple[Any, ...]:
    single = isinstance(values, str) or not isinstance(values, Iterable)
    return (values,) if single else tuple(values)


def counts(name: str, values: object, most: int) -> tuple[int, ...]:
    return tuple(sorted({count(name, value, most=most) for value in _several(values)}))


def thread_counts(values: object) -> tuple[int, ...]:
    """By default one below the present count and one above. A single thread may take hours."""
    if values is None:
        present = torch.get_num_threads()
        return (present // 2, present + 1) if present > 1 else (2, 3)
    if not (wanted := counts("threads", values, MOST_THREADS)):
        raise InputError("`threads` is empty, but must hold a count; `cells` can leave them out")
    return wanted


def names(name: str, values: object) -> tuple[str, ...]:
    found = _several(values)
    if not all(isinstance(value, str) and value for value in found):
        raise InputError(f"`{name}` must hold names, but is {values!r}")
    return tuple(dict.fromkeys(found))


def cells(values: object) -> tuple[str, ...]:
    wanted = CELLS if values is None else names("cells", values)
    for name in wanted:
        if name not in CELLS:
            raise InputError(f"`cells` has {name!r}, but must be among {', '.join(CELLS)}")
    return wanted


def tolerance(name: str, value: Any) -> float:
    if not is_number(value) or not 0 <= value < math.inf:
        raise InputError(f"`{name}` must be a finite number from 0, but is {value!r}")
    return float(value)


def dtype(value: object, what: str = "`dtype`") -> torch.dtype:
    if not isinstance(value, torch.dtype) or value not in KERNEL_DTYPES:
        raise InputError(f"{what} must be torch.bfloat16, float16 or float32, but is {value!r}")
    return value


def guarantee(value: Any) -> Guarantee:
    if value is True:
        return "invariant"
    if value not in ("invariant", "portable"):
        raise InputError(f"`deterministic` must be 'invariant' or 'portable', but is {value!r}")
    return value
