"""The gradients of attention: source/attention_backward.py."""

from __future__ import annotations

import math
from typing import Any

import torch

from kitchen.backend import View
from kitchen_uc.tiles.families.attention import Problem, batched, numbered, packed, shared
from kitchen_uc.tiles.program import Program, divide_up
from kitchen_uc.tiles.source import attention_backward as source

_Optional = View | None


def _summarise_queries(
    problem: Problem, grad: View, grad_lse: _Optional, out: View, lse: View
) -> dict[str, Any]:
    """Return the arguments that describe the upstream gradient."""
    program, lines, tokens = problem.program, problem.sequences * problem.heads, problem.queries
    upstream = {
        **problem.described(grad=grad),
        "tokens": tokens,
        "deltas": program.scratch(lines, tokens),
        "normalisers": program.scratch(lines, tokens),
        "active": program.scratch(lines, tokens, dtype=torch.int32),
    }
    kept = problem.described(
        out=out, lse=lse.as_column(), grad_lse=grad_lse and grad_lse.as_column()
    )
    rows = program.chip.elements // problem.widths[1]
    arguments = problem.arguments | upstream | kept | {"ROWS": rows}
    program.launch(source.summarise_queries, lines * divide_up(tokens, rows), arguments)
    return upstream


def _backward(
    problem: Problem,
    kept: tuple[Any, ...],
    of_q: _Optional,
    of_k: _Optional,
    of_v: _Optional,
    of_own_k: _Optional = None,
    of_own_v: _Optional = None,
    of_scores: _Optional = None,
) -> None:
    program, upstream = problem.program, _summarise_queries(problem, *kept)
    if of_scores:
        program.fill(of_scores, 0)
    if of_q or of_scores:
        arguments = upstream | problem.described(dq=of_q) | {"of_scores": of_scores}
        by_size = problem.tiles.of_queries
        problem.over_queries(source.of_queries, by_size, arguments, hasty=of_scores is None)
    if not (of_k or of_v or of_own_k or of_own_v):
        return

    upstream["query_counts"], upstream["query_places"] = numbered(program, upstream["active"])
    results = ((of_k, of_v), (of_own_k, of_own_v))
    places = ((0, problem.responses), (problem.shared_keys, 1))
    for (k, v), (dk, dv), (before, sharers) in zip(problem.keys, results, places, strict=True):
        if k and (dk or dv):
            *leading, _, keys, _ = problem.by_head(k).shape
            arguments = upstream | problem.described(k=k, v=v, dk=dk, dv=dv)
            arguments |= {"keys_before": before, "own_keys": keys, "sharers": sharers}
            problem.over_keys(source.of_keys, math.prod(leading), keys, arguments)


# A backward op has four more tensors in front of its form's five, and then its gradients.


def attention_backward(program: Program, *given: Any) -> None:
    problem, (of_q, of_k, of_v, of_scores) = batched(program, given[4:9], given[13:]), given[9:13]
    _backward(problem, given[:4], of_q, of_k, of_v, of_scores=of_scores)


def attention_varlen_backward(program: Program, *given: Any) -> None:
    _backward(packed(program, given[4:9], given[12:]), given[:4], *given[9:12])


def prefix_shared_attention_backward(program: Program, *given: Any) -> None:
    _backward(shared(program, given[4:9], given[14:]), given[:4], *given[9:14])
