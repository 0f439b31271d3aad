"""The ways in which the cells lay the same sequences out in calls of the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from kitchen.integrations.verification.tokens import PADDING, Tokens

# Odd, so that tokens move within the vectors and tiles of every kernel.
_EXTRA_PADDING = 7
_FEWEST_STEPS = 4


@dataclass(frozen=True)
class Batch:
    """Rows of slots that have one loss.

    Attributes:
        sequences: The indices of the sequences in it.
        cuts: If given, the widths of the calls, which then share a cache.
        positions: Whether the calls get `position_ids`.
    """

    sequences: list[int]
    slots: Tensor
    cuts: tuple[int, ...] = ()
    positions: bool = False


#: Takes the tokens and the most sequences that a batch may hold.
Layout = Callable[[Tokens, int], list[Batch]]


def groups(indices: Iterable[int], size: int) -> list[list[int]]:
    order = list(indices)
    return [order[start : start + size] for start in range(0, len(order), size)]


def _all(tokens: Tokens) -> range:
    return range(len(tokens.sequences))


def _padded(tokens: Tokens, group: list[int], extra: int = 0, left: bool = False) -> Tensor:
    rows = [tokens.slots(index) for index in group]
    width = max(map(len, rows)) + extra
    filled = [(row, [PADDING] * (width - len(row))) for row in rows]
    return torch.tensor([fill + row if left else row + fill for row, fill in filled])


def canonical(tokens: Tokens, size: int) -> list[Batch]:
    return [Batch([index], _padded(tokens, [index])) for index in _all(tokens)]


def single(tokens: Tokens, size: int) -> list[Batch]:
    return canonical(tokens, size)[::-1]


def batch(tokens: Tokens, size: int) -> list[Batch]:
    return [Batch(group, _padded(tokens, group)) for group in groups(_all(tokens), size)]


def permuted(tokens: Tokens, size: int) -> list[Batch]:
    order = [*_all(tokens)[1::2], *_all(tokens)[::2]]
    return [Batch(group, _padded(tokens, group)) for group in groups(order, size)]


def right_padded(tokens: Tokens, size: int) -> list[Batch]:
    return [
        Batch(group, _padded(tokens, group, _EXTRA_PADDING)) for group in groups(_all(tokens), size)
    ]


def left_padded(tokens: Tokens, size: int) -> list[Batch]:
    return [
        Batch(group, _padded(tokens, group, _EXTRA_PADDING, left=True), positions=True)
        for group in groups(_all(tokens), size)
    ]


def packed(tokens: Tokens, size: int) -> list[Batch]:
    return [
        Batch(group, torch.tensor([[s for i in group for s in tokens.slots(i)]]), positions=True)
        for group in groups(_all(tokens), size)
    ]


def chunked(tokens: Tokens, size: int) -> list[Batch]:
    """Each sequence alone: a third of it, one token, and the rest."""
    batches = []
    for whole in canonical(tokens, size):
        width = whole.slots.shape[1]
        edges = sorted({0, width // 3, width // 3 + 1, width})
        cuts = tuple(end - start for start, end in itertools.pairwise(edges))
        batches.append(Batch(whole.sequences, whole.slots, cuts))
    return batches


def decode(tokens: Tokens, size: int) -> list[Batch]:
    """As in generation: prompts that are padded on the left, and then one token at a time."""
    batches = []
    for group in groups(_all(tokens), size):
        members = [tokens.sequences[index] for index in group]
        steps = max(_FEWEST_STEPS, *(len(each.ids) - each.prompt - 1 for each in members))
        steps = min(steps, *(len(each.ids) - 2 for each in members))
        slots = _padded(tokens, group, left=True)
        batches.append(Batch(group, slots, (slots.shape[1] - steps, *[1] * steps), positions=True))
    return batches


BY_CELL: dict[str, Layout] = {
    "batch": batch,
    "single": single,
    "chunked": chunked,
    "left-padded": left_padded,
    "right-padded": right_padded,
    "permuted": permuted,
    "packed": packed,
    "decode": decode,
}
