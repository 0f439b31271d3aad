"""Argument checks that the quantized ops share."""

from __future__ import annotations

import torch

from kitchen.dispatch.meta import TensorMeta, is_one
from kitchen.ops.checks import check_choice, check_float, check_shape

#: The longest sum of products of int8 that cannot leave int32: 128 * 128 * K < 2^31.
LONGEST_INT8_SUM = 2**17 - 1


def check_codes(name: str, meta: TensorMeta, *dtypes: torch.dtype) -> None:
    check_choice(name, meta.dtype, *dtypes)


def check_one_scale(name: str, meta: TensorMeta | None) -> None:
    if meta is None:
        return
    check_float(name, meta)
    if not all(map(is_one, meta.shape)):
        raise ValueError(f"`{name}` has shape {list(meta.shape)}, but must have one element")


def check_row_scales(name: str, meta: TensorMeta, rows: int, of: str) -> None:
    """Check a scale for each row of a matrix, or one for all, with any further axes of size 1."""
    check_float(name, meta)
    sizes = [size for size in meta.shape if not is_one(size)]
    if sizes and sizes != [rows]:
        raise ValueError(
            f"`{name}` has shape {list(meta.shape)}, but must have one element, or {rows} on one"
            f" axis, one for each row of `{of}`"
        )


def check_bias(name: str, meta: TensorMeta | None, rows: int, of: str) -> None:
    if meta is not None:
        check_float(name, meta)
        check_shape(name, meta, (rows,), f"one for each row of `{of}`")


def check_int8_sum(name: str, length: int) -> None:
    if length > LONGEST_INT8_SUM:
        raise ValueError(
            f"`{name}` has K = {length}, but K must be at most {LONGEST_INT8_SUM}, or the sum"
            " could overflow int32"
        )


def check_rotation(group: int, name: str, width: int) -> None:
    if group not in [4**power for power in range(1, 9)]:
        raise ValueError(f"`convrot_groupsize` is {group}, but must be a power of 4, up to 65536")
    if width % group != 0:
        raise ValueError(
            f"`convrot_groupsize` is {group}, but must divide {width}, the features of `{name}`"
        )
