"""Stand-ins: copies of a module that a probe can run without touching the real one.

A stand-in has the module's class and settings, random CPU tensors of the same shapes, and no
hooks. Only shapes are read from the real tensors, so these may be on any device, meta included.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.forward import INSTANCE_ATTRIBUTES
from kitchen.integrations.patching.recogniser import UnconfirmedError

# Matrices belong to projections, for which `Opaque` stands in. This keeps a probe cheap.
_MAX_ELEMENTS = 1 << 20
_MACHINERY = frozenset(
    {*vars(nn.Module()), *INSTANCE_ATTRIBUTES, "_call_impl", "_compiled_call_impl"}
)


class Random:
    """Random CPU tensors from a generator of our own. Each probe sees the same sequence."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(tuple(shape), generator=self._generator, dtype=torch.float32).to(dtype)


def settings(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that the module's own code gave it."""
    return {name: value for name, value in vars(module).items() if name not in _MACHINERY}


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters, buffers and tensor attributes, without its children's."""
    found = {**module._parameters, **module._buffers, **settings(module)}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


def stand_in(
    module: nn.Module,
    random: Random,
    dtype: torch.dtype = torch.float32,
    *,
    training: bool = False,
    children: Mapping[str, nn.Module] | None = None,
    sizes: Mapping[int, int] | None = None,
) -> nn.Module:
    """Return a stand-in whose tensors have `dtype`.

    `children` replaces some of its children, and `sizes` some numbers in its shapes and settings.
    """
    smaller = sizes or {}

    def detached(name: str, value: Any) -> Any:
        if type(value) is int:
            return smaller.get(value, value)
        if not isinstance(value, Tensor):
            return copy.copy(value) if isinstance(value, list | dict | set) else value
        if nn.parameter.is_lazy(value):
            raise UnconfirmedError(f"its `{name}` has no shape yet")
        shape = [smaller.get(size, size) for size in value.shape]
        if math.prod(shape) > _MAX_ELEMENTS:
            raise UnconfirmedError(f"it holds the large tensor `{name}` itself")
        fresh = random(shape, dtype)
        return nn.Parameter(fresh) if isinstance(value, nn.Parameter) else fresh

    # Writing to the dictionaries avoids registration hooks, and a patched `register_parameter`.
    result = object.__new__(type(module))
    state = vars(result)
    state.update(vars(nn.Module()), training=training)
    state.update({name: detached(name, value) for name, value in settings(module).items()})
    for table in ("_parameters", "_buffers"):
        state[table].update({name: detached(name, t) for name, t in vars(module)[table].items()})
    for name, child in module._modules.items():
        if children and name in children:
            child = children[name]
        elif child is not None:
            child = stand_in(child, random, dtype, training=training)
        result._modules[name] = child
    state["_call_impl"] = result.forward  # Even global module hooks must not see a probe.
    return result


class Opaque(nn.Module):
    """Stands in for a child that a replacement goes on calling, whatever that child computes.

    It scales each channel, repeating or cutting its input to `width`, and tells `note` what it
    was given.
    """

    def __init__(
        self, width: int | None, random: Random, dtype: torch.dtype, note: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        # Near one in size, so that the input decides which range the next step sees.
        draw = random(() if width is None else (width,))
        self.weight = (draw.sign() + draw.tanh() / 2).to(dtype)
        self._width = width
        self._note = note

    def __call__(self, x: Tensor) -> Tensor:
        self._note(x)
        if self._width is None:
            return x * self.weight
        repeated = torch.cat([x] * -(-self._width // x.shape[-1]), -1)
        return repeated[..., : self._width].to(self.weight.dtype) * self.weight


def fingerprint(value: Any) -> Hashable:
    """Return a key that is equal for modules whose stand-ins behave alike."""
    if isinstance(value, nn.Module):
        parts = (settings(value), value._parameters, value._buffers, value._modules)
        return type(value), *map(fingerprint, parts)
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        return Tensor, value.shape
    if isinstance(value, dict):
        return tuple((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, list | tuple | set):
        return tuple(map(fingerprint, value))
    if isinstance(value, functools.partial):
        return fingerprint((value.func, value.args, value.keywords))
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return repr(value)
    return id(value)
