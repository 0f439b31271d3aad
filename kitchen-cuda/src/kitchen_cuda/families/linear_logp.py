"""`logp(linear(...))`, by the kernels of the two ops on some of the logits at a time."""

from __future__ import annotations

from kitchen.backend import View
from kitchen_cuda.families import activation, logp, product
from kitchen_cuda.families.sums import LEAF, PARTS, sum_to
from kitchen_cuda.runtime.access import LANES
from kitchen_cuda.runtime.program import Program, divide_up

#: The most logits that are held, unless one row of tiles has more.
#: So many fill the largest GPU with tiles several times over.
LOGITS_AT_A_TIME = 1 << 24
_TILE = 128


def _logits(program: Program, tokens: int, width: int) -> View:
    return program.scratch(tokens, divide_up(width, LANES) * LANES).narrow(-1, 0, width)


def _counted(program: Program, targets: logp.Targets, hidden: View) -> View:
    """Return the hidden states as a matrix, with zeros where an ignored token may hold NaN."""
    matrix = program.scratch(hidden.rows, hidden.width, dtype=hidden.dtype)
    logp.copy_counted(program, targets, hidden, matrix)
    return matrix


def linear_logp(
    program: Program,
    hidden: View,
    weight: View,
    ids: View,
    bias: View | None,
    out: View,
    entropy: View | None,
    statistics: View | None,
    temperature: float,
    ignore_index: int,
    *wanted: bool,
) -> None:
    """A chunk holds the whole vocabulary for some tokens."""
    targets = logp.Targets.of(ids, weight.rows, temperature, ignore_index)
    hidden = hidden.flat_rows()
    if len(hidden.shape) > 2:
        hidden = _counted(program, targets, hidden)
    step = min(targets.tokens, max(1, LOGITS_AT_A_TIME // (weight.rows * _TILE)) * _TILE)
    store = _logits(program, step, weight.rows)
    whole = logp.Shard.whole(weight.rows)
    leaves = logp.scratch_leaves(program, step, whole)
    for first in range(0, targets.tokens, step):
        count = min(step, targets.tokens - first)
        logits, chunk = store.narrow(0, 0, count), targets._replace(first=first, tokens=count)
        product.linear(program, hidden.narrow(0, first, count), weight, bias, logits)
        logp.find(program, logp.Logp(chunk, whole, logits, leaves, out, entropy, statistics))


def linear_logp_backward(
    program: Program,
    grad: View,
    grad_entropy: View | None,
    hidden: View,
    weight: View,
    ids: View,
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
    """A chunk holds all tokens for some of the vocabulary, so its weights are finished at once."""
    vocabulary = weight.rows
    targets = logp.Targets.of(ids, vocabulary, temperature, ignore_index)
    hidden = _counted(program, targets, hidden)
    step = max(1, LOGITS_AT_A_TIME // (max(1, targets.tokens) * LEAF)) * LEAF
    whole = vocabulary <= step
    store = _logits(
        program, targets.tokens, min(step, divide_up(vocabulary, 1 if whole else PARTS))
    )
    # The gradient of `hidden` sums over the vocabulary. A tree of 8 parts needs a stack of 4.
    levels = [program.scratch(*hidden.shape) for _ in range(1 if whole else 4) if grad_hidden]

    def run_chunk(first: int, width: int, level: int, goes_on: bool) -> None:
        logits, own = store.narrow(-1, 0, width), weight.narrow(0, first, width)
        product.linear(program, hidden, own, bias and bias.narrow(0, first, width), logits)
        kept = (grad, grad_entropy, entropy, statistics)
        logp.logit_gradients(program, targets, logits, logits, first, *kept)
        if grad_weight:
            product.linear_weight_backward(
                program, logits, hidden, grad_weight.narrow(0, first, width)
            )
        if grad_bias:
            sum_to(program, grad_bias.narrow(0, first, width), logits)
        if levels:
            sums, parts = levels[level], PARTS if whole else 1
            carry = sums if goes_on else None
            product.linear(program, logits, own.transposed(), None, sums, None, parts, carry)

    if whole:
        run_chunk(0, vocabulary, 0, False)
    for part in () if whole else range(PARTS):
        start, end = part * vocabulary // PARTS, (part + 1) * vocabulary // PARTS
        level = part.bit_count()
        for first in range(start, end, step):
            run_chunk(first, min(step, end - first), level, first > start)
        for height in range(level, (part + 1).bit_count() - 1, -1) if levels else ():
            activation.add(program, levels[height - 1], levels[height], levels[height - 1], 1.0)
    if grad_hidden:
        logp.copy_counted(program, targets, levels[0], grad_hidden)
