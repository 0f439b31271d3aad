"""The float64 oracle: what a call should give, and how far from it a result lies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen.dispatch import modes
from kitchen.dispatch.call import Call
from kitchen.testing.accuracy import Accuracy, Arguments, Results, Sizes, Terms, finite, ulp
from kitchen.testing.memory import is_real

REFERENCE = "reference"

#: Takes what was found and what is exact, and marks the elements that may differ.
Excuse = Callable[[Tensor, Tensor], Tensor]


def listed(results: Results) -> list[Tensor | None]:
    return [results] if isinstance(results, Tensor) else list(results)


def _first(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero()[0].tolist())


class Expected(NamedTuple):
    """One exact tensor, the size of the terms behind each element, and the bound."""

    exact: Tensor
    terms: Sizes
    dtype: torch.dtype
    bound: float
    floor: float

    def errors(self, found: Tensor) -> Tensor:
        """Return each element's error beyond one rounding, in fp32 ulps of its terms."""
        exact, found = self.exact, found.double()
        size, terms, slack = exact.abs(), self.terms, exact.new_zeros(())
        if isinstance(terms, Terms):
            slack, terms = finite(terms.slack), terms.sizes
        if not is_real(self.dtype):
            right = (found == exact) | ((found - exact).abs() <= slack)
            return torch.where(right | (found.isnan() & exact.isnan()), 0.0, torch.inf)
        last_rounding = ulp(size + slack, self.dtype) / 2
        if terms is not None:
            size = torch.maximum(size, finite(terms))
        beyond = (found - exact).abs() - last_rounding - slack - self.floor
        errors = (beyond / ulp(size, torch.float32)).nan_to_num(torch.inf, torch.inf, torch.inf)
        same = (found == exact.to(self.dtype)) | (found.isnan() & exact.isnan())
        return errors.clamp(min=0).masked_fill(same, 0)

    def judge(
        self, found: Tensor | None, *, excused: Excuse | None = None
    ) -> tuple[float, str | None]:
        """Return the largest error, and what is wrong if it is too large."""
        if found is None:
            return (torch.inf, "is missing") if self.exact.any() else (0.0, None)
        if found.shape != self.exact.shape or found.dtype != self.dtype:
            needed = f"{self.dtype} {list(self.exact.shape)}"
            return torch.inf, f"is {found.dtype} {list(found.shape)}, but must be {needed}"
        if not found.numel():
            return 0.0, None
        found = found.detach().cpu()
        errors = self.errors(found)
        if excused is not None:
            errors = errors.masked_fill(excused(found.double(), self.exact), 0)
        worst = errors.max().item()
        if worst <= self.bound:
            return worst, None
        index = _first(errors == worst)
        size = f", {worst:.3g} ulps off where {self.bound:g} are allowed" * (worst < torch.inf)
        return worst, (
            f"is {found[index].item():.9g} at {list(index)}, but must be"
            f" {self.exact[index].item():.9g}{size}"
            f" ({int((errors > self.bound).sum())} of {errors.numel()} elements are wrong)"
        )


def _summed(terms: Sizes, shape: Sequence[int]) -> Sizes:
    """Add up the terms of all the elements that share an element of a broadcast argument."""
    if isinstance(terms, Terms):
        return terms.map(lambda tensor: tensor.sum_to_size(shape))
    return None if terms is None else terms.sum_to_size(shape)


class Oracle:
    """The exact results and gradients of one call. It runs on the CPU, whatever the device."""

    def __init__(
        self,
        call: Call,
        accuracy: Accuracy,
        tensors: Sequence[Tensor | None],
        upstream: Sequence[Tensor | None],
    ) -> None:
        self._call = call
        self._accuracy = accuracy
        self._tensors = tensors
        self._upstream = upstream

    def arguments(self, *, leaves: bool = False) -> Arguments:
        def widened(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            if not is_real(tensor.dtype):
                return tensor.clone()
            return tensor.to(torch.float64, copy=True).contiguous().requires_grad_(leaves)

        scalars = [
            torch.float64 if isinstance(value, torch.dtype) and is_real(value) else value
            for value in self._call.scalars
        ]
        upstream: list[Tensor | None] = [None] * len(self._call.outputs)
        present = [(index, meta) for index, meta in enumerate(self._call.outputs) if meta]
        for (index, meta), grad in zip(present, self._upstream, strict=False):
            upstream[index] = (torch.zeros(meta.shape) if grad is None else grad).double()
        return Arguments(self._call, [*map(widened, self._tensors), *scalars], upstream)

    def _exact(self, given: Arguments) -> list[Tensor | None]:
        op = self._call.op
        if self._accuracy.exact is not None:
            return listed(self._accuracy.exact(given))
        results = op.reference(*given)
        return [getattr(given, name) for name in op.writes] if op.writes else listed(results)

    @functools.cached_property
    def results(self) -> list[Expected]:
        """One for each result that is present, or for each target of an in-place op."""
        call, accuracy = self._call, self._accuracy
        metas = call.outputs or [call[name] for name in call.op.writes]
        exact = self._exact(self.arguments())
        found = accuracy.terms(self.arguments()) if accuracy.terms else [None] * len(exact)
        terms = [found] if isinstance(found, Tensor) else found
        return [
            Expected(values.double(), sizes, meta.dtype, accuracy.forward, accuracy.floor)
            for meta, values, sizes in zip(metas, exact, terms, strict=True)
            if meta is not None and values is not None
        ]

    @functools.cached_property
    def gradients(self) -> dict[str, Expected]:
        """One for each float tensor, by the op's name for it."""
        return self._gradients(self._exact)

    @functools.cached_property
    def selected_gradients(self) -> dict[str, Expected]:
        """The same by the op's own backward pass, in which a NaN meets no hidden term."""
        with modes.use(REFERENCE):
            return self._gradients(lambda given: listed(self._call.op.call(*given)))

    def _gradients(
        self, forward: Callable[[Arguments], list[Tensor | None]]
    ) -> dict[str, Expected]:
        call, accuracy = self._call, self._accuracy
        with torch.enable_grad():
            given = self.arguments(leaves=True)
            exact = forward(given)
            present = iter(self._upstream)
            upstream = [None if result is None else next(present) for result in exact]
            leaves = {
                name: value
                for name, value in zip(call.op.signature.names, given, strict=True)
                if isinstance(value, Tensor) and value.requires_grad
            }
            used = [
                (result, grad.double())
                for result, grad in zip(exact, upstream, strict=True)
                if result is not None and grad is not None
            ]
            gradients = torch.autograd.grad(
                [result for result, _ in used],
                list(leaves.values()),
                [grad for _, grad in used],
                materialize_grads=True,
            )
        terms: Any = {}
        if accuracy.gradient_terms is not None:
            sizes = [None if grad is None else grad.abs() for grad in given.upstream]
            terms = accuracy.gradient_terms(self.arguments(), *sizes)
        return {
            name: Expected(
                gradient.detach(),
                _summed(terms.get(name), gradient.shape),
                call[name].dtype,
                accuracy.backward,
                accuracy.floor,
            )
            for name, gradient in zip(leaves, gradients, strict=True)
        }
