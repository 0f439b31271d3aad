"""From fp32 to integer codes: scales, and rounding to nearest or by a seed."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor

_WORD = 2**32 - 1


def folded_seed(stochastic_rounding: int | None) -> int:
    """Return the `seed` of an op: 0 for rounding to nearest, or else a number of 32 bits."""
    seed = stochastic_rounding
    if seed is not None and not isinstance(seed, (int, torch.SymInt)):
        if not isinstance(seed, numbers.Integral):
            came = type(seed).__name__
            raise TypeError(f"`stochastic_rounding` must be an integer or None, but is {came}")
        seed = int(seed)  # NumPy's narrow integers would overflow.
    return 0 if seed is None or seed <= 0 else (seed - 1) % _WORD + 1


def check_seed(seed: int) -> None:
    if not 0 <= seed <= _WORD:
        raise ValueError(f"`seed` is {seed}, but must be from 0 to {_WORD}")


def _mixed(word: Tensor) -> Tensor:
    """A bijection on 32 bits. Its factors are below 2^31, so no product leaves int64."""
    word = (word ^ (word >> 16)) * 0x21F0AAAD & _WORD
    word = (word ^ (word >> 15)) * 0x735A2D97 & _WORD
    return word ^ (word >> 15)


def noise(like: Tensor, seed: int) -> Tensor:
    """Return a fraction of 16 bits for each element, from the seed, its row and its column."""
    rows = torch.arange(math.prod(like.shape[:-1]), device=like.device)
    columns = torch.arange(like.shape[-1] if like.ndim else 1, device=like.device)
    keys = _mixed((_mixed(rows.new_full((), seed)) + rows) & _WORD)
    words = _mixed(keys[:, None] ^ _mixed(columns & _WORD))
    return ((words >> 16).float() * 2.0**-16).reshape(like.shape)


def divided(values: Tensor, divisor: float) -> Tensor:
    """Divide in IEEE arithmetic. Given a Python number, a device multiplies by its inverse."""
    return values / values.new_full((), divisor)


def largest(values: Tensor) -> Tensor:
    """Return the largest magnitude of each row as `(..., 1)`: 0 if it is empty, NaN with a NaN."""
    if values.shape[-1] == 0:
        return values.new_zeros(*values.shape[:-1], 1)
    return values.abs().amax(-1, keepdim=True)


def integer_codes(ratios: Tensor, seed: int, least: int, most: int) -> Tensor:
    """Round to int8. NaN gives 0, and its scale carries it."""
    ratios = ratios.where(ratios == ratios, 0.0)
    rounded = (ratios + noise(ratios, seed)).floor() if seed else ratios.round()
    return rounded.clamp(least, most).to(torch.int8)


def int8_scale(magnitudes: Tensor) -> Tensor:
    return divided(magnitudes, 127).clamp(min=1e-30)


def int8_rows(values: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Return the int8 codes of fp32 rows, and their scales as `(..., 1)`."""
    scale = int8_scale(largest(values))
    return integer_codes(values / scale, seed, -128, 127), scale


def int4_rows(values: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Return codes from -7 to 7, one to a byte, and their scales as `(..., 1)`."""
    scale = divided(largest(values).clamp(min=1e-10), 7)
    return integer_codes(values / scale, seed, -7, 7), scale
