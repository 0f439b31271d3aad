"""Modulation: a `forward` that multiplies a child norm's result by `1 + scale`, and may shift it.

The module gets its own `forward` again, compiled with that expression as `adaln` or `rms_adaln`.
"""

from __future__ import annotations

import dis
import inspect
from dataclasses import dataclass

from kitchen.integrations.patching.overlay import names_used
from kitchen.integrations.patching.recogniser import Function, Replacement, Site
from kitchen.integrations.patching.recognisers import norm, processor
from kitchen.integrations.patching.rewriting.fusion import Fusion
from kitchen.integrations.patching.rewriting.source import Source
from kitchen.integrations.patching.verdicts import remembered


@dataclass(frozen=True)
class Modulation(Replacement):
    """`norms` names the children that are norms, and `fused` the ops."""

    norms: tuple[str, ...]
    fused: tuple[str, ...]

    @property
    def description(self) -> str:
        return ", ".join(self.fused)

    @property
    def ops(self) -> tuple[str, ...]:
        return self.fused

    def build(self, stock: Function) -> Function:
        source = Source(stock)
        return source.function(Fusion(source, 0, self.norms).names)


def recognise(site: Site) -> Modulation | None:
    module, forward = site.module, type(site.module).forward
    named = (module._modules.get(name) for name in names_used(forward))
    if not any(child is not None and norm.resembles(child) for child in named):
        return None
    if processor.resembles(module) or not _may_modulate(forward):
        return None
    return _confirm(forward, norm.among_children(module))


@remembered
def _may_modulate(forward: Function) -> bool:
    """Has it a product, and a sum that starts or ends with a 1? That spares reading most files."""
    steps = list(dis.get_instructions(inspect.unwrap(forward)))

    def edges(step: dis.Instruction) -> set[object]:
        span = step.positions or dis.Positions()
        return {
            ("start", span.lineno, span.col_offset),
            ("end", span.end_lineno, span.end_col_offset),
        }

    ones = [edges(step) for step in steps if step.opname.startswith("LOAD") and step.argval == 1]
    sums = [edges(step) for step in steps if step.argrepr == "+"]
    return any(step.argrepr == "*" for step in steps) and any(a & b for a in ones for b in sums)


@remembered
def _confirm(forward: Function, centred: dict[str, bool]) -> Modulation | None:
    source = Source(forward)
    fusion = Fusion(source, 0, centred)
    if not fusion.modulated:
        return None
    source.function(fusion.names)
    ops = {"adaln" if centred[name] else "rms_adaln" for name in fusion.modulated}
    return Modulation(tuple(centred), tuple(sorted(ops)))
