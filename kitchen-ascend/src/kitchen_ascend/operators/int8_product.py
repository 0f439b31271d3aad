"""Products of integer codes, through npu_quant_matmul.

Given a scale for each row, it scales the sums and adds the bias in fp32, and rounds once, to fp16
or bf16. Without one it would shorten the weight's scales for an fp16 result, so it always gets one.
Where more must follow in fp32, it gives the sums in int32.
"""

import functools
import math

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, aligned, dtypes, floats, ops
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.norm import rms_norm
from kitchen_ascend.operators.quant import HALVES, int4_rows, int8_rows
from kitchen_ascend.operators.routes import direct, staged

# The most elements that an operand may have along the axis that is innermost in memory.
_LONGEST_ROW = 65535
# A larger rotation is two products.
_LARGEST_MATRIX = 256


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _operands(codes: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The operator takes a dense matrix or its transpose, and no other strides."""
    as_it_lies = weight.T.is_contiguous() and len(weight) <= _LONGEST_ROW
    return codes.contiguous(), (weight if as_it_lies else weight.contiguous()).T


def _fused_product(
    codes: Tensor,
    weight: Tensor,
    scales: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if bias is not None:
        bias = (bias if bias.dtype == out_dtype else bias.float()).contiguous()
    return vendor.QUANT_MATMUL(
        *_operands(codes, weight),
        weight_scale.float().flatten().contiguous(),
        pertoken_scale=scales.float().flatten().expand(len(codes)).contiguous(),
        bias=bias,
        output_dtype=out_dtype,
    )


def _wide_product(
    codes: Tensor, weight: Tensor, scales: Tensor, weight_scale: Tensor, bias: Tensor | None
) -> Tensor:
    one = codes.new_ones(1, dtype=torch.float32)
    sums = vendor.QUANT_MATMUL(*_operands(codes, weight), one, output_dtype=torch.int32)
    product = (sums * weight_scale.float().flatten()).mul_(scales.reshape(-1, 1))
    return product if bias is None else product.add_(bias)


def _product(
    codes: Tensor,
    weight: Tensor,
    scales: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if out_dtype in HALVES:
        return _fused_product(codes, weight, scales, weight_scale, bias, out_dtype)
    return _wide_product(codes, weight, scales, weight_scale, bias)


def quant_gemm(
    a: Tensor,
    weight: Tensor,
    a_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    product = _product(_rows(a), weight, a_scale, weight_scale, bias, out_dtype)
    return product.view(*a.shape[:-1], -1)


@functools.cache
def rotation(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return ConvRot's matrix. Its entries are powers of two, and so exact in any dtype."""
    with torch.inference_mode(False):
        factor = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
        factors = [factor] * round(math.log(size, 4))
        # A copy from the host is complete when it returns, so any stream may read it.
        return functools.reduce(torch.kron, factors).to(dtype).to(device)


def _rotated(rows: Tensor, group: int) -> Tensor:
    """The result is fp32."""
    inner = min(group, _LARGEST_MATRIX)
    runs, matrix = rows.reshape(-1, inner), rotation(inner, rows.dtype, rows.device)
    if rows.dtype in HALVES:
        runs = vendor.WIDE_PRODUCT(runs, matrix, torch.float32)
    else:
        runs = runs @ matrix
    if (outer := group // inner) > 1:
        runs = rotation(outer, torch.float32, rows.device) @ runs.view(-1, outer, inner)
    return runs.reshape(rows.shape)


def _activated(rows: Tensor, input_act: str, weight: Tensor | None, eps: float) -> Tensor:
    if input_act == "none":
        return rows
    wide = rows.float()
    if input_act == "gelu_tanh":
        return vendor.GELU(wide, approximate="tanh")
    if input_act == "swiglu":
        return vendor.SWIGLU(wide)
    if input_act == "rms_norm":
        return rms_norm(wide, weight, eps, 0.0)
    hidden, gate = wide.chunk(2, -1)
    return (hidden / 25).tanh_().mul_((gate / 4).tanh_()).mul_(gate.sigmoid()).mul_(100)


def int8_linear(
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
    rows = _activated(_rows(x), input_act, input_act_weight, input_act_eps)
    if convrot_groupsize is not None:
        rows = _rotated(rows, convrot_groupsize)
    (codes, scales), shape = int8_rows(rows), (*x.shape[:-1], -1)
    if residual is None or residual_scale is None:
        return _product(codes, weight, scales, weight_scale, bias, out_dtype).view(shape)
    product = _wide_product(codes, weight, scales, weight_scale, bias).view(shape)
    return product.mul_(residual_scale).add_(residual).to(out_dtype)


def packed_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None,
    convrot_groupsize: int,
    linear_dtype: str,
) -> Tensor:
    """An int32 holds eight codes. Both operands have them in one order, so any order will do."""
    codes, scales = int4_rows(_rotated(_rows(x), convrot_groupsize))
    packed = (codes[:, 0::2] & 15).add_(codes[:, 1::2], alpha=16)
    words, weight = (pairs.contiguous().view(torch.int32) for pairs in (packed, qweight))
    return _fused_product(words, weight, scales, wscales, bias, x.dtype).view(*x.shape[:-1], -1)


def unpacked_w4a4_linear(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    bias: Tensor | None,
    convrot_groupsize: int,
    linear_dtype: str,
) -> Tensor:
    quantize = int4_rows if linear_dtype == "int4" else int8_rows
    codes, scales = quantize(_rotated(_rows(x), convrot_groupsize))
    weight = torch.stack([((qweight & 15) ^ 8).sub_(8), qweight >> 4], -1).flatten(1)
    return _product(codes, weight, scales, wscales, bias, x.dtype).view(*x.shape[:-1], -1)


def _depth(weight: str, per_byte: int = 1) -> Predicate:
    def decline(call: Call) -> str | None:
        depth = call[weight].shape[1] * per_byte
        if 1 <= depth <= _LONGEST_ROW:
            return None
        return f"npu_quant_matmul takes a K from 1 to {_LONGEST_ROW}, not {depth}"

    limit = Predicate(f"K from 1 to {_LONGEST_ROW}", decline, (weight,))
    return limit & vendor.has(vendor.QUANT_MATMUL)


def _result(*among: torch.dtype, description: str) -> Predicate:
    reason = f"this kernel's result is {description}"
    return Predicate(
        f"a result in {description}", lambda call: None if call["out_dtype"] in among else reason
    )


def _decline_fusions(call: Call) -> str | None:
    if call["input_act"] != "none" or call["convrot_groupsize"] or call["residual"] is not None:
        return "input_act, convrot and residual are staged in fp32"
    return None


def _decline_packing(call: Call) -> str | None:
    if call["linear_dtype"] != "int4":
        return "npu_quant_matmul takes 4-bit weights as they lie only with 4-bit activations"
    if (columns := call["qweight"].shape[0]) % 8:
        return f"in int4, npu_quant_matmul takes a multiple of 8 for N, not {columns}"
    return None


def _activating(input_act: str, operator: vendor.Operator) -> Predicate:
    return vendor.has(operator, lambda call: call["input_act"] == input_act)


def kernels() -> list[Kernel]:
    narrow = _result(*HALVES, description="fp16 or bf16")
    any_float = _result(*HALVES, torch.float32, description="fp32, fp16 or bf16")
    halves, divides = dtypes("x", among=HALVES), vendor.has(vendor.QUANTIZE)

    gemm = floats("a_scale", "weight_scale", "bias") & _depth("weight")

    linear = floats("x", "weight_scale", "bias", "input_act_weight", "residual", "residual_scale")
    linear &= _depth("weight") & vendor.has(vendor.DYNAMIC_QUANT) & divides
    plain = linear & halves & narrow & Predicate("nothing fused", _decline_fusions)
    fusing = linear & any_float & _activating("gelu_tanh", vendor.GELU)
    fusing &= _activating("swiglu", vendor.SWIGLU) & _activating("rms_norm", vendor.RMS_NORM)
    fusing &= vendor.has(vendor.WIDE_PRODUCT, lambda call: call["convrot_groupsize"])

    w4a4 = floats("x", "wscales", "bias") & _depth("qweight", per_byte=2) & divides
    w4a4 &= vendor.has(vendor.WIDE_PRODUCT)
    packed = w4a4 & halves & aligned("qweight", to=4)
    packed &= Predicate("linear_dtype: int4; N a multiple of 8", _decline_packing)
    return [
        direct(ops.quant_gemm, quant_gemm, gemm & narrow),
        staged(ops.quant_gemm, quant_gemm, gemm & _result(torch.float32, description="fp32")),
        direct(ops.int8_linear, int8_linear, plain),
        staged(ops.int8_linear, int8_linear, fusing),
        direct(ops.convrot_w4a4_linear, packed_w4a4_linear, packed),
        staged(ops.convrot_w4a4_linear, unpacked_w4a4_linear, w4a4),
    ]
