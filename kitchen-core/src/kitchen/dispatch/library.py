"""Each op as a torch.library op, for autograd, compilers and every other tracer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from kitchen.dispatch import modes, plan
from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import TensorMeta

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op

_library = torch.library.Library("kitchen", "FRAGMENT")


class Saved:
    """What a forward call left for its backward pass.

    Each scalar argument and each saved tensor is an attribute under its own name.
    """

    def __init__(
        self, values: dict[str, Any], metas: dict[str, TensorMeta], wanted: set[str]
    ) -> None:
        self.__dict__.update(values)
        self._metas = metas
        self._wanted = wanted

    def wants(self, name: str) -> bool:
        """Is the gradient of this argument needed?"""
        return name in self._wanted

    def meta(self, name: str) -> TensorMeta:
        """Describe a tensor argument, saved or not."""
        return self._metas[name]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Backward(NamedTuple):
    """The backward pass of an op.

    Attributes:
        formula: Takes a `Saved` and the gradient of each result, and returns gradients by the
            name of the argument. Of several results, an unused one has the gradient None. It
            does its work by calling other ops, so that the work is dispatched too.
        saves: The tensors to keep: arguments by name, and results by their names in `results`.
            It may be a function of the set of arguments whose gradients are wanted.
        results: Names for the results, if one is saved.
    """

    formula: Callable[..., Mapping[str, Tensor | None]]
    saves: tuple[str, ...] | Callable[[set[str]], tuple[str, ...]] = ()
    results: tuple[str, ...] = ()


class OnlyMetadataError(TypeError):
    """A call got a `TensorMeta` for a tensor. `explain` catches this to learn the arguments."""

    def __init__(self, op: Op, arguments: tuple[Any, ...]) -> None:
        super().__init__(f"{op.name} needs tensors; only kitchen.explain takes a TensorMeta")
        self.op = op
        self.arguments = arguments


def register(op: Op) -> Any:
    """Define `torch.ops.kitchen.<name>`, and return it."""
    signature = op.signature
    _library.define(op.name + signature.schema(), tags=(torch.Tag.pt2_compliant_tag,))
    qualified = f"kitchen::{op.name}"

    def implementation(*arguments: Any) -> Any:
        _refuse_tangents(op, arguments)  # An exported graph comes straight here.
        return plan.run(op, arguments[:-1], modes.joined(modes.state.mode, arguments[-1]))

    def fake(*arguments: Any) -> Any:
        tensors = arguments[: signature.tensor_count]
        scalars = [tuple(v) if type(v) is list else v for v in arguments[len(tensors) : -1]]
        call = Call(op, tuple(map(_describe, tensors)), tuple(scalars))
        results = tuple(
            meta and tensors[0].new_empty_strided(meta.shape, meta.strides, dtype=meta.dtype)
            for meta in call.outputs
        )
        return results if signature.returns_tuple else results[0] if results else None

    _library.impl(op.name, implementation, "CompositeExplicitAutograd")
    _library.impl(op.name, fake, "Meta")
    if not signature.written:
        keep, backward = _autograd_functions(op)
        torch.library.register_autograd(qualified, backward, setup_context=keep, lib=_library)
    return getattr(torch.ops.kitchen, op.name).default


def _describe(tensor: Tensor | None) -> TensorMeta | None:
    if tensor is None:
        return None
    return TensorMeta(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def _wanted(ctx: Any, names: tuple[str, ...]) -> set[str]:
    return {name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed}


def _autograd_functions(op: Op) -> tuple[Callable[..., None], Callable[..., Any]]:
    names, count, rule = op.signature.names, op.signature.tensor_count, op.backward

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if rule is None:
            return
        results = output if op.signature.returns_tuple else (output,)
        values = dict(zip((*names, *rule.results), (*inputs[:-1], *results), strict=False))
        ctx.saves = rule.saves(_wanted(ctx, names)) if callable(rule.saves) else rule.saves
        ctx.save_for_backward(*[values[name] for name in ctx.saves])
        ctx.set_materialize_grads(False)
        ctx.scalars = {name: values[name] for name in names[count:]}
        ctx.metas = {name: _describe(values[name]) for name in names[:count]}
        # A `use` block that was narrowed to this op also binds whatever its backward pass calls.
        ctx.mode = inputs[-1] + (f"backward={op.name};" if " ops=" in inputs[-1] else "")

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if rule is None:
            what = "second derivative" if op.name.endswith("_backward") else "backward pass"
            raise NotImplementedError(f"Kitchen has no {what} for {op.name}")
        gradients: Mapping[str, Tensor | None] = {}
        wanted = _wanted(ctx, names)
        if any(grad is not None for grad in grads):
            values = dict(zip(ctx.saves, ctx.saved_tensors, strict=True), **ctx.scalars)
            with modes.Block(ctx.mode):
                gradients = rule.formula(Saved(values, ctx.metas, wanted), *grads)
        return (*[gradients.get(name) if name in wanted else None for name in names], None)

    return keep, backward


def _refuse_tangents(op: Op, arguments: tuple[Any, ...]) -> None:
    """PyTorch would drop a tangent without a word, which reads as a derivative of zero."""
    if forward_ad._current_level >= 0:
        for parameter, value in zip(op.signature.tensors, arguments, strict=False):
            if value is not None and forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(
                    f"`{parameter.name}` has a tangent, but Kitchen has no forward-mode derivatives"
                )


def call_through_torch(op: Op, *arguments: Any) -> Any:
    """Call the torch.library op, after refusing what PyTorch would mishandle or word badly."""
    tensors = []
    for parameter, value in zip(op.signature.tensors, arguments, strict=False):
        if isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested:
                came = "nested" if value.is_nested else value.layout
                raise TypeError(f"`{parameter.name}` must be a strided tensor, but is {came}")
            tensors.append((parameter.name, value))
        elif isinstance(value, TensorMeta):
            raise OnlyMetadataError(op, arguments)
        else:
            parameter.convert(value)

    if op.signature.written and torch.is_grad_enabled():
        for name, tensor in tensors:
            if tensor.requires_grad:
                raise RuntimeError(
                    f"`{name}` needs a gradient, but an in-place op is inference-only: call the"
                    " form without the trailing underscore, or use torch.no_grad()"
                )
    for index in op.signature.written:
        if arguments[index] is not None and not is_dynamo_compiling() and arguments[index].is_neg():
            raise ValueError(
                f"`{op.signature.names[index]}` is a lazily negated view, but a target must hold"
                " its own values: call resolve_neg() on it"
            )
    _refuse_tangents(op, arguments)
    return op.torch_op(*arguments, modes.state.mode)
