"""One projection and an activation that is no module, as in the feed-forward layers of diffusers.

The projection is called as before, so adapters, hooks and quantized layers keep working.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kitchen.integrations.patching.overlay import names_used
from kitchen.integrations.patching.probe import FLOATS, Probe, Trial, check_forward, value_trials
from kitchen.integrations.patching.recogniser import Function, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.recognisers.activation import APPROXIMATIONS, Activation
from kitchen.integrations.patching.stand_in import Opaque, Random, own_tensors, stand_in
from kitchen.integrations.patching.verdicts import remembered


@dataclass(frozen=True)
class ActivatedProjection(Replacement):
    child: str
    activation: Activation

    @property
    def description(self) -> str:
        return self.activation.description

    @property
    def ops(self) -> tuple[str, ...]:
        return self.activation.ops

    def build(self, stock: Function) -> Function:
        child, activate = self.child, self.activation.build(stock)

        def forward(module: nn.Module, x: Tensor) -> Any:
            return activate(module, getattr(module, child)(x))

        return forward


def recognise(site: Site) -> ActivatedProjection | None:
    module = site.module
    if len(module._modules) != 1 or own_tensors(module):
        return None
    ((name, child),) = module._modules.items()
    width = getattr(child, "out_features", None)
    if type(width) is not int or {"gelu", "silu"}.isdisjoint(names_used(type(module).forward)):
        return None
    try:
        return _confirm(module, name, width)
    except UnconfirmedError:
        return None  # Its projection is patched all the same.


@remembered
def _confirm(module: nn.Module, child: str, width: int) -> ActivatedProjection:
    check_forward(module)
    probe = Probe(type(module).forward, _trials(module, child, width))
    candidates = (ActivatedProjection(child, Activation(form)) for form in APPROXIMATIONS)
    return probe.choose(candidates, "silu and gelu")


def _trials(module: nn.Module, child: str, width: int) -> Iterator[Trial]:
    random = Random()

    def make(label: str, x: Tensor, training: bool = False) -> Trial:
        noted: list[tuple[str, Tensor]] = []
        opaque = Opaque(width, random, x.dtype, lambda x: noted.append((child, x)))
        copy = stand_in(module, random, x.dtype, training=training, children={child: opaque})
        return Trial(label, (copy, x), noted=noted)

    yield from value_trials(width, random, make)
    for dtype in FLOATS:
        yield make(f"in {dtype}", random((1, 2, width), dtype))
