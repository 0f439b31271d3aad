"""codes = round(values / scale), where values = rotate(activate(x)) and scale = max |values| / MOST

A program takes one row. Its first block stays in registers, and any others are worked out twice.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source import portable
from kitchen_uc.tiles.source.addressing import offsets
from kitchen_uc.tiles.source.arithmetic import folded, multiply_add
from kitchen_uc.tiles.source.portable import ROUNDER

_LANES = constexpr(32)
_LOADS_AHEAD = constexpr(8)
_MOST_PASSES = constexpr(5)
_SIDE = constexpr(16)


@triton.jit
def _largest_size(rows: tensor) -> tensor:
    """Return the bits of each row's largest magnitude. Those of a NaN are the largest of all."""
    return tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)


@triton.jit
def _scale_of(size: tensor, MOST: constexpr) -> tensor:
    size = size.to(tl.float32, bitcast=True)
    if MOST == 127:
        scale = tl.div_rn(size, 127.0)
        scale = tl.where(scale < 1e-30, 1e-30, scale)
    else:
        scale = tl.div_rn(tl.where(size < 1e-10, 1e-10, size), 7.0)
    return scale


@triton.jit
def _codes_of(values: tensor, scale: tensor) -> tensor:
    """Ties go to the even code, and NaN gives 0. A scale from `_scale_of` leaves none to clamp."""
    ratios = tl.div_rn(values, scale)
    return ((tl.where(ratios == ratios, ratios, 0.0) + ROUNDER) - ROUNDER).to(tl.int8)


@triton.jit
def int8_rows(rows: tensor) -> tuple[tensor, tensor]:
    """Return the codes of a tile of whole rows, and their scales."""
    scales = _scale_of(_largest_size(rows), 127)
    return _codes_of(rows, scales[:, None]), scales


@triton.jit
def _rotated(values: tensor, GROUP: constexpr) -> tensor:
    """A pass mixes each four neighbours, and deals the results out to the quarters of their group.

    So the next pass finds its fours side by side too, and the last one restores the order.
    """
    GROUPS: constexpr = values.shape[0] // GROUP
    for done in tl.static_range(_MOST_PASSES):
        if (1 << 2 * done) < GROUP:
            even, odd = tl.split(tl.reshape(values, (GROUPS, GROUP // 4, 2, 2)))
            a, c = tl.split(even)
            b, d = tl.split(odd)
            even = tl.join((a + b) + (c - d), (c + d) + (a - b))
            odd = tl.join((a + b) - (c - d), (c + d) - (a - b))
            values = tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 3, 1)), values.shape)
    return values


@triton.jit
def _signs(SIZE: constexpr, GROUP: constexpr) -> tensor:
    """Return the matrix that rotates each `GROUP` of `SIZE` elements, without its factor."""
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    signs = tl.where(apart < GROUP, 1.0, 0.0)
    for digit in tl.static_range(_MOST_PASSES):
        if (1 << 2 * digit) < SIZE:
            signs = tl.where((apart & (3 << 2 * digit)) == (3 << 2 * digit), -signs, signs)
    return signs


@triton.jit
def _rotated_by_products(values: tensor, GROUP: constexpr) -> tensor:
    """An NPU cannot shuffle. But the matrix is a Kronecker product, so it acts on two sides."""
    HEIGHT: constexpr = values.shape[0] // _SIDE
    zeros = tl.zeros((HEIGHT, _SIDE), tl.float32)
    tile = multiply_add(tl.reshape(values, (HEIGHT, _SIDE)), _signs(_SIDE, GROUP), zeros)
    if GROUP > _SIDE:
        tile = multiply_add(_signs(HEIGHT, GROUP // _SIDE), tile, zeros)
    return tl.reshape(tile, values.shape)


@triton.jit
def _load(start: tensor, stride: tensor, column: tensor, width: tensor) -> tensor:
    return tl.load(start + offsets(column, stride), column < width, 0.0).to(tl.float32)


@triton.jit
def _inverse_root(x: tensor, x_column: tensor, width: tensor, eps: tensor) -> tensor:
    """The squares are summed as in a portable norm."""
    lanes = tl.zeros((_LANES,), tl.float32)
    for first in range(0, width, _LANES * _LOADS_AHEAD):
        for step in tl.static_range(_LOADS_AHEAD):
            terms = _load(x, x_column, tl.arange(0, _LANES) + first + step * _LANES, width)
            lanes = tl.fma(terms, terms, lanes)
    total = tl.sum(folded(lanes[None, :], 2), 1)
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(total, tl.cast(width, tl.float32)) + eps))


@triton.jit
def _values(
    x: tensor, x_column: tensor, gain: tensor, gain_column: tensor, rstd: tensor,
    first: tensor, width: tensor,
    ACTIVATION: constexpr, GROUP: constexpr, NPU: constexpr, BLOCK: constexpr,
) -> tensor:  # fmt: skip
    """Return a block of the row, with zeros past its end."""
    column = first + tl.arange(0, BLOCK)
    values = _load(x, x_column, column, width)
    if ACTIVATION == "gelu_tanh":
        values = portable.gelu_tanh(values)
    if ACTIVATION == "swiglu":
        up = _load(x + offsets(tl.cast(width, tl.int64), x_column), x_column, column, width)
        values = portable.silu(values) * up
    if ACTIVATION == "situ":
        gate = _load(x + offsets(tl.cast(width, tl.int64), x_column), x_column, column, width)
        gated = 4.0 * portable.tanh(gate * 0.25) * portable.sigmoid(gate)
        values = 25.0 * portable.tanh(tl.div_rn(values, 25.0)) * gated
    if ACTIVATION == "rms_norm":
        values = values * rstd * _load(gain, gain_column, column, width)
        values = tl.where(column < width, values, 0.0)
    if GROUP > 1:
        values = _rotated_by_products(values, GROUP) if NPU else _rotated(values, GROUP)
        values *= GROUP**-0.5
    return values


@triton.jit
def _store(
    codes: tensor, values: tensor, scale: tensor, first: tensor, width: tensor, PARTED: constexpr
) -> None:
    if PARTED:
        even, odd = tl.split(tl.reshape(values, (values.shape[0] // 2, 2)))
        pair = first // 2 + tl.arange(0, values.shape[0] // 2)
        tl.store(codes + pair, _codes_of(even, scale), pair < width // 2)
        tl.store(codes + width // 2 + pair, _codes_of(odd, scale), pair < width // 2)
    else:
        column = first + tl.arange(0, values.shape[0])
        tl.store(codes + column, _codes_of(values, scale), column < width)


@triton.jit(do_not_specialize=["first_program"])
def quantize_rows(
    first_program: tensor,
    x: tensor, x_row: tensor, x_column: tensor,
    gain: tensor, gain_column: tensor, eps: tensor,
    codes: tensor, codes_row: tensor, scales: tensor, width: tensor,
    ACTIVATION: constexpr, GROUP: constexpr, NPU: constexpr, MOST: constexpr,
    PARTED: constexpr, UNIT: constexpr, LONG: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """`gain` is the weight of a norm. With `PARTED`, the even codes come before the odd ones."""
    row = first_program + tl.program_id(0)
    x += offsets(row, x_row, None, UNIT)
    codes += offsets(row, codes_row)
    rstd = 1.0
    if ACTIVATION == "rms_norm":
        rstd = _inverse_root(x, x_column, width, eps)

    kept = _values(x, x_column, gain, gain_column, rstd, 0, width, ACTIVATION, GROUP, NPU, BLOCK)
    size = _largest_size(kept[None, :])
    if LONG:
        for first in range(BLOCK, width, BLOCK):
            values = _values(
                x, x_column, gain, gain_column, rstd, first, width, ACTIVATION, GROUP, NPU, BLOCK
            )
            size = tl.maximum(size, _largest_size(values[None, :]))
    scale = _scale_of(size, MOST)
    tl.store(scales + row + tl.arange(0, 1), scale)
    _store(codes, kept, scale, 0, width, PARTED)
    if LONG:
        for first in range(BLOCK, width, BLOCK):
            values = _values(
                x, x_column, gain, gain_column, rstd, first, width, ACTIVATION, GROUP, NPU, BLOCK
            )
            _store(codes, values, scale, first, width, PARTED)
