"""The calls that the descriptors of include/kitchen can hold."""

from __future__ import annotations

import torch

from kitchen.dispatch.call import Call
from kitchen.dispatch.predicates import Predicate
from kitchen.native.structs import RANK


def _decline(call: Call) -> str | None:
    # The specs admit no other dtype that the descriptors lack. One loop over inputs and outputs
    # also keeps a call with a new shape cheap.
    for meta in call.tensors + call.outputs:
        if meta is not None and (meta.dtype is torch.float64 or len(meta.shape) > RANK):
            named = zip(call.op.signature.names, call.tensors, strict=False)
            name = next((name for name, other in named if other is meta), "the result")
            if meta.dtype is torch.float64:
                return f"{name} is fp64, not fp32/fp16/bf16"
            return f"{name} has {meta.ndim} axes, more than {RANK}"
    return None


DESCRIBABLE = Predicate(f"fp32/fp16/bf16; at most {RANK} axes", _decline)
