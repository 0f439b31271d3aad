"""What the formats with a scale for each block of a row share: padding, and the scales' layout.

The `(R, C)` scales are padded with zeros to whole tiles of 128 x 4, which lie in row-major order.
Within its tile, scale (r, c) is byte `r % 32 * 16 + r // 32 * 4 + c`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.ops.checks import check_axes, check_float, check_float_choice, check_shape
from kitchen.ops.quant.checks import check_bias, check_codes


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def swizzled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return round_up(rows, 128), round_up(blocks, 4)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    result = matrix.new_zeros(rows, columns)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result


def swizzled(scales: Tensor) -> Tensor:
    rows, blocks = swizzled_shape(*scales.shape)
    tiles = _padded(scales.view(torch.uint8), rows, blocks).view(rows // 128, 4, 32, blocks // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(rows, blocks).view(scales.dtype)


def unswizzled(stored: Tensor, rows: int, blocks: int) -> Tensor:
    """Return the bytes of the `(rows, blocks)` scales."""
    height, width = swizzled_shape(rows, blocks)
    tiles = stored.view(torch.uint8).reshape(height // 128, width // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(height, width)[:rows, :blocks]


def in_blocks(x: Tensor, block: int) -> Tensor:
    """Return a matrix with a multiple of `block` columns as `(rows, blocks, block)`."""
    return x.unflatten(1, (x.shape[1] // block, block))


def blocks_to_quantize(x: Tensor, block: int, pad: bool) -> Tensor:
    values = x.float()
    if pad:
        values = _padded(values, *(round_up(size, block) for size in x.shape))
    return in_blocks(values, block)


def check_unquantized(x: TensorMeta, block: int, pad: bool) -> tuple[int, int]:
    """Check a matrix to be quantized, and return its shape once it is padded."""
    check_float("x", x)
    check_axes("x", x, "rows", "K")
    rows, width = x.shape
    if pad:
        return round_up(rows, block), round_up(width, block)
    if width % block != 0:
        raise ValueError(
            f"`x` has K = {width}, but K must be a multiple of {block} without `pad_{block}x`"
        )
    return rows, width


def check_quantized(
    names: tuple[str, str],
    codes: TensorMeta,
    scales: TensorMeta,
    dtypes: tuple[torch.dtype, torch.dtype],
    block_bytes: int,
) -> None:
    """Check codes and their scales. Those may be flattened, or viewed as uint8."""
    check_codes(names[0], codes, dtypes[0])
    check_axes(names[0], codes, "rows", "columns")
    if codes.shape[1] % block_bytes != 0:
        raise ValueError(
            f"`{names[0]}` has {codes.shape[1]} columns, but must have whole blocks of"
            f" {block_bytes}"
        )
    check_codes(names[1], scales, dtypes[1], torch.uint8)
    rows, blocks = swizzled_shape(codes.shape[0], codes.shape[1] // block_bytes)
    needed = (rows * blocks,) if scales.ndim == 1 else (rows, blocks)
    check_shape(names[1], scales, needed, f"the blocks of `{names[0]}` in tiles of 128 x 4")


def check_product(
    a: TensorMeta, b: TensorMeta, bias: TensorMeta | None, out_dtype: torch.dtype
) -> TensorMeta:
    check_shape("b", b, (b.shape[0], a.shape[1]), "with as many columns as `a`")
    check_bias("bias", bias, b.shape[0], "b")
    check_float_choice("out_dtype", out_dtype)
    return TensorMeta.contiguous((a.shape[0], b.shape[0]), out_dtype, a.device)
