"""SiLU and GELU, however they are spelled: modules with no children and no tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kitchen.integrations.patching.probe import FLOATS, Probe, Trial, check_forward, value_trials
from kitchen.integrations.patching.recogniser import (
    Function,
    Replacement,
    Site,
    UnconfirmedError,
)
from kitchen.integrations.patching.stand_in import Random, own_tensors, stand_in
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.activation import gelu_op, silu_op

#: None is SiLU. The others are GELU's `approximate`.
APPROXIMATIONS = (None, "none", "tanh")

_WIDTH = 256


@dataclass(frozen=True)
class Activation(Replacement):
    approximate: str | None

    @property
    def description(self) -> str:
        return {None: "silu", "none": "gelu", "tanh": "gelu, tanh"}[self.approximate]

    @property
    def ops(self) -> tuple[str, ...]:
        return ("gelu" if self.approximate else "silu",)

    def build(self, stock: Function) -> Function:
        activate = (gelu_op if self.approximate else silu_op).call
        options = (self.approximate,) if self.approximate else ()

        def forward(module: nn.Module, x: Tensor) -> Any:
            return activate(x, *options)

        return forward


def resembles(module: nn.Module) -> bool:
    return not module._modules and not own_tensors(module)


def recognise(site: Site) -> Activation | None:
    if not resembles(site.module):
        return None
    try:
        return _confirm(site.module)
    except UnconfirmedError:
        return None  # So many modules have this structure that it makes none a look-alike.


@remembered
def _confirm(module: nn.Module) -> Activation:
    check_forward(module)
    probe = Probe(type(module).forward, _trials(module))
    return probe.choose(map(Activation, APPROXIMATIONS), "silu and gelu")


def _trials(module: nn.Module) -> Iterator[Trial]:
    random = Random()

    def make(label: str, x: Tensor, training: bool = False) -> Trial:
        return Trial(label, (stand_in(module, random, training=training), x))

    yield from value_trials(_WIDTH, random, make)
    yield make("on another width", random((1, 2, _WIDTH + 1)))
    for dtype in FLOATS:
        yield make(f"in {dtype}", random((1, 2, _WIDTH), dtype))
