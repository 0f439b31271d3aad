"""The operators of torch_npu that we call, and whether the loaded one has them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from kitchen.backend import Call, Predicate

OPERATORS: list[Operator] = []


class Operator:
    """An operator in `torch.ops.npu`, with the keywords that we pass to it.

    Tensors that it has always taken go by position, since their names differ between releases.
    """

    def __init__(self, name: str, *keywords: str) -> None:
        self.name = name
        self.keywords = keywords
        OPERATORS.append(self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(torch.ops.npu, self.name).default(*arguments, **keywords)

    def lack(self) -> str | None:
        """Name what torch_npu lacks. One that is not loaded is taken to lack nothing."""
        return self._lack() if sys.modules.get("torch_npu") else None

    def _lack(self) -> str | None:
        if not hasattr(torch.ops.npu, self.name):
            return self.name
        schema = getattr(torch.ops.npu, self.name).default._schema
        known = {argument.name for argument in schema.arguments}
        unknown = [keyword for keyword in self.keywords if keyword not in known]
        return f"{self.name}({', '.join(unknown)})" if unknown else None


class _Overload(Operator):
    """An overload of one of PyTorch's operators, for which torch_npu may have a kernel."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        name, overload = self.name.split(".")
        return getattr(getattr(torch.ops.aten, name), overload)(*arguments, **keywords)

    def _lack(self) -> str | None:
        served = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
        return None if f"aten::{self.name}" in served else self.name


_MASKING = ("atten_mask", "sparse_mode", "pre_tockens", "next_tockens")
_STATISTICS = ("softmax_max", "softmax_sum", "attention_in")
_HEADS = ("num_heads", "num_key_value_heads", "input_layout", "scale", "softmax_lse_flag")
_BAND = ("atten_mask", "sparse_mode", "pre_tokens", "next_tokens")
_PAGES = ("actual_seq_lengths", "actual_seq_lengths_kv", "block_table", "block_size")

# Early releases rotate only halves, and have no `rotary_mode`.
ROTATE_HALVES = Operator("npu_rotary_mul")
ROTATE_NEIGHBOURS = Operator("npu_rotary_mul", "rotary_mode")
RMS_NORM = Operator("npu_rms_norm", "epsilon")
RMS_NORM_BACKWARD = Operator("npu_rms_norm_backward")
ADD_RMS_NORM = Operator("npu_add_rms_norm", "epsilon")
SWIGLU = Operator("npu_swiglu")
SWIGLU_BACKWARD = Operator("npu_swiglu_backward")
CLIPPED_SWIGLU = Operator("npu_clipped_swiglu", "alpha", "limit", "bias", "interleaved")
GELU = Operator("npu_gelu", "approximate")
GELU_BACKWARD = Operator("npu_gelu_backward", "approximate")
ATTENTION = Operator("npu_fusion_attention", "scale", *_MASKING)
ATTENTION_BACKWARD = Operator("npu_fusion_attention_grad", "scale_value", *_MASKING, *_STATISTICS)
CACHED_ATTENTION = Operator("npu_fused_infer_attention_score", *_HEADS, *_BAND, *_PAGES)
STORE = Operator("npu_scatter_pa_kv_cache", "cache_mode")
DYNAMIC_QUANT = Operator("npu_dynamic_quant", "smooth_scales", "group_index")
QUANTIZE = Operator("npu_quantize")
QUANT_MATMUL = Operator("npu_quant_matmul", "pertoken_scale", "bias", "output_dtype")
WIDE_PRODUCT = _Overload("mm.dtype")


def has(operator: Operator, when: Callable[[Call], object] = lambda call: True) -> Predicate:
    """The loaded torch_npu has this operator, for the calls that use it."""

    def decline(call: Call) -> str | None:
        lack = operator.lack() if when(call) else None
        return f"this torch_npu has no {lack}; a newer one does" if lack else None

    return Predicate(f"through {operator.name}", decline)
