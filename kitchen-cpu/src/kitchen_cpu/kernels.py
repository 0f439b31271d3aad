"""The table of kernels. A native kernel serves the op of its name, with the spec's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kitchen.backend import (
    DESCRIBABLE,
    PORTABLE,
    Call,
    Kernel,
    Op,
    TensorMeta,
    inverse_frequencies,
    ops,
)
from kitchen_cpu import _native

Launch = Callable[..., None]
#: Takes the metadata of the inputs and of the outputs, and the scalars as numbers.
Launcher = Callable[[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]], Launch]
_Prepare = Callable[[Launcher, Call], Launch]


def _as_given(launcher: Launcher, call: Call) -> Launch:
    return launcher(call.tensors, call.outputs, call.scalars)


def _without_dtypes(op: Op) -> _Prepare:
    """Pass every scalar but the dtypes, which the results have."""
    names = [scalar.name for scalar in op.signature.scalars if scalar.type is not torch.dtype]
    return _as_given if len(names) == len(op.signature.scalars) else _only(*names)


def _scalars(convert: Callable[[Call], tuple[float, ...]]) -> _Prepare:
    return lambda launcher, call: launcher(call.tensors, call.outputs, convert(call))


def _only(*names: str) -> _Prepare:
    return _scalars(lambda call: tuple(map(call.__getitem__, names)))


@functools.lru_cache(maxsize=64)
def _frequencies(dim: int, theta: float) -> tuple[Tensor, TensorMeta]:
    values = torch.tensor(inverse_frequencies(dim, theta), dtype=torch.float32, device="cpu")
    return values, TensorMeta.of(values)


def _rotary_tables(launcher: Launcher, call: Call) -> Launch:
    dim, theta, scaling = call.scalars
    if call.tensors[1] is not None:
        return launcher(call.tensors, call.outputs, (scaling,))
    values, meta = _frequencies(dim, theta)
    launch = launcher((call.tensors[0], meta), call.outputs, (scaling,))
    return lambda positions, _, cos, sin: launch(positions, values, cos, sin)


_gelu = _scalars(lambda call: (call.scalars[0] == "tanh",))
_attention = _only("causal", "scale", "window", "softcap")
_ACTIVATIONS = ("none", "gelu_tanh", "swiglu", "situ", "rms_norm")


def _logp(call: Call) -> tuple[float, ...]:
    """A scalar travels as a double, which cannot hold every int64."""
    return call["temperature"], *divmod(call["ignore_index"], 1 << 32)


def _logp_shard(call: Call) -> tuple[float, ...]:
    return *_logp(call), call["first"], call["vocabulary"]


def _int8_linear(call: Call) -> tuple[float, ...]:
    _, group, activation, eps = call.scalars
    return group or 0, _ACTIVATIONS.index(activation), eps


#: The kernels that take other scalars than `_without_dtypes` gives.
_SCALARS: dict[Op, _Prepare] = {
    ops.gelu: _gelu,
    ops.geglu: _gelu,
    ops.gelu_backward: _gelu,
    ops.geglu_backward: _gelu,
    ops.broadcast_backward: _only("alpha"),
    ops.rope_table_backward: _only("interleaved", "offset"),
    ops.rotary_tables: _rotary_tables,
    ops.attention: _attention,
    ops.attention_varlen: _attention,
    ops.prefix_shared_attention: _attention,
    ops.attention_backward: _attention,
    ops.attention_varlen_backward: _attention,
    ops.prefix_shared_attention_backward: _attention,
    ops.embedding: _only(),
    ops.embedding_backward: _only("padding_idx"),
    ops.logp: _scalars(_logp),
    ops.logp_backward: _scalars(_logp),
    ops.linear_logp: _scalars(_logp),
    ops.linear_logp_backward: _scalars(_logp),
    ops.logp_shard: _scalars(_logp_shard),
    ops.logp_shard_gradient: _scalars(_logp_shard),
    ops.logp_join: _scalars(lambda call: (*_logp(call), 0, call["vocabulary"])),
    ops.int8_linear: _scalars(_int8_linear),
    ops.convrot_w4a4_linear: _scalars(lambda call: (call.scalars[0], call.scalars[1] == "int4")),
}


def table(launcher: Callable[[str], Launcher], priority: int | None = None) -> list[Kernel]:
    """Return the kernels. `launcher` finds a native kernel by its name."""
    native = set(_native.kernel_names())
    return [
        Kernel(
            op,
            prepare=functools.partial(_SCALARS.get(op) or _without_dtypes(op), launcher(name)),
            accepts=DESCRIBABLE,
            guarantee=PORTABLE,
            priority=priority,
        )
        for op in ops
        if (name := op.name.removesuffix("_")) in native
    ]
