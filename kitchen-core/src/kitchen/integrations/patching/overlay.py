"""Copies a function so that some of its global names mean something else. Its module is untouched.

This reaches what a `forward` calls as a plain function, where there is no child to patch.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from kitchen.integrations.patching.recogniser import Function, UnconfirmedError


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def globals_read(function: Function) -> dict[str, Any]:
    """Return the globals that a function names, looking through its decorators."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return {}
    names = [step.argval for step in _instructions(inner.__code__) if step.opname == "LOAD_GLOBAL"]
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


def names_used(function: Function) -> tuple[str, ...]:
    """Return the globals and attributes that a function names, looking through its decorators."""
    inner = inspect.unwrap(function)
    return inner.__code__.co_names if inspect.isfunction(inner) else ()


def overlaid(
    function: Function, names: Mapping[str, Any], code: CodeType | None = None
) -> Function:
    """Return a copy of the function, and of its decorators, in which `names` hide the globals.

    `code` takes the place of the innermost function's own.
    """
    if not isinstance(function, FunctionType):
        raise UnconfirmedError("its forward is not a plain function")
    scope, closure = function.__globals__, function.__closure__
    attributes = dict(vars(function))
    if wrapped := attributes.get("__wrapped__"):
        if not any(_holds(cell, wrapped) for cell in closure or ()):
            raise UnconfirmedError("its forward has a decorator that cannot be copied")
        inner = attributes["__wrapped__"] = overlaid(wrapped, names, code)
        closure = tuple(CellType(inner) if _holds(c, wrapped) else c for c in closure or ())
    else:
        if any(step.opname == "STORE_GLOBAL" for step in _instructions(function.__code__)):
            raise UnconfirmedError("its forward assigns to a global")
        scope = {**scope, **names}
        # Given a module's name, Dynamo would read the globals from that module and not from here.
        scope.pop("__name__", None)
    # Dynamo keeps compiled code on the code object, so the stock function must not share it.
    if wrapped or code is None:
        code = function.__code__.replace()
    result = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    result.__module__ = function.__module__
    vars(result).update(attributes)
    return result


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False
