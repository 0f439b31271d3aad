"""Gated MLPs: two projections of the input, or one of twice the width, and one that comes back.

Only the activation and the product are replaced. The projections, and whatever else the product
passes through, are called as before, so adapters, hooks and quantized layers keep working.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.forward import free_slot, has_hooks
from kitchen.integrations.patching.probe import FLOATS, Probe, Trial, check_forward, value_trials
from kitchen.integrations.patching.recogniser import Function, Replacement, Site
from kitchen.integrations.patching.recognisers import activation, norm, processor
from kitchen.integrations.patching.stand_in import Opaque, Random, settings, stand_in
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.activation import geglu_op, swiglu_op


@dataclass(frozen=True)
class GatedMlp(Replacement):
    """Children are given by name, in the order in which the stock module calls them.

    Attributes:
        projections: Two children that give gate and up, or one that gives both as halves.
        gate_first: Whether the first of those two results is the gate.
        approximate: GELU's form, or None for SiLU.
        limit: The attribute that holds SwiGLU's limit.
        tail: The children that the product passes through.
        cast_for: The one among them whose weight gives the dtype of its input.
        fused: The children that are no longer called, with their classes.
    """

    projections: tuple[str, ...]
    gate_first: bool
    approximate: str | None
    limit: str | None
    tail: tuple[str, ...]
    cast_for: str | None
    fused: tuple[tuple[str, type], ...]

    @property
    def description(self) -> str:
        if self.approximate:
            return "geglu, tanh" if self.approximate == "tanh" else "geglu"
        return "swiglu, with a limit" if self.limit else "swiglu"

    @property
    def absorbed(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.fused)

    @property
    def operators(self) -> frozenset[str]:
        return frozenset({"clamp", "clamp_max"} if self.limit else ())

    @property
    def ops(self) -> tuple[str, ...]:
        return ("geglu" if self.approximate else "swiglu",)

    def build(self, stock: Function) -> Function:
        gated = (geglu_op if self.approximate else swiglu_op).call
        first, second = (*self.projections, "")[:2]
        gate_first, approximate, limit = self.gate_first, self.approximate, self.limit
        tail, cast_for, fused = self.tail, self.cast_for, self.fused

        def forward(module: nn.Module, x: Tensor) -> Any:
            children: dict[str, Any] = module._modules
            for name, kind in fused:
                child = children.get(name)
                # Someone swapped the activation, or wants to see it run.
                if type(child) is not kind or has_hooks(child):
                    return stock(module, x)
            if second:
                gate, up = children[first](x), children[second](x)
            else:
                gate, up = children[first](x).chunk(2, -1)
            if not gate_first:
                gate, up = up, gate
            if gate.dtype != up.dtype:
                dtype = torch.promote_types(gate.dtype, up.dtype)
                gate, up = gate.to(dtype), up.to(dtype)
            hidden = gated(gate, up, getattr(module, limit) if limit else approximate)
            for name in tail:
                child = children[name]
                hidden = child(_cast(hidden, child.weight) if name == cast_for else hidden)
            return hidden

        return forward


def _cast(hidden: Tensor, weight: object) -> Tensor:
    """Give `hidden` the weight's dtype, unless the weight is quantized."""
    if isinstance(weight, Tensor) and weight.dtype != hidden.dtype and weight.dtype in FLOATS:
        return hidden.to(weight.dtype)
    return hidden


def recognise(site: Site) -> GatedMlp | None:
    module = site.module
    widths = [found for child in module.children() if (found := _widths(child))]
    if len(widths) not in (2, 3) or processor.resembles(module):
        return None
    for *ups, (inner, _) in itertools.permutations(widths):
        outer = ups[0][0]
        if ups in ([(outer, inner)] * 2, [(outer, 2 * inner)]):
            # Square projections with further arguments are those of an attention module.
            if inner == outer and len(inspect.signature(type(module).forward).parameters) > 2:
                return None
            for child in filter(_is_transparent, module.children()):
                free_slot(child)
            return _confirm(module, outer)
    return None


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Return a projection's widths. Adapters and quantized layers declare them as Linear does."""
    widths = (getattr(module, "in_features", None), getattr(module, "out_features", None))
    return (widths[0], widths[1]) if type(widths[0]) is int and type(widths[1]) is int else None


def _is_transparent(child: nn.Module) -> bool:
    """Might this child be the activation? Then the probe runs its real code."""
    kept = isinstance(child, nn.Dropout | nn.Identity) or _widths(child) or norm.resembles(child)
    return activation.resembles(child) and not kept


@remembered
def _confirm(module: nn.Module, width: int) -> GatedMlp:
    check_forward(module)
    probe = Probe(type(module).forward, _trials(module, width))
    return probe.choose(_candidates(module, probe.calls()), "swiglu and geglu")


def _trials(module: nn.Module, width: int) -> Iterator[Trial]:
    random = Random()
    opaque = {
        name: _widths(child)
        for name, child in module._modules.items()
        if child is not None and not _is_transparent(child)
    }

    def make(label: str, x: Tensor, training: bool = False, in_fp32: str = "") -> Trial:
        noted: list[tuple[str, Tensor]] = []

        def child(name: str, widths: tuple[int, int] | None) -> Opaque:
            dtype = torch.float32 if name == in_fp32 else x.dtype
            return Opaque(widths and widths[1], random, dtype, lambda x: noted.append((name, x)))

        children = {name: child(name, widths) for name, widths in opaque.items()}
        copy = stand_in(module, random, x.dtype, training=training, children=children)
        return Trial(label, (copy, x), noted=noted)

    yield from value_trials(width, random, make)
    for dtype in FLOATS:
        yield make(f"in {dtype}", random((1, 2, width), dtype))
    for name, widths in opaque.items():
        if widths:
            x = random((1, 2, width), torch.bfloat16)
            yield make(f"when only `{name}` is in fp32", x, in_fp32=name)
    trial = make("under autocast", random((1, 2, width), torch.bfloat16))
    trial.autocast = True
    yield trial


def _candidates(module: nn.Module, calls: list[str]) -> Iterator[GatedMlp]:
    projections = [name for name in calls if _widths(module.get_submodule(name))]
    count = len(projections) - 1
    if count not in (1, 2):
        return
    inputs, tail = tuple(calls[:count]), tuple(calls[count:])
    fused = tuple((name, type(c)) for name, c in module.named_children() if _is_transparent(c))
    limits = [name for name, value in settings(module).items() if _may_be_limit(name, value)]
    forms = [(form, None) for form in activation.APPROXIMATIONS] + [(None, n) for n in limits]
    for form, gate_first, cast_for in itertools.product(
        forms, (True, False), (None, projections[-1])
    ):
        yield GatedMlp(inputs, gate_first, form[0], form[1], tail, cast_for, fused)


def _may_be_limit(name: str, value: object) -> bool:
    return "limit" in name and type(value) in (int, float)
