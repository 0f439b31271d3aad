"""A digest of what a reference computes, found without tracing it, which would take seconds.

It covers the function's code, and all that it reaches through globals, closures, defaults and
imports. Of a module it covers what any of that code names. PyTorch, NumPy and the standard
library count by their versions.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import importlib.util
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kitchen.backend import Op, ops

_LITERALS = (types.NoneType, types.EllipsisType, int, float, complex, str, bytes, torch.dtype)


def _is_versioned(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            yield from _codes(value)


def _imported(steps: list[dis.Instruction], package: str | None) -> Iterator[types.ModuleType]:
    """Yield the modules that code imports when it runs."""
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (level.argval or not _is_versioned(step.argval)):
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield __import__(name, fromlist=members.argval)


def _of_function(function: types.FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
    scope = function.__globals__
    for code in _codes(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        yield from (scope[name] for name in names if name in scope)
        yield from _imported(steps, scope.get("__package__"))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It may be empty.
            yield cell.cell_contents


def _has_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__) or hasattr(kind, "__slots__")


def _parts(value: Any) -> Iterator[Any]:
    """Yield what a value that is no literal consists of."""
    kind = type(value)
    if value is ops:
        return
    if isinstance(value, Op):
        yield value.reference
    elif isinstance(value, torch.Tensor):
        yield from (value.dtype, value.shape, repr(value.to_dense().tolist()))
    elif hasattr(kind, "tobytes"):  # The `repr` of a large array leaves most of it out.
        yield from (repr(value), value.tobytes())
    elif isinstance(value, logging.Logger):
        yield value.name
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, types.ModuleType):
        yield from (value.__name__, str(vars(value).get("__version__")))
    elif isinstance(value, dict):
        yield from (kind, *(part for item in value.items() for part in item))
    elif isinstance(value, tuple | list):
        yield from (kind, *value)
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, types.FunctionType):
        if _is_versioned(value.__globals__.get("__name__")) and "__wrapped__" not in vars(value):
            yield f"{value.__module__}.{value.__qualname__}"
        else:
            yield from _of_function(value)
    elif isinstance(value, type | types.BuiltinFunctionType) and _is_versioned(value.__module__):
        yield f"{value.__module__}.{value.__qualname__}"
    elif isinstance(value, type):
        yield from (value.__bases__, {k: v for k, v in vars(value).items() if k[:4] != "_abc"})
    elif _has_attributes(kind) and not kind.__module__.startswith("torch._"):
        yield from (kind, object.__getstate__(value))
    else:  # If this holds an address, no other process shares the digest, which is safe.
        yield repr(value)


@functools.cache
def digest(reference: Callable[..., Any]) -> str:
    total = hashlib.sha256()
    seen: dict[int, tuple[int, Any]] = {}
    words: set[str] = set()
    # The members of each module, and of the table of ops, that nothing has named yet.
    unnamed: list[dict[str, Any]] = []
    pending: list[Any] = [reference]
    while pending:
        value = pending.pop()
        if isinstance(value, _LITERALS):
            text = repr(value)
            if isinstance(value, str) and not value.startswith("__"):
                words.add(value)
        elif id(value) in seen:
            text = f"again {seen[id(value)][0]}"
        else:
            parts = list(_parts(value))
            # Whether two equal tuples are one object depends on how their module was loaded.
            if not isinstance(value, tuple | frozenset | types.CodeType):
                seen[id(value)] = (len(seen), value)
            if value is ops:
                unnamed.append({op.name: op for op in ops})
            elif isinstance(value, types.ModuleType) and not _is_versioned(value.__name__):
                unnamed.append(dict(vars(value)))
            pending += parts
            text = f"{type(value).__name__} of {len(parts)}"
        total.update(text.encode(errors="backslashreplace") + b"\0")
        if not pending:
            pending = [rest.pop(name) for rest in unnamed for name in sorted(words & rest.keys())]
    return total.hexdigest()
