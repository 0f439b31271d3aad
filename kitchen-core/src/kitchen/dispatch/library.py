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
        return plan.run(op, arguments[:-1], modes.joined(modes.state.mode, arguments[-1]))

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.torch_op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        _refuse_derivatives(op, arguments)  # An exported graph comes straight here.
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return below_autograd()
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                f"Kitchen has no gradient of {op.name} under torch.func; use torch.autograd"
            )
        return op.nodes.traced(*arguments, below_autograd)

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
    _library.impl(op.name, with_autograd, "Autograd", with_keyset=True)
    return getattr(torch.ops.kitchen, op.name).default


def _refuse_derivatives(op: Op, arguments: tuple[Any, ...]) -> None:
    """Refuse the derivatives that PyTorch would drop without a word, which reads as zero."""
    if op.signature.written and torch.is_grad_enabled():
        for parameter, value in zip(op.signature.tensors, arguments, strict=False):
            if value is not None and value.requires_grad:
                raise RuntimeError(
                    f"`{parameter.name}` needs a gradient, but an in-place op is inference-only:"
                    " call the form without the trailing underscore, or use torch.no_grad()"
                )
    if forward_ad._current_level >= 0:
        for parameter, value in zip(op.signature.tensors, arguments, strict=False):
            if value is not None and forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(
                    f"`{parameter.name}` has a tangent, but Kitchen has no forward-mode derivatives"
                )


def call_through_torch(op: Op, *arguments: Any) -> Any:
    """Call the torch.library op, after refusing what PyTorch would mishandle or word badly."""
    for parameter, value in zip(op.signature.tensors, arguments, strict=False):
        if isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested:
                came = "nested" if value.is_nested else value.layout
                raise TypeError(f"`{parameter.name}` must be a strided tensor, but is {came}")
        elif isinstance(value, TensorMeta):
            raise OnlyMetadataError(op, arguments)
        else:
            parameter.convert(value)

    for index in op.signature.written:
        if arguments[index] is not None and not is_dynamo_compiling() and arguments[index].is_neg():
            raise ValueError(
                f"`{op.signature.names[index]}` is a lazily negated view, but a target must hold"
                " its own values: call resolve_neg() on it"
            )
    _refuse_derivatives(op, arguments)
    return op.torch_op(*arguments, modes.state.mode)
