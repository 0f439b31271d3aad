"""Attention over a cache: the kernel of `attention`, after source/cache.py has checked the data."""

from __future__ import annotations

from typing import Any

from kitchen.backend import View
from kitchen_uc.tiles.axes import described
from kitchen_uc.tiles.families.attention import Problem, forward
from kitchen_uc.tiles.program import Program
from kitchen_uc.tiles.source import cache as source

_CHECKED_AT_A_TIME = 512


def _attend(problem: Problem, lengths: View, out: View, lse: View | None) -> None:
    program = problem.program
    problem.arguments |= described(program, "lengths", lengths, ("sequence",))
    arguments = problem.arguments | {"BLOCK": _CHECKED_AT_A_TIME}
    program.launch(source.check_cache, lengths.width, arguments, asserts=True)
    forward(problem, out, lse)


def decode_attention(
    program: Program,
    q: View,
    k: View,
    v: View,
    kv_lengths: View,
    out: View,
    lse: View | None,
    *options: Any,
) -> None:
    _attend(Problem(program, q, k, v, options), kv_lengths, out, lse)


def paged_attention(
    program: Program,
    q: View,
    k_cache: View,
    v_cache: View,
    block_table: View,
    kv_lengths: View,
    cu_q_lens: View | None,
    out: View,
    lse: View | None,
    max_q_len: int | None,
    *options: Any,
) -> None:
    """The blocks of a cache stand where the sequences of k and v would."""
    blocks, block_size = k_cache.shape[:2]
    k, v = (cache.take([0, 2, 1, 3]) for cache in (k_cache, v_cache))
    if cu_q_lens is None:
        q, out = (view.take([0, 1, None, 2]) for view in (q, out))
        lse = lse and lse.as_column()
    offsets = cu_q_lens and (cu_q_lens, None, max_q_len, None)
    room = block_table.width * block_size if blocks else 0
    problem = Problem(program, q, k, v, options, offsets=offsets, room=room)
    problem.arguments |= described(program, "table", block_table, ("sequence", "page"))
    problem.arguments |= {"blocks": blocks, "PAGE": block_size if room else 1}
    _attend(problem, kv_lengths, out, lse)
