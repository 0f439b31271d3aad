"""A model's RoPE function of `(x, tables)`, and the norm before it, as one call of `rms_rope`.

Models keep their tables in many ways: complex, or as cos and sin, with each angle once or twice.
Kitchen reads none of them. A probe shows that the function multiplies each pair of channels by a
matrix, the same for all heads. So what it makes of two heads, one with (1, 0) in each pair and one
with (0, 1), is the two columns of those matrices.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen.dispatch.modes import state
from kitchen.integrations.patching.mode import is_served
from kitchen.integrations.patching.probe import FLOATS, Probe, Trial, check_no_size_branches
from kitchen.integrations.patching.recogniser import Function, Replacement, UnconfirmedError
from kitchen.integrations.patching.rewriting.deferred import Deferred, Joined, describe, settle
from kitchen.integrations.patching.rewriting.reach import Reach
from kitchen.integrations.patching.rewriting.source import Source
from kitchen.integrations.patching.rewriting.syntax import branches_on_size
from kitchen.integrations.patching.stand_in import Random
from kitchen.integrations.patching.tensors import KERNEL_DTYPES, is_plain
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.rope import rms_rope_op, rope_op

#: Stand for an argument that is no constant, and for one with a `*`.
OPERAND, STARRED = "<operand>", "<starred>"

_TABLE, _PAIR = "<table>", "<pair>"
# A table's axes before its channels: b for the batch, s for the tokens.
_AXES = ("s", "1s", "bs", "s1", "1s1", "bs1", "11s", "b1s")
_COMPLEX = (torch.complex64, torch.complex128)
# Shapes of x, as (batch, tokens, heads, channels).
_USUAL = (2, 7, 3, 8)
# A size that is written into the function, as in `x.split(32, -1)`, shows only beyond it.
_OTHER_SHAPES = {
    "for other heads": (2, 7, 5, 12),
    "for wide heads": (2, 7, 3, 528),
    "for many heads": (2, 7, 130, 8),
    "for many tokens": (2, 1030, 3, 8),
    "for many samples": (66, 7, 3, 8),
}

#: The arguments after x, each with its keyword or None.
_Arguments = tuple[tuple[str | None, Any], ...]


class Call(NamedTuple):
    """A place that calls a RoPE function. Unless that is a global, each call defines it anew."""

    function: Function
    arguments: _Arguments
    is_global: bool

    @property
    def key(self) -> str:
        """Names the call in a pickle, where a verdict must not pass to other code."""
        return f"{self.arguments} {Reach(self.function).digest}"


@dataclass(frozen=True)
class Form(Replacement):
    """One way of calling the function, and what it then does.

    Attributes:
        arguments: Constants, and the places of a table or of a pair of tables.
        axes: Those of the tables, before their channels.
        halved: Whether a table has one channel for each pair.
        is_complex: Whether it is complex.
        head_axis: Of x, which has four axes.
        interleaved: Whether a channel pairs with its neighbour.
        dtypes: Of x and of the tables, where the result has that of x.
        contiguous: Whether the result is, whatever the order of x in memory.
    """

    arguments: _Arguments
    axes: str
    halved: bool
    is_complex: bool
    head_axis: int
    interleaved: bool = True
    dtypes: tuple[tuple[torch.dtype, torch.dtype], ...] = ()
    contiguous: bool = False

    @property
    def description(self) -> str:
        return ""

    @property
    def operators(self) -> frozenset[str]:
        return frozenset({"cos", "sin"})

    def table_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sizes = {"1": 1, "b": shape[0], "s": shape[3 - self.head_axis]}
        return (*[sizes[axis] for axis in self.axes], shape[3] // 2 if self.halved else shape[3])

    def build(self, stock: Function) -> Function:
        def rotate(x: Tensor, *tables: Tensor) -> Tensor:
            matrices = _matrices(self, x, lambda basis: stock(basis, *tables))
            return rope_op.call(x, None, matrices, self.interleaved)[0]

        return rotate


def _matrices(form: Form, x: Any, function: Function) -> Tensor:
    """Return the table of `rope`, with an axis of 1 for the heads."""
    shape, _, device = describe(x)
    pairs, eye = shape[3] // 2, torch.eye(2, dtype=torch.float32, device=device)
    basis = eye.repeat(1, pairs) if form.interleaved else eye.repeat_interleave(pairs, 1)
    basis = basis.expand(shape[0] if "b" in form.axes else 1, shape[3 - form.head_axis], 2, -1)
    columns = function(basis.transpose(2, form.head_axis).contiguous()).movedim(form.head_axis, -1)
    if form.interleaved:
        matrices = columns.unflatten(2, (pairs, 2))
    else:
        matrices = columns.unflatten(2, (2, pairs)).transpose(2, 3)
    return matrices.unsqueeze(form.head_axis).contiguous()


# The calls of a patched model


def rotator(call: Call, forms: tuple[Form, ...]) -> Function:
    """Return what stands for a confirmed call. It takes one input, or q and k, in a tuple."""
    structures = tuple(
        (tuple(value if value in (_TABLE, _PAIR) else None for _, value in form.arguments), form)
        for form in forms
    )
    confirmed = call.function if call.is_global else None
    is_unchanged = Reach(call.function).watch()

    def find(x: Any, arguments: tuple[Any, ...]) -> Form | None:
        if type(x) not in (Deferred, Joined) and not is_plain(x):
            return None
        shape, dtype, device = describe(x)
        if len(shape) != 4 or shape[3] % 2 or not (state.mode or is_served(("rms_rope",), device)):
            return None
        structure, tables = _structure(arguments)
        for expected, form in structures:
            if expected == structure and (dtype, tables[0].dtype) in form.dtypes:
                wanted = (form.table_shape(shape), tables[0].dtype)
                if all((tuple(table.shape), table.dtype) == wanted for table in tables):
                    return form
        return None

    def rotate(function: Function, inputs: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        def stock(x: Tensor) -> Tensor:
            return function(x, *args, **kwargs)

        found = [find(x, (*args, *kwargs.values())) for x in inputs]
        form = found[0]
        is_confirmed = (confirmed is None or function is confirmed) and is_unchanged()
        if form is None or found[-1] is not form or not is_confirmed:
            return [stock(settle(x)) for x in inputs]
        results = _rotated(inputs, _matrices(form, inputs[0], stock), form)
        return [each.contiguous() for each in results] if form.contiguous else results

    return rotate


def _structure(arguments: tuple[Any, ...]) -> tuple[tuple[str | None, ...], list[Tensor]]:
    structure: list[str | None] = []
    tables: list[Tensor] = []
    for value in arguments:
        if isinstance(value, Tensor):
            structure.append(_TABLE)
            tables.append(value)
        elif type(value) is tuple and [isinstance(each, Tensor) for each in value] == [True, True]:
            structure.append(_PAIR)
            tables += value
        else:
            structure.append(None)
    return tuple(structure), tables


def _rotated(inputs: tuple[Any, ...], matrices: Tensor, form: Form) -> list[Tensor]:
    q, k, tokens = inputs[0], inputs[-1], 3 - form.head_axis
    if _kind(q, tokens) != _kind(k, tokens):
        return [_rotated((x,), matrices, form)[0] for x in inputs]
    if type(q) is Joined and q.axis == tokens:  # As text and image, each with a norm of its own.
        tables = matrices.split([describe(part)[0][tokens] for part in q.parts], tokens)
        pieces = [
            _rotated(tuple([x.parts[index] for x in inputs]), table, form)
            for index, table in enumerate(tables)
        ]
        return [torch.cat([piece[i] for piece in pieces], tokens) for i in range(len(inputs))]
    if _is_fusable(q, tokens):
        queries, q_scale = _input_and_scale(q)
        keys, k_scale = _input_and_scale(k) if len(inputs) == 2 else (None, None)
        options = (q.operands.eps, form.interleaved, 0)
        results = rms_rope_op.call(queries, keys, matrices, q_scale, k_scale, *options)
        if q.operands.contiguous:
            return [each.contiguous() for each in results[: len(inputs)] if each is not None]
    else:
        second = settle(k) if len(inputs) == 2 else None
        results = rope_op.call(settle(q), second, matrices, form.interleaved)
    return list(results[: len(inputs)])


def _is_fusable(x: Any, tokens: int) -> bool:
    if type(x) is not Deferred or x.operands.centred or (x.heads is not None and tokens != 1):
        return False
    return torch.promote_types(x.x.dtype, x.operands.dtype) == x.operands.dtype


def _kind(x: Any, tokens: int) -> tuple[object, ...]:
    """Return what q and k must have in common to share a call."""
    if type(x) is Joined:
        return "joined", x.axis, [describe(part)[0][tokens] for part in x.parts]
    return ("norm", x.operands.eps, x.heads) if _is_fusable(x, tokens) else ("tensor",)


def _input_and_scale(normed: Deferred) -> tuple[Tensor, Tensor]:
    x, (_, weight, _, offset, _, dtype, _) = normed.x, normed.operands
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    elif offset:
        weight = weight.float() + offset
    if normed.heads is not None:  # A scale with two axes normalises across the heads.
        x, weight = x.unflatten(-1, normed.heads), weight.unflatten(-1, normed.heads)
    return x.to(dtype), weight


# The probe


@remembered
def confirm(call: Call) -> tuple[Form, ...]:
    """Return the forms in which the function is `rope`. Raise if there is none."""
    _check_code(call.function)
    confirmed, reasons = [], []
    for form in _candidates(call.arguments):
        stock = _with_arguments(call.function, form.arguments)
        try:
            if not Probe(stock, [_screening(form)]).dtypes():
                continue  # It does not take such tables.
            confirmed.append(_confirmed(stock, form))
        except UnconfirmedError as error:
            reasons.append(str(error))
    if not confirmed:
        raise UnconfirmedError(reasons[0] if reasons else "it takes no tables of a known form")
    return tuple(confirmed)


def _check_code(function: Function) -> None:
    reach = Reach(function)
    reach.check_stateless()
    if branches_on_size(Source(function).tree):
        raise UnconfirmedError("it may take another path for inputs of another size")
    for other in reach.functions:
        if inspect.unwrap(other) is not inspect.unwrap(function):
            check_no_size_branches(other)


def _candidates(arguments: _Arguments) -> Iterator[Form]:
    choices: dict[Any, list[list[str]]] = {OPERAND: [[_TABLE], [_PAIR]], STARRED: [[_TABLE] * 2]}
    for chosen in itertools.product(*(choices.get(value, [[value]]) for _, value in arguments)):
        filled = tuple(
            (name, value)
            for (name, _), values in zip(arguments, chosen, strict=True)
            for value in values
        )
        count = _count(filled)
        if count in (1, 2):
            kinds = [(False, False), (True, False), *[(True, True)] * (count == 1)]
            for kind, head_axis, axes in itertools.product(kinds, (2, 1), _AXES):
                yield Form(filled, axes, *kind, head_axis)


def _count(arguments: _Arguments) -> int:
    return sum({_TABLE: 1, _PAIR: 2}.get(value, 0) for _, value in arguments)


def _with_arguments(function: Function, arguments: _Arguments) -> Function:
    def stock(x: Tensor, *tables: Tensor) -> Any:
        waiting, args, kwargs = iter(tables), [], {}
        for name, value in arguments:
            if value in (_TABLE, _PAIR):
                value = next(waiting) if value == _TABLE else (next(waiting), next(waiting))
            if name is None:
                args.append(value)
            else:
                kwargs[name] = value
        result = function(x, *args, **kwargs)
        if not isinstance(result, Tensor):
            raise UnconfirmedError("it does not return one tensor")
        return result

    return stock


def _inputs(
    form: Form,
    random: Random,
    sizes: tuple[int, ...] = _USUAL,
    scale: float = 1.0,
    dtypes: tuple[torch.dtype, torch.dtype] | None = None,
) -> tuple[Tensor, ...]:
    dtype, table_dtype = dtypes or (torch.float32, _COMPLEX[0] if form.is_complex else FLOATS[0])
    x = (random(sizes, dtype) * scale).transpose(2, form.head_axis)
    shape = form.table_shape(x.shape)
    tables = [random(shape) for _ in range(_count(form.arguments))]
    if form.is_complex:
        tables = [torch.complex(table, random(shape)) for table in tables]
    return x.contiguous(), *(table.to(table_dtype) for table in tables)


def _screening(form: Form) -> Trial:
    return Trial("on ordinary values", _inputs(form, Random()), optional=True, key="taken")


def _confirmed(stock: Function, form: Form) -> Form:
    random = Random()
    ordinary = _inputs(form, random)
    trials = [
        Trial("on ordinary values", ordinary, gradients=ordinary[: 1 if form.is_complex else None]),
        Trial("on tiny values", _inputs(form, random, scale=1e-6)),
        Trial("on large values", _inputs(form, random, scale=1e6)),
        *(Trial(label, _inputs(form, random, sizes)) for label, sizes in _OTHER_SHAPES.items()),
    ]
    form = Probe(stock, trials).choose([form, replace(form, interleaved=False)], "rope")
    pairs = itertools.product(KERNEL_DTYPES, _COMPLEX if form.is_complex else FLOATS)
    dtypes = tuple(pair for pair in pairs if _agrees(stock, form, pair))
    x, *tables = _inputs(form, random)
    transposed = x.transpose(1, 2).contiguous().transpose(1, 2)
    return replace(form, dtypes=dtypes, contiguous=stock(transposed, *tables).is_contiguous())


def _agrees(stock: Function, form: Form, dtypes: tuple[torch.dtype, torch.dtype]) -> bool:
    try:
        Probe(stock, [Trial("", _inputs(form, Random(), dtypes=dtypes))]).choose([form], "rope")
    except UnconfirmedError:  # Such calls go to the stock function.
        return False
    return True
