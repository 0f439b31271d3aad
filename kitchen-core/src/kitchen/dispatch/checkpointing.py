"""Carries a mode into the recomputation of `torch.utils.checkpoint`.

A checkpoint calls its function a second time during the backward pass, after the user's `with`
block has ended and perhaps on another thread. PyTorch restores the random state and autocast for
that call, and has no hook for anyone else's state. So the first `with` block of a process wraps
the two places where a checkpoint takes its function. A checkpoint made outside every block gets
its function back unchanged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kitchen.dispatch import forking

_Function = Callable[..., Any]

_installed = False


def install(bind: Callable[[_Function], _Function]) -> None:
    """From now on, pass the function of each new checkpoint through `bind`."""
    global _installed
    if _installed:
        return
    from torch.utils import checkpoint

    def binding(original: _Function) -> _Function:
        def take_function(owner: object, function: _Function, *args: Any, **kwargs: Any) -> Any:
            return original(owner, bind(function), *args, **kwargs)

        return take_function

    with forking.lock:
        if not _installed:
            frame: Any = checkpoint._CheckpointFrame
            reentrant: Any = checkpoint.CheckpointFunction
            frame.__init__ = binding(frame.__init__)
            reentrant.forward = staticmethod(binding(reentrant.forward))
            _installed = True
