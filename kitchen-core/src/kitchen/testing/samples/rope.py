"""Samples and error bounds of the RoPE ops. An in-place op has those of its twin."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kitchen
from kitchen.dispatch.call import Call
from kitchen.dispatch.op import ops
from kitchen.ops.rope import as_normalised, normalised, rope_op, rope_table_backward_op, rotary_op
from kitchen.testing.accuracy import Accuracy, Arguments, rounded, ulp
from kitchen.testing.sample import Axis, Channels, Input, Invalid, Packed, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.norm import BACKWARD_ULPS, FORWARD_ULPS, NormTerms
from kitchen.testing.suite import Samples

_Pair = tuple[Tensor | None, Tensor | None]


# Terms


def _largest(first: _Pair, second: _Pair) -> _Pair:
    q, k = (
        None if one is None or other is None else torch.maximum(one.abs(), other.abs())
        for one, other in zip(first, second, strict=True)
    )
    return q, k


def _rope_terms(q: Tensor | None, k: Tensor | None, table: Tensor, interleaved: bool) -> _Pair:
    diagonal = torch.eye(2, dtype=torch.bool)
    return _largest(
        rope_op.reference(q, k, table.where(diagonal, 0), interleaved),
        rope_op.reference(q, k, table.where(~diagonal, 0), interleaved),
    )


def _table_terms(inputs: _Pair, grads: tuple[Tensor | None, ...], given: Arguments) -> Tensor:
    """The rotation is linear in the table, so the gradient of its terms adds up their sizes."""
    with torch.enable_grad():
        table = torch.zeros_like(given.freqs_cis, requires_grad=True)
        sizes = [None if x is None else x.abs() for x in inputs]
        results = rope_op.reference(*sizes, table, given.interleaved)
        used = [
            (r, g) for r, g in zip(results, grads, strict=True) if r is not None and g is not None
        ]
        return torch.autograd.grad([r for r, _ in used], table, [g for _, g in used])[0]


def _rope_gradient_terms(given: Arguments, *grads: Tensor | None) -> dict[str, Tensor | None]:
    q, k = _rope_terms(grads[0], grads[1], given.freqs_cis.mT, given.interleaved)
    return {"q": q, "k": k, "freqs_cis": _table_terms((given.q, given.k), grads, given)}


def _rotary_terms(given: Arguments, q: Tensor | None, k: Tensor | None) -> _Pair:
    zeros, layout = torch.zeros_like(given.cos), (given.interleaved, given.offset, False)
    return _largest(
        rotary_op.reference(q, k, given.cos, zeros, *layout),
        rotary_op.reference(q, k, zeros, given.sin, *layout),
    )


def _rotary_gradient_terms(given: Arguments, *grads: Tensor) -> dict[str, Tensor | None]:
    layout = ((*given.cos.shape, 2, 2), given.interleaved, given.offset)
    matrix = rope_table_backward_op.reference(grads[0], given.q.abs(), *layout)
    matrix = matrix + rope_table_backward_op.reference(grads[1], given.k.abs(), *layout)
    q, k = _rotary_terms(given, *grads)
    cos, sin = matrix[..., 0, 0] + matrix[..., 1, 1], matrix[..., 0, 1] + matrix[..., 1, 0]
    return {"q": q, "k": k, "cos": cos, "sin": sin}


def _scale_name(given: Arguments, name: str) -> str:
    return "k_scale" if name == "k" and given.k_scale is not None else "q_scale"


def _normalised(given: Arguments, finish: Callable[[Tensor, torch.dtype], Tensor]) -> _Pair:
    """Normalise q and k exactly, and hand each to `finish` with the dtype it is rounded to."""

    def one(name: str) -> Tensor | None:
        x, scale = getattr(given, name), getattr(given, _scale_name(given, name))
        if x is None:
            return None
        normed = normalised(ops.rms_norm.reference, x, scale, given.epsilon)
        return finish(normed, given.call[name].dtype)

    return one("q"), one("k")


def _size_with_doubt(normed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the size of each value, or more where a right kernel may round it the other way.

    That is so where the norm's own error reaches a tie. One fp32 ulp of the size that is returned
    there is then one ulp of `dtype`.
    """
    step = ulp(normed, dtype)
    to_tie = step / 2 - (normed - rounded(normed, dtype)).abs()
    in_doubt = to_tie <= FORWARD_ULPS * ulp(normed, torch.float32)
    return torch.where(in_doubt, step / torch.finfo(torch.float32).eps, 0).maximum(normed.abs())


def _rms_rope_exact(given: Arguments) -> _Pair:
    return rope_op.reference(*_normalised(given, rounded), given.freqs_cis, given.interleaved)


def _rms_rope_terms(given: Arguments) -> _Pair:
    return _rope_terms(*_normalised(given, _size_with_doubt), given.freqs_cis, given.interleaved)


def _rms_rope_gradient_terms(given: Arguments, *grads: Tensor | None) -> dict[str, Tensor]:
    terms = {"freqs_cis": _table_terms(_normalised(given, _size_with_doubt), grads, given)}
    unrotated = _rope_terms(grads[0], grads[1], given.freqs_cis.mT, given.interleaved)
    for name, grad in zip(("q", "k"), unrotated, strict=True):
        if grad is not None:
            scale_name = _scale_name(given, name)
            x, scale = getattr(given, name), getattr(given, scale_name)
            norm = NormTerms(as_normalised(x, scale), scale.flatten(), given.epsilon)
            of_x, of_scale = norm.gradients(as_normalised(grad, scale))
            of_scale = of_scale.sum_to_size(scale.numel()).view_as(scale)
            terms[name], terms[scale_name] = of_x.view_as(x), of_scale + terms.get(scale_name, 0)
    return terms


# Samples


class _Geometry(NamedTuple):
    """q, k and the leading axes of their table."""

    name: str
    q: Input
    k: Input
    table: tuple[int | Axis, ...]
    table_dtype: torch.dtype | None = torch.float32
    required: bool = True
    packed_axis: int | None = None

    @property
    def width(self) -> Any:
        return self.q.shape[-1]


def _geometry(
    name: str,
    form: str,
    sizes: tuple[int, int, int, int, int],
    *,
    batched_table: bool = False,
    order: tuple[int, ...] | None = None,
    spread: float = 1.0,
    **fields: Any,
) -> _Geometry:
    """`form` is "bsnd" or "bnsd". `sizes` are batch, tokens, the heads of q and of k, and width."""
    names = ("batch", "tokens", "q_heads", "k_heads")
    batch, tokens, q_heads, k_heads = map(Tokens, names, sizes)
    width = Channels("width", sizes[4], multiple=2)

    def leading(first: int | Axis, heads: int | Axis) -> tuple[int | Axis, ...]:
        return (first, tokens, heads) if form == "bsnd" else (first, heads, tokens)

    q, k = (
        Input((*leading(batch, heads), width), order=order, spread=spread)
        for heads in (q_heads, k_heads)
    )
    return _Geometry(name, q, k, leading(batch if batched_table else 1, 1), **fields)


_SMALL = _geometry("small", "bsnd", (2, 3, 4, 2, 40), batched_table=True)
_QWEN3 = _geometry("qwen3", "bnsd", (1, 2, 32, 8, 128), order=(0, 2, 1, 3))
_PARTIAL = _Geometry("partial", Input((1, 2, 4, 64)), Input((1, 2, 2, 64)), (1, 2, 1))
_FLAT = (Tokens("tokens", 2309), Channels("width", 6, multiple=2))
_GEOMETRIES = [
    _QWEN3,
    _geometry("z_image", "bsnd", (1, 2, 30, 30, 128), packed_axis=2),
    _geometry("packed_gqa", "bnsd", (2, 3, 9, 3, 64), order=(0, 2, 1, 3), packed_axis=1),
    _geometry("tail", "bnsd", (2, 5, 3, 1, 74), batched_table=True),
    _geometry("own_dtype_table", "bnsd", (1, 3, 4, 2, 80), table_dtype=None),
    _Geometry("many_rows", Input(_FLAT), Input(_FLAT), (), required=False),
    _geometry("long_rows", "bsnd", (1, 2, 1, 1, 4102), required=False),
]
_CUT = _Geometry("cut_table", Input((1, 2, 3, 16)), Input((1, 1, 5, 16)), (1, 1, 7))
_QUIET = _geometry("quiet", "bsnd", (1, 3, 4, 2, 64), spread=2e-3, required=False)


def _sample(
    geometry: _Geometry,
    function: Callable[..., Any],
    suffix: str = "",
    *,
    varied: bool = False,
    rotated: int | None = None,
    **options: Any,
) -> Sample:
    """Give a public function those of the tensors that it takes."""
    pairs = (rotated or geometry.width) // 2
    angles = Input((*geometry.table, pairs), geometry.table_dtype, spread=0.7)
    scale = Input((geometry.width,))
    offered = {
        **dict.fromkeys(("x", "xq", "q"), geometry.q),
        **dict.fromkeys(("xk", "k"), geometry.k),
        **dict.fromkeys(("cos", "sin"), angles),
        **dict.fromkeys(("scale", "q_scale", "k_scale"), scale),
        "freqs_cis": dataclasses.replace(angles, shape=(*angles.shape, 2, 2)),
    }
    arguments = {n: offered[n] for n in inspect.signature(function).parameters if n in offered}
    packed = None
    if geometry.packed_axis is not None:
        names = tuple(name for name in arguments if name in ("x", "xq", "xk", "q", "k"))
        packed = Packed(names, geometry.packed_axis)
    return Sample(
        geometry.name + suffix,
        function,
        {**arguments, **options},
        required=geometry.required,
        varied=varied,
        packed=packed,
    )


def _spellings(
    interleaved: Callable[..., Any], split: Callable[..., Any], *more: _Geometry
) -> Iterator[Sample]:
    for function, suffix in ((interleaved, ""), (split, "_split")):
        yield _sample(_SMALL, function, suffix, varied=True)
        yield _sample(_QWEN3, getattr(kitchen, f"{function.__name__}1"), f"{suffix}_single")
        for geometry in (*_GEOMETRIES, _CUT, *more):
            yield _sample(geometry, function, suffix)


def _refused(
    valid: Sample, name: str, error: type[Exception], message: str, **changes: Any
) -> Invalid:
    return Invalid(name, valid.function, {**valid.arguments, **changes}, error, message)


def _invalid_tables(valid: Sample) -> list[Invalid]:
    def table(name: str, shape: tuple[int, ...], message: str) -> Invalid:
        return _refused(valid, name, ValueError, message, freqs_cis=Input(shape))

    q, *_ = valid.arguments
    odd, integers = Input((1, 2, 4, 63)), Input((1, 2, 4, 64), torch.int64, below=9)
    complex_table = Input((1, 2, 1, 32, 2, 2), torch.complex64)
    return [
        table("no_matrices", (1, 2, 1, 32, 2), "but must be [..., pairs, 2, 2]"),
        table("pairs", (1, 2, 1, 16, 2, 2), "but must be [..., 32, 2, 2]"),
        table("tokens", (1, 3, 1, 32, 2, 2), "[1, 3, 1] must broadcast to [1, 2, 4]"),
        _refused(valid, "complex", TypeError, "`freqs_cis` is complex64", freqs_cis=complex_table),
        _refused(valid, "odd_width", ValueError, "its last axis must be even", **{q: odd}),
        _refused(valid, "integers", TypeError, f"`{q}` is int64", **{q: integers}),
    ]


def _flops(per_element: int) -> Callable[[Call], int]:
    return lambda call: per_element * sum(call[name].numel for name in ("q", "k") if call[name])


def _in_place(samples: Samples) -> Samples:
    def twin(sample: Any) -> Any:
        function = getattr(kitchen, f"{sample.function.__name__}_")
        return dataclasses.replace(sample, function=function)

    valid, invalid = list(map(twin, samples.valid)), list(map(twin, samples.invalid))
    return dataclasses.replace(samples, valid=valid, invalid=invalid)


rope = Samples(
    list(_spellings(kitchen.apply_rope, kitchen.apply_rope_split_half)),
    Accuracy(
        forward=1,
        backward=4,
        terms=lambda given: _rope_terms(*given),
        gradient_terms=_rope_gradient_terms,
    ),
    invalid=_invalid_tables(_sample(_PARTIAL, kitchen.apply_rope)),
    flops=_flops(3),
    digests=digests_of(__name__),
)

_RMS = _sample(_PARTIAL, kitchen.rms_rope_split_half)
_FP32_SCALE = Input((_QWEN3.width,), torch.float32)


def _across_heads(
    name: str, function: Callable[..., Any], heads: tuple[int, int], width: int, **fields: Any
) -> Sample:
    leading = (Tokens("batch", 2), Tokens("tokens", 3))
    q, k = (Input((*leading, count, width)) for count in heads)
    geometry = _Geometry(name, q, k, (1, leading[1], fields.pop("tables", 1)))
    scales: dict[str, Any] = {"q_scale": Input(q.shape[2:]), "k_scale": Input(k.shape[2:])}
    return _sample(geometry, function, **scales | fields)


rms_rope = Samples(
    [
        *_spellings(kitchen.rms_rope, kitchen.rms_rope_split_half, _QUIET),
        _sample(_PARTIAL, kitchen.rms_rope_split_half, rotated=32, rot_dim=32),
        _sample(_PARTIAL, kitchen.rms_rope_split_half, "_tail", rotated=22, rot_dim=22),
        _sample(_SMALL, kitchen.rms_rope, "_shared_scale", k_scale=None),
        _sample(_QWEN3, kitchen.rms_rope, "_fp32_scale", q_scale=_FP32_SCALE, k_scale=_FP32_SCALE),
        _sample(_QUIET, kitchen.rms_rope, "_large_eps", epsilon=1e-3),
        _across_heads("wan", kitchen.rms_rope, (12, 12), 128),
        _across_heads("across_heads_of_q", kitchen.rms_rope, (3, 1), 74, k_scale=Input((74,))),
        _across_heads(
            "across_heads_partial",
            kitchen.rms_rope_split_half,
            (3, 3),
            40,
            tables=3,
            rotated=22,
            rot_dim=22,
            k_scale=None,
        ),
    ],
    Accuracy(
        forward=FORWARD_ULPS,
        backward=BACKWARD_ULPS,
        terms=_rms_rope_terms,
        gradient_terms=_rms_rope_gradient_terms,
        exact=_rms_rope_exact,
    ),
    invalid=[
        *_invalid_tables(_RMS),
        _refused(_RMS, "q_scale", ValueError, "`q_scale` has shape [32]", q_scale=Input((32,))),
        _refused(_RMS, "k_scale", ValueError, "`k_scale` has shape [32]", k_scale=Input((32,))),
        _refused(_RMS, "heads", ValueError, "must be [4, 64], the heads", q_scale=Input((2, 64))),
        _refused(_RMS, "epsilon", ValueError, "`epsilon` is -1.0, but must be", epsilon=-1.0),
        _refused(_RMS, "odd_rot_dim", ValueError, "`rot_dim` is 7, but must be even", rot_dim=7),
        _refused(_RMS, "long_rot_dim", ValueError, "`rot_dim` is 66, but must be", rot_dim=66),
    ],
    flops=_flops(7),
    digests=digests_of(__name__),
)

_ROTARY = _sample(_PARTIAL, kitchen.rotary)
_HALF_TABLE = Input((1, 2, 1, 32), torch.float16)

rotary = Samples(
    [
        _sample(_SMALL, kitchen.rotary, varied=True),
        _sample(_SMALL, kitchen.rotary, "_interleaved", varied=True, interleaved=True),
        *(_sample(geometry, kitchen.rotary) for geometry in _GEOMETRIES),
        _sample(_QWEN3, kitchen.rotary, "_interleaved", interleaved=True),
        _sample(_PARTIAL, kitchen.rotary, rotated=32),
        _sample(_PARTIAL, kitchen.rotary, "_offset", rotated=22, offset=5),
        _sample(_PARTIAL, kitchen.rotary, "_end", rotated=22, offset=42, interleaved=True),
    ],
    Accuracy(
        forward=1,
        backward=4,
        terms=lambda given: _rotary_terms(given, given.q, given.k),
        gradient_terms=_rotary_gradient_terms,
    ),
    invalid=[
        _refused(_ROTARY, "offset", ValueError, "must lie within the 64 channels", offset=2),
        _refused(_ROTARY, "negative_offset", ValueError, "`offset` is -2", offset=-2),
        _refused(_ROTARY, "sin_shape", ValueError, "`sin` has shape [32]", sin=Input((32,))),
        _refused(_ROTARY, "sin_dtype", TypeError, "`sin` is fp16", sin=_HALF_TABLE),
        _refused(_ROTARY, "tokens", ValueError, "leading axes of `k`", k=Input((1, 3, 2, 64))),
    ],
    flops=_flops(3),
    digests=digests_of(__name__),
)

rope_ = _in_place(rope)
rms_rope_ = _in_place(rms_rope)
rotary_ = _in_place(rotary)
