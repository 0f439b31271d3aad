"""Each op as a torch.library op, for autograd, compilers and every other tracer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from kitchen.dispatch import autograd, modes, plan
from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import TensorMeta

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op

_library = torch.library.Library("kitchen", "FRAGMENT")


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

    def implementation(*arguments: Any) -> Any:
        _refuse_tangents(op, arguments)  # An exported graph comes straight here.
        return plan.run(op, arguments[:-1], modes.joined(modes.state.mode, arguments[-1]))

    def fake(*arguments: Any) -> Any:
        tensors = arguments[: signature.tensor_count]
        scalars = [tuple(v) if type(v) is list else v for v in arguments[len(tensors) : -1]]
        call = Call(op, tuple(map(autograd.describe, tensors)), tuple(scalars))
        results = tuple(
            meta and tensors[0].new_empty_strided(meta.shape, meta.strides, dtype=meta.dtype)
            for meta in call.outputs
        )
        return results if signature.returns_tuple else results[0] if results else None

    _library.impl(op.name, implementation, "CompositeExplicitAutograd")
    _library.impl(op.name, fake, "Meta")
    if not signature.written:
        keep, backward = autograd.node_functions(op)
        torch.library.register_autograd(
            f"kitchen::{op.name}",
            lambda ctx, *grads: (*backward(ctx, *grads), None),
            setup_context=lambda ctx, inputs, output: keep(ctx, inputs[:-1], inputs[-1], output),
            lib=_library,
        )
    return getattr(torch.ops.kitchen, op.name).default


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
