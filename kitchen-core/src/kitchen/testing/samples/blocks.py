"""What the samples of NVFP4 and MXFP8 share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kitchen.ops.quant.blocks import swizzled, swizzled_shape, unswizzled
from kitchen.testing.sample import Equivalent, Input


def scales(
    rows: int, blocks: int, dtype: torch.dtype, codes: range, *, flat: bool = False
) -> Input:
    """Return swizzled scales with these bits. Their padding has such bits too, and is not used."""
    shape = swizzled_shape(rows, blocks)
    return Input((math.prod(shape),) if flat else shape, dtype, below=len(codes), mean=codes.start)


def _in_pieces(
    product: Callable[..., Tensor], block_bytes: int, a: Tensor, block_scale_a: Tensor, **rest: Any
) -> Tensor:
    plain = unswizzled(block_scale_a, len(a), a.shape[1] // block_bytes)
    edges = [1, 3, 6, 10]
    pieces = zip(a.tensor_split(edges), plain.tensor_split(edges), strict=True)
    return torch.cat([product(rows, block_scale_a=swizzled(own), **rest) for rows, own in pieces])


def in_pieces(product: Callable[..., Tensor], block_bytes: int) -> list[Equivalent]:
    """Multiply 1, 2, 3 and 4 rows of `a`, and then the rest. The kit cannot cut swizzled scales."""
    return [Equivalent("in_pieces", functools.partial(_in_pieces, product, block_bytes))]
