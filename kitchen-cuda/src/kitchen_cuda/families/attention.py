"""The three forms of attention: csrc/attention.cuh and attention_backward.cuh."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.families.logp import LOG2_E
from kitchen_cuda.families.positions import check_offsets
from kitchen_cuda.runtime.access import rows
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import WARP, Program, divide_up

_Optional = View | None


class Problem(NamedTuple):
    q: View
    k: View
    v: View
    own_k: View | None
    own_v: View | None
    mask: View | None
    query_starts: View | None
    key_starts: View | None
    numbering: View | None
    lengths: View | None
    table: View | None
    batches: int
    responses: int
    key_heads: int
    group: int
    queries: int
    keys: int
    shared_keys: int
    window: int
    page_size: int
    few: int
    factor: float
    cap: float
    scale: float
    causal: bool
    caps: bool


class Numbering(NamedTuple):
    kept: View
    numbering: View


class Attention(NamedTuple):
    problem: Problem
    out: View
    lse: View | None


class Deltas(NamedTuple):
    grad: View
    grad_lse: View | None
    out: View
    lse: View
    upstream: View
    rows: int


class AttentionBackward(NamedTuple):
    problem: Problem
    grad: View
    upstream: View
    out: View
    first_key: int
    keys: int
    sharers: int


_NUMBER_KEYS = Function("attention_problem.cuh", "number_keys", Numbering)
_FORWARD = Function("attention.cuh", "attention", Attention)
_DELTAS = Function("attention_backward.cuh", "attention_deltas", Deltas)
_OF_QUERIES = Function("attention_backward.cuh", "attention_query_gradient", AttentionBackward)
_KEYS, _VALUES, _SCORES = "Of::kKeys", "Of::kValues", "Of::kScores"
_OF_KEYS = Function(
    "attention_backward.cuh", "attention_key_gradient", AttentionBackward, (_KEYS, _VALUES, _SCORES)
)
_TILE = 64
_CHANNELS_IN_BLOCK = 128


def five_axes(view: View) -> View:
    """Return (batch, response, head, token, channel). The forms differ in their number of axes."""
    packed: list[int | None] = [None, None, 1, 0, 2]
    axes: dict[int, Any] = {3: packed, 4: [0, None, 1, 2, 3], 5: range(5)}
    return view.take(axes[len(view.shape)])


def problem_of(
    q: View,
    k: View,
    v: View,
    own_k: _Optional,
    own_v: _Optional,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    *rest: Any,
    keys: int | None = None,
) -> Problem:
    """`keys` stands for the length of k, if that is in pages."""
    q, k, v = map(five_axes, (q, k, v))
    batches, responses, heads, queries, depth = q.shape
    shared_keys = k.shape[3] if keys is None else keys
    keys = shared_keys + (own_k.shape[3] if own_k else 0)
    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
    return Problem(
        *(q, k, v, own_k, own_v, None, None, None, None, None, None),
        batches=batches,
        responses=responses,
        key_heads=k.shape[2],
        group=heads // max(k.shape[2], 1),
        queries=queries,
        keys=keys,
        shared_keys=shared_keys,
        window=min(window or keys, keys),
        page_size=0,
        few=0,
        factor=scale / softcap if softcap else scale * LOG2_E,
        cap=(softcap or 0.0) * LOG2_E,
        scale=scale,
        causal=causal,
        caps=softcap is not None,
    )


def _batched(program: Program, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Problem:
    q, k, v, kept, mask = tensors
    problem, numbering = problem_of(q, k, v, None, None, *options), None
    if kept:
        numbering = program.scratch(problem.batches, 2 * problem.keys + 1, dtype=torch.int32)
        program.launch_blocks(_NUMBER_KEYS, (), Numbering(kept, numbering), problem.batches)
    mask = mask and five_axes(mask.expand((*q.shape[:3], problem.keys)))
    return problem._replace(mask=mask, numbering=numbering)


def _packed(program: Program, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Problem:
    q, k, v, query_starts, key_starts = tensors
    problem = problem_of(q, k, v, None, None, *options[2:])
    check_offsets(program, query_starts, problem.queries, options[0])
    check_offsets(program, key_starts, problem.keys, options[1])
    batches = query_starts.width - 1
    return problem._replace(query_starts=query_starts, key_starts=key_starts, batches=batches)


def _blocks(problem: Problem, rows: int, responses: int, width: int) -> int:
    """Count the tiles as `Problem::sequence_of` does."""
    tiles = problem.batches * divide_up(rows, _TILE)
    if problem.query_starts and problem.batches:
        tiles = rows // _TILE + problem.batches
    return tiles * responses * problem.key_heads * max(1, divide_up(width, _CHANNELS_IN_BLOCK))


def query_blocks(problem: Problem, width: int) -> int:
    return _blocks(problem, problem.queries * problem.group, problem.responses, width)


def results(out: View, lse: _Optional) -> tuple[View, _Optional]:
    return five_axes(out), lse and five_axes(lse.as_column())


def launch_tiles(program: Program, problem: Problem, out: View, lse: _Optional) -> None:
    """`out` and `lse` have five axes."""
    call = Attention(problem, out, lse)
    program.launch_blocks(_FORWARD, (), call, query_blocks(problem, out.width))


def _forward(program: Program, problem: Problem, out: View, lse: _Optional) -> None:
    launch_tiles(program, problem, *results(out, lse))


def _backward(
    program: Program,
    problem: Problem,
    kept: tuple[Any, ...],
    of_q: _Optional,
    of_k: _Optional,
    of_v: _Optional,
    of_own_k: _Optional = None,
    of_own_v: _Optional = None,
    of_scores: _Optional = None,
) -> None:
    grad, grad_lse, out, lse = kept
    upstream = program.scratch(*lse.shape, 2)
    tensors = map(rows, (grad, grad_lse and grad_lse.as_column(), out, lse.as_column(), upstream))
    program.launch(_DELTAS, (), Deltas._make((*tensors, grad.rows)), grad.rows * WARP)

    given = (problem, five_axes(grad), five_axes(upstream))
    if of_q and of_q.width:
        call = AttentionBackward(*given, five_axes(of_q), 0, 0, 0)
        program.launch_blocks(_OF_QUERIES, (), call, query_blocks(problem, of_q.width))
    shared = (0, problem.shared_keys, problem.responses)
    own = (problem.shared_keys, problem.keys - problem.shared_keys, 1)
    for result, what, (first, keys, sharers) in (
        (of_k, _KEYS, shared),
        (of_v, _VALUES, shared),
        (of_own_k, _KEYS, own),
        (of_own_v, _VALUES, own),
        (of_scores, _SCORES, shared),
    ):
        if result and 0 not in result.shape:
            call = AttentionBackward(*given, five_axes(result), first, keys, sharers)
            width = 0 if what == _SCORES else result.width
            blocks = _blocks(problem, keys, problem.responses if sharers == 1 else 1, width)
            program.launch_blocks(_OF_KEYS, (what,), call, blocks)


# Each form has five tensors. A backward op has four more in front, and then its gradients.


def batched(program: Program, *given: Any) -> None:
    _forward(program, _batched(program, given[:5], given[7:]), *given[5:7])


def packed(program: Program, *given: Any) -> None:
    _forward(program, _packed(program, given[:5], given[7:]), *given[5:7])


def shared(program: Program, *given: Any) -> None:
    _forward(program, problem_of(*given[:5], *given[7:]), *given[5:7])


def batched_backward(program: Program, *given: Any) -> None:
    problem, (of_q, of_k, of_v, of_scores) = _batched(program, given[4:9], given[13:]), given[9:13]
    _backward(program, problem, given[:4], of_q, of_k, of_v, of_scores=of_scores)


def packed_backward(program: Program, *given: Any) -> None:
    _backward(program, _packed(program, given[4:9], given[12:]), given[:4], *given[9:12])


def shared_backward(program: Program, *given: Any) -> None:
    _backward(program, problem_of(*given[4:9], *given[14:]), given[:4], *given[9:14])
