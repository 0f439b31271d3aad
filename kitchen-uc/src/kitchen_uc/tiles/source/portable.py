"""Elementary functions and activations in the portable order of docs/numerics.md.

They use IEEE operations alone. Triton's own `/`, `tl.sqrt` and `tl.exp` are approximate on a GPU.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kitchen_uc.tiles.source.arithmetic import LN_2, LOG2_E, NEAR_ZERO, tanh_near_zero

#: A sum with this has no bits left for a fraction.
ROUNDER = constexpr(1.5 * 2**23)

_BIASED_ROUNDER = constexpr(1.5 * 2**23 + 127)


@triton.jit
def clamped(x: tensor, least: constexpr, most: constexpr) -> tensor:
    """NaN stays."""
    return tl.where(x < least, least, tl.where(x > most, most, x))


@triton.jit
def exp(x: tensor) -> tensor:
    x = clamped(x, -88.0, 89.0)
    biased = tl.fma(x, LOG2_E, _BIASED_ROUNDER)
    whole = biased - _BIASED_ROUNDER
    rest = tl.fma(whole, 1.9046542e-09, tl.fma(whole, -LN_2, x))
    series = tl.fma(rest, 0.0013819878, 0.008368689)
    series = tl.fma(series, rest, 0.041668277)
    series = tl.fma(series, rest, 0.16666521)
    series = tl.fma(series, rest, 0.49999994)
    series = tl.fma(tl.fma(series, rest, 1.0), rest, 1.0)
    return series * (biased.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)


@triton.jit
def tanh(x: tensor) -> tensor:
    size = tl.abs(x)
    large = 1.0 - tl.div_rn(2.0, exp(size + size) + 1.0)
    return tl.where(size <= NEAR_ZERO, tanh_near_zero(x), tl.where(x < 0, -large, large))


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return tl.div_rn(1.0, 1.0 + exp(-x))


@triton.jit
def silu(x: tensor) -> tensor:
    return tl.div_rn(x, 1.0 + exp(-x))


@triton.jit
def gelu_tanh(x: tensor) -> tensor:
    return tl.div_rn(x, 1.0 + exp(x * tl.fma(x * x, -0.071354814, -1.5957692)))


@triton.jit
def store_canonical(at: tensor, values: tensor, inside: tensor) -> None:
    """Round to the dtype, with one NaN. It goes as an integer, whose bits no compiler changes."""
    rounded = values.to(at.dtype.element_ty)
    if rounded.dtype == tl.float32:
        bits = tl.where(values == values, rounded.to(tl.int32, bitcast=True), 0x7FC00000)
    else:
        nan = tl.full((), 0x7E00 if rounded.dtype == tl.float16 else 0x7FC0, tl.int16)
        bits = tl.where(values == values, rounded.to(tl.int16, bitcast=True), nan)
    tl.store(at, bits.to(rounded.dtype, bitcast=True), inside)
