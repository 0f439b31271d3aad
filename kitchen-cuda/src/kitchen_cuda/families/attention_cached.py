"""Paged and decode attention: csrc/attention_split.cuh, and the tiles for many queries."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.families import attention
from kitchen_cuda.families.attention import Problem, five_axes
from kitchen_cuda.families.positions import check_offsets
from kitchen_cuda.runtime.access import all_wide
from kitchen_cuda.runtime.function import TYPES, Function, typed
from kitchen_cuda.runtime.program import WARP, Program, divide_up


class Split(NamedTuple):
    problem: Problem
    ends: View
    weights: View
    sums: View
    out: View
    lse: View | None
    tasks: int
    room: int
    warps: int
    pages: int


#: On a multiprocessor. Each can have 168 registers a thread, and together they take 90 KiB.
_WARPS = 12
_PLAN = Function("attention_split.cuh", "plan_split", Split)
_STATES = Function("attention_split.cuh", "make_states", Split, TYPES, threads=WARP, blocks=_WARPS)
_JOIN = Function("attention_split.cuh", "join_states", Split, threads=128)

_KEY_BLOCK = 64
_TASK_ROWS, _TASK_CHANNELS = 4, 128
_CHECKED_IN_BLOCK = 8 * _PLAN.threads
#: More rows than these fill most of a tile, which reads the keys once for all of them.
_MOST_ROWS = 32
#: The most scratch for the states of later blocks. With four heads to a key head, it serves 2 GiB
#: of 16-bit keys and values.
STATE_BYTES = 128 * 2**20


def _attend(
    program: Program, problem: Problem, longest: int, pages: int, out: View, lse: View | None
) -> None:
    """`longest` bounds the queries of a sequence. `out` and `lse` have five axes."""
    few = longest
    if longest > 1 and longest * problem.group > _MOST_ROWS:
        few = 1 if problem.query_starts else 0  # A prefill may share its batch with decoding.
    problem = problem._replace(few=few)

    rows, width = few * problem.group, 4 * max(1, divide_up(out.width, 4))
    tasks = problem.key_heads * divide_up(rows, _TASK_ROWS) * divide_up(width, _TASK_CHANNELS)
    seen = min(problem.keys, problem.window + few + _KEY_BLOCK)
    slot_bytes = 4 * problem.key_heads * rows * (width + 2)
    later = problem.batches * max(0, divide_up(seen, _KEY_BLOCK) - 1)
    room = min(later, STATE_BYTES // max(1, slot_bytes))
    states = (problem.batches + room, problem.key_heads, rows)
    ends = program.scratch(problem.batches, dtype=torch.int32)
    weights, sums = program.scratch(*states, 2), program.scratch(*states, width)
    warps = _WARPS * program.device.multiprocessors
    call = Split(problem, ends, weights, sums, out, lse, tasks, room, warps, pages)

    stretches = divide_up(problem.table.width, _CHECKED_IN_BLOCK) if problem.table else 0
    program.launch_blocks(_PLAN, (), call, 1 + problem.batches * stretches)
    if few < longest:
        attention.launch_tiles(program, problem, out, lse)
    operands = (problem.q, problem.k, problem.v)
    blocks = problem.batches * tasks + min(room * tasks, 2 * warps)
    program.launch_blocks(_STATES, (typed(operands, all_wide(*operands)),), call, blocks)
    program.launch(_JOIN, (), call, problem.batches * problem.key_heads * rows * width)


def decode(
    program: Program,
    q: View,
    k: View,
    v: View,
    lengths: View,
    out: View,
    lse: View | None,
    *options: Any,
) -> None:
    problem = attention.problem_of(q, k, v, None, None, *options)._replace(lengths=lengths)
    _attend(program, problem, problem.queries, 0, *attention.results(out, lse))


def paged(
    program: Program,
    q: View,
    k_cache: View,
    v_cache: View,
    table: View,
    lengths: View,
    starts: View | None,
    out: View,
    lse: View | None,
    max_q_len: int | None,
    *options: Any,
) -> None:
    pages, page_size = k_cache.shape[:2]
    if starts:
        check_offsets(program, starts, q.shape[0], max_q_len)
        longest = q.shape[0] if max_q_len is None else min(max_q_len, q.shape[0])
    else:  # The tokens are a batch of sequences with one query each.
        q, out = q.take([0, 1, None, 2]), out.take([0, 1, None, 2])
        lse, longest = lse and lse.as_column(), 1
    # The pages stand where a batch would, and a sequence has the keys that its table has room for.
    k, v = (five_axes(cache.take([0, 2, 1, 3])) for cache in (k_cache, v_cache))
    problem = attention.problem_of(q, k, v, None, None, *options, keys=table.width * page_size)
    problem = problem._replace(
        query_starts=starts, lengths=lengths, table=table, batches=table.rows, page_size=page_size
    )
    _attend(program, problem, longest, pages, *attention.results(out, lse))
