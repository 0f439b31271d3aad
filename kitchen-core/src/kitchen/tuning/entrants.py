"""Which calls are measured, and with which kernels."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from kitchen.backend import BELOW_TORCH
from kitchen.dispatch.call import Call
from kitchen.dispatch.kernel import Candidate
from kitchen.dispatch.selection import Route
from kitchen.tuning.nearness import Place, place_of
from kitchen.tuning.traces import Counted
from kitchen.tuning.values import INDEX_DTYPES

# A formula holds several fp32 temporaries of this size, and a system short of memory kills.
_MOST_FORMULA_ELEMENTS = 2**27


@dataclass
class Heat:
    """A call that stands for its neighbours too. The first of its kernels is the default."""

    call: Call
    times: int
    kernels: list[Candidate]
    notes: list[str]


def heats(counted: Iterable[Counted]) -> list[Heat]:
    """Return one heat for each group of near calls, with the most work first."""
    routes: dict[Hashable, Route] = {}
    groups: dict[Hashable, list[tuple[Place, Heat]]] = {}
    for call, times in sorted(counted, key=_work, reverse=True):
        if (key := (call.op, call.device)) not in routes:
            routes[key] = Route(call.op, call.device.type, "", prefer_invariant=False)
        route, place = routes[key], place_of(call)
        kernels = [kernel for kernel in route.able(call) if route.clears(kernel, call)]
        group = groups.setdefault((call.device, place.form, *kernels), [])
        if near := next((heat for other, heat in group if place.is_same(other)), None):
            near.times += times
        else:
            group.append((place, _heat(call, times, kernels)))
    found = [heat for group in groups.values() for _, heat in group]
    return sorted(found, key=lambda heat: _work(Counted(heat.call, heat.times)), reverse=True)


def _elements(call: Call) -> list[int]:
    return [meta.numel for meta in call.tensors + call.outputs if meta is not None]


def _work(counted: Counted) -> int:
    return counted.times * sum(_elements(counted.call))


def _heat(call: Call, times: int, kernels: list[Candidate]) -> Heat:
    entered, notes = kernels[:1], []
    for kernel in kernels[1:]:
        # Such a priority marks the reference, and what is compiled from it.
        if kernel.priority < BELOW_TORCH and (reason := _against_the_formula(call)):
            notes.append(f"{kernel.name} was left out: the plain formula {reason}")
        else:
            entered.append(kernel)
    return Heat(call, times, entered, notes)


def _against_the_formula(call: Call) -> str | None:
    if _formula_elements(call) > _MOST_FORMULA_ELEMENTS:
        return "needs too much memory"
    # It might win here, and then fail where the default does not: in the capture of a graph.
    has_indices = any(meta and meta.dtype in INDEX_DTYPES for meta in call.tensors)
    if has_indices and call.device.type != "cpu":
        return "may read indices on the host"
    return None


def _formula_elements(call: Call) -> int:
    """Estimate the largest temporary of an op's reference. Attention's holds all the scores."""
    largest, names = max(_elements(call)), call.op.signature.names
    if not call.op.family.endswith("attention") or "q" not in names:
        return largest
    q = call["q"]
    if "block_table" in names:  # Each sequence gets a copy of all its blocks, for each head.
        sequences, width = call["block_table"].shape
        keys = width * call["k_cache"].shape[1]
        return sequences * keys * q.shape[1] * max(q.shape[2], call["max_q_len"] or q.shape[0])
    if "cu_kv_lens" in names:
        keys = call["max_kv_len"] or call["k"].shape[0]
        return max(largest, keys * q.shape[1] * (call["max_q_len"] or q.shape[0]))
    keys = sum(call[name].shape[-2] for name in ("k", "k_prefix") if name in names and call[name])
    return max(largest, keys * math.prod(q.shape[:-2]) * max(q.shape[-2:]))
