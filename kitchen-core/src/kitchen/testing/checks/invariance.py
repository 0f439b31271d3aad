"""The check of `invariant`: a token's bits depend on nothing but the token."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kitchen.dispatch.kernel import Guarantee
from kitchen.testing import thread_count
from kitchen.testing.case import Case, Problem
from kitchen.testing.checks.promises import claims, label, narrowed, promised
from kitchen.testing.checks.trial import Finding, Material, Trial
from kitchen.testing.memory import Memory, bits, is_real
from kitchen.testing.sample import Equivalent, Tokens
from kitchen.testing.subject import Subject, execute

_LEVEL = Guarantee.INVARIANT
_PADDING = -1
_THREADS = (2, 7)
# So many elements make any sensible kernel split its work among threads.
_CROWD = 300_000


def _difference(found: Mapping[str, Tensor], needed: Mapping[str, Tensor], of: str) -> str | None:
    for name in [name for name in needed if name in found]:
        differs = bits(found[name]) != bits(needed[name])
        if differs.any():
            index = tuple(differs.nonzero()[0].tolist())
            return (
                f"{label(name)} is {found[name][index].item():.9g} at {list(index)}, but is"
                f" {needed[name][index].item():.9g} {of}"
                f" ({int(differs.sum())} of {differs.numel()} elements differ)"
            )
    return None


class _Baseline:
    """The run of a sample that its variants must agree with."""

    def __init__(self, case: Case, subject: Subject) -> None:
        self._case = case
        self._subject = subject

    @functools.cached_property
    def case(self) -> Case:
        return narrowed(self._case, self._subject, _LEVEL)

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return promised(self.case, self._subject.run(self.case), self._subject, _LEVEL)[1]

    def _run(self, case: Case) -> tuple[Finding, dict[str, Tensor]]:
        """Return a finding without a fault, which says who served, and the promised tensors."""
        wanted = tuple(name for name in self.case.gradients if name in case.gradients)
        case = dataclasses.replace(case, wanted=wanted)
        run = execute(case, Memory(self._subject.device))
        records, tensors = promised(case, run, self._subject, _LEVEL)
        declined = [record for record in run.records if not self._subject.served(record)]
        return Finding(records or declined), tensors

    def alike(self, case: Case, of: str) -> Finding | None:
        finding, found = self._run(case)
        if found and not self.tensors:
            return None
        return finding._replace(fault=_difference(found, self.tensors, of))

    def equivalent(self, other: Equivalent) -> Finding | None:
        case = Case("", "base", self._case.problem, wanted=other.gradients, function=other.function)
        finding = self.alike(case, "in the sample's own call")
        records = [*self._subject.run(self.case).forward, *(finding.records if finding else ())]
        orders = {self._subject.kernels[r.op].order for r in records if self._subject.served(r)}
        return None if len(orders) > 1 else finding  # Two orders need not agree.

    def rearranged(self, axis: Tokens, rows: Sequence[int]) -> Finding | None:
        problem = _take(self.case.problem, axis, rows)
        finding, found = self._run(Case("", "shape", problem))
        if found and not self.tensors:
            return None
        places = [place for place, row in enumerate(rows) if row != _PADDING]
        real = [rows[place] for place in places]
        per_token = _per_token(problem)
        kept, needed = {}, {}
        for name in [name for name in found if name in self.tensors]:
            if name.isdigit() or name in per_token:
                dims = _resized(self.tensors[name].shape, found[name].shape)
                kept[name] = _select(found[name], dims, places)
                needed[name] = _select(self.tensors[name], dims, real)
        return finding._replace(fault=_difference(kept, needed, "in the sample's own batch"))

    def threaded(self, crowd: tuple[Tokens, Sequence[int]] | None) -> Finding:
        problem = self.case.problem if crowd is None else _take(self.case.problem, *crowd)
        case = Case("", "shape", problem)
        with thread_count.set_to(1):
            finding, needed = self._run(case)
        for count in _THREADS:
            with thread_count.set_to(count):
                if fault := _difference(self._run(case)[1], needed, "with one thread"):
                    return finding._replace(fault=f"with {count} threads, {fault}")
        return finding


def _per_token(problem: Problem) -> list[str]:
    """Name the inputs that no tokens share. The gradients of the others depend on the batch."""
    counts = {
        name: sum(isinstance(axis, Tokens) for axis in made.shape)
        for name, made in problem.sample.inputs.items()
    }
    return [name for name, count in counts.items() if count == max(counts.values())]


def _resized(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [dim for dim, sizes in enumerate(zip(before, after, strict=True)) if len({*sizes}) > 1]


def _select(tensor: Tensor, dims: Sequence[int], rows: Sequence[int]) -> Tensor:
    """Take rows along some axes. Padding is NaN, or else a copy of the first row."""
    index = torch.tensor(rows, dtype=torch.int64)
    for dim in dims:
        tensor = tensor.index_select(dim, index.clamp(min=0))
        if _PADDING in rows and is_real(tensor.dtype):
            tensor.index_fill_(dim, (index == _PADDING).nonzero().flatten(), torch.nan)
    return tensor


def _take(problem: Problem, axis: Tokens, rows: Sequence[int]) -> Problem:
    """Return the problem with other rows on one axis.

    Their number must differ from the axis's size: that shows which axes of the results follow it.
    """
    values = {}
    for name, made in problem.sample.inputs.items():
        dims = [dim for dim, a in enumerate(made.shape) if getattr(a, "name", None) == axis.name]
        values[name] = _select(problem.values[name], dims, rows)
    taken = problem.with_values(values)
    return taken.with_upstream(
        [
            None if grad is None else _select(grad, _resized(grad.shape, meta.shape), rows)
            for grad, meta in zip(problem.upstream, taken.results, strict=True)
        ]
    )


def _arrangements(size: int) -> dict[str, list[int]]:
    rows = list(range(size))
    arrangements = {
        "alone": rows[-1:],
        "chunk": rows[1 : size // 2 + 2],
        "shuffled": [*reversed(rows), *rows[:1]],
        "padded": [*[_PADDING] * 3, *rows, _PADDING],
    }
    return {name: taken for name, taken in arrangements.items() if 0 < len(taken) != size}


def _elements(problem: Problem) -> int:
    """Measure a call by its largest tensor. That may be an input, where rows are reduced."""
    sizes = [value.numel() for value in problem.values.values()]
    return max(1, *sizes, *(meta.numel for meta in problem.results))


def _crowd(problem: Problem, axis: Tokens) -> list[int]:
    return list(range(axis.size)) * max(2, _CROWD // _elements(problem)) + [0]


def invariant(material: Material, subject: Subject) -> Iterator[Trial]:
    """Bits do not depend on strides, batch, row position, padding, chunking or threads."""
    if not claims(material, subject, _LEVEL):
        return
    for base in material.cases("base"):
        baseline, problem, sample = _Baseline(base, subject), base.problem, base.problem.sample
        for case in material.cases("layout", "unused"):
            if (case.clean or case.problem) is problem:
                of = "without the NaN" if case.clean else "for the sample as it is written"
                yield case.name, functools.partial(baseline.alike, case, of)
        for other in sample.equivalents:
            yield f"{base.name}.{other.name}", functools.partial(baseline.equivalent, other)

        axes = [axis for axis in sample.axes if isinstance(axis, Tokens)]
        longest = max(axes, key=lambda axis: axis.size, default=None)
        for axis in axes:
            for name, rows in _arrangements(axis.size).items():
                # Any sample may be wide enough for a kernel to treat a single row differently.
                if sample.varied or (name == "alone" and axis is longest):
                    judge = functools.partial(baseline.rearranged, axis, rows)
                    yield f"{base.name}.{axis.name}_{name}", judge

        crowd = None
        if sample.varied and longest is not None:
            crowd = (longest, _crowd(problem, longest))
            yield f"{base.name}.crowd", functools.partial(baseline.rearranged, *crowd)
        large = _elements(problem) > _CROWD // 16
        if subject.device.type == "cpu" and (sample.varied or large):
            yield f"{base.name}.threads", functools.partial(baseline.threaded, crowd)
