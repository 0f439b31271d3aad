"""Traces: a record of which kernel served each call."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from kitchen.dispatch.call import Call

if TYPE_CHECKING:
    from kitchen.dispatch.plan import Plan

# A thread's traces live in PyTorch's own thread-local state, because the autograd engine hands
# that on to the threads that run a device's backward pass.
_KEY = "kitchen.traces"

#: One item for each open trace of any thread. While it is empty, a call looks no further.
open_traces: list[None] = []


@dataclass(frozen=True)
class Record:
    """One call in a trace. `call` holds the metadata of its arguments."""

    op: str
    backend: str
    kernel: str
    call: Call = field(repr=False, compare=False)


def _traces() -> tuple[list[Record], ...]:
    if not torch._C._is_key_in_tls(_KEY):
        return ()
    traces: tuple[list[Record], ...] = torch._C._get_obj_in_tls(_KEY)
    return traces


def _keep(traces: tuple[list[Record], ...]) -> None:
    """An older torch takes over the caller's reference, which would free the tuple twice."""
    references = sys.getrefcount(traces)
    torch._C._stash_obj_in_tls(_KEY, traces)
    if sys.getrefcount(traces) == references:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(traces))


def record(plan: Plan) -> None:
    candidate = plan.candidate
    for calls in _traces():
        calls.append(Record(plan.call.op.name, candidate.backend, candidate.name, plan.call))


@contextlib.contextmanager
def trace() -> Iterator[list[Record]]:
    """Collect a record (`.op`, `.backend`, `.kernel`) for each call that this thread makes.

    Backward passes that start in the block and calls from compiled code are included.
    """
    calls: list[Record] = []
    _keep((*_traces(), calls))
    open_traces.append(None)
    try:
        yield calls
    finally:
        open_traces.pop()
        remaining = tuple(other for other in _traces() if other is not calls)
        if remaining or not hasattr(torch._C, "_remove_obj_from_tls"):
            _keep(remaining)
        else:
            torch._C._remove_obj_from_tls(_KEY)
