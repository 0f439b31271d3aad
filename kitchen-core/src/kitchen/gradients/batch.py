"""Which rows of an activation belong to which sample, as a language model's call shows it."""

from __future__ import annotations

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def stacks(model: nn.Module) -> list[nn.Module]:
    """Return the innermost modules that take `input_ids`, and as much as any does about them."""
    takers = [module for module in model.modules() if "input_ids" in parameter_names(module)]
    for name in ("attention_mask", "position_ids"):  # An embedding may take the ids alone.
        takers = [module for module in takers if name in parameter_names(module)] or takers
    found = set(takers)
    return [module for module in takers if found.intersection(module.modules()) == {module}]


def parameter_names(module: nn.Module) -> list[str]:
    forward = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(forward):
        return []
    code = forward.__code__
    return list(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])


def cache_in(values: Iterable[object]) -> Any:
    return next((value for value in values if hasattr(value, "get_seq_length")), None)


class Batch:
    """One call of a model. The calls that continue one cache share their `calls`, as chunks."""

    def __init__(self, arguments: Mapping[str, Any], earlier: Batch | None) -> None:
        ids, vectors = arguments.get("input_ids"), arguments.get("inputs_embeds")
        self.shape: tuple[int, ...] = ()
        if isinstance(ids, Tensor):
            self.shape = tuple(ids.shape)
        elif isinstance(vectors, Tensor):
            self.shape = tuple(vectors.shape[:-1])
        self.calls: _Count = earlier.calls if earlier else _Count()
        self.order, self.calls.count = self.calls.count, self.calls.count + 1
        self.uses: Counter[Hashable] = Counter()
        #: Does autograd know that the results come from this call?
        self.is_recorded = False
        self._pieces: defaultdict[str, dict[int, int]] = defaultdict(dict)

        positions = arguments.get("position_ids")
        self._packed: Tensor | None = None
        may_be_packed = earlier is None and arguments.get("attention_mask") is None
        if may_be_packed and isinstance(positions, Tensor) and positions.ndim <= len(self.shape):
            restarts = positions.expand(self.shape).diff() != 1
            if restarts.any():
                first = restarts.new_ones(*self.shape[:-1], 1)
                self._packed = torch.cat([first, restarts], -1).flatten().cumsum(0)

    def may_have_made(self, leading: Sequence[int]) -> bool:
        """Could an input with these leading axes, which autograd cannot trace, come from here?"""
        has_the_rows = len(leading) > 1 and tuple(leading[:-1]) == self.shape[:-1]
        return not self.is_recorded or has_the_rows or self._is_whole(leading)

    def samples(self, name: str, ordinal: int, leading: Sequence[int], rows: Tensor) -> Tensor:
        """Number the samples of some rows, of an input of `name` with these leading axes."""
        count, sequences = math.prod(leading), math.prod(self.shape[:-1])
        if self._packed is not None:
            if self._is_whole(leading):
                return self._packed.to(rows.device)[rows]
        elif self._is_whole(leading) or leading[:1] == (sequences,) or sequences == 1:
            self._check_not_in_pieces(name, ordinal, count)
            return rows // max(1, count // max(1, sequences))
        raise ValueError(
            f"the input of `{name}` has the leading axes {list(leading)}, but they must be"
            f" {list(self.shape)} as in the model's call, to tell the samples apart. Keep every"
            " position, and give no gradient to those that do not count"
        )

    def _is_whole(self, leading: Sequence[int]) -> bool:
        """Are these the axes of the call, as they were or flattened?"""
        given, own, flat = (
            [size for size in shape if size != 1]
            for shape in (leading, self.shape, [math.prod(self.shape)])
        )
        return given in (own, flat)

    def _check_not_in_pieces(self, name: str, ordinal: int, count: int) -> None:
        """Padding would move the edges of the pieces, and with them those of the addends."""
        self._pieces[name][ordinal] = count
        counts = [each for each in self._pieces[name].values() if each]
        fit_side_by_side = len(counts) > 1 and sum(counts) <= math.prod(self.shape)
        if fit_side_by_side and max(counts) > math.prod(self.shape[:-1]):
            raise ValueError(
                f"`{name}` gets the positions of one call in several pieces, but must get them at"
                " once. To save the memory of the logits, use kitchen.linear_logp"
            )


class _Count:
    count = 0
