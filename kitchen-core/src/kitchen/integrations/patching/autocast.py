"""An accelerator's autocast, acted out on the CPU: a model is often patched before it is moved."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class AcceleratorAutocast(TorchFunctionMode):
    """Runs `layer_norm`, `pow`, `rsqrt` and the like in fp32, which the CPU's autocast does not.

    Autocast also lowers matrix products, so this is right only for code that has none.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in _autocast_operators():
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


@functools.cache
def _autocast_operators() -> frozenset[str]:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return frozenset(name.removeprefix("aten::").partition(".")[0] for name in registered)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
