"""Finds out how a model lays out the cos and sin tables that its attention modules receive.

Most models store each angle twice, and Kitchen's op reads it once. That the two copies are equal
is a fact about the module that makes the tables, so it is confirmed there.
"""

from __future__ import annotations

import inspect
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.recogniser import Site, UnconfirmedError
from kitchen.integrations.patching.stand_in import Random, own_tensors, stand_in
from kitchen.integrations.patching.verdicts import remembered

FREQUENCIES = "inv_freq"


class Layout(NamedTuple):
    """Where a table of some width has the second copy of each angle."""

    width: int
    copies: Literal["halves", "neighbours", "none"]


def layouts(site: Site) -> tuple[Layout, ...]:
    """Return the layouts of the tables that are made nearest to an attention module."""
    for owner in (site.module, *site.ancestors):
        makers = [child for child in owner.children() if makes_tables(child)]
        if makers:
            return tuple(sorted({layout for maker in makers for layout in _layouts(maker)}))
    raise UnconfirmedError("the module that makes its cos and sin tables was not found")


def makes_tables(module: nn.Module) -> bool:
    return any(name.endswith(FREQUENCIES) for name in own_tensors(module))


@remembered
def _layouts(maker: nn.Module) -> set[Layout]:
    # A maker with one set of frequencies for each type of layer is told which to use.
    options: list[dict[str, str]] = [{}]
    if "layer_type" in inspect.signature(type(maker).forward).parameters:
        prefixes = [name.removesuffix(f"_{FREQUENCIES}") for name in own_tensors(maker)]
        options += [{"layer_type": prefix} for prefix in prefixes]
    found = set()
    random = Random()
    # Multimodal models give each token a position on each of three axes.
    for positions in (torch.arange(1, 11).view(2, 5), torch.arange(1, 31).view(3, 2, 5)):
        for option in options:
            copy = stand_in(maker, random)
            try:
                tables = copy(random((2, 5, 8)), positions, **option)
            except Exception:  # It does not take this form of call.
                continue
            found.add(_layout(tables))
    if not found or None in found:
        raise UnconfirmedError(f"the layout of {type(maker).__name__}'s tables is not known")
    return {layout for layout in found if layout}


def _layout(tables: Any) -> Layout | None:
    if not isinstance(tables, tuple) or [type(table) for table in tables] != [Tensor, Tensor]:
        return None
    if tables[0].shape != tables[1].shape:
        return None
    both = torch.stack(tables)
    width = both.shape[-1]
    if width % 2 == 0 and _same(both[..., : width // 2], both[..., width // 2 :]):
        return Layout(width, "halves")
    if width % 2 == 0 and _same(both[..., ::2], both[..., 1::2]):
        return Layout(width, "neighbours")
    return Layout(width, "none")


def _same(first: Tensor, second: Tensor) -> bool:
    # A vectorised cosine may differ in its last bit between the body of a row and its tail.
    return torch.allclose(first, second, rtol=0, atol=1e-6)
