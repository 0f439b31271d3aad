"""The forms of attention, as one problem: source/attention.py."""

from __future__ import annotations

import math
from typing import Any

import torch

from kitchen.backend import View
from kitchen_uc.tiles.axes import described
from kitchen_uc.tiles.chips import Tile
from kitchen_uc.tiles.program import Program, divide_up, power_of_two
from kitchen_uc.tiles.source import attention as source
from kitchen_uc.tiles.source import attention_indices
from kitchen_uc.tiles.source.attention_tiles import CAREFUL, INTERIOR, LEADING, TRAILING

_AXES = ("sequence", "head", "token", "channel")
# Matrix units take no fewer terms.
_NARROWEST = 16
_NUMBERED_AT_A_TIME = 1024
_SPANS_AT_A_TIME = 128
_NO_BOUND = 2**63 - 1


def numbered(program: Program, kept: View) -> tuple[View, View]:
    """Return the counts and the places of the tokens that are kept, for each line of them."""
    counts, places = (program.scratch(kept.rows, kept.width + 1, dtype=torch.int32) for _ in "cp")
    arguments = described(program, "kept", kept, ("line", "token"))
    arguments |= {"counts": counts, "places": places, "tokens": kept.width}
    program.launch(attention_indices.number, kept.rows, {**arguments, "BLOCK": _NUMBERED_AT_A_TIME})
    return counts, places


class Problem:
    """Sequences of (head, token, channel). Each response is one, and packed ones count as one.

    `arguments` has what the kernels of all passes share. `room` is the most keys that a sequence
    can have in a paged cache.
    """

    def __init__(
        self,
        program: Program,
        q: View,
        k: View,
        v: View,
        options: tuple[Any, ...],
        *,
        own: tuple[View | None, View | None] = (None, None),
        kept: View | None = None,
        mask: View | None = None,
        offsets: tuple[View, View | None, int | None, int | None] | None = None,
        room: int | None = None,
    ) -> None:
        causal, scale, window, softcap = options[:4]
        self.program = program
        self._offsets = offsets
        self.tiles = program.chip.singles if q.dtype == torch.float32 else program.chip.halves
        self.keys = ((k, v), own)
        q_shape, k_shape = self.by_head(q).shape, self.by_head(k).shape
        self.sequences = math.prod(q_shape[:-3])
        self.heads, self.queries = q_shape[-3:-1]
        self.key_heads = k_shape[-3]
        self.shared_keys = k_shape[-2] if room is None else room
        self.group = max(self.heads // max(self.key_heads, 1), 1)
        self.responses = q.shape[1] if len(q.shape) == 5 else 1
        self.widths = [max(_NARROWEST, power_of_two(view.width)) for view in (q, v)]
        self.causal = causal
        self.has_window = window is not None
        self.has_mask = mask is not None

        keys = self.shared_keys + (own[0].shape[-2] if own[0] else 0)
        scale = 1 / math.sqrt(max(q.width, 1)) if scale is None else float(scale)
        mask = mask and mask.expand((*q.shape[:-1], keys))
        counts, places = numbered(program, kept) if kept else (None, None)
        self.arguments: dict[str, Any] = {
            **self.described(q=q, k=k, v=v, k2=own[0], v2=own[1]),
            **described(program, "mask", mask, (*_AXES[:3], "key")),
            **described(program, "lengths", None, ("sequence",)),
            **described(program, "table", None, ("sequence", "page")),
            "blocks": 0,
            "PAGE": 1,
            "q_scales": None,
            "k_scales": None,
            "key_counts": counts,
            "key_places": places,
            "heads": self.heads,
            "group": self.group,
            "responses": self.responses,
            "queries": self.queries,
            "keys": keys,
            "shared_keys": self.shared_keys,
            "window": min(window or keys, keys),
            "scale": scale,
            "factor": scale / softcap if softcap else scale * math.log2(math.e),
            "cap": softcap * math.log2(math.e) if softcap else None,
            "CAUSAL": causal,
            "NPU": program.chip.is_npu,
            "MIXES": program.chip.mixes_tensors,
            "K_SIZE": q.width,
            "K_WIDTH": self.widths[0],
            "V_SIZE": v.width,
            "V_WIDTH": self.widths[1],
        }

    def by_head(self, view: View) -> View:
        return view.take([None, 1, 0, 2]) if self._offsets and len(view.shape) == 3 else view

    def described(self, **views: View | None) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for name, view in views.items():
            arguments |= described(self.program, name, view and self.by_head(view), _AXES)
        return arguments

    def _tiles(self, tokens: int, pack: int, rows: int, of_keys: bool) -> dict[str, Any]:
        if not self._offsets:
            return {"tiles": divide_up(tokens * pack, rows), "spans": None}
        query_starts, key_starts, *bounds = self._offsets
        sequences = query_starts.width - 1
        tiles = tokens * pack // rows + sequences
        spans = self.program.scratch(tiles, attention_indices.SPAN.value, dtype=torch.int32)
        arguments: dict[str, Any] = {"spans": spans, "sequences": sequences, "tiles": tiles}
        sides = zip(("query", "key"), (query_starts, key_starts), bounds, strict=True)
        for side, starts, bound in sides:
            arguments |= {f"{side}_starts": starts, f"{side}_stride": starts and starts.strides[0]}
            arguments[f"longest_{side}"] = _NO_BOUND if bound is None else min(bound, _NO_BOUND)
        arguments |= {"queries": self.queries, "keys": self.shared_keys}
        arguments |= {"halvings": max(sequences - 1, 0).bit_length(), "OF_KEYS": of_keys}
        arguments |= {"PACK": pack, "ROWS": rows, "BLOCK": _SPANS_AT_A_TIME}
        programs = divide_up(tiles + 1, _SPANS_AT_A_TIME)
        self.program.launch(attention_indices.find_spans, programs, arguments, asserts=True)
        return {"tiles": tiles, "spans": spans}

    def _launch(
        self,
        kernel: Any,
        lines: int,
        tile: Tile,
        arguments: dict[str, Any],
        phases: tuple[Any, Any] | None,
        careful: bool,
    ) -> None:
        """Launch the first to the last of `phases`, and then perhaps the careful one.

        An NPU is careful from the start. Its matrix core would have to wait for the verdict.
        """
        programs = lines * arguments["tiles"]
        passes = [(TRAILING, TRAILING) if self.has_mask else phases] if phases else []
        passes += [(CAREFUL, CAREFUL)] if careful or self.has_mask else []
        if self.program.chip.is_npu:
            passes = [(CAREFUL, CAREFUL)]
        spoiled = None
        if len(passes) > 1:
            spoiled = self.program.scratch(programs, tile.rows, dtype=torch.int8)
        arguments = self.arguments | arguments | {"spoiled": spoiled}
        arguments |= {"ROWS": tile.rows, "DEPTH": tile.depth}
        for first, last in passes:
            own = arguments | {"FIRST_PHASE": first.value, "LAST_PHASE": last.value}
            if first is CAREFUL:
                self.program.launch(kernel, programs, own, tile._replace(stages=1), crowded=True)
            else:
                self.program.launch(kernel, programs, own, tile)

    def _tile(self, by_size: dict[int, Tile]) -> Tile:
        return next(tile for size, tile in by_size.items() if size >= max(self.widths))

    def over_queries(
        self,
        kernel: Any,
        by_size: dict[int, Tile],
        arguments: dict[str, Any],
        *,
        hasty: bool = True,
        careful: bool = True,
    ) -> None:
        """The heads that share keys share a tile too, so decoding reads the keys once."""
        tile, pack = self._tile(by_size), 1 if self.program.chip.is_npu else self.group
        arguments = arguments | self._tiles(self.queries, pack, tile.rows, False) | {"PACK": pack}
        phases = (LEADING if self.has_window else INTERIOR, TRAILING) if hasty else None
        self._launch(kernel, self.sequences * self.heads // pack, tile, arguments, phases, careful)

    def over_keys(self, kernel: Any, sequences: int, keys: int, arguments: dict[str, Any]) -> None:
        tile = self._tile(self.tiles.of_keys)
        arguments = arguments | self._tiles(keys, 1, tile.rows, True)
        phases = (LEADING if self.causal else INTERIOR, TRAILING if self.has_window else INTERIOR)
        self._launch(kernel, sequences * self.key_heads, tile, arguments, phases, careful=True)


# Each form has five tensors. Its scalars end in `causal`, `scale`, `window`, `softcap` and flags.


def batched(program: Program, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Problem:
    q, k, v, kept, mask = tensors
    return Problem(program, q, k, v, scalars, kept=kept, mask=mask)


def packed(program: Program, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Problem:
    q, k, v, query_starts, key_starts = tensors
    offsets = (query_starts, key_starts, scalars[0], scalars[1])
    return Problem(program, q, k, v, scalars[2:], offsets=offsets)


def shared(program: Program, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> Problem:
    q, k_prefix, v_prefix, k, v = tensors
    return Problem(program, q, k_prefix, v_prefix, scalars, own=(k, v))


def forward(
    problem: Problem, out: View, lse: View | None, tiles: dict[int, Tile] | None = None
) -> None:
    """Where a tile loads only keys that all its queries see, no NaN can be hidden."""
    results = problem.described(out=out, lse=lse and lse.as_column())
    hides = problem.has_window or (problem.causal and problem.queries > 1)
    problem.over_queries(source.attention, tiles or problem.tiles.forward, results, careful=hides)


def attention(program: Program, *given: Any) -> None:
    forward(batched(program, given[:5], given[7:]), *given[5:7])


def attention_varlen(program: Program, *given: Any) -> None:
    forward(packed(program, given[:5], given[7:]), *given[5:7])


def prefix_shared_attention(program: Program, *given: Any) -> None:
    forward(shared(program, given[:5], given[7:]), *given[5:7])
