"""`logp(linear(...))`, by the kernels of the two ops on a slab of the vocabulary at a time.

A slab holds all tokens, so the weights are read once, and their gradients are finished at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from kitchen.backend import View
from kitchen_uc.tiles.families import logp, product
from kitchen_uc.tiles.families.product import Matrices
from kitchen_uc.tiles.program import Program, divide_up
from kitchen_uc.tiles.source.logp import select_rows

#: The forward pass holds so many logits, or one leaf of each token if that is more.
LOGITS_AT_A_TIME = 1 << 25
#: The gradient of `hidden` is a sum over slabs, so their width is fixed in the backward pass.
BACKWARD_SLAB = 4096
# Triton takes a row to be aligned if its stride is a multiple of this.
_PITCH = 16


def _matrix(program: Program, rows: int, width: int, dtype: torch.dtype = torch.float32) -> View:
    return program.scratch(rows, divide_up(width, _PITCH) * _PITCH, dtype=dtype).narrow(1, 0, width)


def _slabs(
    program: Program, hidden: View, weight: View, bias: View | None, width: int
) -> Iterator[tuple[int, View]]:
    """Yield the first id and the logits of each slab. They all lie in the same memory."""
    store = _matrix(program, hidden.rows, min(width, weight.rows))
    for first in range(0, weight.rows, width):
        count = min(width, weight.rows - first)
        logits, own_bias = store.narrow(1, 0, count), bias and bias.narrow(0, first, count)
        product.linear(program, hidden, weight.narrow(0, first, count), own_bias, logits)
        yield first, logits


def linear_logp(
    program: Program,
    hidden: View,
    weight: View,
    targets: View,
    bias: View | None,
    out: View,
    entropy: View | None,
    statistics: View | None,
    temperature: float,
    ignore_index: int,
    *wanted: bool,
) -> None:
    known = logp.read_targets(program, targets, weight.rows, temperature, ignore_index)
    forward = logp.Forward(program, known, weight.rows, entropy is not None)
    width = max(1, LOGITS_AT_A_TIME // (hidden.rows * logp.LEAF)) * logp.LEAF
    for first, logits in _slabs(program, hidden, weight, bias, width):
        forward.take(logits, first)
    forward.finish(out, entropy, statistics)


def _select_rows(program: Program, known: dict[str, Any], given: View, out: View) -> None:
    logp.over_tiles(program, select_rows, known, logp.tile_width(out.width), given=given, out=out)


def linear_logp_backward(
    program: Program,
    grad: View,
    grad_entropy: View | None,
    hidden: View,
    weight: View,
    targets: View,
    bias: View | None,
    entropy: View | None,
    statistics: View,
    grad_hidden: View | None,
    grad_weight: View | None,
    grad_bias: View | None,
    temperature: float,
    ignore_index: int,
    *wanted: bool,
) -> None:
    known = logp.read_targets(program, targets, weight.rows, temperature, ignore_index)
    backward = logp.Backward(program, known, grad, grad_entropy, entropy, statistics)
    # In fp16, the probabilities of a large vocabulary would vanish under a mean over tokens.
    narrow = hidden.dtype == weight.dtype == torch.bfloat16
    tokens, dtype = hidden.rows, torch.bfloat16 if narrow else torch.float32
    store = _matrix(program, tokens, min(BACKWARD_SLAB, weight.rows), dtype) if narrow else None
    sums = grad_hidden and _matrix(program, tokens, hidden.width)
    if grad_weight:  # A gradient of zero would not hide the NaN of an ignored token.
        given, hidden = hidden, _matrix(program, tokens, hidden.width, hidden.dtype)
        _select_rows(program, known, given, hidden)
    ones = grad_bias and program.scratch(1, tokens, dtype=dtype)
    if ones:
        program.fill(ones, 1)

    for first, logits in _slabs(program, hidden, weight, bias, BACKWARD_SLAB):
        count = logits.width
        of_logits = store.narrow(1, 0, count) if store else logits
        backward.take(logits, first, of_logits)
        pulls = Matrices.single(of_logits)
        if grad_weight:
            own = grad_weight.narrow(0, first, count)
            product.linear_weight_backward(program, of_logits, hidden, own)
        if grad_bias and ones:
            row = Matrices.single(grad_bias.narrow(0, first, count))
            product.multiply(program, Matrices.single(ones), pulls, None, row)
        if sums:
            rows, so_far = Matrices.single(weight.narrow(0, first, count)), Matrices.single(sums)
            product.multiply(program, pulls, rows, so_far if first else None, so_far, parts=1)
    if grad_hidden and sums:
        _select_rows(program, known, sums, grad_hidden)
