"""For each op of comfy-kitchen that Kitchen has, our function and the calls on which the two agree.

Their eager backend defines an op. Our result may be rounded less often than its result, but must
have the same dtype, shape and meaning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kitchen import quant
from kitchen.dispatch import overlap
from kitchen.dispatch.call import Call
from kitchen.dispatch.explain import describe_call
from kitchen.dispatch.meta import TensorMeta, dtype_name
from kitchen.dispatch.op import Op, ops
from kitchen.ops.norm import adaln, rms_adaln
from kitchen.ops.product import linear

#: How comfy-kitchen numbers the dtypes in its `torch.library` ops.
_DTYPES = {0: torch.float32, 1: torch.float16, 2: torch.bfloat16}


@dataclass(frozen=True, eq=False)
class Counterpart:
    """One op of comfy-kitchen, done by Kitchen.

    Attributes:
        op: The op of ours that does the work.
        run: Has the name and the parameters of their function.
        describe: Takes the same arguments by name, with a `TensorMeta` for each tensor, and returns
            the call of `op`. It raises `TypeError` or `ValueError` for a call that is theirs.
    """

    op: Op
    run: Callable[..., Any]
    describe: Callable[..., Call]

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def is_product(self) -> bool:
        return self.op.family.endswith("product")


# Calls that our specs admit, but that comfy-kitchen treats in another way or does faster


def _check_table(call: Call) -> None:
    """They cut a long table on axis 2 of both tensors, and only for interleaved pairs."""
    table = call["freqs_cis"]
    for x in filter(None, (call["q"], call["k"])):
        they_cut = call["interleaved"] and x.ndim > 2 and 1 != x.shape[2] < table.shape[2]
        pairs = zip(table.shape[-4::-1], x.shape[-2::-1], strict=False)
        we_cut = any(size > needed for size, needed in pairs)
        if they_cut != we_cut or (we_cut and table.ndim != x.ndim + 2):
            raise ValueError("comfy-kitchen cuts a table of this shape in another way")


def _check_norm_scales(call: Call) -> None:
    """We would read a scale of two axes as a norm across the heads."""
    if any(scale.ndim != 1 for scale in filter(None, call.tensors[3:])):
        raise ValueError("comfy-kitchen's norm has a scale of one axis")


def _check_targets(call: Call) -> None:
    for name in call.op.writes:
        if call[name] is not None and overlap.overlaps_itself(call[name]):
            raise ValueError(f"`{name}` has internal overlap")


def _check_modulation(call: Call) -> None:
    dtype = call["x"].dtype
    for name in ("scale", "shift"):
        if torch.promote_types(dtype, call[name].dtype) != dtype:
            raise TypeError(
                f"`{name}` is {dtype_name(call[name].dtype)} and `x` is {dtype_name(dtype)},"
                " so comfy-kitchen's result is fp32"
            )


def _check_row_major(call: Call) -> None:
    """Our result has the order of the input in memory. Callers may count on theirs for a view."""
    result = call.outputs[0]
    assert result is not None
    needed = TensorMeta.contiguous(result.shape, result.dtype).strides
    if any(n > 1 and a != b for n, a, b in zip(result.shape, result.strides, needed, strict=True)):
        raise ValueError("the input is permuted, and comfy-kitchen's result is contiguous")


def _check_scale_rank(call: Call) -> None:
    codes, *scales = filter(None, call.tensors)
    if any(scale.ndim > codes.ndim for scale in scales):
        raise ValueError("the scale has more axes than the data, and comfy-kitchen broadcasts both")


def _check_unseeded(call: Call) -> None:
    if call["seed"]:
        raise ValueError("a seed must go on giving the noise of comfy-kitchen's generator")


def _check_unit_stride(call: Call) -> None:
    """Kernels that work on rows read any others an element at a time, and lose to PyTorch."""
    for name, meta in zip(call.op.signature.names, call.tensors, strict=False):
        if name in ("x", "q", "k") and meta and meta.shape[-1] > 1 and meta.strides[-1] != 1:
            raise ValueError(f"the last axis of `{name}` has stride {meta.strides[-1]}, not 1")


def _described(
    function: Callable[..., Any], checks: tuple[Callable[[Call], None], ...], /, **arguments: Any
) -> Call:
    call = describe_call(function, **arguments)
    for check in checks:
        check(call)
    return call


def _alike(function: Callable[..., Any], *checks: Callable[[Call], None]) -> Counterpart:
    """Return the counterpart for a public function that has their name and signature."""
    op = next(op for op in ops if function in op.functions.values())
    return Counterpart(op, function, functools.partial(_described, function, checks))


# Ops of theirs that are one of ours with a step before or after it, which rounds as theirs does


def dequantize_int8_simple_dtype(q: Tensor, scale: Tensor, output_dtype_code: int) -> Tensor:
    return quant.dequantize_int8_simple(q, scale).to(_DTYPES[output_dtype_code])


def _describe_dequantize(q: TensorMeta, scale: TensorMeta, output_dtype_code: int) -> Call:
    if output_dtype_code not in _DTYPES:
        raise ValueError(f"`output_dtype_code` is {output_dtype_code}, but must be 0, 1 or 2")
    return describe_call(quant.dequantize_int8_simple, q, scale)


def fp16_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    product = linear(x, weight, bias)
    if residual is None or residual_scale is None:
        return product
    return torch.addcmul(residual.to(x.dtype), product, residual_scale.to(x.dtype))


def _describe_linear(
    x: TensorMeta,
    weight: TensorMeta,
    bias: TensorMeta | None = None,
    residual: TensorMeta | None = None,
    residual_scale: TensorMeta | None = None,
) -> Call:
    if any(other.dtype != x.dtype for other in filter(None, (weight, bias))):
        raise TypeError("`weight` and `bias` must have the dtype of `x`")
    if x.dtype == torch.float32:
        raise TypeError("`x` is fp32, in which PyTorch's own product is about as fast or faster")
    if residual is not None and residual_scale is None:
        raise ValueError("`residual_scale` is None, but is needed with `residual`")
    return describe_call(linear, x, weight, bias)


def int8_linear_modulated(
    x: Tensor,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
) -> Tensor:
    modulated = (x * (1 + modulation_scale.flatten())).contiguous()
    return quant.int8_linear(
        modulated, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize
    )


def _describe_modulated(x: TensorMeta, modulation_scale: TensorMeta, **product: Any) -> Call:
    if not x.shape or modulation_scale.numel != x.shape[-1]:
        raise ValueError("`modulation_scale` must have one element for each feature of `x`")
    dtype = torch.promote_types(x.dtype, modulation_scale.dtype)
    modulated = TensorMeta.contiguous(x.shape, dtype, x.device)
    return describe_call(quant.int8_linear, modulated, **product)


def int8_linear_rms_modulated(
    x: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    modulation_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
) -> Tensor:
    normed = torch.nn.functional.rms_norm(x, x.shape[-1:], norm_weight, norm_eps)
    return int8_linear_modulated(
        normed, modulation_scale, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize
    )


def _describe_rms_modulated(norm_weight: TensorMeta, norm_eps: float, **rest: Any) -> Call:
    return _describe_modulated(**rest)


@functools.cache
def counterparts() -> tuple[Counterpart, ...]:
    rotations = (ops.rope, ops.rope_, ops.rms_rope, ops.rms_rope_)
    return (
        *(
            _alike(function, _check_table, _check_norm_scales, _check_targets, _check_unit_stride)
            for op in rotations
            for function in op.functions.values()
        ),
        _alike(adaln, _check_modulation, _check_row_major, _check_unit_stride),
        _alike(rms_adaln, _check_modulation, _check_row_major, _check_unit_stride),
        _alike(quant.quantize_per_tensor_fp8, _check_scale_rank),
        _alike(quant.dequantize_per_tensor_fp8, _check_scale_rank),
        _alike(quant.stochastic_rounding_fp8),
        _alike(quant.quantize_nvfp4, _check_scale_rank),
        _alike(quant.dequantize_nvfp4, _check_scale_rank),
        _alike(quant.scaled_mm_nvfp4),
        _alike(quant.quantize_mxfp8),
        _alike(quant.dequantize_mxfp8),
        _alike(quant.scaled_mm_mxfp8),
        _alike(quant.quantize_int8_rowwise, _check_unseeded, _check_unit_stride),
        _alike(quant.quantize_int8_tensorwise, _check_unseeded, _check_scale_rank),
        _alike(quant.dequantize_int8_simple),
        Counterpart(ops.dequantize_int8_simple, dequantize_int8_simple_dtype, _describe_dequantize),
        _alike(quant.int8_linear, _check_unit_stride),
        Counterpart(ops.int8_linear, int8_linear_modulated, _describe_modulated),
        Counterpart(ops.int8_linear, int8_linear_rms_modulated, _describe_rms_modulated),
        _alike(quant.quantize_convrot_w4a4_weight, _check_unseeded),
        _alike(quant.dequantize_convrot_w4a4_weight),
        _alike(quant.convrot_w4a4_linear),
        Counterpart(ops.linear, fp16_linear, _describe_linear),
    )
