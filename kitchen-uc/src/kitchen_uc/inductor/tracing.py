"""Traces an op's reference into a graph whose sizes are symbols."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.printers import PythonPrinter

from kitchen.backend import DeclinedError, Op, TensorMeta
from kitchen_uc.inductor import casts, rewriting
from kitchen_uc.inductor.forms import AS_BYTES, INTEGER, NUMBER, Form, Layout

# A reference that loops over a size in Python would unroll into a graph that takes minutes.
_MOST_OPERATIONS = 500


class Trace(NamedTuple):
    """A graph that takes the tensors that are present, results included, and then the numbers.

    It writes the results, but for those at the places `returned`.
    """

    graph: torch.fx.GraphModule
    inputs: list[Any]
    mode: FakeTensorMode
    symbols: list[Any]
    returned: list[int]

    def condition(self) -> str:
        """Return what has been assumed of the numbers `n` so far, as a Python expression."""
        names = {symbol: f"n[{index}]" for index, symbol in enumerate(self.symbols)}

        class Printer(PythonPrinter):
            def _print_Symbol(self, symbol: Any) -> str:
                return names[symbol]

        assert self.mode.shape_env is not None
        guards = [f"({Printer().doprint(guard.expr)})" for guard in self.mode.shape_env.guards]
        return " and ".join(dict.fromkeys(guards)) or "True"


class _Budget(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._left = _MOST_OPERATIONS

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        self._left -= isinstance(result, Tensor)
        if self._left < 0:
            raise DeclinedError(f"its reference has more than {_MOST_OPERATIONS} operations")
        return result


def _empty(layout: Layout, device: torch.device, number: Callable[[], Any]) -> Tensor:
    shape: list[Any] = [number() if size == NUMBER else size for size in layout.sizes]
    strides = layout.strides(shape, number)
    if layout.aligned:
        return torch.empty_strided(shape, strides, dtype=layout.dtype, device=device)
    extent = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(1 + extent, dtype=layout.dtype, device=device).as_strided(shape, strides, 1)


def _as_passed(layout: Layout) -> Layout:
    return layout._replace(dtype=torch.uint8) if layout.dtype in AS_BYTES else layout


def _as_declared(tensor: Any, layout: Layout | None) -> Any:
    return tensor.view(layout.dtype) if layout and layout.dtype in AS_BYTES else tensor


def _filled(scalar: Any, number: Callable[[], Any]) -> Any:
    if type(scalar) is tuple:
        return tuple(_filled(element, number) for element in scalar)
    return number() if scalar is INTEGER else scalar


def _equate_sizes(op: Op, tensors: Sequence[Tensor | None], scalars: Sequence[Any]) -> None:
    """The spec's check finds the sizes that are equal, which leaves the graph simple indices."""
    metas = [t if t is None else TensorMeta.contiguous(t.shape, t.dtype, t.device) for t in tensors]
    count = op.signature.tensor_count
    needed = op.check(*metas[:count], *scalars)
    for result, meta in zip(metas[count:], _listed(op, needed), strict=True):
        for size, other in zip(result.shape, meta.shape, strict=True) if result else ():
            torch._check(size == other)


def _listed(op: Op, results: Any) -> Sequence[Any]:
    return results if op.signature.returns_tuple else () if op.writes else (results,)


def is_built_in(op: Op) -> bool:
    return str(getattr(op.reference, "__module__", "")).startswith("kitchen.")


def rehearse(op: Op, form: Form, numbers: Sequence[int]) -> None:
    """Run a third party's reference once. A table that it cached in a trace would have no data."""
    if is_built_in(op):
        return
    number = iter(numbers).__next__
    tensors = [layout and _empty(layout, form.device, number) for layout in form.tensors]
    arguments = tensors[: op.signature.tensor_count]
    filled = [t if t is None else t.fill_(t.is_floating_point()) for t in arguments]
    with contextlib.suppress(Exception):  # It may refuse these values. Tracing meets other faults.
        op.reference(*filled, *_filled(form.scalars, number))


def trace(op: Op, form: Form, numbers: Sequence[int]) -> Trace:
    """Trace the reference, with a copy of each result into the tensor that the core allocates."""
    # Sizes that happen to be equal get a symbol each.
    shapes = ShapeEnv(
        duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
    )
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    symbols, symbolic = [], []
    for index, value in enumerate(numbers):
        source = ConstantSource(f"n{index}")
        symbols.append(shapes.create_symbol(value, source, DimDynamic.DYNAMIC))
        symbolic.append(shapes.create_symintnode(symbols[-1], hint=value, source=source))

    unused = iter(symbolic)
    with mode:
        fakes = [t and _empty(_as_passed(t), form.device, unused.__next__) for t in form.tensors]
        declared = list(map(_as_declared, fakes, form.tensors))
    integers = list(unused)
    _equate_sizes(op, declared, _filled(form.scalars, iter(integers).__next__))
    present = [fake for fake in fakes if fake is not None]

    def function(*inputs: Any) -> tuple[()]:
        given, count = iter(inputs), op.signature.tensor_count
        tensors = [layout and next(given) for layout in form.tensors]
        scalars = _filled(form.scalars, iter(inputs[len(inputs) - len(integers) :]).__next__)
        arguments = list(map(_as_declared, tensors[:count], form.tensors))
        with _Budget():
            results = _listed(op, op.reference(*arguments, *scalars))
        for target, layout, result in zip(
            tensors[count:], form.tensors[count:], results, strict=True
        ):
            if target is not None and layout is not None:
                if (result.shape, result.dtype) != (target.shape, layout.dtype):
                    raise DeclinedError("its reference and its check differ on the results")
                target.copy_(result.view(torch.uint8) if layout.dtype in AS_BYTES else result)
        return ()

    inputs = [*present, *symbolic]
    table = {} if form.device.type == "cpu" else casts.DECOMPOSITIONS
    graph = make_fx(function, table, "symbolic", _allow_non_fake_inputs=True)(*inputs)
    # As buffers or parameters, the tensors that it makes from literals would become inputs.
    for name, constant in [*graph.named_buffers(), *graph.named_parameters()]:
        delattr(graph, name)
        setattr(graph, name, constant.detach())
    rewriting.skip_double_views(graph)
    if form.device.type != "cpu":
        return Trace(graph, inputs, mode, symbols, [])
    arguments = sum(layout is not None for layout in form.tensors[: op.signature.tensor_count])
    results = dict(enumerate(filter(None, form.tensors[op.signature.tensor_count :]), arguments))
    rewriting.store_roots(graph)
    return Trace(graph, inputs, mode, symbols, rewriting.return_joined(graph, results))
