"""Samples and error bounds of the products of integer codes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen import quant
from kitchen.dispatch.call import Call
from kitchen.ops.quant.checks import LONGEST_INT8_SUM
from kitchen.ops.quant.convrot import rotated, unpacked
from kitchen.ops.quant.int8_product import activated, token_scales
from kitchen.ops.quant.rounding import largest
from kitchen.testing.accuracy import Accuracy, Arguments, Terms
from kitchen.testing.sample import Axis, Channels, Equivalent, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.int8 import BF16, FP32, INTEGERS, codes, near_a_tie, scales
from kitchen.testing.samples.refusals import refuser
from kitchen.testing.suite import Samples

_Size = int | Axis
_ROWS = (Tokens("batch", 2), Tokens("tokens", 3))
_DEPTH, _COLUMNS = Channels("depth", 72), Channels("columns", 40)
# fp32 may move a value by 16 ulps of its row's largest, which is this much of an int8 step.
_NEAR = 2.0**-12


class _Exact(NamedTuple):
    """A result in float64, its largest term, and what codes near a tie could change."""

    result: Tensor
    terms: Terms


def _product(a: Tensor, weight: Tensor, factors: Tensor, bias: Any, flips: Any = None) -> _Exact:
    product = a.double() @ weight.double().T * factors
    slack = torch.zeros_like(product) if flips is None else flips @ weight.double().abs().T
    sizes = product.abs() if bias is None else torch.maximum(product.abs(), bias.abs())
    return _Exact(product if bias is None else product + bias, Terms(sizes, slack * factors.abs()))


def _of_floats(values: Tensor, most: int, weight: Tensor, scale: Tensor, bias: Any) -> _Exact:
    least = 127e-30 if most == 127 else 1e-10
    step = largest(values).clamp(min=least) / most
    ratios = (values / step).nan_to_num(0.0)
    flips = near_a_tie(ratios, _NEAR)
    return _product(ratios.round(), weight, step * scale.flatten(), bias, flips)


def _samples(
    valid: list[Sample], invalid: list[Invalid], ulps: int, exact: Callable[[Arguments], _Exact]
) -> Samples:
    def flops(call: Call) -> int:
        weight, out = call.tensors[1], call.outputs[0]
        assert weight is not None
        assert out is not None
        per_byte = 2 if call.op.name == "convrot_w4a4_linear" else 1
        return 2 * out.numel * weight.shape[1] * per_byte

    accuracy = Accuracy(
        ulps, terms=lambda given: [exact(given).terms], exact=lambda given: exact(given).result
    )
    digests = digests_of(__name__)
    return Samples(valid, accuracy, invalid=invalid, flops=flops, digests=digests, row_major=True)


def _tokens(count: int) -> tuple[Axis]:
    return (Tokens("tokens", count),)


# quant_gemm


def _exact_gemm(given: Arguments) -> _Exact:
    factors = token_scales(given.a, given.a_scale) * given.weight_scale.flatten()
    return _product(given.a, given.weight, factors, given.bias)


def _gemm(
    name: str,
    rows: tuple[_Size, ...],
    depth: _Size,
    columns: _Size,
    changes: dict[str, Any] | None = None,
    **flags: Any,
) -> Sample:
    arguments = {
        "a": codes(*rows, depth),
        "weight": codes(columns, depth),
        "a_scale": scales(*rows, 1),
        "weight_scale": scales(columns),
        **(changes or {}),
    }
    return Sample(name, quant.quant_gemm, arguments, **{"dtypes": (FP32,), **flags})


def _constant(rows: int, depth: int, code: int) -> Input:
    return Input((rows, depth), torch.int8, mean=code, below=1)


def _gemm_samples() -> list[Sample]:
    required = functools.partial(_gemm, required=True)
    wide, half = {"out_dtype": FP32}, {"out_dtype": torch.float16}
    small = {"bias": Input((_COLUMNS,)), **wide}
    shared = {"a_scale": scales(), "weight_scale": scales(1), "bias": Input((33,), BF16)}
    flat = {"a_scale": scales(*_ROWS, dtype=None), "weight_scale": scales(33, 1, dtype=None)}

    def extreme(name: str, rows: int, depth: int, left: int, right: int) -> Sample:
        operands = {"a": _constant(rows, depth, left), "weight": _constant(2, depth, right)}
        return _gemm(name, (rows,), depth, 2, {**operands, **wide})

    return [
        required("small", _ROWS, _DEPTH, _COLUMNS, small, varied=True),
        required("qwen3", _tokens(21), 4096, 24),
        required("qwen3_decode", (1, 1), 4096, 24, half),
        required("tail", _tokens(37), 2309, 19, wide),
        required("shared_scales", _ROWS, 200, 33, shared),
        required("transposed", _tokens(19), 200, 33, {"weight": codes(33, 200, order=(1, 0))}),
        _gemm("flat_scales", _ROWS, 200, 33, flat, dtypes=(FP32, BF16)),
        _gemm("one_row", (), 100, 21, wide),
        # A kernel for decoding has a path for each small number of rows.
        *(_gemm(f"rows{count}", _tokens(count), 581, 11, wide) for count in (1, 2, 3, 4, 5)),
        _gemm("square", _tokens(131), 130, 133, wide),
        # These saturate a sum of two products in 16 bits, and reach the end of int32.
        extreme("saturating", 33, 200, 127, -128),
        extreme("saturating_decode", 1, 200, -128, -128),
        extreme("longest", 1, LONGEST_INT8_SUM, -128, -128),
    ]


def _weight_faults(refused: Callable[..., Invalid], first: str) -> list[Invalid]:
    too_long = {first: Input((0, 2**17), torch.int8 if first == "a" else None)}
    too_long |= {"weight": codes(0, 2**17)}
    size = "`weight_scale` has shape [8], but must have one element, or 5"
    return [
        refused("weight_dtype", TypeError, "`weight` is fp32, but", weight=Input((5, 8))),
        refused("weight_shape", ValueError, "but must be [N, 8]", weight=codes(8, 5)),
        refused("scale_size", ValueError, size, weight_scale=scales(8)),
        refused("bias_shape", ValueError, "`bias` has shape [8], but", bias=Input((8,))),
        refused("out_dtype", TypeError, "`out_dtype` is int32", out_dtype=torch.int32),
        refused("too_long", ValueError, "could overflow int32", **too_long),
    ]


_WEIGHT = {"weight": codes(5, 8), "weight_scale": scales(5)}
_refused = refuser(quant.quant_gemm, a=codes(2, 8), a_scale=scales(2, 1), **_WEIGHT)

quant_gemm = _samples(
    _gemm_samples(),
    [
        *_weight_faults(_refused, "a"),
        _refused("floats", TypeError, "`a` is fp32, but must be int8", a=Input((2, 8))),
        _refused("a_scale_size", ValueError, "`a_scale` has shape [5], but", a_scale=scales(5)),
    ],
    4,
    _exact_gemm,
)


# int8_linear


def _exact_linear(given: Arguments) -> _Exact:
    values = activated(given.x, given.input_act, given.input_act_weight, given.input_act_eps)
    if given.convrot_groupsize is not None:
        values = rotated(values, given.convrot_groupsize)
    result, terms = _of_floats(values, 127, given.weight, given.weight_scale, given.bias)
    if given.residual is None:
        return _Exact(result, terms)
    terms = terms.map(lambda tensor: tensor * given.residual_scale.abs())
    sizes = torch.maximum(terms.sizes, given.residual.abs())
    return _Exact(given.residual + result * given.residual_scale, Terms(sizes, terms.slack))


def _unfused(x: Tensor, weight: Tensor, weight_scale: Tensor, **options: Any) -> Tensor:
    a, a_scale = quant.dynamic_quant(x)
    return quant.quant_gemm(a, weight, a_scale, weight_scale, **options)


def _linear(
    name: str,
    rows: tuple[_Size, ...],
    depth: _Size,
    columns: _Size,
    options: dict[str, Any] | None = None,
    **flags: Any,
) -> Sample:
    options = options or {}
    gated = options.get("input_act") in ("swiglu", "situ")
    width = 2 * depth if isinstance(depth, int) and gated else depth
    arguments = {
        "x": Input((*rows, width), spread=20.0 if "situ" in name else 1.0),
        "weight": codes(columns, depth),
        "weight_scale": scales(columns, 1),
        **options,
    }
    plain = set(options) <= {"bias", "out_dtype"}
    equivalents = [Equivalent("unfused", _unfused)] * plain
    return Sample(name, quant.int8_linear, arguments, equivalents=equivalents, **flags)


def _linear_samples() -> list[Sample]:
    required = functools.partial(_linear, required=True)
    wide, rotate = {"out_dtype": FP32}, {"convrot": True}
    norm = {"input_act": "rms_norm", "input_act_weight": Input((200,), mean=1)}
    residual = {"residual": Input((*_ROWS, 33)), "residual_scale": Input((33,)), **wide}
    shared = {"residual": Input((33,), FP32), "residual_scale": Input((33,), FP32)}
    fused = {"input_act": "swiglu", "bias": Input((33,)), **residual, **rotate}
    return [
        required("small", _ROWS, _DEPTH, _COLUMNS, {"bias": Input((_COLUMNS,))}, varied=True),
        required("qwen3", _tokens(21), 4096, 24),
        required("smollm2_decode", (1, 1), 576, 24, {"convrot_groupsize": 64, **rotate}),
        required("tail", _tokens(37), 2309, 19, {"weight_scale": scales(), **wide}),
        required("convrot", _tokens(19), 768, 33, {**rotate, **wide}),
        required("gelu", _ROWS, 200, 33, {"input_act": "gelu_tanh", **wide}),
        required("swiglu", _ROWS, 203, 33, {"input_act": "swiglu", "out_dtype": torch.float16}),
        required("situ", _ROWS, 203, 33, {"input_act": "situ", **wide}),
        required("rms_norm", _ROWS, 200, 33, {**norm, "input_act_eps": 0.1, **wide}),
        required("residual", _ROWS, 200, 33, residual),
        _linear("shared_residual", _tokens(19), 200, 33, shared, dtypes=(BF16,)),
        _linear("everything", _ROWS, 48, 33, {**fused, "convrot_groupsize": 16}),
        _linear("group4", _ROWS, 36, 33, {"convrot_groupsize": 4, **rotate}, dtypes=(BF16,)),
    ]


def _invalid_linear() -> list[Invalid]:
    refused = refuser(quant.int8_linear, x=Input((2, 8)), **_WEIGHT)
    scaled = {"residual_scale": Input((5,))}
    return [
        *_weight_faults(refused, "x"),
        refused("integers", TypeError, "`x` is int32", x=INTEGERS),
        refused("activation", ValueError, "`input_act` is 'relu', but must", input_act="relu"),
        refused("gated", ValueError, "must be [N, 4] to fit half of", input_act="swiglu"),
        refused("norm", ValueError, "`input_act_weight` is None, but", input_act="rms_norm"),
        refused("group", ValueError, "is 256, but must divide 8", convrot=True),
        refused("no_group", TypeError, "must be an integer", convrot=True, convrot_groupsize=None),
        refused("residual_alone", ValueError, "`residual_scale` is None", residual=Input((2, 5))),
        refused("residual", ValueError, "broadcast to [2, 5]", residual=Input((2, 8)), **scaled),
    ]


int8_linear = _samples(_linear_samples(), _invalid_linear(), 16, _exact_linear)


# convrot_w4a4_linear


def _exact_w4a4(given: Arguments) -> _Exact:
    values = rotated(given.x, given.convrot_groupsize)
    most = 7 if given.linear_dtype == "int4" else 127
    return _of_floats(values, most, unpacked(given.qweight), given.wscales, given.bias)


def _w4a4(
    name: str,
    rows: tuple[_Size, ...],
    depth: _Size,
    columns: _Size,
    options: dict[str, Any],
    **flags: Any,
) -> Sample:
    weight = {"qweight": codes(columns, depth // 2), "wscales": scales(columns)}
    arguments = {"x": Input((*rows, depth)), **weight, "convrot_groupsize": 64, **options}
    return Sample(name, quant.convrot_w4a4_linear, arguments, **flags)


_FEATURES, _INT8 = Channels("depth", 128, multiple=64), {"linear_dtype": "int8"}
_refused = refuser(
    quant.convrot_w4a4_linear, x=Input((2, 256)), qweight=codes(5, 128), wscales=scales(5)
)

convrot_w4a4_linear = _samples(
    [
        _w4a4("small", _ROWS, _FEATURES, 9, {"bias": Input((9,))}, required=True, varied=True),
        _w4a4("flux", _tokens(37), 3072, 24, {"convrot_groupsize": 256}, required=True),
        _w4a4("decode", (1, 1), 4160, 19, {}, required=True),
        _w4a4("int8", _tokens(37), 320, 33, _INT8, required=True),
        _w4a4("int8_decode", _tokens(2), 4160, 19, _INT8),
    ],
    [
        _refused("integers", TypeError, "`x` is int32", x=INTEGERS),
        _refused("features", ValueError, "has 128 features, but must have 256", x=Input((2, 128))),
        _refused("scale_size", ValueError, "`wscales` has shape [4], but", wscales=scales(4)),
        _refused("linear_dtype", ValueError, "`linear_dtype` is 'fp4', but", linear_dtype="fp4"),
    ],
    16,
    _exact_w4a4,
)
