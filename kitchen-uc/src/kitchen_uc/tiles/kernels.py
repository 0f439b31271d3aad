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

from kitchen.backend import (
    BELOW_TORCH,
    INVARIANT,
    PORTABLE,
    Call,
    Guarantee,
    Kernel,
    Predicate,
    ops,
)
from kitchen_uc import toolchains

# Below PyTorch's own operators, and above kernels that do without matrix units.
PRIORITY = BELOW_TORCH + 5

# Indices count in 32 bits, with room to add a few of them. Offsets have 64.
_MOST_INDICES = 2**29
# The smallest tiles of longer heads would not fit the shared memory of every GPU.
_HEAD_BYTES = 1024
# The kernel that quantizes longer heads does not fit the memory of a 910B.
_NPU_CODES = 256
# Nor does the smallest tile of longer values, if it is gathered.
_NPU_GATHERED = 256
# A group is rotated within one tile.
_LARGEST_GROUP = 1024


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
    for name in call.op.signature.names:
        if name not in ("q", "v", "v_prefix", "v_cache") or call[name] is None:
            continue
        size, most = call[name].shape[-1], _HEAD_BYTES // call[name].dtype.itemsize
        if size > most:
            return f"{name} has the head size {size}, more than {most}"
    return None


def _decline_wide_codes(call: Call) -> str | None:
    if call.device.type == "npu" and (size := call["q"].shape[-1]) > _NPU_CODES:
        return f"q has the head size {size}, more than {_NPU_CODES}"
    return None


def _decline_beyond_an_npu(call: Call) -> str | None:
    if call.device.type != "npu":
        return None
    for meta in call.outputs:
        if meta is not None and meta.shape[-1] > 1 and meta.strides[-1] != 1:
            return f"the channels of the result {meta} lie apart; make q, k and v contiguous"
    is_padded = "key_padding_mask" in call.op.signature.names and call["key_padding_mask"]
    if call.op is ops.paged_attention or is_padded:
        name = "v" if is_padded else "v_cache"
        if (size := call[name].shape[-1]) > _NPU_GATHERED:
            return f"{name} is gathered and has the head size {size}, more than {_NPU_GATHERED}"
    return None


def _decline_long_tables(call: Call) -> str | None:
    if call.op is ops.paged_attention:
        room = call["block_table"].shape[1] * call["k_cache"].shape[1]
        if room >= _MOST_INDICES:
            return f"a row of block_table has room for {room} keys, which is 2^29 or more"
    return None


def _decline_large_groups(call: Call) -> str | None:
    if "convrot_groupsize" in call.op.signature.names:
        group = call["convrot_groupsize"] or 1
        if group > _LARGEST_GROUP:
            return f"convrot_groupsize is {group}, more than {_LARGEST_GROUP}"
    return None


_MATRICES = (
    Predicate("fp32/fp16/bf16", _decline_doubles)
    & Predicate("fewer than 2^29 rows and columns", _decline_long_axes)
    & Predicate("a working compiler", lambda call: toolchains.missing(call.device.type))
)
_HEADS = (
    _MATRICES
    & Predicate("head size at most 512, or 256 in fp32", _decline_wide_heads)
    & Predicate(
        f"on an NPU, channels last, and at most {_NPU_GATHERED} in paged or padded values",
        _decline_beyond_an_npu,
    )
)
_CODES = _MATRICES & Predicate(f"groups of at most {_LARGEST_GROUP}", _decline_large_groups)
_INT8_HEADS = _HEADS & Predicate(f"on an NPU, at most {_NPU_CODES}", _decline_wide_codes)
_PAGES = _HEADS & Predicate("room for fewer than 2^29 keys", _decline_long_tables)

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
    "attention_cached": (_PAGES, ("paged_attention", "decode_attention")),
    "cache": (_MATRICES, ("store_kv_",)),
    "attention_int8": (_INT8_HEADS, ("int8_attention",)),
    "int8_product": (_CODES, ("quant_gemm", "int8_linear", "convrot_w4a4_linear")),
}


def _guarantee(family: str, devices: tuple[str, ...]) -> Guarantee:
    """The int8 products need IEEE division and subnormals, which an NPU is not known to have."""
    is_exact = family == "cache" or (family == "int8_product" and "npu" not in devices)
    return PORTABLE if is_exact else INVARIANT


def _prepare(family: str, call: Call) -> Callable[..., None]:
    from kitchen_uc.tiles.program import Program

    plan = getattr(importlib.import_module(f"kitchen_uc.tiles.families.{family}"), call.op.name)
    program = Program(call)
    plan(program, *program.views, *call.scalars)
    return program


def table(devices: tuple[str, ...]) -> list[Kernel]:
    """Return the kernels, for the device types that the installed Triton compiles for."""
    groups = [tuple(d for d in devices if (d == "npu") == is_npu) for is_npu in (False, True)]
    return [
        Kernel(
            ops[name],
            prepare=functools.partial(_prepare, family),
            accepts=accepts,
            guarantee=_guarantee(family, group),
            priority=PRIORITY,
            name="triton",
            untested=True,
            devices=group,
        )
        for family, (accepts, names) in _FAMILIES.items()
        for name in names
        for group in filter(None, groups)
    ]
