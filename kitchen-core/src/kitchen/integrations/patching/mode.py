"""What a patched module asks before it runs: is a guarantee wanted, and is there a kernel to gain?

A mode that is bound to a model is entered by the outermost patched module. So it is the thread's
mode by the time anything asks, and a `with` block means just the same.
"""

from __future__ import annotations

import functools

import torch
from torch.compiler import is_compiling

from kitchen.dispatch import modes, registry
from kitchen.dispatch.modes import state
from kitchen.dispatch.selection import NoKernelError

_PROXY = torch._C._TorchDispatchModeKey.PROXY


def is_deterministic() -> bool:
    return "deterministic=" in state.mode or _process_is_deterministic()


def refuse_if_deterministic(module: object, reason: str) -> None:
    """Call this before the stock code serves what Kitchen cannot."""
    if is_deterministic():
        raise NoKernelError(f"deterministic mode cannot cover {type(module).__name__}: {reason}")


def is_recording() -> bool:
    """Under `torch.jit.trace` or `make_fx`, whatever is read from a tensor becomes a constant."""
    if is_compiling():
        return False
    return torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY) is not None


def is_served(ops: tuple[str, ...], device: torch.device) -> bool:
    """Has an installed backend a kernel above the reference? Ask only outside all modes."""
    return _is_served(ops, device)


def forget_backends() -> None:
    _is_served.cache_clear()


@functools.cache
def _is_served(ops: tuple[str, ...], device: torch.device) -> bool:
    if _process_mode().guarantee or _process_mode().overrides:
        return True
    return any(
        candidate.kernel.op.name in ops and registry.beats_pytorch(candidate)
        for plugin in registry.plugins()
        if plugin.serves(device.type)
        for candidate in plugin.kernels_on(device.type)
    )


@functools.cache
def _process_mode() -> modes.Mode:
    return modes.parse("")


def _process_is_deterministic() -> bool:
    return bool(_process_mode().guarantee)


# What torch.compiler.assume_constant_result does, without the import of Dynamo that it costs.
is_served._dynamo_marked_constant = True  # type: ignore[attr-defined]
_process_is_deterministic._dynamo_marked_constant = True  # type: ignore[attr-defined]
