"""Saved traces: each distinct call of a `kitchen.trace()`, and how often it was made."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from kitchen.dispatch.call import Call
from kitchen.dispatch.inputs import InputError, shown
from kitchen.dispatch.tracing import Record
from kitchen.tuning import calls as stored_calls
from kitchen.tuning.files import Format, field, whole, within

FORMAT = Format("kitchen trace", 1, "calls")


class Counted(NamedTuple):
    call: Call
    times: int


def count(name: str, records: Iterable[Record]) -> list[Counted]:
    """Return the distinct calls of the argument `name`, in the order of their first use."""
    if isinstance(records, str | bytes) or not isinstance(records, Iterable):
        came = type(records).__name__
        raise TypeError(f"`{name}` must be the list of a kitchen.trace(), but is {came}")
    found: dict[object, Counted] = {}
    for record in records:
        if not isinstance(record, Record):
            came = type(record).__name__
            raise TypeError(f"`{name}` holds a {came}, but must be the list of a kitchen.trace()")
        call = record.call
        key = (call.op, call.tensors, call.scalars)
        found[key] = Counted(call, found[key].times + 1 if key in found else 1)
    if not found:
        raise InputError(f"`{name}` is empty, but needs a call: no Kitchen op ran in the trace")
    return list(found.values())


def save_trace(calls: Iterable[Record], file: str | os.PathLike[str]) -> None:
    """Write the calls of a `kitchen.trace()` to a JSON file, for `kitchen tune`.

    It holds each distinct call once, with its count: shapes, strides, dtypes, the device and the
    scalar arguments, and no tensor's data. An existing file is replaced.
    """
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"`file` must be a path, but is {type(file).__name__}")
    FORMAT.write(
        Path(file),
        [
            stored_calls.to_json(call) | {"device": str(call.device), "count": times}
            for call, times in count("calls", calls)
        ],
    )


def load(file: Path, device: torch.device | None) -> tuple[list[Counted], list[str]]:
    """Return the calls, on their own devices or all on another, and notes on those left out."""
    found, unknown = [], dict[str, None]()
    with within(f"{file} cannot be used as a trace"):
        for number, record in enumerate(FORMAT.read(file), 1):
            with within(f"call {number}"):
                recorded = field(record, "device", str)
                times = whole("count", record.get("count"), least=1)
                try:
                    call = stored_calls.from_json(record, device or _device(recorded))
                except stored_calls.UnknownOpError as error:
                    unknown[str(error)] = None
                else:
                    found.append(Counted(call, times))
        if not found:
            raise InputError("; ".join(unknown) or "it is empty")
    return found, [f"Calls were left out: {reason}" for reason in unknown]


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise InputError(
            f"`device` is {shown(name)}, which PyTorch does not know here; name another to tune on"
        ) from None
