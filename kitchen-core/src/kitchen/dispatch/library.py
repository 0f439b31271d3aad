"""Each op as a torch.library op, for autograd, compilers and every other tracer."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Iterator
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
    from kitchen.dispatch.signature import Parameter

_library = torch.library.Library("kitchen", "FRAGMENT")

#: What runs an op on a tensor subclass of this name, as "module:function". It is imported on use.
subclass_callers: dict[str, str] = {}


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
    if signature.written:
        overload = f"{op.name}.compiled"
        _library.define(overload + signature.schema())
        _library.impl(
            overload, functools.partial(_compiled_in_place, op), "CompositeImplicitAutograd"
        )
    torch.library.register_vmap(f"kitchen::{op.name}", functools.partial(_vmap, op), lib=_library)
    return getattr(torch.ops.kitchen, op.name).default


def _compiled_in_place(op: Op, *arguments: Any) -> None:
    """Inductor takes a symbolic offset of a mutated view for 0, so we write such a view by copy.

    This is an overload that decomposes, because Dynamo cannot look at an offset.
    """
    staged = list(arguments)
    for index in op.signature.written:
        if staged[index] is not None and type(staged[index].storage_offset()) is not int:
            staged[index] = staged[index].clone()
    op.torch_op(*staged)
    for index in op.signature.written:
        if staged[index] is not arguments[index]:
            arguments[index].copy_(staged[index])


def _vmap(op: Op, info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """Run the op on one sample after another. PyTorch's own loop refuses optional results."""
    count = op.signature.tensor_count
    for index in op.signature.written:
        if arguments[index] is not None and axes[index] is None:
            name = op.signature.names[index]
            raise ValueError(f"`{name}` is written in place, so vmap must map it too")
    if info.batch_size == 0:
        raise ValueError(f"vmap maps {op.name} over an axis of size 0, but needs at least 1")
    samples = []
    for sample in range(info.batch_size):
        pairs = zip(arguments[:count], axes, strict=False)
        tensors = [
            tensor if axis is None else tensor.select(axis, sample) for tensor, axis in pairs
        ]
        samples.append(op.torch_op(*tensors, *arguments[count:]))
    if op.signature.written:
        return None, None
    if not op.signature.returns_tuple:
        return torch.stack(samples), 0
    columns = zip(*samples, strict=True)
    results = tuple(None if column[0] is None else torch.stack(column) for column in columns)
    return results, tuple(None if result is None else 0 for result in results)


def _tensors_of(op: Op, arguments: tuple[Any, ...]) -> Iterator[tuple[Parameter, Any]]:
    """The Dynamo of an older torch takes `strict=False` for true."""
    return zip(op.signature.tensors, arguments[: op.signature.tensor_count], strict=True)


def _refuse_derivatives(op: Op, arguments: tuple[Any, ...]) -> None:
    """Refuse the derivatives that PyTorch would drop without a word, which reads as zero."""
    if op.signature.written and torch.is_grad_enabled():
        for parameter, value in _tensors_of(op, arguments):
            if value is not None and value.requires_grad:
                raise RuntimeError(
                    f"`{parameter.name}` needs a gradient, but an in-place op is inference-only:"
                    " use torch.no_grad(), or a form without the trailing underscore if it has one"
                )
    if forward_ad._current_level >= 0:
        for parameter, value in _tensors_of(op, arguments):
            if value is not None and forward_ad.unpack_dual(value).tangent is not None:
                raise NotImplementedError(
                    f"`{parameter.name}` has a tangent, but Kitchen has no forward-mode derivatives"
                )


def _call_on_subclass(name: str, op: Op, arguments: tuple[Any, ...]) -> Any:
    return pkgutil.resolve_name(subclass_callers[name])(op, *arguments)


def call_through_torch(op: Op, *arguments: Any) -> Any:
    """Call the torch.library op, after refusing what PyTorch would mishandle or word badly."""
    for parameter, value in _tensors_of(op, arguments):
        if isinstance(value, Tensor):
            if type(value).__name__ in subclass_callers:
                return _call_on_subclass(type(value).__name__, op, arguments)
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
    if op.signature.written and torch.compiler.is_compiling():
        return getattr(torch.ops.kitchen, op.name).compiled(*arguments, modes.state.mode)
    return op.torch_op(*arguments, modes.state.mode)
