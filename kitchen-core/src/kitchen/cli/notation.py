"""Reads a call's arguments from the command line.

bf16[512,4096]              a contiguous tensor
bf16[512,4096]:1,512        with these strides
bf16[512,4096]+1            starting one element past an aligned address
1e-5  true  none  tanh  fp32  [2,3]      a scalar
eps=1e-5                    any of them, by name
"""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import torch

from kitchen.cli.options import DTYPES
from kitchen.cli.output import UsageError, unknown
from kitchen.dispatch.meta import ALIGNMENT, MAX_ALIGNMENT, TensorMeta

_NUMBERS = r"(?:\d{1,19}(?:,\d{1,19})*)?"
_TENSOR = re.compile(rf"(\w+)\[({_NUMBERS})\](?::({_NUMBERS}))?(?:\+(\d{{1,19}}))?")
_SEQUENCE = re.compile(rf"\[({_NUMBERS})\]")
_CONSTANTS = {"none": None, "true": True, "false": False}


def _integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()


def _tensor(text: str, device: torch.device) -> TensorMeta:
    match = _TENSOR.fullmatch(text)
    if match is None:
        raise UsageError(
            f"cannot read {text!r} as a tensor; write it like bf16[512,4096], or with strides"
            " like bf16[512,4096]:1,512"
        )
    dtype, shape, strides, offset = match.groups()
    if dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    meta = TensorMeta.contiguous(_integers(shape), DTYPES[dtype], device)
    if strides is not None:
        meta = meta._replace(strides=_integers(strides))
        if len(meta.strides) != meta.ndim:
            raise UsageError(f"{text!r} needs one stride for each of its {meta.ndim} axes")
    address = int(offset or 0) * meta.dtype.itemsize
    return meta._replace(alignment=ALIGNMENT[address % MAX_ALIGNMENT])


def _value(text: str, device: torch.device, is_string: bool) -> object:
    if is_string:
        return text
    text = "".join(text.split())
    if sequence := _SEQUENCE.fullmatch(text):
        return _integers(sequence[1])
    if "[" in text:
        return _tensor(text, device)
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _CONSTANTS.get(text.lower(), DTYPES.get(text, text))


def parse(
    words: Iterable[str], parameters: dict[str, bool], device: torch.device
) -> tuple[list[Any], dict[str, Any]]:
    """Return positional and keyword arguments, with a `TensorMeta` for each tensor.

    `parameters` has the function's parameters in order, and whether each takes a string. That
    tells the string "none" from None.
    """
    positional: list[Any] = []
    named: dict[str, Any] = {}
    takes_string = iter(parameters.values())
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            if named:
                raise UsageError(f"{word!r} follows a named argument, so it needs a name too")
            positional.append(_value(word, device, next(takes_string, False)))
        elif name not in parameters:
            raise unknown("argument", name, parameters)
        elif name in named:
            raise UsageError(f"`{name}` is given twice")
        else:
            named[name] = _value(text, device, parameters[name])
    return positional, named
