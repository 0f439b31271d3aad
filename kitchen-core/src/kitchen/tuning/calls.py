"""A call as JSON: its op, and its arguments by name, with no data."""

from __future__ import annotations

import math
from typing import Any

import torch

from kitchen.dispatch import registry
from kitchen.dispatch.call import Call
from kitchen.dispatch.inputs import InputError, shown
from kitchen.dispatch.meta import ALIGNMENT, TensorMeta, dtype_name
from kitchen.dispatch.signature import Parameter
from kitchen.tuning.files import field, whole, within

_DTYPES = {dtype_name(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}
_NOT_FINITE = ("inf", "-inf", "nan")


class UnknownOpError(InputError):
    """A call may be sound, but is for another plugin or release than those that are installed."""


def to_json(call: Call) -> dict[str, Any]:
    """Describe a call, but for its device."""
    values = map(_written, call.tensors + call.scalars)
    arguments = dict(zip(call.op.signature.names, values, strict=True))
    return {"op": call.op.name, "arguments": arguments}


def _written(value: Any) -> Any:
    if isinstance(value, TensorMeta):
        return {
            "dtype": dtype_name(value.dtype),
            "shape": list(value.shape),
            "strides": list(value.strides),
            "alignment": value.alignment,
        }
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers.
        return str(value)
    return list(value) if isinstance(value, tuple) else value


def from_json(record: object, device: torch.device) -> Call:
    """Return the checked call."""
    name, arguments = field(record, "op", str), field(record, "arguments", dict)
    registry.manager()
    if (op := registry.ops.get(name)) is None:
        raise UnknownOpError(f"{shown(name)} is not installed")
    signature = op.signature
    if set(arguments) != set(signature.names):
        raise UnknownOpError(
            f"{name} has the arguments {shown(list(arguments))}, but here takes"
            f" {', '.join(signature.names)}"
        )
    values = []
    for parameter in signature.parameters:
        with within(f"`{parameter.name}` of {name}"):
            values.append(_read(parameter, arguments[parameter.name], device))
    count = signature.tensor_count
    try:
        return Call(op, tuple(values[:count]), tuple(values[count:]))
    except Exception as error:  # A plugin's check may raise anything.
        raise InputError(f"{name} refuses it: {error}") from None


def _read(parameter: Parameter, value: Any, device: torch.device) -> Any:
    if value is None and parameter.optional:
        return None
    if parameter.is_tensor:
        return _tensor(value, device)
    if parameter.type is torch.dtype:
        return _dtype(value)
    if parameter.type is tuple and isinstance(value, list):
        return tuple(whole(parameter.name, item, least=-(2**63)) for item in value)
    if parameter.type is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if parameter.type is float and value in _NOT_FINITE:
        return float(value)
    try:
        return parameter.convert(value)
    except (TypeError, OverflowError):
        raise InputError(f"{shown(value)} must be {parameter.description}") from None


def _dtype(name: object) -> torch.dtype:
    if not isinstance(name, str) or name not in _DTYPES:
        raise InputError(f"{shown(name)} must be a dtype, such as 'bf16' or 'int64'")
    return _DTYPES[name]


def _tensor(record: Any, device: torch.device) -> TensorMeta:
    shape, strides = (
        tuple(whole(name, size) for size in field(record, name, list))
        for name in ("shape", "strides")
    )
    if len(strides) != len(shape):
        raise InputError(f"`strides` is {shown(list(strides))}, but needs one for each axis")
    alignment = whole("alignment", record.get("alignment"), least=1)
    if alignment not in ALIGNMENT:
        raise InputError(f"`alignment` is {alignment}, but must be a power of two up to 64")
    return TensorMeta(shape, strides, _dtype(record.get("dtype")), device, alignment)
