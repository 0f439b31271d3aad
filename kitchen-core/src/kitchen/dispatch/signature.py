"""An op's parameters and results, read from the annotations of its reference."""

from __future__ import annotations

import functools
import inspect
import numbers
import typing
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Annotation -> its type in a torch.library schema, its Python type, and how to say so to a user.
_TYPES: dict[Any, tuple[str, type, str]] = {
    Tensor: ("Tensor", Tensor, "a tensor"),
    float: ("float", float, "a number"),
    int: ("SymInt", int, "an integer"),
    bool: ("bool", bool, "True or False"),
    str: ("str", str, "a string"),
    torch.dtype: ("ScalarType", torch.dtype, "a torch.dtype"),
    tuple[int, ...]: ("SymInt[]", tuple, "a sequence of integers"),
}


class Parameter(NamedTuple):
    """One parameter of an op."""

    name: str
    schema: str
    type: type
    description: str
    optional: bool

    @property
    def is_tensor(self) -> bool:
        return self.type is Tensor

    def convert(self, value: object) -> object:
        """Return `value` as this parameter's Python type, or raise `TypeError`."""
        if value is None and self.optional:
            return None
        if self.type is float or self.type is int:
            if isinstance(value, (torch.SymInt, torch.SymFloat)):
                return value
            kind = numbers.Real if self.type is float else numbers.Integral
            if isinstance(value, kind) and not isinstance(value, bool):
                return self.type(value)  # type: ignore[call-overload]
        elif self.type is tuple:
            if isinstance(value, (list, tuple)):
                return tuple(value)
        elif isinstance(value, self.type):
            return value
        needed = self.description + (" or None" if self.optional else "")
        came = "None" if value is None else type(value).__name__
        raise TypeError(f"`{self.name}` must be {needed}, but is {came}")


def _parameter(owner: str, name: str, annotation: Any) -> Parameter:
    members = typing.get_args(annotation)
    optional = len(members) == 2 and members[1] is type(None)
    known = _TYPES.get(members[0] if optional else annotation)
    if known is None:
        raise TypeError(
            f"{owner}: `{name}` is annotated {annotation}, but must be Tensor, float, int, bool,"
            " str, torch.dtype or tuple[int, ...], or one of these `| None`"
        )
    schema, python_type, description = known
    return Parameter(name, schema + "?" * optional, python_type, description, optional)


def _hints(reference: Callable[..., Any]) -> dict[str, Any]:
    """`typing.get_type_hints`, which alone would take a tenth of `import kitchen`."""
    written = getattr(reference, "__annotations__", {})
    if not inspect.isfunction(reference) or hasattr(reference, "__wrapped__"):
        return typing.get_type_hints(reference)
    return {
        name: eval(_compiled(hint), reference.__globals__) if isinstance(hint, str) else hint
        for name, hint in written.items()
    }


def _names(reference: Callable[..., Any]) -> tuple[str, ...]:
    """Those of `inspect.signature`, which would take almost as long."""
    if inspect.isfunction(reference) and not vars(reference):
        code = reference.__code__
        if not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return tuple(inspect.signature(reference).parameters)


@functools.cache
def _compiled(annotation: str) -> CodeType:
    return compile(annotation, "<annotation>", "eval")


class Signature:
    """The parameters of an op, tensors first, and its results."""

    def __init__(self, owner: str, reference: Callable[..., Any], writes: Sequence[str]) -> None:
        hints = _hints(reference)
        self.names = _names(reference)
        self.parameters = tuple(_parameter(owner, name, hints.get(name)) for name in self.names)
        self.tensor_count = sum(parameter.is_tensor for parameter in self.parameters)
        self.tensors = self.parameters[: self.tensor_count]
        self.scalars = self.parameters[self.tensor_count :]
        if not self.tensors or self.tensors[0].optional or any(p.is_tensor for p in self.scalars):
            raise TypeError(f"{owner}: the tensors must come first, starting with a required one")
        if any(name.startswith(("_", "kitchen_")) for name in self.names):
            raise TypeError(f"{owner}: no parameter may start with `_` or `kitchen_`")
        if not set(writes) <= set(self.names[: self.tensor_count]):
            raise TypeError(f"{owner}: `writes` must name tensor parameters, but is {writes}")
        self.written = tuple(self.names.index(name) for name in writes)

        returned = hints.get("return")
        self.returns_tuple = typing.get_origin(returned) is tuple
        results = typing.get_args(returned) if self.returns_tuple else (returned,)
        self.results = () if writes else tuple(_parameter(owner, "return", r) for r in results)
        if not all(result.is_tensor for result in self.results):
            raise TypeError(f"{owner}: the reference must return a tensor or a tuple of tensors")

    def schema(self) -> str:
        """Return the torch.library schema. The mode travels as one more argument."""
        arguments = []
        for index, parameter in enumerate(self.parameters):
            alias = f"Tensor(a{index}!)" if index in self.written else "Tensor"
            arguments.append(f"{parameter.schema.replace('Tensor', alias)} {parameter.name}")
        results = ", ".join(result.schema for result in self.results)
        return f"({', '.join(arguments)}, str kitchen_mode) -> ({results})"
