"""The function through which an op is called.

An eager call on plain tensors goes straight to its plan, or to autograd, because the
torch.library machinery costs more than a small kernel does. Even a loop over the arguments would
show in that time, so the function is written out for each op, as `dataclasses` does for
`__init__`. Only the names of the reference's parameters enter its source.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from kitchen.dispatch import library, meta, modes, plan, tracing

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op
    from kitchen.dispatch.signature import Parameter, Signature

_FUNCTION = """
def make(_op, _plans, _parameters, _spelling):
    def call({arguments}):
        try:
            {conversions}
            _direct = not (
                _is_dynamo_compiling()
                or {subclasses}
                or _dispatch_modes()
                or _function_mode()
                or _functorch()
                or _jit_tracing()
                or _profiling()
                or _forward_ad._current_level >= 0
            )
            try:
                _direct = _direct and {addresses}
            except RuntimeError:
                _direct = False  # A sparse tensor. The other way says so.
            if not _direct:
                return _call_through_torch(_op, {arguments})
            if _is_grad_enabled() and ({gradients}):
                return {with_gradients}{arguments})
            try:
                _key = (_state.mode, _deterministic(), {fields})
            except RuntimeError:  # A nested tensor, likewise.
                return _call_through_torch(_op, {arguments})
            _plan = _plans.get(_key) or _make_plan(_op, _key)
            if _open_traces:
                _record(_plan)
            return _plan[0]({tensors})
        except (TypeError, ValueError, RuntimeError) as _error:
            _respell(_error, _spelling)
            raise
    return call
"""
_INDENT = " " * 12
_CONVERSION = "if _type({0}) is not _parameters[{1}].type: {0} = _parameters[{1}].convert({0})"
_SUBCLASS = "_type({0}) is not _Tensor and _type({0}) is not _Parameter"
_GRADIENT = "{0}.requires_grad"
# Meta, empty and lazily zero tensors have no address, and a lazy negation is not in the memory.
_ADDRESS = "(_at_{0} := {0}.data_ptr()) and not {0}.is_neg()"
_FIELDS = "({0}.shape, {0}.stride(), {0}.dtype, {0}.device, _ALIGNMENT[_at_{0} & 63])"


def respell(error: Exception, spelling: Mapping[str, str]) -> None:
    """Make an error name the arguments as the public function does."""
    if spelling and len(error.args) == 1 and isinstance(error.args[0], str):
        respelled = re.sub(r"(?<=`)\w+(?=`)", lambda m: spelling.get(m[0], m[0]), error.args[0])
        error.args = (respelled,)


_type = type  # An op may have a parameter of this name.
_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_ALIGNMENT = meta.ALIGNMENT
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_functorch = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing
_profiling = torch._C._autograd._profiler_enabled
_deterministic = torch._C._get_deterministic_algorithms
_forward_ad = torch.autograd.forward_ad
_state = modes.state
_open_traces = tracing.open_traces
_record = tracing.record
_make_plan = plan.make_plan
_call_through_torch = library.call_through_torch
_respell = respell


def source(signature: Signature) -> str:
    """Return the source of the function for one signature."""

    def each(template: str, if_optional: str) -> list[str]:
        return [
            f"({if_optional.format(p.name, template) if p.optional else template})".format(p.name)
            for p in signature.tensors
        ]

    def conversion(index: int, parameter: Parameter) -> str:
        line = _CONVERSION.format(parameter.name, index)
        if parameter.type is float:  # -0.0 would share the plan of 0.0, so it becomes 0.0.
            line += f"\n{_INDENT}if {parameter.name} is not None: {parameter.name} += 0.0"
        return line.replace("if ", f"if {parameter.name} is not None and ", parameter.optional)

    conversions = [conversion(i, p) for i, p in enumerate(signature.parameters) if not p.is_tensor]
    fields = each(_FIELDS, "None if {0} is None else {1}")
    return _FUNCTION.format(
        arguments=", ".join(signature.names),
        with_gradients="_call_through_torch(_op, " if signature.written else "_op.nodes.eager(",
        tensors=", ".join(parameter.name for parameter in signature.tensors),
        conversions=f"\n{_INDENT}".join(conversions),
        subclasses=" or ".join(each(_SUBCLASS, "{0} is not None and {1}")),
        gradients=" or ".join(each(_GRADIENT, "{0} is not None and {1}")),
        addresses=" and ".join(each(_ADDRESS, "{0} is None or {1}")),
        fields=", ".join([*fields, *(parameter.name for parameter in signature.scalars)]),
    )


@functools.cache
def _factory(text: str) -> Callable[..., Callable[..., Any]]:
    defined: dict[str, Any] = {}
    exec(compile(text, "<kitchen call>", "exec"), globals(), defined)
    factory: Callable[..., Callable[..., Any]] = defined["make"]
    return factory


def make_caller(op: Op, spelling: Mapping[str, str]) -> Callable[..., Any]:
    """Return the function that calls `op`."""
    return _factory(source(op.signature))(op, op.plans, op.signature.parameters, spelling)


def deferred_caller(op: Op) -> Callable[..., Any]:
    """Return one that is written out on first use, so that `import kitchen` does not pay for it.

    The further step suits a backward op, whose time is autograd's, and the ops on whole weights
    and caches. None of those has a backward pass.
    """
    made = functools.cache(functools.partial(make_caller, op, {}))

    def call(*arguments: Any, **named: Any) -> Any:
        if _is_dynamo_compiling():
            later = [named[name] for name in op.signature.names[len(arguments) :]]
            return _call_through_torch(op, *arguments, *later)
        return made()(*arguments, **named)

    return call
