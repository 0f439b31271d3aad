"""Finds where two runs first part, and how far apart they are after each layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from kitchen.integrations.verification.recorder import UNSEEN, Point, Recording
from kitchen.integrations.verification.report import Drift, Layer
from kitchen.integrations.verification.tokens import Tokens

#: The name of each module's class, by the module's name.
Types = Mapping[str, str]


def first(found: Recording, expected: Recording, tokens: Tokens, types: Types) -> Drift | None:
    for point, wanted in expected.checksums.items():
        # A rank has only its own part of some tensors.
        if found.widths.get(point) != expected.widths[point] or found.checksums[point] == wanted:
            continue
        for slot, pair in enumerate(zip(found.checksums[point], wanted, strict=True)):
            if pair[0] != pair[1] and UNSEEN not in pair:
                return at(point, types, *tokens.place(slot))
    return None


def at(
    point: Point, types: Types, sequence: int | None = None, position: int | None = None
) -> Drift:
    """Blame a module for its output, and the module that called it for its input."""
    if point.side == "output":
        return Drift(point.module, types[point.module], "output", None, sequence, position)
    caller = point.module.rpartition(".")[0]
    while caller and types[caller] in ("ModuleList", "ModuleDict"):
        caller = caller.rpartition(".")[0]
    return Drift(caller, types[caller], "inside", point.module, sequence, position)


def of_gradients(parameters: Collection[str], expected: Recording, types: Types) -> Drift | None:
    """Name the owner of one of these parameters that the backward pass reaches first."""
    owners = [name.rpartition(".")[0] for name in parameters]
    order = {point.module: index for index, point in enumerate(expected.checksums)}
    known = [owner for owner in owners if owner in types]
    if not known:
        return None
    last = max(known, key=lambda owner: order.get(owner, -1))
    return Drift(last, types[last], "gradient")


def by_layer(found: Recording, expected: Recording) -> tuple[Layer, ...]:
    layers = []
    for name, wanted in expected.layers.items():
        if name in found.layers and found.layers[name].shape == wanted.shape:
            wanted = wanted.double()
            # Token by token, since a few of them have outputs a thousand times the usual size.
            errors = (found.layers[name] - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
            layers.append(Layer(name, float(errors.square().mean().sqrt())))
    return tuple(layers)
