"""A kernel for every op of the process, and the rules for when it is worth compiling."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kitchen.backend import Call, DeclinedError, Kernel, Op, Predicate, ops
from kitchen_uc import toolchains
from kitchen_uc.inductor import forms, shelves, threads

# With this many elements the reference takes about 50 microseconds, so a compilation pays after
# some hundred passes through a model.
_LEAST_ELEMENTS = 2**16
# Fewer elements take less time than it does to share them out.
_LEAST_TO_SHARE = 2**15
# A reference that fixes a size, or a float that keeps changing, would be compiled on every call.
_MOST_COMPILATIONS = 4

# How the name of a family of matrix products ends.
_PRODUCTS = ("product", "gemm", "attention")
_BELOW_REFERENCE = -1

_is_present = functools.partial(operator.is_not, None)
_is_autocasting = torch._C._is_any_autocast_enabled


def _elements(call: Call) -> int:
    return sum(meta.numel for meta in call.tensors + call.outputs if meta is not None)


def _decline(call: Call) -> str | None:
    form, numbers = forms.split(call)
    shelf = shelves.shelf(call.op, form)
    if shelf.failure is not None or shelf.find(numbers) is not None:
        return shelf.failure
    return toolchains.fault(call.device.type)


def _decline_unasked(call: Call) -> str | None:
    if torch.are_deterministic_algorithms_enabled():
        return "what it serves depends on what is compiled, but PyTorch is to be deterministic"
    form, numbers = forms.split(call)
    shelf = shelves.shelf(call.op, form)
    if shelf.find(numbers) is not None:
        return None
    if (elements := _elements(call)) < _LEAST_ELEMENTS:
        return f"{elements} elements are too few to compile for; name uc, or compile ahead"
    if shelves.compilations[call.op, form.family] >= _MOST_COMPILATIONS:
        return "it needs new code for each size or value; name uc to compile it anyway"
    return None


_COMPILES = Predicate("any call whose reference compiles", _decline)
_GAINS = Predicate(f"compiled already, or {_LEAST_ELEMENTS} elements", _decline_unasked)


def _prepare(call: Call) -> Callable[..., object]:
    form, numbers = forms.split(call)
    function = shelves.shelf(call.op, form).function(numbers)
    if call.device.type == "cpu" and _elements(call) < _LEAST_TO_SHARE and _fuses(call.op):
        function = threads.alone(function)

    def launch(*tensors: torch.Tensor | None) -> None:
        arguments = [*filter(_is_present, tensors), *numbers]
        if _is_autocasting():  # The code may call PyTorch's operators, and has fixed their dtypes.
            with torch._C._DisableAutocast():
                function(arguments)
        else:
            function(arguments)

    if not any(layout and layout.dtype in forms.AS_BYTES for layout in form.tensors):
        return launch
    return lambda *tensors: launch(*map(_as_passed, tensors))


def _as_passed(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is not None and tensor.dtype in forms.AS_BYTES:
        return tensor.view(torch.uint8)
    return tensor


def _fuses(op: Op) -> bool:
    """Inductor leaves matrix products to the library. It gains only if it has blocks to decode."""
    is_product = op.family.endswith(_PRODUCTS) and op not in (ops.logp, ops.logp_backward)
    return not is_product or op.family == "block_product"


def table(devices: tuple[str, ...]) -> list[Kernel]:
    """Return the kernels. Only those for the CPU have run on hardware."""
    groups = [tuple(d for d in devices if (d == "cpu") == tested) for tested in (True, False)]
    return [
        Kernel(
            op,
            prepare=_prepare,
            accepts=_COMPILES,
            volunteers=_GAINS,
            devices=group,
            priority=None if _fuses(op) else _BELOW_REFERENCE,
            name="inductor",
            untested="cpu" not in group,
        )
        for op in ops
        for group in filter(None, groups)
    ]


def compile_ahead(records: Iterable[Any]) -> int:
    records = list(records)
    for record in records:
        if not isinstance(getattr(record, "call", None), Call):
            came = type(record).__name__
            raise TypeError(f"`calls` holds a {came}, but must be the list of a kitchen.trace()")
    count = 0
    for call in [r.call for r in records if r.kernel == "reference" and _fuses(r.call.op)]:
        form, numbers = forms.split(call)
        shelf = shelves.shelf(call.op, form)
        if shelf.failure is None and shelf.find(numbers) is None:
            if fault := toolchains.fault(call.device.type):
                raise RuntimeError(f"uc cannot compile for {call.device}: {fault}")
            try:
                shelf.function(numbers)
                count += 1
            except DeclinedError as error:
                warnings.warn(f"uc cannot serve {call}: {error}", RuntimeWarning, stacklevel=3)
    return count
