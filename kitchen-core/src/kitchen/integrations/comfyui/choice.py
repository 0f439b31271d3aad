"""Whether Kitchen has a better kernel for a call than comfy-kitchen's eager backend.

That backend is plain PyTorch, as our reference is. So a better kernel is one that an installed
backend ranks above the reference, and that Kitchen would choose for the call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kitchen.dispatch import modes, plan, registry, selection
from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import ALIGNMENT, MAX_ALIGNMENT, TensorMeta
from kitchen.integrations.comfyui.counterparts import Counterpart

#: The device type of a backend that serves all, as comfy-kitchen writes it.
ANY_DEVICE = "*"

_SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype))
_NO_KERNEL = "Kitchen would choose no kernel that beats plain PyTorch"
_MAX_DESCRIPTIONS = 256
_new_tuple = tuple.__new__


class _Description(NamedTuple):
    call: Call
    #: What follows the mode in the key of the call's plan.
    arguments: tuple[Any, ...]


def device_types(counterpart: Counterpart) -> set[str]:
    """Return the types of device on which an available backend has a better kernel."""
    found = {
        device_type
        for plugin in registry.plugins()
        for candidate in plugin.table().get(counterpart.op, ())
        if registry.beats_pytorch(candidate)
        for device_type in candidate.devices or (ANY_DEVICE,)
    }
    # One pass beats several on any device. But an accelerator's eager products run in the vendor's
    # library, and ours have never been timed against that.
    if counterpart.is_product:
        return {"cpu"} if found & {"cpu", ANY_DEVICE} else set()
    return found


def _is_traced() -> bool:
    """A tracer or a transform must go on seeing the operators that it saw without us."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


class Judge:
    """Decides the calls of one op, and remembers what depends on their metadata alone.

    Args:
        counterpart: The op.
        objection: Returns why the eager backend refuses the dtype or the shape of an argument.
    """

    def __init__(
        self, counterpart: Counterpart, objection: Callable[[Mapping[str, Any]], str | None]
    ) -> None:
        self._counterpart = counterpart
        self._objection = objection
        self._writes = bool(counterpart.op.writes)
        self._descriptions: dict[tuple[Any, ...], _Description | str] = {}

    def refusal(self, arguments: Mapping[str, Any]) -> str | None:
        """Return why a call is comfy-kitchen's, or None if a better kernel is ready to run it."""
        if _is_traced():
            return "PyTorch is tracing or transforming the call"
        values: list[Any] = []
        kinds = tuple(map(type, arguments.values()))
        for (name, value), kind in zip(arguments.items(), kinds, strict=True):
            if kind in _SCALARS:
                values.append(value)
                continue
            if kind is not Tensor and kind is not torch.nn.Parameter:
                return f"`{name}` is a {kind.__name__}"
            # They refuse it for an in-place op even where no gradient is being recorded.
            if value.requires_grad and (self._writes or torch.is_grad_enabled()):
                return f"`{name}` needs a gradient"
            if value.layout is not torch.strided or value.is_nested or value.is_neg():
                return f"`{name}` is sparse, nested or lazily negated"
            if not (address := value.data_ptr()):
                return f"`{name}` has no data"
            alignment = ALIGNMENT[address % MAX_ALIGNMENT]
            fields = (value.shape, value.stride(), value.dtype, value.device, alignment)
            values.append(_new_tuple(TensorMeta, fields))

        key = (kinds, *arguments, *values)  # 1 and 1.0 are equal, but they refuse an int scale.
        described = self._descriptions.get(key)
        if described is None:
            if len(self._descriptions) >= _MAX_DESCRIPTIONS:
                self._descriptions.clear()
            described = self._objection(arguments) or self._describe(arguments, values)
            self._descriptions[key] = described
        if isinstance(described, str):
            return described
        is_autocast = torch._C._is_any_autocast_enabled()
        if is_autocast and torch.is_autocast_enabled(described.call.device.type):
            return "autocast may change the dtypes of comfy-kitchen's results"
        return _kernel_refusal(described)

    def _describe(self, arguments: Mapping[str, Any], values: list[Any]) -> _Description | str:
        """Return our call, or why there is none. Neither depends on the backends or the mode."""
        try:
            call = self._counterpart.describe(**dict(zip(arguments, values, strict=True)))
        except (TypeError, ValueError) as error:
            return str(error)
        return _Description(call, call.tensors + call.scalars)


def _kernel_refusal(described: _Description) -> str | None:
    """Ask the op's own cache, so that the answer follows modes, plugins and tuning."""
    call, mode = described.call, (modes.state.mode, torch.are_deterministic_algorithms_enabled())
    key = mode + described.arguments
    planned = call.op.plans.get(key)
    if planned is None:
        # A plan may compile or examine its kernel, which is wasted on one that will not run.
        chosen = selection.route(call, *mode).choose(call)
        if chosen is None or not registry.beats_pytorch(chosen):
            return _NO_KERNEL
        try:
            planned = plan.make_plan(call.op, key)
        except selection.NoKernelError as error:  # It dropped out, and the mode allows no other.
            return str(error)
    if not registry.beats_pytorch(planned.candidate):
        return _NO_KERNEL
    return None
