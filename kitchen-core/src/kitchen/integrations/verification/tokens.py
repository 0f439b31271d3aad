"""Numbers the tokens of all sequences, so that results compare however they were laid out."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

#: The slot of padding. As an index, it finds the last entry of each table.
PADDING = -1
IGNORED = -100


class Sequence(NamedTuple):
    """The first `prompt` of its ids are the prompt, and the others the answer."""

    ids: tuple[int, ...]
    prompt: int
    temperature: float = 1.0


class Tokens:
    """Each token that has a next one gets a slot, whose result is that one's log-probability.

    `inputs`, `targets`, `positions` and `weights` have an entry for each slot, and one for padding.
    """

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        self.sequences = list(sequences)
        self._starts = [0, *itertools.accumulate(len(each.ids) - 1 for each in self.sequences)]
        self.count = self._starts[-1]
        inputs = [token for each in self.sequences for token in each.ids[:-1]]
        targets = [token for each in self.sequences for token in each.ids[1:]]
        places = [(each, index) for each in self.sequences for index in range(len(each.ids) - 1)]
        self.inputs = torch.tensor([*inputs, inputs[0]])
        self.targets = torch.tensor([*targets, IGNORED])
        self.positions = torch.tensor([*(index for _, index in places), 0])
        self.answers = torch.tensor([index + 1 >= each.prompt for each, index in places])
        # Like advantages they have both signs, and they are small enough for gradients in fp16.
        weights = [(slot * 7 % 16 - 7.5) / 512 for slot in range(self.count)]
        self.weights = torch.tensor([*weights, 0.0], dtype=torch.float32)

    def slots(self, sequence: int) -> list[int]:
        return list(range(self._starts[sequence], self._starts[sequence + 1]))

    def place(self, slot: int) -> tuple[int, int]:
        """Return the index of a slot's sequence, and its position there."""
        sequence = bisect.bisect_right(self._starts, slot) - 1
        return sequence, slot - self._starts[sequence]
