"""Finds the children whose `weight` a module's own code reads. It would take codes for values."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

# What a quantized weight has in common with the float one.
_HARMLESS = frozenset({"device", "shape", "size", "ndim", "is_cuda"})


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _reached(owner: type) -> list[CodeType]:
    """Return the code of `forward`, and of the methods and properties that it names in turn."""
    bases = [base for base in owner.__mro__ if base not in nn.Module.__mro__]
    names, codes = ["forward"], []
    for name in names:
        for base in bases:
            member: Any = vars(base).get(name)
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(member) and inspect.isfunction(inner := inspect.unwrap(member)):
                found = list(_codes(inner.__code__))
                names += {used for code in found for used in code.co_names}.difference(names)
                codes += found
    return codes


def _name(step: dis.Instruction) -> object:
    """Newer Pythons load two variables in one step."""
    return step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval


@functools.lru_cache(maxsize=256)
def weights_read(owner: type) -> frozenset[str]:
    """Return each `name` for which the forward pass has `name.weight` or `name[i].weight`."""
    found = set()
    for code in _reached(owner):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps[:-1]):
            reads = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "weight"
            if reads and _name(steps[index + 1]) not in _HARMLESS:
                before = steps[index - 1]
                subscripted = before.opname == "BINARY_SUBSCR" or before.argrepr == "[]"
                found.add(_name(steps[index - 3] if subscripted else before))
    return frozenset(name for name in found if isinstance(name, str))
