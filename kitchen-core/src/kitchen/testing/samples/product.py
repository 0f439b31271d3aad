"""Samples and error bounds of the matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kitchen
from kitchen.dispatch.call import Call
from kitchen.dispatch.op import ops
from kitchen.ops.product import PARTS
from kitchen.testing.accuracy import Accuracy, Arguments, Marks
from kitchen.testing.sample import Axis, Channels, Equivalent, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.suite import Samples

#: In ulps of the sum of the terms' sizes. It admits any order of fp32 sums, one long chain
#: included, and the truncating sums of matrix units. It admits neither TF32 nor a 16-bit sum.
SUM_ULPS = 16

HALVES = (torch.float16, torch.bfloat16)

_Shape = tuple[int | Axis, ...]
_BATCH, _TOKENS = Tokens("batch", 2), Tokens("tokens", 3)
_DEPTH, _COLUMNS = Channels("depth", 72), Channels("columns", 40)
_INTEGERS = Input((2, 8), torch.int32, below=9)


def _flops(first: str) -> Callable[[Call], int]:
    return lambda call: 2 * call[first].shape[-1] * sum(m.numel for m in call.outputs if m)


# Terms


def linear_terms(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x.abs(), weight.abs(), None if bias is None else bias.abs())


def rows_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _linear_gradient_terms(given: Arguments, grad: Tensor) -> dict[str, Tensor]:
    of_weight = rows_of(grad).T @ rows_of(given.x).abs()
    return {"x": grad @ given.weight.abs(), "weight": of_weight, "bias": grad}


def _gemm_terms(given: Arguments) -> Tensor:
    terms = abs(given.alpha) * given.a.abs() @ given.b.abs()
    return terms if given.c is None or given.beta == 0 else terms + (given.beta * given.c).abs()


def _gemm_gradient_terms(given: Arguments, grad: Tensor) -> dict[str, Tensor]:
    scaled = grad * abs(getattr(given, "alpha", 1))
    of_c = grad * abs(getattr(given, "beta", 0))
    return {"a": scaled @ given.b.abs().mT, "b": given.a.abs().mT @ scaled, "c": of_c}


def _unused_c(given: Arguments) -> Marks:
    return {"c": torch.tensor(given.c is not None and given.beta == 0)}


def _tree(given: Arguments) -> Tensor:
    """Return the very bits of the tree, with the gradients of the plain product."""
    result: Tensor = (given.a @ given.b).clone()
    with torch.no_grad():
        result.copy_(ops.det_gemm.reference(*given))
    return result


# Equivalents


def _by_columns(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """Shard the rows of the weight, as column parallelism does."""
    sizes = [1, len(weight) // 2, (len(weight) - 1) // 2]
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    shards = zip(weight.split(sizes), biases, strict=True)
    return torch.cat([kitchen.linear(x, *shard, **options) for shard in shards], -1)


def _by_ranks(ranks: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Shard the reduced axis, and add the ranks in a balanced tree."""
    shards = zip(x.chunk(ranks, -1), weight.chunk(ranks, -1), strict=True)
    sums = [ops.linear.call(*shard, None, torch.float32, PARTS // ranks) for shard in shards]
    while len(sums) > 1:
        sums = [left + right for left, right in zip(sums[::2], sums[1::2], strict=True)]
    total: Tensor = sums[0] if bias is None else sums[0] + bias.float()
    return total.to(x.dtype)


def _as_gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    return kitchen.gemm(x, weight.T, bias, **options)


_BY_COLUMNS = Equivalent("by_columns", _by_columns, ("weight", "bias"))
_AS_GEMM = Equivalent("as_gemm", _as_gemm)
_BY_RANKS = [Equivalent(f"ranks{n}", functools.partial(_by_ranks, n), ()) for n in (2, 4, 8)]


# linear


def _linear(
    name: str,
    rows: _Shape,
    depth: int | Axis,
    columns: int | Axis,
    *,
    bias: bool = False,
    transposed: bool = False,
    weight_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
    spread: float = 1.0,
    **flags: Any,
) -> Sample:
    order = (1, 0) if transposed else None
    arguments: dict[str, Any] = {
        "x": Input((*rows, depth), spread=spread),
        "weight": Input((columns, depth), weight_dtype, spread=0.05, order=order),
    }
    if bias:
        arguments["bias"] = Input((columns,), bias_dtype)
    if out_dtype:
        arguments["out_dtype"] = out_dtype
    return Sample(name, kitchen.linear, arguments, **flags)


def _tokens(count: int) -> _Shape:
    return (Tokens("tokens", count),)


_ROWS = (_BATCH, _TOKENS)
_FP32, _BF16 = torch.float32, torch.bfloat16
_SPELLINGS = [_BY_COLUMNS, _AS_GEMM, *_BY_RANKS]


def _linear_samples() -> list[Sample]:
    required = functools.partial(_linear, required=True)
    return [
        required("small", _ROWS, _DEPTH, _COLUMNS, bias=True, varied=True, equivalents=_SPELLINGS),
        required("qwen3", (1, *_tokens(5)), 4096, 24, equivalents=_SPELLINGS),
        required("qwen3_decode", (1, 1), 4096, 24),
        required("smollm2", (_BATCH, *_tokens(9)), 576, 96, equivalents=_SPELLINGS),
        required("gpt2", (1, *_tokens(7)), 768, 72, bias=True, transposed=True),
        required("gpt2_decode", (_BATCH, 1), 768, 72, bias=True, transposed=True),
        required("tail", _tokens(13), 2309, 19, bias=True, equivalents=[_BY_COLUMNS]),
        required("head", _ROWS, 576, 67, out_dtype=_FP32, dtypes=HALVES, equivalents=[_AS_GEMM]),
        required("fp32_weight", _ROWS, 200, 33, weight_dtype=_FP32, dtypes=HALVES),
        required("bf16_weight", _ROWS, 200, 33, weight_dtype=_BF16, dtypes=(_FP32, HALVES[0])),
        required("fp32_bias", _ROWS, 200, 33, bias=True, bias_dtype=_FP32, dtypes=HALVES),
        _linear("narrowed", _ROWS, 200, 33, bias=True, out_dtype=_BF16, dtypes=(_FP32, HALVES[0])),
        _linear("one_row", (), 100, 21, bias=True),
        # A kernel for decoding has a path for each small number of rows.
        *(_linear(f"rows{count}", _tokens(count), 2309, 11) for count in (1, 2, 3, 4)),
        # Some of the eight parts are empty, or hold one term. `small` has the depths 1, 3 and 9.
        *(_linear(f"depth{k}", _tokens(k), k, 17, transposed=k > 5) for k in (2, 4, 5, 6, 7, 8)),
        # The sums of the gradients cross leaves and parts.
        _linear("many_rows", _tokens(2309), 9, 5, bias=True),
        _linear("many_columns", _tokens(5), 9, 2309, bias=True),
        _linear("square", _tokens(131), 130, 133),
        # A GPU's kernel takes larger tiles once there are enough of them to fill it.
        _linear("many_tiles", (1281,), 19, 1409, dtypes=(_BF16,)),
        # Products overflow fp16, and their sum does not fit it.
        _linear("loud", _ROWS, 576, 9, spread=2e4, out_dtype=_FP32, dtypes=HALVES),
    ]


def projection_faults(
    function: Callable[..., Any], first: str, **others: Input
) -> tuple[Callable[..., Invalid], list[Invalid]]:
    """Return a maker of invalid calls of a projection, and the calls that all of them refuse."""

    def refused(name: str, error: type[Exception], message: str, **changes: Any) -> Invalid:
        valid = {first: Input((2, 8)), "weight": Input((5, 8)), **others}
        return Invalid(name, function, {**valid, **changes}, error, message)

    wrong = "`weight` has shape [8, 5], but must be [N, 8]"
    return refused, [
        refused("integers", TypeError, f"`{first}` is int32", **{first: _INTEGERS}),
        refused("no_axis", ValueError, f"`{first}` has shape [], but", **{first: Input(())}),
        refused("weight_shape", ValueError, wrong, weight=Input((8, 5))),
        refused("weight_axes", ValueError, "`weight` has shape [8], but", weight=Input((8,))),
        refused("weight_dtype", TypeError, "`weight` is int32", weight=_INTEGERS),
        refused(
            "bias_shape", ValueError, "`bias` has shape [8], but must be [5]", bias=Input((8,))
        ),
    ]


_refused, _faults = projection_faults(kitchen.linear, "x")

linear = Samples(
    _linear_samples(),
    Accuracy(
        SUM_ULPS,
        SUM_ULPS,
        terms=lambda given: linear_terms(given.x, given.weight, given.bias),
        gradient_terms=_linear_gradient_terms,
    ),
    invalid=[
        *_faults,
        _refused("out_dtype", TypeError, "`out_dtype` is int32", out_dtype=torch.int32),
    ],
    flops=_flops("x"),
    digests=digests_of(__name__),
    row_major=True,
)


# gemm and det_gemm


def _product(
    function: Callable[..., Any],
    name: str,
    a: _Shape | Input,
    b: _Shape | Input,
    options: dict[str, Any] | None = None,
    **flags: Any,
) -> Sample:
    a, b = (made if isinstance(made, Input) else Input(made) for made in (a, b))
    return Sample(name, function, {"a": a, "b": b, **(options or {})}, **flags)


def _transposed(*shape: int | Axis) -> Input:
    axes = range(len(shape))
    return Input(shape, order=(*axes[:-2], axes[-1], axes[-2]))


def _products(sample: Callable[..., Sample]) -> list[Sample]:
    """Return the samples that `gemm` and `det_gemm` share."""
    return [
        sample("qwen3", (Tokens("tokens", 5), 4096), _transposed(4096, 17), required=True),
        sample("smollm2", (_BATCH, Tokens("tokens", 7), 576), (576, 48), required=True),
        sample("scores", (_BATCH, 3, 21, 64), _transposed(_BATCH, 3, 64, 35), required=True),
        sample("tail", _transposed(Tokens("tokens", 9), 2309), (2309, 19), required=True),
        sample("fp32_result", (_TOKENS, 200), (200, 33), {"out_dtype": _FP32}, required=True),
        sample("one_row", (1, 577), (577, 37)),
        sample("one_column", (Tokens("tokens", 37), 577), (577, 1)),
        sample("shared_a", (5, 40), (3, 40, 7)),
        sample("outer_batch", (2, 1, 5, 40), (3, 40, 7)),
        sample("many_rows", (3, Tokens("tokens", 770), 9), (9, 5)),
        sample("square", (Tokens("tokens", 67), 70), (70, 129)),
    ]


def _gemm_samples() -> list[Sample]:
    sample = functools.partial(_product, kitchen.gemm)
    a, b, c = (*_ROWS, _DEPTH), (_BATCH, _DEPTH, _COLUMNS), Input((*_ROWS, _COLUMNS))
    fp32_c = Input(c.shape, _FP32)
    return [
        sample("small", a, b, {"c": c, "alpha": 0.3, "beta": -1.7}, required=True, varied=True),
        *_products(sample),
        sample("bias", a, b[1:], {"c": Input((_COLUMNS,))}, required=True),
        sample("scaled", a, b[1:], {"alpha": -0.125}),
        sample("unused_c", a, b, {"c": c, "beta": 0.0}, required=True),
        sample("zero_alpha", a, b, {"c": c, "alpha": 0.0, "beta": 2.5}),
        sample("scalar_c", a, b, {"c": Input(()), "beta": 0.5}),
        sample("accumulate", a, b, {"c": fp32_c, "out_dtype": _FP32}, dtypes=HALVES),
        sample("fp32_b", a, Input(b, _FP32), {"c": fp32_c}, dtypes=HALVES, required=True),
        sample("narrowed", a, b, {"out_dtype": torch.float16}, dtypes=(_FP32, _BF16)),
    ]


def _det_gemm_samples() -> list[Sample]:
    sample = functools.partial(_product, kitchen.det_gemm, dtypes=(_BF16,))
    a, b = (*_ROWS, _DEPTH), (_BATCH, _DEPTH, _COLUMNS)
    return [
        sample("small", a, b, required=True, varied=True),
        *_products(sample),
        # A list of 3, 5, 6 or 7 leaves does not split in the middle of its elements.
        *(sample(f"depth{k}", (_TOKENS, k), (k, 21)) for k in (32, 96, 129, 170, 224)),
    ]


def _invalid(function: Callable[..., Any], dtype: torch.dtype) -> list[Invalid]:
    def refused(name: str, error: type[Exception], message: str, **changes: Any) -> Invalid:
        valid = {"a": Input((3, 2, 8), dtype), "b": Input((8, 5), dtype)}
        return Invalid(name, function, {**valid, **changes}, error, message)

    depth = "`b` has shape [5, 8], but must be [..., 8, N]"
    invalid = [
        refused("integers", TypeError, "`a` is int32, but must be", a=_INTEGERS),
        refused("vector", ValueError, "`b` has shape [8], but", b=Input((8,), dtype)),
        refused("depth", ValueError, depth, b=Input((5, 8), dtype)),
        refused("batch", ValueError, "`b` has the leading axes [2]", b=Input((2, 8, 5), dtype)),
        refused("out_dtype", TypeError, "`out_dtype` is int32", out_dtype=torch.int32),
    ]
    if function is kitchen.det_gemm:
        return [
            *invalid,
            refused("fp32", TypeError, "`b` is fp32, but must be bf16", b=Input((8, 5))),
            refused("fp16_result", TypeError, "`out_dtype` is fp16", out_dtype=torch.float16),
        ]
    return [
        *invalid,
        refused("c_shape", ValueError, "`c` has shape [4], but must broadcast", c=Input((4,))),
        refused("c_dtype", TypeError, "`c` is int32", c=_INTEGERS),
        refused("alpha", ValueError, "`alpha` is inf, but must be finite", alpha=math.inf),
        refused("beta", ValueError, "`beta` is nan, but must be finite", beta=math.nan),
    ]


gemm = Samples(
    _gemm_samples(),
    Accuracy(SUM_ULPS, SUM_ULPS, terms=_gemm_terms, gradient_terms=_gemm_gradient_terms),
    invalid=_invalid(kitchen.gemm, _FP32),
    flops=_flops("a"),
    digests=digests_of(__name__),
    row_major=True,
    unused=_unused_c,
)

det_gemm = Samples(
    _det_gemm_samples(),
    Accuracy(0, SUM_ULPS, gradient_terms=_gemm_gradient_terms, exact=_tree),
    invalid=_invalid(kitchen.det_gemm, _BF16),
    flops=_flops("a"),
    digests=digests_of(__name__),
    row_major=True,
)
