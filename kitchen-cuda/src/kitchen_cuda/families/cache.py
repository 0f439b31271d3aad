"""The store into a paged cache: csrc/cache.cuh."""

from __future__ import annotations

from typing import NamedTuple

from kitchen.backend import View
from kitchen_cuda.runtime.access import all_wide
from kitchen_cuda.runtime.function import Function
from kitchen_cuda.runtime.program import Program


class StoreKv(NamedTuple):
    k: View
    v: View
    k_cache: View
    v_cache: View
    slots: View


_STORE = Function("cache.cuh", "store_kv", StoreKv, ("2", "4", "16"), blocks=6)


def store_kv(
    program: Program, k: View, v: View, k_cache: View, v_cache: View, slots: View, *written: View
) -> None:
    size = k.dtype.itemsize
    moved = 16 if all_wide(k, v, k_cache, v_cache) else size
    threads = k.rows * max(k.width, v.width) * size // moved
    program.launch(_STORE, (str(moved),), StoreKv(k, v, k_cache, v_cache, slots), threads)
