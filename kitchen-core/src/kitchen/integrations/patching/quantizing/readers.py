"""Finds the children whose `weight` a module's own code reads. It would take codes for values."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from torch import nn

# What a quantized weight has in common with the float one.
_HARMLESS = frozenset({"device", "shape", "size", "ndim", "is_cuda"})
_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.Sequential)
_ONE_INDEX = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")


def reads_weight(owner: nn.Module, path: Sequence[str]) -> bool:
    """May the forward pass of `owner` read the weight of the layer at this path below it?"""
    kind: type = type(owner)
    attributes, variables = _holders(kind)
    if not (attributes | variables).isdisjoint(path):
        return True
    # A variable that is not named after a child may hold any layer that is the owner's own.
    between = (owner.get_submodule(".".join(path[:depth])) for depth in range(1, len(path)))
    is_unknown = not variables <= {"self", *owner._modules}
    return is_unknown and all(isinstance(module, _CONTAINERS) for module in between)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _functions(*members: Any) -> Iterator[FunctionType]:
    for member in members:
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if inspect.isfunction(member) and inspect.isfunction(inner := inspect.unwrap(member)):
            yield inner


def _reached(owner: type) -> Iterator[CodeType]:
    """Yield the code of `forward`, and of the methods and functions that it names in turn."""
    scopes = [vars(base) for base in owner.__mro__ if base not in nn.Module.__mro__]
    waiting = set(_functions(*(scope.get("forward") for scope in scopes)))
    seen = set(waiting)
    while waiting:
        function = waiting.pop()
        for code in _codes(function.__code__):
            yield code
            for scope in (*scopes, function.__globals__):
                found = set(_functions(*map(scope.get, code.co_names))) - seen
                waiting |= found
                seen |= found


def _name(step: dis.Instruction) -> str:
    """Newer Pythons load two variables in one step."""
    return str(step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval)


@functools.lru_cache(maxsize=256)
def _holders(owner: type) -> tuple[frozenset[str], frozenset[str]]:
    """Return the attributes, and the variables, whose `.weight` or `[i].weight` is read.

    Any other expression counts as a variable without a name.
    """
    attributes, variables = set(), set()
    for code in _reached(owner):
        if "weight" not in code.co_names:
            continue
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps[:-1]):
            reads = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "weight"
            if not reads or _name(steps[index + 1]) in _HARMLESS:
                continue
            holder = steps[index - 1]
            subscripted = holder.opname == "BINARY_SUBSCR" or holder.argrepr == "[]"
            if subscripted and steps[index - 2].opname in _ONE_INDEX:
                holder = steps[index - 3]
            if holder.opname == "LOAD_ATTR":
                attributes.add(holder.argval)
            else:
                variables.add(_name(holder) if "LOAD" in holder.opname else "")
    return frozenset(attributes), frozenset(variables)
