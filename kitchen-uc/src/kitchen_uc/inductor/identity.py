"""A digest of what a reference computes, found without tracing it, which would take seconds.

It covers the function's code, and all that it reaches through globals, closures and defaults.
PyTorch and the standard library count by their versions.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import importlib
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
    return package == "torch" or package in sys.stdlib_module_names


def _names(code: types.CodeType) -> list[str]:
    inner = [_names(value) for value in code.co_consts if isinstance(value, types.CodeType)]
    return sorted({*code.co_names}.union(*inner))


def _imported(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """Yield the modules that a function imports in its body, absolutely or from its package."""
    package = function.__globals__.get("__package__")
    for instruction in dis.get_instructions(function):
        if instruction.opname == "IMPORT_NAME" and not _is_versioned(instruction.argval):
            for name in (instruction.argval, f"{package}.{instruction.argval}".rstrip(".")):
                with contextlib.suppress(ImportError, ValueError):
                    yield importlib.import_module(name)


def _of_function(function: types.FunctionType) -> Iterator[Any]:
    names = _names(function.__code__)
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values += _imported(function)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It may be empty.
            values.append(cell.cell_contents)
    modules = set()
    for value in values:  # The list grows: `package.module.function` has three steps.
        yield value
        if value is ops:
            mentioned = [*names, *function.__code__.co_consts]
            yield from (op for op in ops if op.name in mentioned)
        elif isinstance(value, types.ModuleType) and not _is_versioned(value.__name__):
            if value not in modules:
                values += [vars(value)[name] for name in names if name in vars(value)]
            modules.add(value)


def _parts(value: Any) -> Iterator[Any]:
    """Yield what a value that is no literal consists of."""
    if isinstance(value, Op):
        yield value.reference
    elif isinstance(value, torch.Tensor):
        yield from (value.dtype, value.shape, repr(value.tolist()))
    elif hasattr(type(value), "tobytes"):  # The `repr` of a large array leaves most of it out.
        yield from (repr(value), value.tobytes())
    elif isinstance(value, logging.Logger):
        yield value.name
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, types.ModuleType):
        yield from (value.__name__, str(vars(value).get("__version__")))
    elif isinstance(value, dict):
        yield from (part for item in value.items() for part in item)
    elif isinstance(value, tuple | list):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, property):
        yield value.fget
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__
        yield from _of_function(value) if isinstance(value, types.FunctionType) else ()
    elif hasattr(value, "__qualname__") and _is_versioned(getattr(value, "__module__", None)):
        yield f"{value.__module__}.{value.__qualname__}"
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value)
    elif isinstance(value, type):
        yield from (value.__bases__, {k: v for k, v in vars(value).items() if k[:4] != "_abc"})
    elif hasattr(value, "__dict__") and not type(value).__module__.startswith("torch._"):
        yield from (type(value), vars(value))
    else:  # If this holds an address, no other process shares the digest, which is safe.
        yield repr(value)


@functools.cache
def digest(reference: Callable[..., Any]) -> str:
    total = hashlib.sha256()
    seen: dict[int, tuple[int, Any]] = {}
    pending: list[Any] = [reference]
    while pending:
        value = pending.pop()
        if isinstance(value, _LITERALS):
            text = repr(value)
        elif id(value) in seen:
            text = f"again {seen[id(value)][0]}"
        else:
            parts = list(_parts(value))
            # Whether two equal tuples are one object depends on how their module was loaded.
            if not isinstance(value, tuple | frozenset | types.CodeType):
                seen[id(value)] = (len(seen), value)
            pending += parts
            text = f"{type(value).__name__} of {len(parts)}"
        total.update(text.encode(errors="backslashreplace") + b"\0")
    return total.hexdigest()
