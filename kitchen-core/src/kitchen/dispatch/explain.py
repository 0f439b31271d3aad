"""Asks which kernel would serve a call, and runs nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kitchen.dispatch import modes, registry, selection
from kitchen.dispatch.call import Call
from kitchen.dispatch.library import OnlyMetadataError
from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op


def _without_data(value: object) -> object:
    is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return TensorMeta.of(value) if is_strided else value  # type: ignore[arg-type]


def describe_call(function: Callable[..., Any] | Op | str, /, *args: Any, **kwargs: Any) -> Call:
    """Return the checked call that a public function would make of its op."""
    op = registry.ops[modes.op_name(function)]
    if isinstance(function, str):
        function = op.functions.get(function, op)
    target = op.call if isinstance(function, Op) else function
    try:
        target(*map(_without_data, args), **{k: _without_data(v) for k, v in kwargs.items()})
    except OnlyMetadataError as reached:
        op, arguments = reached.op, reached.arguments
    else:
        raise TypeError(f"{function!r} did not hand its tensors to {op.name}")
    count = op.signature.tensor_count
    for parameter, value in zip(op.signature.tensors, arguments, strict=False):
        if not isinstance(value, TensorMeta):
            parameter.convert(value)
    return Call(op, arguments[:count], arguments[count:])


def _is_present(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "is_available") or not module.is_available():
        return False
    return bool((device.index or 0) < module.device_count())


def explain(
    function: Callable[..., Any] | Op | str, /, *args: Any, **kwargs: Any
) -> selection.Explanation:
    """Say which kernel would serve `function(*args, **kwargs)` in the current mode, and why.

    The result has `.backend`, `.kernel` and a verdict for each of its `.candidates`, and prints
    as a table. A `kitchen.backend.TensorMeta` may stand in for any tensor. For a device that is
    not present, offline backends answer as if it were, and `.remarks` says so.
    """
    call = describe_call(function, *args, **kwargs)
    flag = torch.are_deterministic_algorithms_enabled()
    kind, mode = call.device.type, modes.state.mode
    offline = any(plugin.serves(kind) and plugin.is_offline for plugin in registry.plugins())
    if offline and not _is_present(call.device):
        return selection.Route(call.op, kind, mode, flag, offline=True).explain(call)
    return selection.route(call, mode, flag).explain(call)
