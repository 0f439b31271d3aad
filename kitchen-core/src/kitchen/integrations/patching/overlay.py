"""Copies a function with other globals or other code. Its module is untouched.

This reaches what a `forward` calls as a plain function, where there is no child to patch.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from kitchen.integrations.patching.recogniser import Function, UnconfirmedError


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield those of the code, and of all that is defined within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def globals_read(function: Function) -> dict[str, Any]:
    """Return the globals that a function names, looking through its decorators."""
    inner = inspect.unwrap(function)
    return own_globals_read(inner) if inspect.isfunction(inner) else {}


def own_globals_read(function: FunctionType) -> dict[str, Any]:
    scope, steps = function.__globals__, instructions(function.__code__)
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    return {name: scope[name] for name in names if name in scope}


def names_used(function: Function) -> tuple[str, ...]:
    """Return the globals and attributes that a function names, looking through its decorators."""
    inner = inspect.unwrap(function)
    return inner.__code__.co_names if inspect.isfunction(inner) else ()


def overlaid(function: Function, names: Mapping[str, Any]) -> Function:
    """Return a copy of the function, and of its decorators, in which `names` hide the globals."""

    def change(inner: FunctionType) -> FunctionType:
        if any(step.opname == "STORE_GLOBAL" for step in instructions(inner.__code__)):
            raise UnconfirmedError("its forward assigns to a global")
        scope = {**inner.__globals__, **names}
        # Given a module's name, Dynamo would read the globals from that module and not from here.
        scope.pop("__name__", None)
        return _like(inner, inner.__code__, scope, inner.__closure__)

    return _within_decorators(function, change)


def recoded(function: Function, code: CodeType, names: Mapping[str, Any]) -> Function:
    """Return a copy of the function, and of its decorators, that runs `code`.

    It shares the function's globals and free variables. `names` are further free variables.
    """

    def change(inner: FunctionType) -> FunctionType:
        cells = {name: CellType(value) for name, value in names.items()}
        cells.update(zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True))
        closure = tuple(cells[name] for name in code.co_freevars)
        return _like(inner, code, inner.__globals__, closure)

    return _within_decorators(function, change)


def _within_decorators(
    function: Function, change: Callable[[FunctionType], FunctionType]
) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise UnconfirmedError("its forward is not a plain function")
    wrapped, cells = vars(function).get("__wrapped__"), function.__closure__ or ()
    if not wrapped:
        return change(function)
    if not any(_holds(cell, wrapped) for cell in cells):
        raise UnconfirmedError("its forward has a decorator that cannot be copied")
    inner = _within_decorators(wrapped, change)
    closure = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in cells)
    result = _like(function, function.__code__, function.__globals__, closure)
    vars(result)["__wrapped__"] = inner
    return result


def _like(
    function: FunctionType,
    code: CodeType,
    scope: dict[str, Any],
    closure: tuple[CellType, ...] | None,
) -> FunctionType:
    # Dynamo keeps compiled code on the code object, so the stock function must not share it.
    result = FunctionType(code.replace(), scope, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    result.__module__ = function.__module__
    vars(result).update(vars(function))
    return result


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # The cell is empty.
        return False
