"""Argument checks that several families share. They see metadata, whose sizes may be symbolic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from kitchen.dispatch.meta import TensorMeta, dtype_name, is_one

FLOATS = frozenset((torch.float32, torch.float16, torch.bfloat16, torch.float64))
INDICES = frozenset((torch.int32, torch.int64))


def check_float_choice(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"`{name}` is {dtype_name(dtype)}, but must be fp32, fp16, bf16 or fp64")


def check_float(name: str, meta: TensorMeta) -> None:
    if meta.dtype not in FLOATS:  # Most calls are spared the second function.
        check_float_choice(name, meta.dtype)


def check_index(name: str, meta: TensorMeta) -> None:
    if meta.dtype not in INDICES:
        raise TypeError(f"`{name}` is {dtype_name(meta.dtype)}, but must be int32 or int64")


def check_choice(name: str, dtype: torch.dtype, *dtypes: torch.dtype) -> None:
    if dtype not in dtypes:
        needed = " or ".join(map(dtype_name, dtypes))
        raise TypeError(f"`{name}` is {dtype_name(dtype)}, but must be {needed}")


def check_rows(name: str, meta: TensorMeta) -> int:
    """Check a float tensor that is worked on along its last axis, and return that axis's size."""
    if meta.dtype not in FLOATS:
        check_float(name, meta)
    if not meta.shape:
        raise ValueError(f"`{name}` has shape [], but needs at least one axis")
    return meta.shape[-1]


def check_vector(name: str, meta: TensorMeta | None, width: int, of: str) -> None:
    """Check an optional float parameter with one element for each channel of the tensor `of`."""
    if meta is None:
        return
    if meta.dtype not in FLOATS:
        check_float(name, meta)
    if meta.shape != (width,):
        raise ValueError(
            f"`{name}` has shape {list(meta.shape)}, but must be [{width}] like the last axis"
            f" of `{of}`"
        )


def check_same_dtype(name: str, meta: TensorMeta, other_name: str, other: TensorMeta) -> None:
    if meta.dtype != other.dtype:
        came, needed = dtype_name(meta.dtype), dtype_name(other.dtype)
        raise TypeError(f"`{name}` is {came}, but must be {needed} like `{other_name}`")


def check_alike(name: str, meta: TensorMeta | None, other_name: str, other: TensorMeta) -> None:
    """Check that an optional tensor has the dtype and the shape of another."""
    if meta is None:
        return
    check_same_dtype(name, meta, other_name, other)
    if meta.shape != other.shape:
        raise ValueError(
            f"`{name}` has shape {list(meta.shape)}, but must be {list(other.shape)}"
            f" like `{other_name}`"
        )


def check_broadcasts(name: str, shape: Sequence[int], to_name: str, to: Sequence[int]) -> None:
    axis = len(to) - len(shape)
    for size in shape:
        if axis < 0 or (not is_one(size) and size != to[axis]):
            raise ValueError(
                f"`{name}` has shape {list(shape)}, but must broadcast to {list(to)},"
                f" the shape of `{to_name}`"
            )
        axis += 1


def check_at_least_zero(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"`{name}` is {value}, but must be finite and at least 0")


def check_finite(name: str, value: float) -> None:
    if not -math.inf < value < math.inf:
        raise ValueError(f"`{name}` is {value}, but must be finite")


def check_factor(name: str, value: float) -> None:
    """Check a scalar that kernels hold in fp32."""
    check_finite(name, value)
    if abs(value) > 3.4e38:
        raise ValueError(f"`{name}` is {value}, but must fit fp32")


def check_int64(name: str, value: int | None) -> None:
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"`{name}` is {value}, but must fit int64")


def check_above_zero(name: str, value: float) -> None:
    """Check a divisor. Kernels hold it and its inverse in fp32."""
    if not 1e-30 <= value <= 1e30:
        raise ValueError(f"`{name}` is {value}, but must be above 0, from 1e-30 to 1e30")


def check_axes(name: str, meta: TensorMeta, *axes: str) -> None:
    """Check that a tensor has as many axes as are named."""
    if len(meta.shape) != len(axes):
        raise ValueError(f"`{name}` has shape {list(meta.shape)}, but must be [{', '.join(axes)}]")


def check_shape(name: str, meta: TensorMeta, shape: Sequence[int], reason: str) -> None:
    if tuple(meta.shape) != tuple(shape):
        raise ValueError(
            f"`{name}` has shape {list(meta.shape)}, but must be {list(shape)}, {reason}"
        )


def check_offsets(name: str, meta: TensorMeta) -> int:
    """Check where packed sequences start, and return their number."""
    check_index(name, meta)
    if meta.ndim != 1 or meta.shape[0] < 1:
        raise ValueError(f"`{name}` has shape {list(meta.shape)}, but must be [sequences + 1]")
    return meta.shape[0] - 1


def sequence_lengths(name: str, offsets: torch.Tensor, total: int, reason: str) -> Iterator[int]:
    """Check the data of such offsets, and yield the length of each sequence."""
    values = offsets.tolist()
    if values[0] != 0 or values[-1] != total:
        raise ValueError(
            f"`{name}` runs from {values[0]} to {values[-1]}, but must run from 0 to {total},"
            f" {reason}"
        )
    for index, (start, end) in enumerate(itertools.pairwise(values), 1):
        if end < start:
            raise ValueError(
                f"`{name}` falls from {start} to {end} at index {index}, but must not fall"
            )
        yield end - start


def result_dtype(out_dtype: torch.dtype | None, default: torch.dtype) -> torch.dtype:
    """Check the argument `out_dtype`, and return the dtype of the result."""
    if out_dtype is None:
        return default
    check_float_choice("out_dtype", out_dtype)
    return out_dtype
