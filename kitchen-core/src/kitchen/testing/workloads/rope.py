"""RoPE and RMS-RoPE at the shapes of Z-Image, Wan and Qwen3-8B."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kitchen
from kitchen.testing.benchmark import MemoryWorkload, Shape, Tensors, Workload, overhead
from kitchen.testing.benchmark.targets import NO_SLOWER, NPU_ROPE, RMS_ROPE, ROPE, bandwidth_bound
from kitchen.testing.workloads.models import HEAD_SIZE, KEY_HEADS, QUERY_HEADS, WAN, Z_IMAGE

Function = Callable[..., Any]
Pair = tuple[Tensor, Tensor]

# Spellings of one rotation. Their compiled times differ severalfold.


def _pairs(x: Tensor, interleaved: bool) -> Pair:
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    return a, b


def _joined(a: Tensor, b: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((a, b), -1).flatten(-2) if interleaved else torch.cat((a, b), -1)


def _by_halves(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    a, b = _pairs(x, interleaved)
    first = torch.addcmul(table[..., 0, 0] * a, table[..., 0, 1], b)
    second = torch.addcmul(table[..., 1, 0] * a, table[..., 1, 1], b)
    return _joined(first.to(x.dtype), second.to(x.dtype), interleaved)


def _by_columns(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    axis = -1 if interleaved else -2
    a, b = (half.unsqueeze(axis) for half in _pairs(x, interleaved))
    left, right = (column.movedim(-1, axis) for column in table.unbind(-1))
    return torch.addcmul(left * a, right, b).to(x.dtype).flatten(-2)


def _by_swapping(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    diagonal = _joined(table[..., 0, 0], table[..., 1, 1], interleaved)
    off_diagonal = _joined(table[..., 0, 1], table[..., 1, 0], interleaved)
    swapped = (
        x.unflatten(-1, (-1, 2)).flip(-1) if interleaved else x.unflatten(-1, (2, -1)).flip(-2)
    )
    return (x * diagonal).addcmul_(swapped.flatten(-2), off_diagonal).to(x.dtype)


_ROTATIONS = {"halves": _by_halves, "columns": _by_columns, "swapping": _by_swapping}


def _rotary_by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat(((a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)), -1)


def _rotary_by_swapping(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # In x's dtype, as language models do: it rounds more, and is the fastest in eager mode.
    cos, sin = torch.cat((cos, cos), -1).to(x.dtype), torch.cat((-sin, sin), -1).to(x.dtype)
    return torch.addcmul(x * cos, x.unflatten(-1, (2, -1)).flip(-2).flatten(-2), sin)


def _delivered(inputs: tuple[Tensor, ...], results: list[Tensor], in_place: bool) -> list[Tensor]:
    if in_place:
        return [x.copy_(result) for x, result in zip(inputs, results, strict=True)]
    return results


def _spellings(count: int, interleaved: bool, in_place: bool) -> dict[str, Function]:
    """Spell a function of `count` tensors, a table, and a scale for each if it normalises."""

    def spelled(rotate: Function) -> Function:
        def function(*arguments: Tensor) -> list[Tensor]:
            inputs, table, scales = arguments[:count], arguments[count], arguments[count + 1 :]
            normed = [
                functional.rms_norm(x, scale.shape, scale, 1e-6)
                for x, scale in zip(inputs, scales, strict=False)
            ]
            results = [rotate(x, table, interleaved) for x in normed or inputs]
            return _delivered(inputs, results, in_place)

        return function

    return {name: spelled(rotate) for name, rotate in _ROTATIONS.items()}


def _rotary_spellings(in_place: bool) -> dict[str, Function]:
    def spelled(rotate: Function) -> Function:
        def function(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
            return _delivered((q, k), [rotate(q, cos, sin), rotate(k, cos, sin)], in_place)

        return function

    return {"halves": spelled(_rotary_by_halves), "swapping": spelled(_rotary_by_swapping)}


# Arguments


def _matrices(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2))


def _angles(make: Tensors, *shape: int) -> Pair:
    # True rotations keep the values in range when an in-place op runs again and again.
    angles = make.normal(*shape, dtype=torch.float32)
    return angles.cos(), angles.sin()


def _arguments(
    make: Tensors, shape: Shape, *, count: int, layout: str, normalises: bool
) -> tuple[Tensor, ...]:
    batch, tokens, heads, size = shape
    if layout == "packed":
        inputs = make.normal(batch, tokens, 3, heads, size).unbind(2)[:count]
    else:
        axes = (heads, tokens) if layout == "BNSD" else (tokens, heads)
        inputs = tuple(make.normal(batch, *axes, size) for _ in range(count))
    table_axes = (1, tokens) if layout == "BNSD" else (tokens, 1)
    table = _matrices(*_angles(make, 1, *table_axes, size // 2))
    return *inputs, table, *(make.weight(size) for _ in inputs if normalises)


def _rotary_arguments(make: Tensors, shape: Shape) -> tuple[Tensor, ...]:
    """Return q and k as transformers has them: BNSD views of the projections' outputs."""
    batch, tokens, heads, size = shape
    q = make.normal(batch, tokens, heads, size).transpose(1, 2)
    k = make.normal(batch, tokens, min(heads, KEY_HEADS), size).transpose(1, 2)
    return q, k, *_angles(make, 1, 1, tokens, size // 2)


# Rows

_MODELS = {"Z-Image": Z_IMAGE, "Wan": WAN}
_BACKWARD = bandwidth_bound(NO_SLOWER)


def _row(
    function: Function, model: str, layout: str, kind: type[Workload] = Workload, **more: Any
) -> Workload:
    """Return the row of one of the sixteen functions, whose name says what it does."""
    name = function.__name__
    count, normalises = 1 if "1" in name else 2, name.startswith("rms_")
    arguments = functools.partial(_arguments, count=count, layout=layout, normalises=normalises)
    spellings = _spellings(count, "split_half" not in name, name.endswith("_"))
    if "gradients" in more and kind is Workload:
        more["target"] = _BACKWARD
    elif kind is Workload:
        more["target"] = dataclasses.replace(RMS_ROPE if normalises else ROPE, npu=NPU_ROPE[model])
    return kind(function, f"{model} {layout}", _MODELS[model], arguments, spellings, **more)


def _rotary_row(function: Function, tokens: int, **more: Any) -> Workload:
    in_place = function.__name__.endswith("_")

    def in_comfy(library: ModuleType, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Function:
        rotate = library.apply_rope_split_half_ if in_place else library.apply_rope_split_half
        return functools.partial(rotate, q, k, _matrices(cos, sin))

    return Workload(
        function,
        f"Qwen3 {tokens}x{QUERY_HEADS}+{KEY_HEADS}",
        (1, tokens, QUERY_HEADS, HEAD_SIZE),
        _rotary_arguments,
        _rotary_spellings(in_place),
        translations={"comfy": in_comfy},
        **more,
    )


WORKLOADS = [
    _row(kitchen.apply_rope1, "Z-Image", "BSND", headline=True),
    _row(kitchen.apply_rope1, "Z-Image", "BNSD"),
    _row(kitchen.apply_rope1, "Wan", "BSND"),
    _row(kitchen.apply_rope1, "Wan", "BNSD"),
    _row(kitchen.apply_rope_split_half1, "Z-Image", "BSND"),
    _row(kitchen.apply_rope_split_half1, "Z-Image", "BNSD"),
    _row(kitchen.apply_rope_split_half1, "Wan", "BSND"),
    _row(kitchen.apply_rope_split_half1, "Wan", "BNSD"),
    _row(kitchen.apply_rope, "Z-Image", "packed"),
    _row(kitchen.apply_rope_split_half, "Z-Image", "packed"),
    _row(kitchen.apply_rope_, "Z-Image", "packed"),
    _row(kitchen.apply_rope_split_half1_, "Wan", "BNSD"),
    _rotary_row(kitchen.rotary, 512, target=ROPE, headline=True),
    _rotary_row(kitchen.rotary_, 512, target=ROPE),
    _row(kitchen.rms_rope1, "Z-Image", "BSND", headline=True),
    _row(kitchen.rms_rope1, "Wan", "BNSD"),
    _row(kitchen.rms_rope_split_half1, "Z-Image", "BNSD"),
    _row(kitchen.rms_rope_split_half1, "Wan", "BSND"),
    _row(kitchen.rms_rope, "Z-Image", "packed"),
    _row(kitchen.rms_rope_split_half_, "Z-Image", "packed"),
    # One token is all overhead, so the bandwidth of a copy is no yardstick for it.
    _rotary_row(kitchen.rotary, 1, target=NO_SLOWER),
    _rotary_row(kitchen.rotary, 512, gradients=(0, 1), target=_BACKWARD),
    _row(kitchen.apply_rope1, "Z-Image", "BSND", gradients=(0,)),
    _row(kitchen.rms_rope1, "Z-Image", "BSND", gradients=(0, 2)),
    *overhead(
        kitchen.apply_rope1, functools.partial(_arguments, count=1, layout="BSND", normalises=False)
    ),
    *overhead(
        kitchen.rms_rope, functools.partial(_arguments, count=2, layout="BSND", normalises=True)
    ),
    *overhead(kitchen.rotary, _rotary_arguments),
    _row(kitchen.apply_rope, "Z-Image", "packed", MemoryWorkload),
    _row(kitchen.rms_rope_, "Z-Image", "packed", MemoryWorkload),
    _row(kitchen.rms_rope1, "Z-Image", "BNSD", MemoryWorkload, gradients=(0, 2)),
]
