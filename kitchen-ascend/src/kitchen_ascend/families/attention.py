"""The three forms of attention: csrc/attention.h and attention_backward.h."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from kitchen.backend import View
from kitchen_ascend.families.positions import check_offsets
from kitchen_ascend.families.tiling import Tiling, divide_up, together
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


class Problem(NamedTuple):
    q: View
    k: View
    v: View
    own_k: View | None
    own_v: View | None
    mask: View | None
    query_starts: View | None
    key_starts: View | None
    kept: View | None
    before: View | None
    batches: int
    responses: int
    key_heads: int
    group: int
    queries: int
    keys: int
    shared_keys: int
    window: int
    factor: float
    cap: float
    scale: float
    causal: bool
    caps: bool

    def tiles(self, tokens: int, size: int) -> int:
        """Count them over all sequences, as `Problem::sequence_of` does."""
        if self.query_starts and self.batches:
            return tokens // size + self.batches
        return self.batches * divide_up(tokens, size)

    def query_tasks(self, width: int) -> int:
        heads = self.responses * self.key_heads * self.group
        return self.tiles(self.queries, _QUERIES) * heads * max(1, divide_up(width, _CHANNELS))


class Numbering(NamedTuple):
    kept: View
    before: View
    batches: int


class Attention(NamedTuple):
    problem: Problem
    out: View
    lse: View | None
    tasks: int


class Deltas(NamedTuple):
    grad: View
    grad_lse: View | None
    out: View
    lse: View
    counted_lse: View
    delta: View
    tiling: Tiling


class AttentionBackward(NamedTuple):
    problem: Problem
    grad: View
    lse: View
    delta: View
    out: View
    what: int
    tasks: int
    first_key: int
    keys: int
    sharers: int


_NUMBER_KEYS = Function("attention.h", "number_keys", Numbering)
_FORWARD = Function("attention.h", "attention", Attention)
_DELTAS = Function("attention_backward.h", "attention_deltas", Deltas)
_QUERY_GRADIENT = Function("attention_backward.h", "attention_query_gradient", AttentionBackward)
_KEY_GRADIENT = Function("attention_backward.h", "attention_key_gradient", AttentionBackward)
_OF_QUERIES, _OF_KEYS, _OF_VALUES, _OF_SCORES = range(4)
# What a task takes.
_KEYS, _QUERIES, _CHANNELS = 32, 64, 128

#: Where each form has its (batch, response, head, token, channel), by its number of axes.
_AXES: dict[int, Any] = {3: [None, None, 1, 0, 2], 4: [0, None, 1, 2, 3], 5: range(5)}


def _five_axes(view: View | None) -> Any:
    return view and view.take(_AXES[len(view.shape)])


def _problem(program: Program) -> Problem:
    """Describe a call of any form, and launch what must come before it."""
    given = program.given
    names = ("k_prefix", "v_prefix", "k", "v") if "k_prefix" in given else ("k", "v", "", "")
    q, k, v, own_k, own_v = (_five_axes(given.get(name)) for name in ("q", *names))
    batches, responses, heads, queries, depth = q.shape
    key_heads, shared_keys = k.shape[2:4]
    keys = shared_keys + (own_k.shape[3] if own_k else 0)

    mask, kept, before = given.get("attn_mask"), given.get("key_padding_mask"), None
    mask = mask and _five_axes(mask.expand((batches, heads, queries, keys)))
    if kept:
        before = program.scratch("before", batches, _QUERIES + keys + 1)
        program.launch(_NUMBER_KEYS, Numbering(kept, before, batches), batches)
    query_starts, key_starts = given.get("cu_q_lens"), given.get("cu_kv_lens")
    if query_starts and key_starts:
        check_offsets(program, query_starts, queries, given["max_q_len"])
        check_offsets(program, key_starts, keys, given["max_kv_len"])
        batches = query_starts.width - 1

    scale, cap, log2_e = given["scale"], given["softcap"], math.log2(math.e)
    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
    tensors = (q, k, v, own_k, own_v, mask, query_starts, key_starts, kept, before)
    sizes = (batches, responses, key_heads, heads // max(key_heads, 1), queries, keys, shared_keys)
    factors = (scale / cap, cap * log2_e) if cap else (scale * log2_e, 0.0)
    window = min(given["window"] or keys, keys)
    return Problem._make((*tensors, *sizes, window, *factors, scale, given["causal"], bool(cap)))


def forward(program: Program) -> None:
    problem, (out, lse) = _problem(program), program.results
    tasks = problem.query_tasks(out.width)
    call = Attention(problem, _five_axes(out), _five_axes(lse and lse.as_column()), tasks)
    program.launch(_FORWARD, call, tasks)


def _upstream(program: Program) -> list[Any]:
    """Return the gradient of the result, and each query's LSE and delta."""
    grad, grad_lse, out, lse = (program.given[n] for n in ("grad", "grad_lse", "out", "lse"))
    found = [program.scratch(arena, *lse.shape, 1) for arena in ("lse", "delta")]
    views = together(
        lse.shape, grad, grad_lse and grad_lse.as_column(), out, lse.as_column(), *found
    )
    tiling = Tiling.by_rows(program, views[0])
    program.launch(_DELTAS, Deltas._make((*views, tiling)), tiling.bands)
    return [_five_axes(view) for view in (grad, *found)]


def backward(program: Program) -> None:
    problem, upstream = _problem(program), _upstream(program)
    of_q, *others = map(_five_axes, program.results)
    if of_q and 0 not in of_q.shape:
        tasks = problem.query_tasks(of_q.width)
        call = AttentionBackward._make((problem, *upstream, of_q, _OF_QUERIES, tasks, 0, 0, 0))
        program.launch(_QUERY_GRADIENT, call, tasks)

    shared = (0, problem.shared_keys, problem.responses)
    own = (problem.shared_keys, problem.keys - problem.shared_keys, 1)
    kinds = [(_OF_KEYS, shared), (_OF_VALUES, shared)]
    kinds += [(_OF_KEYS, own), (_OF_VALUES, own)] if len(others) == 4 else [(_OF_SCORES, shared)]
    for out, (what, keys) in zip(others, kinds, strict=False):
        if out and 0 not in out.shape:
            channels = 1 if what == _OF_SCORES else divide_up(out.width, _CHANNELS)
            tasks = problem.tiles(keys[1], _KEYS) * out.shape[1] * problem.key_heads * channels
            call = AttentionBackward._make((problem, *upstream, out, what, tasks, *keys))
            program.launch(_KEY_GRADIENT, call, tasks)
