"""Cases: a sample made concrete, with its data, its layouts and the gradients to ask for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from kitchen.dispatch.call import Call
from kitchen.dispatch.explain import describe_call
from kitchen.dispatch.meta import TensorMeta
from kitchen.testing import generator
from kitchen.testing.accuracy import Accuracy
from kitchen.testing.layouts import Layout
from kitchen.testing.oracle import Oracle
from kitchen.testing.sample import Sample

Kind = Literal["base", "layout", "shape", "backward", "nonfinite", "unused", "idle"]


def reach_op(sample: Sample, tensors: Mapping[str, Tensor]) -> tuple[Call, dict[str, str]]:
    """Return the checked call of the op, and the sample's name for each tensor of the op."""
    metas = {name: TensorMeta.of(tensor) for name, tensor in tensors.items()}
    call = describe_call(sample.function, **{**sample.arguments, **metas})
    names = {
        parameter: name
        for parameter, passed in zip(call.op.signature.names, call.tensors, strict=False)
        for name, meta in metas.items()
        if meta is passed
    }
    return call, names


class Problem:
    """The data of a call. Cases that differ only in layout share one, and with it the oracle.

    `values` has the inputs by the sample's names. `upstream` has the gradient of each result, or
    None for one that is left unused.
    """

    def __init__(
        self,
        sample: Sample,
        accuracy: Accuracy,
        values: dict[str, Tensor],
        upstream: list[Tensor | None] | None = None,
    ) -> None:
        self.sample = sample
        self.accuracy = accuracy
        self.values = values
        self.call, self.names = reach_op(sample, values)
        self._upstream = upstream

    def with_values(self, values: Mapping[str, Tensor]) -> Problem:
        return Problem(self.sample, self.accuracy, {**self.values, **values})

    def with_upstream(self, upstream: list[Tensor | None]) -> Problem:
        return Problem(self.sample, self.accuracy, self.values, upstream)

    @property
    def targets(self) -> list[str]:
        return [self.names[name] for name in self.call.op.writes if name in self.names]

    @property
    def results(self) -> list[TensorMeta]:
        """Describe what the public function returns."""
        call = self.call
        return [meta for meta in call.outputs or [call[n] for n in call.op.writes] if meta]

    @property
    def differentiable(self) -> tuple[str, ...]:
        if self.call.op.backward is None:
            return ()
        return tuple(name for name, value in self.values.items() if value.is_floating_point())

    @functools.cached_property
    def upstream(self) -> list[Tensor | None]:
        def make(index: int, meta: TensorMeta) -> Tensor | None:
            if not self.differentiable or not meta.dtype.is_floating_point:
                return None
            flat = generator.bell(f"{self.sample.name}/upstream/{index}", math.prod(meta.shape))
            return flat.float().to(meta.dtype).reshape(meta.shape)

        return self._upstream or [make(*numbered) for numbered in enumerate(self.results)]

    @property
    def tensors(self) -> list[Tensor | None]:
        """The inputs in the op's order."""
        return [self.values.get(self.names.get(p.name, "")) for p in self.call.op.signature.tensors]

    @functools.cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.call, self.accuracy, self.tensors, self.upstream)


@dataclass(frozen=True, eq=False)
class Case:
    """One run of a problem.

    Attributes:
        name: The last part of an id: the sample, its dtype and the variant, joined by dots.
        kind: How it was derived from its sample.
        layouts: Given to the inputs in turn, and then to the upstream gradients. Without any,
            the inputs lie as the sample says.
        wanted: The inputs whose gradients to ask for. None means all that have one.
        reused: The same tensors first serve a call with other data, as in a training loop.
        clean: The problem before NaN was put where it must not matter. Its oracle is the judge.
        function: Runs in place of the sample's.
    """

    name: str
    kind: Kind
    problem: Problem
    layouts: tuple[Layout, ...] = ()
    wanted: tuple[str, ...] | None = None
    reused: bool = False
    clean: Problem | None = None
    function: Callable[..., Any] | None = None

    @property
    def oracle(self) -> Oracle:
        return (self.clean or self.problem).oracle

    @property
    def gradients(self) -> tuple[str, ...]:
        return self.problem.differentiable if self.wanted is None else self.wanted
