"""The form of a call, which compiled code depends on, and its numbers, which it takes at run time.

A form holds dtypes, ranks, layouts and scalars. Sizes, irregular strides and integer arguments are
numbers, but for 0 and 1, which change what broadcasting means.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kitchen.backend import Call, TensorMeta

#: Stands in a form for a number.
NUMBER = "n"

#: Inductor cannot load or store these, so its code gets their bytes.
AS_BYTES = (torch.float8_e8m0fnu,)

# A GPU's kernel takes wide loads if its pointers are multiples of this.
_WIDE_LOAD_BYTES = 16


class Layout(NamedTuple):
    """A tensor's part of a form.

    Attributes:
        sizes: 0, 1 or `NUMBER` for each axis.
        steps: The longer axes from the innermost on, each with its stride: 0, 1, `NUMBER`, or None
            where it starts at the end of the axis before.
    """

    dtype: torch.dtype
    sizes: tuple[int | str, ...]
    steps: tuple[tuple[int, int | str | None], ...]
    aligned: bool

    @property
    def is_dense(self) -> bool:
        return [step for _, step in self.steps] == [1, *[None] * len(self.steps)][: len(self.steps)]

    @property
    def order(self) -> list[int]:
        """The axes from the outermost on."""
        longer = [axis for axis, _ in reversed(self.steps)]
        return [longer.pop(0) if size == NUMBER else at for at, size in enumerate(self.sizes)]

    def strides(self, shape: Sequence[Any], number: Callable[[], Any]) -> list[Any]:
        """Return the strides for a shape. `number` gives the irregular ones in turn."""
        strides: list[Any] = [None] * len(shape)
        end = 0
        for axis, step in self.steps:
            strides[axis] = number() if step == NUMBER else end if step is None else step
            end = strides[axis] * shape[axis]
        end = 1
        for axis in reversed(range(len(shape))):  # Those of size 1 lie as in a row-major tensor.
            strides[axis] = end if strides[axis] is None else strides[axis]
            end = strides[axis] * shape[axis]
        return strides


class Form(NamedTuple):
    """`tensors` has the arguments and then the results. A reference may use the default dtype."""

    device: torch.device
    tensors: tuple[Layout | None, ...]
    scalars: tuple[Any, ...]
    default_dtype: torch.dtype

    @property
    def family(self) -> Form:
        """What the forms have in common that differ only in a float or a negative integer."""
        return self._replace(scalars=_without_values(self.scalars))


def _without_values(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_without_values, value))
    return type(value) if type(value) is float or (type(value) is int and value < 0) else value


class Number:
    """Stands for an integer argument. A string could be the argument itself."""

    def __repr__(self) -> str:
        return "<number>"


INTEGER = Number()


@functools.lru_cache(maxsize=1024)
def _describe(meta: TensorMeta) -> tuple[Layout, tuple[int, ...]]:
    shape, strides, dtype, device, alignment = meta
    numbers = [size for size in shape if size > 1]
    steps: list[tuple[int, int | str | None]] = []
    end = None
    # Axes that overlap or are expanded keep their row-major order.
    for stride, axis in sorted((strides[a], -a) for a, size in enumerate(shape) if size > 1):
        if stride > 1 and stride != end:
            numbers.append(stride)
        steps.append((-axis, stride if stride <= 1 else None if stride == end else NUMBER))
        end = stride * shape[-axis]
    sizes = tuple([NUMBER if size > 1 else size for size in shape])
    aligned = device.type == "cpu" or alignment >= _WIDE_LOAD_BYTES
    return Layout(dtype, sizes, tuple(steps), aligned), tuple(numbers)


def _scalar(value: Any, numbers: list[int]) -> Any:
    if type(value) is tuple:
        return tuple([_scalar(element, numbers) for element in value])
    if type(value) is int and value > 1:
        numbers.append(value)
        return INTEGER
    return value


def split(call: Call) -> tuple[Form, list[int]]:
    """Return a call's form, and its numbers: each tensor's sizes and strides, then the scalars."""
    layouts: list[Layout | None] = []
    numbers: list[int] = []
    for meta in call.tensors + call.outputs:
        layout, own = (None, ()) if meta is None else _describe(meta)
        layouts.append(layout)
        numbers += own
    scalars = _scalar(call.scalars, numbers)
    return Form(call.device, tuple(layouts), scalars, torch.get_default_dtype()), numbers
