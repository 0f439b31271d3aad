"""Which calls are so alike that a measurement of one holds for the other."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import NamedTuple

from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import TensorMeta

#: A result holds for calls whose sizes are each within this factor.
REACH = 2.0
#: Of calls within this factor, one is measured, and a new result replaces an old one.
SAME = 1.4

_ROUNDING = 1e-9


class Place(NamedTuple):
    """A call as what must be equal, and the logarithms of the sizes that may differ."""

    form: tuple[Hashable, ...]
    sizes: tuple[float, ...]

    def distance(self, other: Place, factor: float) -> float:
        """Return how far two calls are apart, or infinity if a size differs beyond `factor`."""
        if self.form != other.form:
            return math.inf
        steps = [*map(abs, map(operator.sub, self.sizes, other.sizes))]
        return sum(steps) if max(steps, default=0) <= math.log(factor) + _ROUNDING else math.inf

    def is_same(self, other: Place) -> bool:
        return self.distance(other, SAME) < math.inf


def place_of(call: Call) -> Place:
    form: list[Hashable] = [call.op.name]
    sizes: list[float] = []
    for value in call.tensors + call.scalars:
        numbers: tuple[int, ...] = ()
        if isinstance(value, TensorMeta):
            # Batch and sequence are interchangeable for a norm or a product. With heads they are
            # not: attention over one long sequence is more work than over several short ones.
            shape = tuple(value.shape)
            kept = 2 if len(shape) > 3 else 1
            numbers = (math.prod(shape[:-kept]), *shape[-kept:])
            value = (value.dtype, value.strides[-1:] == (1,) or shape[-1:] == (1,))
        elif type(value) is int:
            numbers, value = (value,), "size"
        elif isinstance(value, tuple):
            numbers, value = tuple(value), "sizes"
        elif type(value) is float and value not in (0, 1):  # Those two spare a kernel some work.
            value = "number"
        form.append(value)
        for number in numbers:
            # One row is another algorithm than two, so it is near nothing else.
            form.append(number if number < 2 else "several")
            if number >= 2:
                sizes.append(math.log(number))
    return Place(tuple(form), tuple(sizes))
