"""The table of kernels. Neither it nor its predicates import Triton.

Each op has a function in `families` that adds its launches to a `Program`. It takes the program, a
`View` or None for each tensor argument and each result, and then the scalars, in the spec's order.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable

import torch

from kitchen.backend import BELOW_TORCH, INVARIANT, Call, Kernel, Predicate, ops
from kitchen_uc import toolchains

# Below PyTorch's own operators, and above kernels that do without matrix units.
PRIORITY = BELOW_TORCH + 5

# Indices count in 32 bits, with room to add a few of them. Offsets have 64.
_MOST_INDICES = 2**29
# The smallest tiles of longer heads would not fit the shared memory of every GPU.
_HEAD_BYTES = 1024


def _decline_doubles(call: Call) -> str | None:
    names = (*call.op.signature.names[: len(call.tensors)], *["a result"] * len(call.outputs))
    for name, meta in zip(names, call.tensors + call.outputs, strict=True):
        if meta is not None and meta.dtype == torch.float64:
            return f"{name} is fp64, not fp32/fp16/bf16"
    return None


def _decline_long_axes(call: Call) -> str | None:
    for meta in call.tensors + call.outputs:
        if meta is not None and max((math.prod(meta.shape[:-1]), *meta.shape)) >= _MOST_INDICES:
            return f"{meta} has 2^29 rows or columns, or more"
    return None


def _decline_wide_heads(call: Call) -> str | None:
    for name in ("q", "v_prefix" if "prefix" in call.op.name else "v"):
        size, most = call[name].shape[-1], _HEAD_BYTES // call[name].dtype.itemsize
        if size > most:
            return f"{name} has the head size {size}, more than {most}"
    return None


_MATRICES = (
    Predicate("fp32/fp16/bf16", _decline_doubles)
    & Predicate("fewer than 2^29 rows and columns", _decline_long_axes)
    & Predicate("a working compiler", lambda call: toolchains.missing(call.device.type))
)
_HEADS = _MATRICES & Predicate("head size at most 512, or 256 in fp32", _decline_wide_heads)

# A module of `families` has a function with the name of each of its ops.
_FAMILIES = {
    "product": (_MATRICES, ("linear", "gemm", "linear_weight_backward")),
    "logp": (_MATRICES, ("logp", "logp_backward")),
    "linear_logp": (_MATRICES, ("linear_logp", "linear_logp_backward")),
    "attention": (_HEADS, ("attention", "attention_varlen", "prefix_shared_attention")),
    "attention_backward": (
        _HEADS,
        ("attention_backward", "attention_varlen_backward", "prefix_shared_attention_backward"),
    ),
}


def _prepare(family: str, call: Call) -> Callable[..., None]:
    from kitchen_uc.tiles.program import Program

    plan = getattr(importlib.import_module(f"kitchen_uc.tiles.families.{family}"), call.op.name)
    program = Program(call)
    plan(program, *program.views, *call.scalars)
    return program


def table(devices: tuple[str, ...]) -> list[Kernel]:
    """Return the kernels, for the device types that the installed Triton compiles for."""
    return [
        Kernel(
            ops[name],
            prepare=functools.partial(_prepare, family),
            accepts=accepts,
            guarantee=INVARIANT,
            priority=PRIORITY,
            name="triton",
            untested=True,
            devices=devices,
        )
        for family, (accepts, names) in _FAMILIES.items()
        for name in names
    ]
