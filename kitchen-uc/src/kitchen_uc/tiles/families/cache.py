"""The store into a paged cache: source/cache.py."""

from __future__ import annotations

from kitchen.backend import View
from kitchen_uc.tiles.axes import described
from kitchen_uc.tiles.program import Program, power_of_two
from kitchen_uc.tiles.source import cache as source

_AXES = ("block", "token", "head", "channel")
_ELEMENTS = 1024


def store_kv_(
    program: Program, k: View, v: View, k_cache: View, v_cache: View, slots: View
) -> None:
    blocks, block_size, heads, _ = k_cache.shape
    width = min(power_of_two(max(k.width, v.width)), _ELEMENTS)
    arguments = {
        **described(program, "k", k, _AXES[1:]),
        **described(program, "v", v, _AXES[1:]),
        **described(program, "keys", k_cache, _AXES),
        **described(program, "values", v_cache, _AXES),
        **described(program, "slots", slots, ("token",)),
    }
    arguments |= {"blocks": blocks, "block_size": block_size, "heads": heads}
    arguments |= {"K_SIZE": k.width, "V_SIZE": v.width, "WIDTH": width}
    arguments["HEADS"] = min(power_of_two(heads), _ELEMENTS // width)
    program.launch(source.store_tokens, slots.width, arguments, asserts=True)
