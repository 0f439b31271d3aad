"""Probes like modules once. A model has hundreds of modules, but only a few that differ."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from kitchen.integrations.patching.recogniser import UnconfirmedError
from kitchen.integrations.patching.stand_in import fingerprint

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_verdicts: ContextVar[dict[Hashable, Any]] = ContextVar("verdicts")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Keep verdicts for one walk of a model. After it, classes and configs may change."""
    token = _verdicts.set({})
    try:
        yield
    finally:
        _verdicts.reset(token)


def remembered(confirm: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Reuse the function's result, or its refusal, for arguments with the same fingerprint."""

    @functools.wraps(confirm)
    def confirm_once(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        verdicts = _verdicts.get({})
        key = (confirm, fingerprint((args, kwargs)))
        if key not in verdicts:
            kept = (args, kwargs)  # A fingerprint holds ids, which must not pass to other objects.
            try:
                verdicts[key] = (confirm(*args, **kwargs), None, kept)
            except UnconfirmedError as error:
                verdicts[key] = (None, str(error), kept)
        result, refusal, _ = verdicts[key]
        if refusal is not None:
            raise UnconfirmedError(refusal)
        return result

    return confirm_once
