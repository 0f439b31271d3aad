"""Samples and error bounds of the position ops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import kitchen
from kitchen.ops.positions import inverse_frequencies
from kitchen.testing.accuracy import Accuracy, Arguments, rounded
from kitchen.testing.sample import FLOATS, Input, Invalid, Sample, Tokens
from kitchen.testing.samples import digests_of
from kitchen.testing.samples.activation import per_element
from kitchen.testing.suite import Samples

_INDICES = (torch.int64, torch.int32)
_TOKENS = (Tokens("batch", 2), Tokens("tokens", 5))


def _factors(given: Arguments) -> tuple[Tensor, Tensor]:
    """Return the positions, as a column, and the frequencies. Both are rounded to fp32."""
    frequencies = given.inv_freq
    if frequencies is None:
        frequencies = torch.tensor(inverse_frequencies(given.dim, given.theta), dtype=torch.float64)
    steps = given.positions.double()[..., None]
    return rounded(steps, torch.float32), rounded(frequencies, torch.float32)


def _exact_tables(given: Arguments) -> tuple[Tensor, Tensor]:
    angles = rounded(torch.mul(*_factors(given)), torch.float32)
    return angles.cos() * given.scaling, angles.sin() * given.scaling


def _table_terms(given: Arguments) -> tuple[Tensor, Tensor]:
    """Multiples of pi are taken off an angle, so only a small one keeps a relative accuracy."""
    terms = torch.mul(*_factors(given)).abs().clamp(max=1) * abs(given.scaling)
    return terms, terms


def _table_gradient_terms(given: Arguments, *grads: Tensor) -> dict[str, Tensor]:
    steps, frequencies = _factors(given)
    of_angles = torch.maximum(*grads) * abs(given.scaling)
    of_positions = (of_angles * frequencies.abs()).sum(-1)
    return {"positions": of_positions, "inv_freq": of_angles * steps.abs()}


def _tables(
    name: str,
    positions: Input,
    dim: int,
    *,
    required: bool = True,
    varied: bool = False,
    **options: Any,
) -> Sample:
    return Sample(
        name,
        kitchen.rotary_tables,
        {"positions": positions, "dim": dim, **options},
        dtypes=FLOATS if positions.below is None else _INDICES,
        required=required,
        varied=varied,
    )


def _bad_tables(name: str, error: type[Exception], message: str, **changes: Any) -> Invalid:
    arguments = {"positions": Input((3,), torch.int64, below=9), "dim": 8, **changes}
    return Invalid(name, kitchen.rotary_tables, arguments, error, message)


def _frequencies(count: int, dtype: torch.dtype = torch.float32) -> Input:
    return Input((count,), dtype, mean=0.3, spread=0.1)


_MASK = Input((3,), torch.bool, below=2)

rotary_tables = Samples(
    [
        _tables("small", Input(_TOKENS, below=4096), 38, varied=True),
        _tables(
            "small_floats", Input(_TOKENS, spread=20), 38, varied=True, inv_freq=_frequencies(19)
        ),
        _tables("qwen3", Input(_TOKENS, below=40960), 128, theta=1e6),
        _tables("yarn", Input(_TOKENS, below=131072), 64, scaling=1.14, inv_freq=_frequencies(32)),
        _tables("other_scaling", Input(_TOKENS, below=4096), 10, required=False, scaling=0.75),
        _tables("first_tokens", Input(_TOKENS, below=3), 64),
        _tables("far", Input(_TOKENS, below=2**31 - 1), 64, required=False),
        _tables(
            "many_rows",
            Input((Tokens("tokens", 2309),), below=4096),
            10,
            required=False,
            inv_freq=_frequencies(5, torch.bfloat16),
        ),
    ],
    Accuracy(
        forward=2,
        backward=4,
        terms=_table_terms,
        gradient_terms=_table_gradient_terms,
        exact=_exact_tables,
    ),
    invalid=[
        _bad_tables("odd_dim", ValueError, "`dim` is 7, but must be even", dim=7),
        _bad_tables("dim_type", TypeError, "`dim` must be an integer, but is float", dim=8.0),
        _bad_tables("theta", ValueError, "`theta` is 0.0, but must be finite and above", theta=0),
        _bad_tables("inv_freq", ValueError, "`inv_freq` has shape [8]", inv_freq=_frequencies(8)),
        _bad_tables("mask", TypeError, "`positions` is bool, but must be int32", positions=_MASK),
    ],
    flops=per_element(5),
    digests=digests_of(__name__),
)


def _listed(values: Sequence[int], dtype: torch.dtype | None = None) -> Input:
    return Input((len(values),), dtype, values=values)


def _packed(name: str, lengths: Sequence[int], totals: Input | None = None, **flags: Any) -> Sample:
    offsets = list(itertools.accumulate(lengths, initial=0))
    arguments = {"cu_q_lens": _listed(offsets), "total_seq_lens": totals, "total": offsets[-1]}
    return Sample(name, kitchen.varlen_positions, arguments, dtypes=_INDICES, **flags)


def _bad_offsets(
    name: str, message: str, offsets: Sequence[int], totals: Sequence[int], *, reads_data: bool
) -> Invalid:
    arguments = {
        "cu_q_lens": _listed(offsets, torch.int32),
        "total_seq_lens": _listed(totals, torch.int32),
        "total": 5,
    }
    function = kitchen.varlen_positions
    return Invalid(name, function, arguments, ValueError, message, reads_data=reads_data)


varlen_positions = Samples(
    [
        _packed("small", [3, 0, 5, 1], _listed([9, 4, 5, 700]), required=True, varied=True),
        _packed("prefill", [0, 37, 1, 0, 0, 90, 0], required=True),
        _packed("decode", [1] * 70, _listed(range(1, 71), torch.int32), required=True),
        _packed("long", [30011, 2, 9001]),
        _packed("no_tokens", [0, 0]),
        _packed("no_sequences", []),
    ],
    Accuracy(forward=0),
    invalid=[
        _bad_offsets("lengths", "`total_seq_lens` has shape [1]", [0, 2, 5], [9], reads_data=False),
        _bad_offsets("start", "must run from 0 to 5", [1, 2, 5], [9, 9], reads_data=True),
        _bad_offsets("end", "must run from 0 to 5", [0, 2, 6], [9, 9], reads_data=True),
        _bad_offsets("falling", "falls from 7 to 5", [0, 7, 5], [9, 9], reads_data=True),
        _bad_offsets("short", "`total_seq_lens` is 2", [0, 2, 5], [9, 2], reads_data=True),
        Invalid(
            "floats",
            kitchen.varlen_positions,
            {"cu_q_lens": _listed([0, 5]), "total": 5},
            TypeError,
            "`cu_q_lens` is fp32, but must be int32 or int64",
        ),
    ],
    flops=lambda call: 0,
    digests=digests_of(__name__),
)
