"""The module that turns positions into the cos and sin tables of RoPE."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.mode import is_deterministic, refuse_if_deterministic
from kitchen.integrations.patching.probe import FLOATS, Probe, Trial, check_no_size_branches
from kitchen.integrations.patching.recogniser import Function, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.recognisers.frequencies import portable_frequencies, snapped
from kitchen.integrations.patching.recognisers.layouts import FREQUENCIES, makes_tables
from kitchen.integrations.patching.stand_in import Random, own_tensors, settings, stand_in
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.positions import rotary_tables_op

_SCALING = "attention_scaling"
_FORMS = (["position_ids"], ["position_ids", "layer_type"])


@dataclass(frozen=True)
class Tables(Replacement):
    """Replaces the whole `forward`.

    Attributes:
        copies: Where each angle is stored again, as in `Layout`. Or "complex", for one table.
        scaled: Whether the module has a factor for both tables.
        follows_input: Whether the tables have the input's dtype, and not fp32.
        portable: The frequencies for deterministic mode, by the name of their buffer.
    """

    copies: str
    scaled: bool
    follows_input: bool
    portable: tuple[tuple[str, tuple[float, ...]], ...] = ()

    @property
    def description(self) -> str:
        return "rotary_tables"

    @property
    def ops(self) -> tuple[str, ...]:
        return ("rotary_tables",)

    @property
    def operators(self) -> frozenset[str]:
        return frozenset({"cos", "sin", "polar", "bmm"})

    def build(self, stock: Function) -> Function:
        copies, scaled, follows_input = self.copies, self.scaled, self.follows_input
        portable = {
            name: torch.tensor(values, dtype=torch.float32, device="cpu")
            for name, values in self.portable
        }

        def spread(table: Tensor, dtype: torch.dtype) -> Tensor:
            table = table.to(dtype) if follows_input else table
            if copies == "halves":
                return torch.cat((table, table), -1)
            return table.repeat_interleave(2, -1) if copies == "neighbours" else table

        def forward(
            module: nn.Module, x: Tensor, position_ids: Tensor, layer_type: str | None = None
        ) -> Any:
            if position_ids.ndim != 2 or position_ids.dtype not in (torch.int64, torch.int32):
                refuse_if_deterministic(module, "`position_ids` must be integers with two axes")
                return stock(module, x, position_ids, *([layer_type] if layer_type else []))
            prefix = f"{layer_type}_" if layer_type else ""
            name = prefix + FREQUENCIES
            frequencies = getattr(module, name).to(position_ids.device, torch.float32)
            if name in portable and is_deterministic():
                frequencies = snapped(frequencies, portable[name])
            scaling = getattr(module, prefix + _SCALING) if scaled else 1.0
            width = 2 * frequencies.shape[0]
            cos, sin = rotary_tables_op.call(position_ids, frequencies, width, 1.0, scaling)
            if copies == "complex":
                return torch.view_as_complex(torch.stack((cos, sin), -1))
            return spread(cos, x.dtype), spread(sin, x.dtype)

        return forward


def recognise(site: Site) -> Tables | None:
    return _confirm(site.module) if makes_tables(site.module) else None


@remembered
def _confirm(module: nn.Module) -> Tables:
    forward = type(module).forward
    names = list(inspect.signature(forward).parameters)[1:]
    if names[1:] not in _FORMS:
        raise UnconfirmedError(f"its forward takes ({', '.join(names)}), and not (x, position_ids)")
    kinds = str(getattr(module, "rope_type", ""))
    if "dynamic" in kinds or "longrope" in kinds:
        raise UnconfirmedError("its frequencies depend on the longest sequence of the batch")
    check_no_size_branches(forward, type(module))
    copies = ("halves", "neighbours", "none", "complex")
    forms = itertools.product(copies, (True, False), (True, False))
    scales = any(name.endswith(_SCALING) for name in settings(module))
    candidates = [Tables(*form) for form in forms if scales or not form[1]]
    tables = Probe(forward, _trials(module, len(names) == 3)).choose(candidates, "rotary_tables")
    return replace(tables, portable=tuple(portable_frequencies(module).items()))


def _trials(module: nn.Module, takes_layer_type: bool) -> Iterator[Trial]:
    random = Random()
    names = [name for name in own_tensors(module) if name.endswith(FREQUENCIES)]
    prefixes = [name.removesuffix(FREQUENCIES) for name in names if "original" not in name]
    near, far = torch.arange(10).view(2, 5), torch.tensor([[70, 4099, 1 << 20]])
    for prefix, dtype, positions in itertools.product(prefixes, FLOATS, (near, far)):
        if prefix and not takes_layer_type:
            raise UnconfirmedError(f"it has the further frequencies `{prefix}{FREQUENCIES}`")
        copy = stand_in(module, random, training=positions is far)
        if prefix + _SCALING in vars(copy):  # It is mostly 1, which would hide how it is used.
            vars(copy)[prefix + _SCALING] = 1.25
        x = random((*positions.shape, 8), dtype)
        arguments = (copy, x, positions, *([prefix[:-1]] if prefix else []))
        yield Trial(f"for an input of {dtype}", arguments)
