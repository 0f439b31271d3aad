"""The one struct that a native kernel takes.

A `NamedTuple` mirrors each struct, with its name and its fields. A `View` is a `TensorArg`, an
`int` an `Index`, and `Annotated[Sequence[float], n]` an array.
"""

from __future__ import annotations

import array
import ctypes
import functools
import struct
import typing
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kitchen.native.view import View

RANK = 8

#: In the order of `DType`, after `kAbsent`.
_DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool),
    *(torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES, 1)}
_TENSOR = f"{2 * RANK}qiQ"
_ADDRESS_WORD = struct.calcsize(_TENSOR) // 8 - 1
_ABSENT = (0,) * (2 * RANK + 2)
_SCALARS = {int: "q", float: "f", bool: "?"}
#: A struct starts and ends on a multiple of its most aligned member.
_PADDINGS = {1: "", 4: "0f", 8: "0q"}


class Field(NamedTuple):
    path: str
    offset: int
    code: str


class Layout(NamedTuple):
    fields: tuple[Field, ...]
    format: struct.Struct


def _alignment(hint: Any) -> int:
    if hint in _SCALARS:
        return struct.calcsize(_SCALARS[hint])
    if typing.get_origin(hint) is typing.Annotated:
        return struct.calcsize("f")
    if hint in (View, View | None):
        return struct.calcsize("q")
    return max(map(_alignment, typing.get_type_hints(hint, include_extras=True).values()))


def _codes(kind: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, hint in typing.get_type_hints(kind, include_extras=True).items():
        if hint in (View, View | None):
            yield prefix + name, _TENSOR
        elif hint in _SCALARS:
            yield prefix + name, _SCALARS[hint]
        elif typing.get_origin(hint) is typing.Annotated:
            yield prefix + name, f"{hint.__metadata__[0]}f"
        else:
            yield "", _PADDINGS[_alignment(hint)]
            yield from _codes(hint, f"{prefix}{name}.")
    # The outermost one is passed as words.
    yield "", _PADDINGS[_alignment(kind)] if prefix else "0q"


@functools.cache
def layout(kind: type) -> Layout:
    fields, codes = [], ""
    for path, code in _codes(kind):
        codes += code
        if path:
            fields.append(Field(path, struct.calcsize(codes) - struct.calcsize(code), code))
    return Layout(tuple(fields), struct.Struct(codes))


def _flattened(parameters: tuple[Any, ...]) -> Iterator[Any]:
    for value in parameters:
        if hasattr(value, "_fields") and type(value) is not View:
            yield from _flattened(value)
        else:
            yield value


def _in_fp32(value: float) -> float:
    """Too large a number becomes infinity. `struct` refuses one since Python 3.15."""
    return ctypes.c_float(value).value


def pack(parameters: tuple[Any, ...]) -> tuple[array.array[int], list[tuple[int, int]]]:
    """Return the words of a struct, and for each address its word and its slot.

    Such a word holds the view's offset, to which a launch adds the address of the tensor.
    """
    fields, packer = layout(type(parameters))
    values: list[Any] = []
    addresses = []
    for field, value in zip(fields, _flattened(parameters), strict=True):
        if value is None:
            values += _ABSENT
        elif field.code == _TENSOR:
            padding = RANK - len(value.shape)
            values += (1,) * padding + value.shape + (0,) * padding
            values += [s * (n != 1) for n, s in zip(value.shape, value.strides, strict=True)]
            values += (_CODES[value.dtype], value.byte_offset)
            addresses.append((field.offset // 8 + _ADDRESS_WORD, value.slot))
        elif len(field.code) > 1:
            values += [*map(_in_fp32, value), *[0.0] * (int(field.code[:-1]) - len(value))]
        else:
            values.append(_in_fp32(value) if field.code == "f" else value)
    return array.array("Q", packer.pack(*values)), addresses
