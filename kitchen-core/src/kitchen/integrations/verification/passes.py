"""Shares out the parameters among backward passes, so that the sums of their gradients stay small.

`invariant_gradients` holds a weight's inputs and upstream gradients, or sums of many bytes for each
element. With long prompts, those of a whole model would be many times its size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from torch import nn

from kitchen.gradients.sums import BYTES_OF_SUM

# A pass may hold this multiple of the model's size, and always this much.
_MULTIPLE = 2
_LEAST_BYTES = 1 << 30


def groups(model: nn.Module, tokens: int) -> list[list[str]]:
    """Return the names of the trained parameters for each pass. All ranks get the same."""
    size = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    room = max(_LEAST_BYTES, _MULTIPLE * size)
    found: list[list[str]] = [[]]
    held = 0
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            factors = tokens * sum(weight.shape) * weight.element_size()
            needed = min(factors, BYTES_OF_SUM * weight.numel())
            if found[-1] and held + needed > room:
                found.append([])
                held = 0
            found[-1].append(name)
            held += needed
    return found


@contextlib.contextmanager
def training_only(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    others = [p for name, p in model.named_parameters() if p.requires_grad and name not in names]
    for weight in others:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in others:
            weight.requires_grad_(True)
