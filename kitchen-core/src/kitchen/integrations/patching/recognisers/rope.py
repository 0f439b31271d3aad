"""RoPE: a global function of `(q, k, cos, sin)` or `(x, cos, sin)` that a `forward` calls.

The module gets a copy of its own `forward` in which that name means Kitchen's op.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.overlay import globals_read, overlaid
from kitchen.integrations.patching.probe import FLOATS, Probe, Trial, check_no_size_branches
from kitchen.integrations.patching.recogniser import (
    Function,
    Replacement,
    Site,
    UnconfirmedError,
)
from kitchen.integrations.patching.recognisers.layouts import Layout, layouts
from kitchen.integrations.patching.stand_in import Random
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.rope import rotary_op

_AXIS = "unsqueeze_dim"
_POSITIONS = "position_ids"
_ROPE_NAME = re.compile(r"apply.*(rotary|rope)")


@dataclass(frozen=True)
class Rotation(Replacement):
    """Replaces the global function.

    Attributes:
        layouts: Of the tables that it was confirmed with. They differ only in width.
        interleaved: Whether a channel pairs with its neighbour.
        regrouped: Whether neighbours are first moved to the two halves, as in DeepSeek's models.
        trailing: Whether, of a head that is wider than the table, the last channels rotate.
        axis: Where the tables lack the head axis, unless the caller says.
        dtypes: The results' dtype for each pair of the inputs' and the tables'.
    """

    layouts: tuple[Layout, ...]
    interleaved: bool
    regrouped: bool
    trailing: bool
    axis: int
    dtypes: tuple[tuple[tuple[torch.dtype, torch.dtype], torch.dtype], ...]

    @property
    def description(self) -> str:
        return "rotary" + ", interleaved" * self.interleaved + ", regrouped" * self.regrouped

    def build(self, stock: Function) -> Function:
        rotary = rotary_op.call
        defaults = {name: p.default for name, p in inspect.signature(stock).parameters.items()}
        names, regrouped = tuple(defaults), self.regrouped
        count, axis_at = names.index("cos"), (*names, _AXIS).index(_AXIS)
        interleaved, trailing, usual_axis = self.interleaved, self.trailing, self.axis
        copies, widths = self.layouts[0].copies, tuple(layout.width for layout in self.layouts)
        dtypes = dict(self.dtypes)

        def rotate(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                args = (*args, *[kwargs.get(name, defaults[name]) for name in names[len(args) :]])
            q, k, cos, sin = args[0], args[count - 1], args[count], args[count + 1]
            dtype, shape = q.dtype, cos.shape
            wanted = dtypes.get((dtype, cos.dtype))
            confirmed = len(shape) == 3 and shape[2] in widths and q.ndim == 4 and k.ndim == 4
            if wanted is None or not confirmed or k.dtype != dtype:
                # The stock function works element by element, so it keeps any guarantee.
                return stock(*args)
            if copies == "halves":
                cos, sin = cos.narrow(2, 0, shape[2] // 2), sin.narrow(2, 0, shape[2] // 2)
            elif copies == "neighbours":
                cos, sin = cos[..., ::2], sin[..., ::2]
            axis = args[axis_at] if len(args) > axis_at else usual_axis
            if axis != 1 or shape[0] != 1:  # Otherwise they broadcast as they are.
                cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
            if regrouped:
                q, k = _regrouped(q), _regrouped(k) if count == 2 else k
            offset = q.shape[3] - 2 * cos.shape[-1] if trailing else 0
            if wanted != dtype:  # Round once, to the stock function's dtype.
                wide = torch.promote_types(dtype, wanted)
                q, k = q.to(wide), k.to(wide) if count == 2 else k
            q, k = rotary(q, k if count == 2 else None, cos, sin, interleaved, offset, False)
            if count == 1:
                return q if wanted == dtype else q.to(wanted)
            return (q, k) if wanted == dtype else (q.to(wanted), k.to(wanted))

        return rotate


def _regrouped(x: Tensor) -> Tensor:
    return x.unflatten(3, (-1, 2)).mT.flatten(3)


@dataclass(frozen=True)
class Rope(Replacement):
    """Replaces the `forward` that calls the global functions of these names."""

    rotations: tuple[tuple[str, Rotation], ...]

    @property
    def description(self) -> str:
        return "; ".join(f"{each.description}, in place of {name}" for name, each in self.rotations)

    @property
    def ops(self) -> tuple[str, ...]:
        return ("rotary",)

    def build(self, stock: Function) -> Function:
        known = globals_read(stock)
        ours = {name: rotation.build(_unboxed(known[name])) for name, rotation in self.rotations}
        return overlaid(stock, ours)


def recognise(site: Site) -> Rope | None:
    forward = type(site.module).forward
    functions = _rope_functions(forward)
    if not functions:
        return None
    rope = Rope(tuple((name, _rotation(site, name, each)) for name, each in functions.items()))
    overlaid(forward, {})
    return rope


def _rotation(site: Site, name: str, function: Function) -> Rotation:
    names = _parameters(function)
    further = (_AXIS,) if _reads(function, _POSITIONS) else (_AXIS, _POSITIONS)
    if [each for each in names if each not in further][1:] not in _forms(names):
        raise UnconfirmedError(f"{name} takes ({', '.join(names)}), and not (q, k, cos, sin)")
    tables = layouts(site)
    try:
        return _confirm(function, tables)
    except UnconfirmedError as error:
        raise UnconfirmedError(f"{name}: {error}") from error


@remembered
def _reads(function: Function, parameter: str) -> bool:
    """Some functions still take the positions, from the time when they indexed the tables."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return True
    return any(parameter in step.argrepr for step in dis.get_instructions(inner))


def _forms(names: list[str]) -> tuple[list[str], ...]:
    """Return what may follow the first parameter: the tables, perhaps after a second input."""
    return ["cos", "sin"], [*names[1:2], "cos", "sin"]


@remembered
def _rope_functions(forward: Function) -> dict[str, Function]:
    functions = {name: _unboxed(value) for name, value in globals_read(forward).items()}
    return {
        name: function
        for name, function in functions.items()
        if inspect.isroutine(function)
        and (_ROPE_NAME.search(name) or {"cos", "sin"} <= {*_parameters(function)})
    }


def _unboxed(value: Any) -> Any:
    """Where the `kernels` package is installed, transformers makes such a function a module."""
    return value.forward if isinstance(value, nn.Module) else value


def _parameters(function: Function) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # A built-in function may have no signature.
        return []


@remembered
def _confirm(function: Function, tables: tuple[Layout, ...]) -> Rotation:
    if len({layout.copies for layout in tables}) > 1:
        raise UnconfirmedError("the model makes tables of several layouts")
    check_no_size_branches(function)
    declared = inspect.signature(function).parameters.get(_AXIS)
    axis = 1 if declared is None or declared.default is declared.empty else declared.default
    if axis not in (1, 2):
        raise UnconfirmedError(f"its `{_AXIS}` is {axis!r}, and not 1 or 2")
    probe = Probe(function, _trials(function, tables, axis))
    rotation = functools.partial(Rotation, tables, axis=axis, dtypes=probe.dtypes())
    pairings = ((False, False), (True, False), (False, True))
    choices = ((*pairing, trailing) for pairing in pairings for trailing in (False, True))
    return probe.choose(itertools.starmap(rotation, choices), "rotary")


def _trials(function: Function, tables: tuple[Layout, ...], usual_axis: int) -> Iterator[Trial]:
    random = Random()
    names = _parameters(function)

    def arguments(
        layout: Layout,
        axis: int = usual_axis,
        *,
        spare: int = 0,
        scale: float = 1.0,
        dtypes: tuple[torch.dtype, torch.dtype] = (torch.float32, torch.float32),
    ) -> tuple[Any, ...]:
        pairs = layout.width if layout.copies == "none" else layout.width // 2
        inputs = [
            random((2, heads, 3, 2 * pairs + spare), dtypes[0]).transpose(1, axis) * scale
            for heads in (4, 2)[: names.index("cos")]
        ]
        # Unrelated cos and sin, different in each batch row, leave nothing to coincidence.
        cos_and_sin = [_repeated(random((2, 3, pairs), dtypes[1]), layout) for _ in range(2)]
        further = [axis if name == _AXIS else None for name in names[len(inputs) + 2 :]]
        return (*inputs, *cos_and_sin, *further)

    for layout in tables:
        ordinary = arguments(layout)
        yield Trial("on ordinary values", ordinary, gradients=ordinary[: names.index("cos")])
        yield Trial("on tiny values", arguments(layout, scale=1e-6))
        yield Trial("on large values", arguments(layout, scale=1e6))
        yield Trial("on a head wider than the table", arguments(layout, spare=6), optional=True)
        if _AXIS in names:
            yield Trial(f"for another `{_AXIS}`", arguments(layout, 3 - usual_axis))
    for pair in itertools.product(FLOATS, FLOATS):
        label = f"for inputs of {pair[0]} with tables of {pair[1]}"
        yield Trial(label, arguments(tables[0], dtypes=pair), optional=True, key=pair)
        if {*pair} <= {torch.float32, torch.bfloat16}:
            yield Trial("under autocast", arguments(tables[0], dtypes=pair), autocast=True)


def _repeated(angles: Tensor, layout: Layout) -> Tensor:
    if layout.copies == "halves":
        return torch.cat((angles, angles), -1)
    return angles.repeat_interleave(2, -1) if layout.copies == "neighbours" else angles
