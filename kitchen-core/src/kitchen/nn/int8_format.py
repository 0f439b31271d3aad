"""How an int8 layer is stored: comfy-kitchen's tensors, and ComfyUI's description of them.

Version 1 has these entries, and will always load:

    weight         int8 (N, K). With ConvRot, the codes of the rotated weight.
    weight_scale   fp32 (N, 1). On loading it may also be (N,), or one element.
    bias           (N,), if the layer has one.
    comfy_quant    uint8, the bytes of a JSON object. Without it, the weight is not rotated.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.meta import dtype_name

DESCRIPTION = "comfy_quant"
_FORMAT = "int8_tensorwise"
_VERSION = 1
_DEFAULT_GROUP = 256


def description(group: int | None) -> Tensor:
    fields: dict[str, Any] = {"format": _FORMAT}
    if group:
        fields |= {"convrot": True, "convrot_groupsize": group}
    text = json.dumps(fields | {"kitchen_version": _VERSION})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _fields(stored: Any) -> dict[str, Any] | None:
    try:
        fields = json.loads(bytes(stored.tolist()))
        # ComfyUI also reads the options from an object within.
        return {**fields.get("params", {}), **fields}
    except (AttributeError, TypeError, ValueError):
        return None


def _rotation(group: object) -> str:
    return f"rotated with `convrot_groupsize={group}`" if group else "not rotated"


def _description_faults(stored: object, prefix: str, group: int | None) -> Iterator[str]:
    name, fields = f"`{prefix}{DESCRIPTION}`", _fields(stored)
    if fields is None:
        yield f"{name} must be a tensor that holds the bytes of a JSON object"
    elif fields.get("format") != _FORMAT:
        yield f"{name} names the format {fields.get('format')!r}, but must name {_FORMAT!r}"
    elif (version := fields.get("kitchen_version", _VERSION)) != _VERSION:
        yield f"{name} has version {version!r}, but this Kitchen reads only {_VERSION}: upgrade it"
    else:
        theirs = fields.get("convrot_groupsize", _DEFAULT_GROUP) if fields.get("convrot") else None
        if fields.get("convrot") and not theirs:
            yield f"{name} has `convrot_groupsize={theirs}`, but a rotation needs a power of 4"
        elif theirs != group:
            yield (
                f"`{prefix}weight` is {_rotation(theirs)}, but the layer takes one that is"
                f" {_rotation(group)}"
            )


def faults(
    state: Mapping[str, Any], prefix: str, shape: tuple[int, int], group: int | None
) -> Iterator[str]:
    """Say why the entries under `prefix` do not suit a layer. Codes never load by themselves."""
    *entries, stored = (state.get(prefix + n) for n in ("weight", "weight_scale", DESCRIPTION))
    weight, scale = (entry if isinstance(entry, Tensor) else None for entry in entries)
    if weight is not None and weight.dtype != torch.int8:
        yield (
            f"`{prefix}weight` is {dtype_name(weight.dtype)}, but must be int8: load a float"
            " weight into a float layer, and quantize that"
        )
        return
    if weight is not None and weight.shape != shape:
        yield f"`{prefix}weight` has shape {list(weight.shape)}, but must be {list(shape)}"
    if weight is not None and scale is None:
        yield f"`{prefix}weight` has no `weight_scale`, but its codes mean nothing without one"
    if scale is not None and not scale.is_floating_point():
        yield f"`{prefix}weight_scale` is {dtype_name(scale.dtype)}, but must be a float"
    if scale is not None and scale.numel() != 1 and scale.shape not in (shape[:1], (shape[0], 1)):
        yield (
            f"`{prefix}weight_scale` has shape {list(scale.shape)}, but must be [{shape[0]}, 1],"
            f" [{shape[0]}] or one element"
        )
    if stored is not None:
        yield from _description_faults(stored, prefix, group)
    elif weight is not None and group:
        yield (
            f"`{prefix}weight` has no `{DESCRIPTION}` to say that it is {_rotation(group)}, as the"
            " layer needs. If it is, add that entry from the layer's own state dict"
        )
