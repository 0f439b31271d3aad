"""Products of integer codes. Their sums are exact, in int32, so no order can change them."""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta, is_one
from kitchen.dispatch.op import Op
from kitchen.ops.checks import (
    check_at_least_zero,
    check_broadcasts,
    check_float,
    check_float_choice,
    check_rows,
    check_vector,
)
from kitchen.ops.quant.checks import (
    check_bias,
    check_codes,
    check_int8_sum,
    check_rotation,
    check_row_scales,
)
from kitchen.ops.quant.convrot import check_packed, check_quant_group, rotated, unpacked
from kitchen.ops.quant.rounding import divided, int4_rows, int8_rows

_SAMPLES = "kitchen.testing.samples.int8_product:"

_ACTIVATIONS = ("none", "gelu_tanh", "swiglu", "situ", "rms_norm")
_GATED = ("swiglu", "situ")
# A sum of so many products of int8 is at most 2^24, and so exact in fp32.
_EXACT_TERMS = 1024

_Meta = TensorMeta | None


# References


def integer_product(a: Tensor, weight: Tensor) -> Tensor:
    """Return `a @ weight.T` in int32. Few devices have a product of integers."""
    pieces = zip(a.split(_EXACT_TERMS, -1), weight.split(_EXACT_TERMS, -1), strict=True)
    first, *rest = [(left.float() @ right.float().T).int() for left, right in pieces]
    return sum(rest, first)


def _scaled(
    a: Tensor, weight: Tensor, a_scale: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> Tensor:
    scales = a_scale.float() * weight_scale.float().flatten()
    result = integer_product(a, weight).float() * scales
    return result if bias is None else result + bias.float()


def token_scales(a: Tensor, a_scale: Tensor) -> Tensor:
    """Bring the scales of `quant_gemm`'s rows to a shape that broadcasts to its result."""
    return a_scale.reshape(()) if a_scale.numel() == 1 else a_scale.reshape(*a.shape[:-1], 1)


def _quant_gemm(
    a: Tensor,
    weight: Tensor,
    a_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    return _scaled(a, weight, token_scales(a, a_scale), weight_scale, bias).to(out_dtype)


def activated(values: Tensor, input_act: str, weight: Tensor | None, eps: float) -> Tensor:
    """Return what `int8_linear` rotates and quantizes."""
    if input_act == "gelu_tanh":
        return torch.nn.functional.gelu(values, approximate="tanh")
    if input_act in _GATED:
        first, second = values.unflatten(-1, (2, values.shape[-1] // 2)).unbind(-2)
        if input_act == "swiglu":
            return torch.nn.functional.silu(first) * second
        return 25 * divided(first, 25).tanh() * (4 * (second * 0.25).tanh() * second.sigmoid())
    if input_act == "rms_norm" and weight is not None:
        rstd = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
        return values * rstd * weight.to(values.dtype)
    return values


def _int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_act_weight: Tensor | None,
    residual: Tensor | None,
    residual_scale: Tensor | None,
    out_dtype: torch.dtype,
    convrot_groupsize: int | None,
    input_act: str,
    input_act_eps: float,
) -> Tensor:
    values = activated(x.float(), input_act, input_act_weight, input_act_eps)
    if convrot_groupsize is not None:
        values = rotated(values, convrot_groupsize)
    codes, scales = int8_rows(values)
    result = _scaled(codes, weight, scales, weight_scale, bias)
    if residual is not None and residual_scale is not None:
        result = result * residual_scale.float() + residual.float()
    return result.to(out_dtype)


def _convrot_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None,
    convrot_groupsize: int,
    linear_dtype: str,
) -> Tensor:
    quantize = int4_rows if linear_dtype == "int4" else int8_rows
    codes, scales = quantize(rotated(x.float(), convrot_groupsize))
    return _scaled(codes, unpacked(qweight), scales, wscales, bias).to(x.dtype)


# Checks


def _check_weight(
    width: int, fit: str, weight: TensorMeta, weight_scale: TensorMeta, bias: _Meta
) -> int:
    check_codes("weight", weight, torch.int8)
    if weight.ndim != 2 or weight.shape[1] != width:
        raise ValueError(
            f"`weight` has shape {list(weight.shape)}, but must be [N, {width}] to fit {fit}"
        )
    check_int8_sum("weight", width)
    check_row_scales("weight_scale", weight_scale, weight.shape[0], "weight")
    check_bias("bias", bias, weight.shape[0], "weight")
    return weight.shape[0]


def _check_quant_gemm(
    a: TensorMeta,
    weight: TensorMeta,
    a_scale: TensorMeta,
    weight_scale: TensorMeta,
    bias: _Meta,
    out_dtype: torch.dtype,
) -> TensorMeta:
    check_codes("a", a, torch.int8)
    if not a.shape:
        raise ValueError("`a` has shape [], but needs at least one axis")
    rows = tuple(a.shape[:-1])
    columns = _check_weight(a.shape[-1], "the last axis of `a`", weight, weight_scale, bias)
    check_float("a_scale", a_scale)
    if not all(map(is_one, a_scale.shape)) and tuple(a_scale.shape) not in ((*rows, 1), rows):
        raise ValueError(
            f"`a_scale` has shape {list(a_scale.shape)}, but must have one element, or be"
            f" {[*rows, 1]} or {list(rows)}, one for each row of `a`"
        )
    check_float_choice("out_dtype", out_dtype)
    return TensorMeta.contiguous((*rows, columns), out_dtype, a.device)


def _check_int8_linear(
    x: TensorMeta,
    weight: TensorMeta,
    weight_scale: TensorMeta,
    bias: _Meta,
    input_act_weight: _Meta,
    residual: _Meta,
    residual_scale: _Meta,
    out_dtype: torch.dtype,
    convrot_groupsize: int | None,
    input_act: str,
    input_act_eps: float,
) -> TensorMeta:
    width, fit = check_rows("x", x), "the last axis of `x`"
    if input_act not in _ACTIVATIONS:
        raise ValueError(f"`input_act` is {input_act!r}, but must be None or one of {_ACTIVATIONS}")
    if input_act in _GATED:
        if width % 2 != 0:
            raise ValueError(f"`x` has {width} features, but {input_act} needs an even number")
        width, fit = width // 2, f"half of {fit}"
    if input_act == "rms_norm":
        if input_act_weight is None:
            raise ValueError("`input_act_weight` is None, but is needed for rms_norm")
        check_vector("input_act_weight", input_act_weight, width, "x")
        check_at_least_zero("input_act_eps", input_act_eps)
    elif input_act_weight is not None:
        raise ValueError("`input_act_weight` is a tensor, but must be None except for rms_norm")
    shape = (*x.shape[:-1], _check_weight(width, fit, weight, weight_scale, bias))
    if convrot_groupsize is not None:
        check_rotation(convrot_groupsize, "weight", width)
    if (residual is None) != (residual_scale is None):
        absent, given = ("residual", "residual_scale")[:: 1 if residual is None else -1]
        raise ValueError(f"`{absent}` is None, but is needed with `{given}`")
    if residual is not None:
        check_float("residual", residual)
        check_broadcasts("residual", residual.shape, "x @ weight.T", shape)
    check_bias("residual_scale", residual_scale, shape[-1], "weight")
    check_float_choice("out_dtype", out_dtype)
    return TensorMeta.contiguous(shape, out_dtype, x.device)


def _check_convrot_w4a4_linear(
    x: TensorMeta,
    qweight: TensorMeta,
    wscales: TensorMeta,
    bias: _Meta,
    convrot_groupsize: int,
    linear_dtype: str,
) -> TensorMeta:
    features = check_rows("x", x)
    columns, width = check_packed(("qweight", "wscales"), qweight, wscales, convrot_groupsize)
    if features != width:
        raise ValueError(
            f"`x` has {features} features, but must have {width}, two for each column of `qweight`"
        )
    check_int8_sum("qweight", width)
    check_bias("bias", bias, columns, "qweight")
    if linear_dtype not in ("int4", "int8"):
        raise ValueError(f"`linear_dtype` is {linear_dtype!r}, but must be 'int4' or 'int8'")
    return TensorMeta.contiguous((*x.shape[:-1], columns), x.dtype, x.device)


# Ops and public functions

quant_gemm_op = Op(
    "quant_gemm",
    family="int8_product",
    reference=_quant_gemm,
    check=_check_quant_gemm,
    samples=_SAMPLES + "quant_gemm",
)
int8_linear_op = Op(
    "int8_linear",
    family="int8_product",
    reference=_int8_linear,
    check=_check_int8_linear,
    samples=_SAMPLES + "int8_linear",
)
convrot_w4a4_linear_op = Op(
    "convrot_w4a4_linear",
    family="int8_product",
    reference=_convrot_w4a4_linear,
    check=_check_convrot_w4a4_linear,
    samples=_SAMPLES + "convrot_w4a4_linear",
)


@quant_gemm_op.function
def quant_gemm(
    a: Tensor,
    weight: Tensor,
    a_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Return `a @ weight.T * (a_scale * weight_scale) + bias` for int8 `a` and `(N, K)` weight.

    The sum is exact. Each scale has one element, or one for each row of its operand.
    """
    return quant_gemm_op.call(a, weight, a_scale, weight_scale, bias, out_dtype)


@int8_linear_op.function
def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    """Quantize each row of x to int8, and return its `quant_gemm` with an int8 `(N, K)` weight.

    Everything round the product is in fp32, and the result is rounded once.

    Args:
        weight_scale: One element, or one for each row of the weight.
        out_dtype: It defaults to bf16, whatever x is.
        convrot: Rotate each `convrot_groupsize` features of x first, as the weight's were.
        input_act: Applied to x before all else: "gelu_tanh"; "swiglu", for which x is
            `[gate | up]`; "situ", for which it is `[hidden | gate]`; or "rms_norm", with
            `input_act_weight` and `input_act_eps`.
        residual, residual_scale: The result y becomes `residual + y * residual_scale`.
    """
    if convrot and convrot_groupsize is None:  # To the op, that means no rotation.
        raise TypeError("`convrot_groupsize` must be an integer, but is None")
    return int8_linear_op.call(
        x,
        weight,
        weight_scale,
        bias,
        input_act_weight,
        residual,
        residual_scale,
        torch.bfloat16 if out_dtype is None else out_dtype,
        convrot_groupsize if convrot else None,
        "none" if input_act is None else input_act,
        input_act_eps,
    )


@convrot_w4a4_linear_op.function
def convrot_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None = None,
    convrot_groupsize: int = 256,
    quant_group_size: int = 64,
    linear_dtype: str = "int4",
) -> Tensor:
    """Return `x @ weight.T + bias` for a weight from `quantize_convrot_w4a4_weight`.

    Each row of x is rotated, and quantized to `linear_dtype`: "int4", or the more accurate "int8".
    """
    check_quant_group(quant_group_size)
    return convrot_w4a4_linear_op.call(x, qweight, wscales, bias, convrot_groupsize, linear_dtype)
