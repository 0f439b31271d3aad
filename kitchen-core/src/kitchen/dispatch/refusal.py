"""The backward pass of an op that has none. It raises when it runs, and not when it is traced.

`torch.compile` traces a backward pass along with the forward one, even if nobody will call it. So a
tracer gets gradients from a torch.library op, which raises once it meets real tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


def _refuse(message: str, *unused: object) -> NoReturn:
    raise NotImplementedError(message)


def _fake(message: str, grads: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return grads[0].new_empty(shape, dtype=dtype)


# Taking `grads` keeps a compiler from moving it into the forward pass.
_library = torch.library.Library("kitchen", "FRAGMENT")
_library.define("_refuse(str message, Tensor[] grads, SymInt[] shape, ScalarType dtype) -> Tensor")
_library.impl("_refuse", _refuse, "CompositeExplicitAutograd")
_library.impl("_refuse", _fake, "Meta")


def node_functions(name: str) -> tuple[Callable[..., None], Callable[..., Any]]:
    """Return `keep` and `backward` for the op of this name."""
    what = "second derivative" if name.endswith("_backward") else "backward pass"
    message = f"Kitchen has no {what} for {name}"

    def keep(ctx: Any, arguments: tuple[Any, ...], *unused: object) -> None:
        ctx.kept = [
            (arguments[place].shape, arguments[place].dtype) if needed else None
            for place, needed in enumerate(ctx.needs_input_grad)
        ]

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        if not any(map(is_fake, given)):
            _refuse(message)
        return tuple(like and torch.ops.kitchen._refuse(message, given, *like) for like in ctx.kept)

    return keep, backward
