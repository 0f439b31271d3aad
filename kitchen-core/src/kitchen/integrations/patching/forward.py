"""Gives one module instance another `forward`. Its class, children and tensors stay as they are."""

from __future__ import annotations

import inspect
import weakref
from types import CodeType, MethodType
from typing import Any

from torch import nn

from kitchen.dispatch.modes import Level
from kitchen.integrations.patching.recogniser import Function, Replacement, UnconfirmedError

_HANDLE = "_kitchen_forward"
# accelerate puts its wrapper in `forward`, and keeps what the wrapper calls in `_old_forward`.
_SLOTS = ("_old_forward", "forward")

#: What we and accelerate add to an instance. None of it says what the module computes.
INSTANCE_ATTRIBUTES = (_HANDLE, *_SLOTS, "_hf_hook")


class Recipe:
    """The function that replaces a class's `forward`. Like modules of one model share it."""

    def __init__(
        self, owner: type[nn.Module], replacements: tuple[Replacement, ...], level: Level
    ) -> None:
        self._arguments = (owner, replacements, level)
        function: Function = owner.forward
        parameters = list(inspect.signature(function).parameters)
        self.first_parameter = parameters[1] if len(parameters) > 1 else None
        for replacement in replacements:
            function = replacement.build(function, level)
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, self._arguments

    def __deepcopy__(self, memo: object) -> Recipe:
        return self


class Forward:
    """Like a bound method, but a copy or a pickle of the module keeps it, bound to the copy.

    The reference to the module is weak. A cycle would keep a deleted model's memory until the
    garbage collector next runs.
    """

    __slots__ = ("__weakref__", "module", "recipe")

    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        self.module = weakref.ref(module)
        self.recipe = recipe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recipe, module = self.recipe, self.module()
        if module is None:
            raise ReferenceError(
                "the patched module is gone: keep the module itself, and not only its `forward`"
            )
        if not args and recipe.first_parameter in kwargs:  # A replacement has its own name for it.
            args = (kwargs.pop(recipe.first_parameter),)
        return recipe.function(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_stock(self.module()))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this of the module that it is given."""
        return _stock(self.module()).__func__.__code__

    def __getstate__(self) -> tuple[nn.Module | None, Recipe]:
        return self.module(), self.recipe

    def __setstate__(self, state: tuple[nn.Module, Recipe]) -> None:
        self.module = weakref.ref(state[0])
        self.recipe = state[1]


def _stock(module: Any) -> MethodType:
    return MethodType(type(module).forward, module)


def free_slot(module: nn.Module) -> str:
    """Return the attribute that holds the module's own `forward`. Raise if someone replaced it."""
    state = vars(module)
    slot = "_old_forward" if "_old_forward" in state else "forward"
    if slot in state and not isinstance(state[slot], Forward) and state[slot] != _stock(module):
        raise UnconfirmedError("something else has replaced its forward")
    return slot


def install(module: nn.Module, recipe: Recipe) -> None:
    state = vars(module)
    state[free_slot(module)] = state[_HANDLE] = Forward(module, recipe)


def remove(module: nn.Module) -> None:
    state = vars(module)
    forward = state.pop(_HANDLE, None)
    if forward is None:
        return
    if state.get("forward") is forward:
        del state["forward"]
    if state.get("_old_forward") is forward:
        state["_old_forward"] = _stock(module)
    # A wrapper that we cannot see into may still call it. A shallow copy's is not ours to change.
    if forward.module() is module:
        forward.recipe = Recipe(type(module), (), None)
