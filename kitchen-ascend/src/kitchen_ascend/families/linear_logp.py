"""`logp(linear(...))`, by the kernels of the two ops on some of the logits at a time.

A chunk never cuts a sum, so the bits are those of the two ops, however many tokens there are.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from kitchen.backend import View
from kitchen_ascend.families import logp
from kitchen_ascend.families.activation import copy
from kitchen_ascend.families.product import chunks, multiply
from kitchen_ascend.families.sums import sum_to
from kitchen_ascend.families.tiling import together
from kitchen_ascend.runtime.program import Program

#: The most logits that are held, unless one row of tiles has more.
LOGITS_AT_A_TIME = 1 << 26


def _some_tokens(program: Program, *views: View | None) -> Iterator[list[Any]]:
    """Yield the views for each chunk of tokens."""
    merged = together(program.given["targets"].shape, *views)
    *runs, run, _ = merged[0].shape
    most = LOGITS_AT_A_TIME // program.given["weight"].rows
    # Short runs, as of a shifted slice, go together, since each chunk reads the whole weight.
    gathers = bool(runs) and 0 < 2 * run <= most
    for index in itertools.product(*map(range, runs[:-1] if gathers else runs)):
        own = merged
        for position in index:
            own = [v and v.narrow(0, position, 1).take(range(1, len(v.shape))) for v in own]
        for first, count in chunks(runs[-1], most // run, 1) if gathers else chunks(run, most):
            yield [view and view.narrow(0, first, count) for view in own]


def _logits(program: Program, hidden: View, first: int, count: int) -> View:
    weight, bias = program.given["weight"], program.given["bias"]
    logits = program.scratch("logits", *hidden.shape[:-1], count)
    if len(hidden.flat_rows().shape) > 2:  # As one matrix, its rows fill the tiles.
        hidden = copy(program, hidden, program.scratch("rows", *hidden.shape, dtype=hidden.dtype))
    multiply(
        program,
        hidden,
        weight.narrow(0, first, count),
        logits,
        bias and bias.narrow(0, first, count),
    )
    return logits


def forward(program: Program) -> None:
    given = program.given
    for hidden, *views in _some_tokens(program, given["hidden"], *logp.forward_views(program)):
        logp.find(program, _logits(program, hidden, 0, given["weight"].rows), views)


def backward(program: Program) -> None:
    """The weight's gradient takes chunks of the vocabulary, and `hidden`'s chunks of tokens."""
    weight, views = program.given["weight"], logp.backward_views(program)
    grad_hidden, grad_weight, grad_bias = program.results
    vocabulary, given = weight.rows, program.given["hidden"]
    # An ignored token may hold NaN, which a gradient of zero would not stop.
    hidden = program.scratch("hidden", *given.shape, dtype=given.dtype)
    logp.copy_counted(program, given, hidden, vocabulary)

    def gradients(hidden: View, views: list[View | None], first: int, count: int) -> View:
        logits = _logits(program, hidden, first, count)
        logp.logit_gradients(program, logits, views, logits, vocabulary, first)
        return logits

    whole = None
    if grad_weight or grad_bias:
        for first, count in chunks(vocabulary, LOGITS_AT_A_TIME // max(1, hidden.rows)):
            of_logits = gradients(hidden, views, first, count)
            whole = of_logits if count == vocabulary else None
            if grad_weight:
                factors = (view.flat_rows().transposed() for view in (of_logits, hidden))
                multiply(program, next(factors), next(factors), grad_weight.narrow(0, first, count))
            if grad_bias:
                sum_to(program, grad_bias.narrow(0, first, count), of_logits)
    if grad_hidden and whole:
        multiply(program, whole, weight.transposed(), grad_hidden)
    elif grad_hidden:
        for some, out, *own in _some_tokens(program, hidden, grad_hidden, *views):
            multiply(program, gradients(some, own, 0, vocabulary), weight.transposed(), out)
    if grad_hidden:  # Likewise for a NaN in the weight.
        logp.copy_counted(program, grad_hidden, grad_hidden, vocabulary)
