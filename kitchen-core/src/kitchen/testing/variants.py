"""Derives the cases of an op from its samples. Nothing here knows any op."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kitchen.dispatch.meta import dtype_name
from kitchen.testing import layouts
from kitchen.testing.case import Case, Problem
from kitchen.testing.memory import is_real
from kitchen.testing.sample import Sample, Tokens
from kitchen.testing.suite import Samples

# Shorter than any vector, and just past or short of 8, 16, 32 and 64 lanes.
_WIDTHS = (1, 3, 9, 15, 17, 33, 63, 65)

_NONFINITE = {"nan": math.nan, "inf": math.inf, "minus_inf": -math.inf}


def base_case(samples: Samples, sample: Sample, dtype: torch.dtype) -> Case:
    """Return the sample as it is written."""
    problem = Problem(sample, samples.accuracy, sample.values(dtype))
    return Case(f"{sample.name}.{dtype_name(dtype)}", "base", problem)


def cases(samples: Samples) -> Iterator[Case]:
    for index, sample in enumerate(samples.valid):
        bases = [base_case(samples, sample, dtype) for dtype in sample.dtypes]
        yield from bases
        chosen = bases if sample.varied else [bases[index % len(bases)]]
        for base in chosen:
            yield from _without_gradients(base)
            yield from _unused(base, samples)
            yield from _idle(base, samples)
        if not sample.varied:
            yield _mixed(chosen[0], index % len(layouts.STRIDED))
            continue
        # Loads, stores and tails differ by dtype, so each dtype meets all of these.
        for base, dtype in zip(bases, sample.dtypes, strict=True):
            yield from _strided(base)
            yield from _resized(base, dtype)
            yield from _nonfinite(base)
        # For the rest, the dtypes take turns.
        for derive in (_broadcast, _expanded, _backward):
            yield from _in_turn([list(derive(base)) for base in bases])


def _in_turn(lists: Sequence[Sequence[Case]]) -> Iterator[Case]:
    for index in range(max(map(len, lists))):
        yield from lists[index % len(lists)][index : index + 1]


def free_inputs(problem: Problem) -> list[str]:
    """Return the inputs whose data a variant may change."""
    return [name for name, made in problem.sample.inputs.items() if made.values is None]


def _mixed(base: Case, turn: int) -> Case:
    """Give each tensor another layout, so that none can be read with another's strides."""
    turned = layouts.STRIDED[turn:] + layouts.STRIDED[:turn]
    return Case(f"{base.name}.mixed{turn}", "layout", base.problem, turned)


def _strided(base: Case) -> Iterator[Case]:
    for layout in layouts.STRIDED:
        yield Case(f"{base.name}.{layout.__name__}", "layout", base.problem, (layout,))
    yield _mixed(base, 0)
    yield _mixed(base, 2)


def _resized(base: Case, dtype: torch.dtype) -> Iterator[Case]:
    sample = base.problem.sample
    tokens = [axis for axis in sample.axes if isinstance(axis, Tokens)]
    named = {}
    if dtype == sample.dtypes[-1]:
        named = {f"{axis.name}0": {axis.name: 0} for axis in sample.axes if axis.may_be_empty}
    if tokens:
        named["single"] = {axis.name: axis.multiple for axis in tokens}
        named["odd"] = {axis.name: axis.multiple * (axis.size + 1 | 1) for axis in tokens}
    for axis in sample.axes:
        if not isinstance(axis, Tokens):
            sizes = [width * axis.multiple for width in _WIDTHS]
            named |= {f"{axis.name}{size}": {axis.name: size} for size in sizes}
    for name, resized in named.items():
        problem = base.problem.with_values(sample.values(dtype, resized))
        yield Case(f"{base.name}.{name}", "shape", problem)


def _broadcast(base: Case) -> Iterator[Case]:
    """Shrink one axis of one input to 1, or drop the first, wherever the spec's check allows it."""
    for name in free_inputs(base.problem):
        value = base.problem.values[name]
        shrunk = {
            f"broadcast{axis}": value.narrow(axis, 0, 1)
            for axis, size in enumerate(value.shape)
            if size > 1
        }
        if value.ndim and len(value):
            shrunk["fewer_axes"] = value[0]
        for label, smaller in shrunk.items():
            try:
                problem = base.problem.with_values({name: smaller})
                if check_values := problem.call.op.check_values:
                    check_values(*problem.tensors, *problem.call.scalars)
            except (ValueError, IndexError):
                continue
            yield Case(f"{base.name}.{name}_{label}", "shape", problem)


def _repeated(value: Tensor, axis: int) -> Tensor:
    return value.narrow(axis, 0, 1).expand(value.shape)


def _expanded(base: Case) -> Iterator[Case]:
    for name in free_inputs(base.problem):
        value = base.problem.values[name]
        long_axes = [axis for axis, size in enumerate(value.shape) if size > 1]
        if name not in base.problem.targets:
            for axis in sorted({*long_axes[:1], *long_axes[-1:]}):
                problem = base.problem.with_values({name: _repeated(value, axis)})
                yield Case(f"{base.name}.{name}_expanded{axis}", "shape", problem)


def _backward(base: Case) -> Iterator[Case]:
    problem = base.problem
    if not problem.differentiable:
        return
    if len(problem.differentiable) > 1:
        for name in problem.differentiable:
            yield Case(f"{base.name}.only_{name}", "backward", problem, wanted=(name,))
    upstream = problem.upstream
    used = [index for index, grad in enumerate(upstream) if grad is not None]
    for unused in used if len(used) > 1 else ():
        fewer = [None if index == unused else grad for index, grad in enumerate(upstream)]
        yield Case(f"{base.name}.unused{unused}", "backward", problem.with_upstream(fewer))
    # This is what `result.sum().backward()` sends.
    constant = [None if g is None else g.flatten()[0].expand(g.shape) for g in upstream]
    yield Case(f"{base.name}.upstream_expanded", "backward", problem.with_upstream(constant))


def _without_gradients(base: Case) -> Iterator[Case]:
    """An op may leave out what only its backward pass needs, and so take another path."""
    rule = base.problem.call.op.backward
    if rule is not None and rule.results and None in base.problem.call.outputs:
        yield Case(f"{base.name}.no_gradient", "layout", base.problem, wanted=())


def _unused(base: Case, samples: Samples) -> Iterator[Case]:
    """Put NaN in all that is masked or unused."""
    problem = base.problem
    marks = samples.unused(problem.oracle.arguments()) if samples.unused else {}
    marked = {key: mask for key, mask in marks.items() if mask is not None and mask.any()}
    if not marked:
        return

    def spoiled(key: str | int, value: Tensor) -> Tensor:
        return value.masked_fill(marked[key], math.nan) if key in marked else value

    values = {name: spoiled(key, problem.values[name]) for key, name in problem.names.items()}
    numbers = [n for n, meta in enumerate(problem.call.outputs or problem.results) if meta]
    upstream = [
        None if grad is None else spoiled(number, grad)
        for number, grad in zip(numbers, problem.upstream, strict=True)
    ]
    changed = problem.with_values(values).with_upstream(upstream)
    yield Case(f"{base.name}.unused_nan", "unused", changed, clean=problem)


def _idle(base: Case, samples: Samples) -> Iterator[Case]:
    """Give each third row NaN and no upstream gradient, as a padded token has."""
    problem = base.problem
    if samples.idle is None:
        return
    name = problem.names[samples.idle]
    shape = problem.values[name].shape[:-1]
    rows = (torch.arange(shape.numel()) % 3 == 0).reshape(shape)

    def filled(value: Tensor, number: float) -> Tensor:
        return value.masked_fill(rows if value.shape == shape else rows[..., None], number)

    clean = problem.with_upstream([None if g is None else filled(g, 0) for g in problem.upstream])
    changed = clean.with_values({name: filled(problem.values[name], math.nan)})
    yield Case(f"{base.name}.idle_nan", "idle", changed.with_upstream(clean.upstream), clean=clean)


def planted(value: Tensor, *numbers: float) -> Tensor:
    """Return a copy with numbers spread evenly over it, the last in the very last element."""
    copy = value.clone(memory_format=torch.contiguous_format)
    for index, number in enumerate(numbers, 1):
        if copy.numel():
            copy.view(-1)[(copy.numel() - 1) * index // len(numbers)] = number
    return copy


def _nonfinite(base: Case) -> Iterator[Case]:
    problem = base.problem
    for label, number in _NONFINITE.items():
        for name in free_inputs(problem):
            if is_real(problem.values[name].dtype):
                changed = problem.with_values({name: planted(problem.values[name], number, number)})
                yield Case(f"{base.name}.{name}_{label}", "nonfinite", changed)
    if problem.differentiable:
        upstream = [None if g is None else planted(g, math.nan) for g in problem.upstream]
        yield Case(f"{base.name}.upstream_nan", "nonfinite", problem.with_upstream(upstream))
