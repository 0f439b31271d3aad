"""All that a function depends on besides its arguments. A probe's verdict rests on it."""

from __future__ import annotations

import hashlib
import inspect
from types import FunctionType
from typing import Any

import torch

from kitchen.integrations.patching.overlay import instructions, own_globals_read
from kitchen.integrations.patching.recogniser import Function, UnconfirmedError
from kitchen.integrations.patching.rewriting.source import meaning

_LIBRARIES = ("torch", "math", "builtins", "diffusers.utils")
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)


class Reach:
    """The function, its decorators and what they name, up to the libraries.

    Attributes:
        functions: All of those that are written in Python.
    """

    def __init__(self, function: Function) -> None:
        self.functions: list[FunctionType] = []
        self._constants: list[str] = []
        self._state: list[str] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._visit(function.__name__, function)

    @property
    def digest(self) -> str:
        codes = [meaning(function.__code__) for function in self.functions]
        return hashlib.sha256(repr((codes, self._constants, self._state)).encode()).hexdigest()

    def check_stateless(self) -> None:
        """Ask before a probe, whose random tables would otherwise end up in a user's cache."""
        if self._state:
            raise UnconfirmedError(f"it depends on `{self._state[0]}`, which may change")

    def watch(self) -> Function:
        """Return a function that says whether each global is still what it is now."""
        bindings = tuple(self._globals)

        def is_unchanged() -> bool:
            return all(scope.get(name) is value for scope, name, value in bindings)

        # Dynamo guards these globals where it traces the function itself.
        vars(is_unchanged)["_dynamo_marked_constant"] = True
        return is_unchanged

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _CONSTANTS):
            self._constants.append(repr(value))
        elif isinstance(value, tuple | frozenset):
            for item in value if isinstance(value, tuple) else sorted(value, key=repr):
                self._visit(name, item)
        elif not isinstance(value, FunctionType):
            is_code = inspect.isclass(value) or inspect.isbuiltin(value)
            # A builtin without a module is a method, such as the `get` of a dictionary.
            home = value.__name__ if inspect.ismodule(value) else is_code and value.__module__
            if _is_library(home):
                self._constants.append(value.__name__)
            else:
                self._state.append(name)
        elif _is_library(value.__globals__.get("__name__")):
            self._constants.append(value.__code__.co_qualname)
            self._visit(name, getattr(value, "__wrapped__", None))
        elif value not in self.functions:
            self._enter(value)

    def _enter(self, function: FunctionType) -> None:
        self.functions.append(function)
        code = function.__code__
        self._state += [
            step.argval
            for step in instructions(code)
            if step.opname in ("STORE_GLOBAL", "STORE_ATTR")
            or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        ]
        read = own_globals_read(function)
        self._globals += [(function.__globals__, *binding) for binding in read.items()]
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }
        free = inspect.getclosurevars(function).nonlocals
        for values in (read, defaults, free, vars(function)):
            for name, value in values.items():
                self._visit(name, value)


def _is_library(module: object) -> bool:
    return isinstance(module, str) and any(
        f"{module}.".startswith(f"{library}.") for library in _LIBRARIES
    )
