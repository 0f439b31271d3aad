"""Positions, and the tables of sines and cosines that `rotary` takes."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Backward, Gradients, Saved
from kitchen.dispatch.meta import TensorMeta, dtype_name
from kitchen.dispatch.op import Op
from kitchen.ops.activation import summed_to
from kitchen.ops.checks import (
    FLOATS,
    INDICES,
    check_finite,
    check_float,
    check_index,
    check_offsets,
    sequence_lengths,
)

_SAMPLES = "kitchen.testing.samples.positions:"

_Meta = TensorMeta | None


@functools.lru_cache(maxsize=64)
def inverse_frequencies(dim: int, theta: float) -> tuple[float, ...]:
    """Return `theta^(-2i / dim)` for each pair i, as `rotary_tables` rounds it to fp32.

    Decimal arithmetic gives the same digits everywhere, and the C library's `pow` does not.
    """
    import decimal

    context = decimal.Context(prec=40)
    logarithm = context.ln(decimal.Decimal(theta))
    exponents = [context.divide(context.multiply(logarithm, -i), dim) for i in range(0, dim, 2)]
    return tuple(float(context.exp(exponent)) for exponent in exponents)


def _table_dtype(positions: TensorMeta | Tensor, inv_freq: _Meta | Tensor) -> torch.dtype:
    dtypes = (positions.dtype, None if inv_freq is None else inv_freq.dtype)
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _frequencies(inv_freq: Tensor | None, dim: int, theta: float, like: Tensor) -> Tensor:
    if inv_freq is None:
        return like.new_tensor(inverse_frequencies(int(dim), theta))
    return inv_freq.to(like.dtype)


# References


def _rotary_tables(
    positions: Tensor, inv_freq: Tensor | None, dim: int, theta: float, scaling: float
) -> tuple[Tensor, Tensor]:
    steps = positions.to(_table_dtype(positions, inv_freq))
    angles = steps[..., None] * _frequencies(inv_freq, dim, theta, steps)
    return angles.cos() * scaling, angles.sin() * scaling


def _varlen_positions(cu_q_lens: Tensor, total_seq_lens: Tensor | None, total: int) -> Tensor:
    offsets = cu_q_lens.long()
    valid = (offsets[0] == 0) & (offsets[-1] == total) & (offsets.diff() >= 0).all()
    starts = offsets[:-1]
    if total_seq_lens is not None:
        valid &= (total_seq_lens >= offsets.diff()).all()
        starts = offsets[1:] - total_seq_lens
    torch._assert_async(valid, "varlen_positions: the offsets or the lengths are not valid")
    tokens = torch.arange(total, device=offsets.device)
    sequences = torch.searchsorted(offsets[1:-1].contiguous(), tokens, right=True)
    return (tokens - starts[sequences]).to(cu_q_lens.dtype)


# Checks


def _check_rotary_tables(
    positions: TensorMeta, inv_freq: _Meta, dim: int, theta: float, scaling: float
) -> tuple[TensorMeta, TensorMeta]:
    if positions.dtype not in INDICES and positions.dtype not in FLOATS:
        came = dtype_name(positions.dtype)
        raise TypeError(f"`positions` is {came}, but must be int32, int64 or a float")
    if dim < 0 or dim % 2:
        raise ValueError(f"`dim` is {dim}, but must be even and at least 0")
    if not 0 < theta < math.inf:
        raise ValueError(f"`theta` is {theta}, but must be finite and above 0")
    check_finite("scaling", scaling)
    if inv_freq is not None:
        check_float("inv_freq", inv_freq)
        if inv_freq.shape != (dim // 2,):
            raise ValueError(
                f"`inv_freq` has shape {list(inv_freq.shape)}, but must be [{dim // 2}], half"
                " of `dim`"
            )
    shape = (*positions.shape, dim // 2)
    table = TensorMeta.contiguous(shape, _table_dtype(positions, inv_freq), positions.device)
    return table, table


def _check_varlen_positions(cu_q_lens: TensorMeta, total_seq_lens: _Meta, total: int) -> TensorMeta:
    sequences = check_offsets("cu_q_lens", cu_q_lens)
    if total_seq_lens is not None:
        check_index("total_seq_lens", total_seq_lens)
        if total_seq_lens.shape != (sequences,):
            raise ValueError(
                f"`total_seq_lens` has shape {list(total_seq_lens.shape)}, but must be"
                f" [{sequences}], one less than `cu_q_lens`"
            )
    if isinstance(total, torch.SymInt):  # It may depend on data. The real call checks it again.
        torch._check(total >= 0)
    elif total < 0 or (sequences == 0 and total != 0):
        raise ValueError(f"`total` is {total}, but must be the number of tokens")
    return TensorMeta.contiguous((total,), cu_q_lens.dtype, cu_q_lens.device)


def _check_varlen_values(cu_q_lens: Tensor, total_seq_lens: Tensor | None, total: int) -> None:
    totals = None if total_seq_lens is None else total_seq_lens.tolist()
    largest = torch.iinfo(cu_q_lens.dtype).max
    lengths = sequence_lengths("cu_q_lens", cu_q_lens, total, "which is `total`")
    for index, length in enumerate(lengths):
        if totals is not None and not length <= totals[index] <= largest:
            raise ValueError(
                f"`total_seq_lens` is {totals[index]} at index {index}, but must be at least"
                f" {length}, the number of its tokens, and fit the dtype of `cu_q_lens`"
            )


# Backward passes


def _rotary_tables_gradients(
    saved: Saved, grad_cos: Tensor | None, grad_sin: Tensor | None
) -> Gradients:
    # Products and differences of two elements have the same bits everywhere, so only the sums
    # need an op.
    through_sin = 0 if grad_sin is None else grad_sin * saved.cos
    through_cos = 0 if grad_cos is None else grad_cos * saved.sin
    grad_angles, positions = through_sin - through_cos, saved.meta("positions")
    assert isinstance(grad_angles, Tensor)
    gradients: Gradients = {}
    if saved.wants("positions"):
        frequencies = _frequencies(saved.inv_freq, saved.dim, saved.theta, grad_angles)
        column = positions._replace(shape=(*positions.shape, 1))
        gradients["positions"] = summed_to(grad_angles * frequencies, column).squeeze(-1)
    if saved.wants("inv_freq"):
        steps = saved.positions.to(grad_angles.dtype)[..., None]
        gradients["inv_freq"] = summed_to(grad_angles * steps, saved.meta("inv_freq"))
    return gradients


# Ops and public functions

rotary_tables_op = Op(
    "rotary_tables",
    family="positions",
    reference=_rotary_tables,
    check=_check_rotary_tables,
    backward=Backward(
        _rotary_tables_gradients,
        saves=("positions", "inv_freq", "cos", "sin"),
        results=("cos", "sin"),
        describes=("positions", "inv_freq"),
    ),
    samples=_SAMPLES + "rotary_tables",
)
varlen_positions_op = Op(
    "varlen_positions",
    family="positions",
    reference=_varlen_positions,
    check=_check_varlen_positions,
    check_values=_check_varlen_values,
    samples=_SAMPLES + "varlen_positions",
)


@rotary_tables_op.function
def rotary_tables(
    positions: Tensor,
    dim: int,
    *,
    theta: float = 10000.0,
    scaling: float = 1.0,
    inv_freq: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `(cos(angle) * scaling, sin(angle) * scaling)`, each fp32 `(..., dim/2)`.

    The angle of pair i is `position * inv_freq[i]`, rounded to fp32 as in transformers. Without
    `inv_freq`, it is `theta^(-2i / dim)`. Positions are integers or floats. `scaling` is the
    attention factor of YaRN; to stretch the positions, give `inv_freq`.
    """
    return rotary_tables_op.call(positions, inv_freq, dim, theta, scaling)


@varlen_positions_op.function
def varlen_positions(
    cu_q_lens: Tensor, total_seq_lens: Tensor | None = None, *, total: int
) -> Tensor:
    """Return the position of each of `total` packed tokens, in the dtype of `cu_q_lens`.

    Sequence b holds the tokens from `cu_q_lens[b]` to `cu_q_lens[b + 1]`. Its token j sits at j,
    or at `total_seq_lens[b] - q_len[b] + j` when earlier tokens are already in a cache.
    """
    return varlen_positions_op.call(cu_q_lens, total_seq_lens, total)
