"""Attention with int8 scores: source/attention_codes.py, and then the kernel of `attention`."""

from __future__ import annotations

from typing import Any

import torch

from kitchen.backend import View
from kitchen_uc.tiles.families.attention import Problem, forward
from kitchen_uc.tiles.program import Program, divide_up
from kitchen_uc.tiles.source import attention_codes as source

# Matrix units take no fewer terms of int8.
_NARROWEST = 32
_MARKED_KEYS = 128


def _used(problem: Problem, lines: int) -> View:
    """An axis along which the mask is broadcast is read once."""
    program, arguments, keys = problem.program, problem.arguments, problem.shared_keys
    used = program.scratch(lines, keys, dtype=torch.int32)
    queries = problem.queries if arguments["mask_token"] else 1
    own = {"sharers": problem.group if arguments["mask_head"] else 1, "queries": queries}
    is_bulky = program.chip.is_npu and arguments["mask_key"] != 1  # See `Program.loadable`.
    own |= {"QUERIES": 1 if queries == 1 or is_bulky else program.chip.elements // _MARKED_KEYS}
    programs = lines * divide_up(keys, _MARKED_KEYS)
    program.launch(
        source.find_used, programs, {**arguments, **own, "used": used, "KEYS": _MARKED_KEYS}
    )
    return used


def _quantize(
    problem: Problem, name: str, x: View, used: View | None = None, means: View | None = None
) -> None:
    """Replace q or k among the problem's arguments by its codes and their scales."""
    program, width = problem.program, problem.arguments["K_WIDTH"]
    sequences, heads, tokens, _ = x.shape
    codes = program.scratch(sequences, heads, tokens, width, dtype=torch.int8)
    scales, at_a_time = program.scratch(x.rows), program.chip.elements // width
    arguments = problem.arguments | problem.described(x=x) | {"used": used, "means": means}
    arguments |= {"codes": codes, "scales": scales, "heads": heads, "tokens": tokens}
    programs = sequences * heads * divide_up(tokens, at_a_time)
    program.launch(source.quantize_heads, programs, {**arguments, "TOKENS": at_a_time})
    problem.arguments |= problem.described(**{name: codes}) | {f"{name}_scales": scales}


def int8_attention(
    program: Program, q: View, k: View, v: View, mask: View | None, out: View, scale: float | None
) -> None:
    q, k = program.loadable(q), program.loadable(k)
    problem = Problem(program, q, k, v, (False, scale, None, None), mask=mask)
    width, lines = max(problem.widths[0], _NARROWEST), problem.sequences * problem.key_heads
    problem.arguments |= {"K_WIDTH": width, "key_heads": problem.key_heads}

    used, means = mask and _used(problem, lines), program.scratch(lines, width)
    own: dict[str, Any] = {"used": used, "means": means, "CHANNELS": _NARROWEST}
    own["KEYS"] = program.chip.elements // _NARROWEST
    program.launch(source.average_keys, lines * width // _NARROWEST, problem.arguments | own)
    _quantize(problem, "k", k, used, means)
    _quantize(problem, "q", q)
    # The codes are padded with zeros, so their loads need no mask.
    problem.arguments["K_SIZE"] = width
    forward(problem, out, None, problem.tiles.int8_forward)
