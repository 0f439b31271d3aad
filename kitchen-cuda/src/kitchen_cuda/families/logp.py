"""Log-probabilities: csrc/logp.cuh."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from kitchen.backend import View
from kitchen_cuda.families.sums import PARTS
from kitchen_cuda.runtime.access import all_wide, rows
from kitchen_cuda.runtime.function import TYPES, Function, typed
from kitchen_cuda.runtime.program import WARP, Program, divide_up, lanes

LOG2_E = float.fromhex("0x1.71547652b82fep0")
_LEAF = 1024
_LOADS_IN_THREAD = 4


class Targets(NamedTuple):
    ids: View
    tokens: int
    vocabulary: int
    ignore_index: int
    first: int
    temperature: float
    factor: float

    @classmethod
    def of(cls, targets: View, vocabulary: int, temperature: float, ignore_index: int) -> Targets:
        ids = targets.as_column().flat_rows()
        return cls(ids, ids.rows, vocabulary, ignore_index, 0, temperature, LOG2_E / temperature)


class Shard(NamedTuple):
    first_id: int
    end_id: int
    first_part: int
    parts: int
    per_part: int

    @classmethod
    def of(cls, first: int, width: int, vocabulary: int) -> Shard:
        end = first + width
        edges = [min(max(part * vocabulary // PARTS, first), end) for part in range(PARTS + 1)]
        lengths = [right - left for left, right in itertools.pairwise(edges)]
        touched = [part for part, length in enumerate(lengths) if length]
        parts = touched[-1] - touched[0] + 1
        return cls(first, end, touched[0], parts, divide_up(max(lengths), _LEAF))

    @classmethod
    def whole(cls, vocabulary: int) -> Shard:
        return cls.of(0, vocabulary, vocabulary)


class Logp(NamedTuple):
    targets: Targets
    shard: Shard
    logits: View
    leaves: View
    logp: View | None
    entropy: View | None
    statistics: View | None
    summary: View | None = None


class LogpJoin(NamedTuple):
    targets: Targets
    summaries: View
    logp: View
    entropy: View
    statistics: View
    shards: int


class LogpBackward(NamedTuple):
    targets: Targets
    logits: View
    grad: View
    grad_entropy: View | None
    entropy: View | None
    statistics: View
    out: View
    first_id: int


class CountedRows(NamedTuple):
    targets: Targets
    x: View
    out: View


_LEAVES = Function("logp.cuh", "logp_leaves", Logp, TYPES, blocks=4, any_blocks=2)
_JOIN = Function("logp.cuh", "logp", Logp, threads=64)
_JOIN_SHARDS = Function("logp.cuh", "logp_join", LogpJoin, threads=64)
_BACKWARD = Function("logp.cuh", "logp_backward", LogpBackward, TYPES, blocks=4)
_COUNTED_ROWS = Function("logp.cuh", "counted_rows", CountedRows)


def scratch_leaves(program: Program, tokens: int, shard: Shard) -> View:
    return program.scratch(tokens, shard.parts * shard.per_part, 4)


def find(program: Program, call: Logp) -> None:
    tokens, kind = call.targets.tokens, typed([call.logits], call.logits.adjacent)
    program.launch(_LEAVES, (kind,), call, tokens * call.leaves.shape[1] * WARP)
    program.launch(_JOIN, (), call, tokens * PARTS)


def logit_gradients(
    program: Program,
    targets: Targets,
    logits: View,
    out: View,
    first_id: int,
    grad: View,
    grad_entropy: View | None,
    entropy: View | None,
    statistics: View,
) -> None:
    """Make the gradients of the logits of the ids from `first_id` on."""
    columns = [rows(view and view.as_column()) for view in (grad, grad_entropy, entropy)]
    tensors = (logits.flat_rows(), *columns, statistics.flat_rows(), out.flat_rows())
    kind = typed([logits], all_wide(logits, out))
    needed = divide_up(logits.width, lanes(kind) * _LOADS_IN_THREAD)
    threads = min(_BACKWARD.threads, divide_up(needed, WARP) * WARP)
    call = LogpBackward._make((targets, *tensors, first_id))
    blocks = targets.tokens * divide_up(needed, threads)
    program.launch_blocks(_BACKWARD, (kind,), call, blocks, threads)


def copy_counted(program: Program, targets: Targets, x: View, out: View) -> None:
    """Copy the rows of the tokens that are not ignored, and clear the others."""
    call = CountedRows(targets, x.flat_rows(), out.flat_rows())
    program.launch(_COUNTED_ROWS, (), call, targets.tokens * out.width)


def logp(
    program: Program,
    logits: View,
    ids: View,
    out: View,
    entropy: View | None,
    statistics: View | None,
    temperature: float,
    ignore_index: int,
    *wanted: bool,
) -> None:
    targets = Targets.of(ids, logits.width, temperature, ignore_index)
    shard = Shard.whole(logits.width)
    leaves = scratch_leaves(program, targets.tokens, shard)
    find(program, Logp(targets, shard, logits.flat_rows(), leaves, out, entropy, statistics))


def logp_backward(
    program: Program,
    grad: View,
    grad_entropy: View | None,
    logits: View,
    ids: View,
    entropy: View | None,
    statistics: View,
    out: View,
    temperature: float,
    ignore_index: int,
) -> None:
    targets = Targets.of(ids, logits.width, temperature, ignore_index)
    logit_gradients(program, targets, logits, out, 0, grad, grad_entropy, entropy, statistics)


def logp_shard(
    program: Program,
    logits: View,
    ids: View,
    out: View,
    first: int,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> None:
    targets = Targets.of(ids, vocabulary, temperature, ignore_index)
    shard = Shard.of(first, logits.width, vocabulary)
    leaves = scratch_leaves(program, targets.tokens, shard)
    find(program, Logp(targets, shard, logits.flat_rows(), leaves, None, None, None, out))


def logp_join(
    program: Program,
    summaries: View,
    ids: View,
    out: View,
    entropy: View,
    statistics: View,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> None:
    targets = Targets.of(ids, vocabulary, temperature, ignore_index)
    call = LogpJoin(targets, summaries.flat_rows(), out, entropy, statistics, summaries.shape[-2])
    program.launch(_JOIN_SHARDS, (), call, targets.tokens * PARTS)


def logp_shard_gradient(
    program: Program,
    grad: View,
    grad_entropy: View | None,
    logits: View,
    ids: View,
    entropy: View | None,
    statistics: View,
    out: View,
    first: int,
    vocabulary: int,
    temperature: float,
    ignore_index: int,
) -> None:
    targets = Targets.of(ids, vocabulary, temperature, ignore_index)
    logit_gradients(program, targets, logits, out, first, grad, grad_entropy, entropy, statistics)
