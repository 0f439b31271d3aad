"""Gives one module instance another `forward`. Its class, children and tensors stay as they are."""

from __future__ import annotations

import inspect
import weakref
from types import CodeType, MethodType
from typing import Any

from torch import Tensor, nn

from kitchen.dispatch.modes import Block, Level, deterministic, state
from kitchen.integrations.patching.mode import is_served
from kitchen.integrations.patching.recogniser import (
    Attribute,
    Function,
    Replacement,
    UnconfirmedError,
)

_HANDLE = "_kitchen_forward"
# accelerate puts its wrapper in `forward`, and keeps what the wrapper calls in `_old_forward`.
# diffusers does likewise, but keeps that in the first record of a registry.
_REGISTRY = "_diffusers_hook"

#: What we, accelerate and diffusers add to an instance. None of it says what the module computes.
INSTANCE_ATTRIBUTES = (_HANDLE, "forward", "_old_forward", "_hf_hook", _REGISTRY)

#: The attributes of some object, and the name of one.
_Slot = tuple[dict[str, Any], str]


class Recipe:
    """The function that replaces a class's `forward`. Like modules of one model share it."""

    def __init__(
        self, owner: type[nn.Module], replacements: tuple[Replacement, ...], level: Level
    ) -> None:
        self._arguments = (owner, replacements, level)
        self.stock: Function = owner.forward
        self.clauses = deterministic(level).clauses
        self.ops = tuple(op for replacement in replacements for op in replacement.ops)
        self.attributes = {
            name: kind(level) for each in replacements for name, kind in each.attributes.items()
        }
        function = self.stock
        parameters = list(inspect.signature(function).parameters)
        self.first_parameter = parameters[1] if len(parameters) > 1 else None
        for replacement in replacements:
            function = replacement.build(function)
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
        if recipe.clauses:
            if recipe.clauses not in state.mode:  # Only the outermost module has to enter it.
                with Block(recipe.clauses):
                    return recipe.function(module, *args, **kwargs)
        elif recipe.ops and args and not state.mode:
            first = args[0]
            if isinstance(first, Tensor) and not is_served(recipe.ops, first.device):
                return recipe.stock(module, *args, **kwargs)
        if len(args) == 1 and not kwargs:  # Most calls. Python makes this one without unpacking.
            return recipe.function(module, args[0])
        return recipe.function(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_stock(self.module()))

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this of the module that it is given."""
        return _stock(self.module()).__func__.__code__

    @property
    def __func__(self) -> Function:
        """accelerate wraps this for mixed precision, and binds it to the module again."""
        stock = _stock(self.module()).__func__

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(module).get(_HANDLE, _stock(module))(*args, **kwargs)

        forward.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
        return forward

    def __getstate__(self) -> tuple[nn.Module | None, Recipe]:
        return self.module(), self.recipe

    def __setstate__(self, saved: tuple[nn.Module, Recipe]) -> None:
        self.module = weakref.ref(saved[0])
        self.recipe = saved[1]


def _stock(module: Any) -> MethodType:
    return MethodType(type(module).forward, module)


def _inner_slots(module: nn.Module) -> list[_Slot]:
    """Return where the wrappers that we know keep what they call."""
    own = vars(module)
    slots = [(own, "_old_forward")] if "_old_forward" in own else []
    for record in getattr(own.get(_REGISTRY), "_fn_refs", ())[:1]:
        kept = vars(record)
        slots.append((kept, "original_forward" if kept.get("original_forward") else "forward"))
    return [(holder, name) for holder, name in slots if name in holder]


def free_slot(module: nn.Module) -> _Slot:
    """Return the attribute that holds the module's own `forward`. Raise if someone replaced it."""
    own, stock = vars(module), _stock(module)
    for holder, name in _inner_slots(module) or [(own, "forward")]:
        if isinstance(holder.get(name), Forward) or holder.get(name, stock) == stock:
            return holder, name
    if "_kernel_repo" in own:
        raise UnconfirmedError("it runs a hub kernel: load the model with `use_kernels=False`")
    raise UnconfirmedError("something else has replaced its forward")


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def install(module: nn.Module, recipe: Recipe) -> None:
    own, (holder, name) = vars(module), free_slot(module)
    holder[name] = own[_HANDLE] = Forward(module, recipe)
    own.update(recipe.attributes)


def is_installed(module: nn.Module) -> bool:
    return _HANDLE in vars(module)


def remove(module: nn.Module) -> None:
    own = vars(module)
    forward = own.pop(_HANDLE, None)
    if forward is None:
        return
    for name in forward.recipe.attributes:
        if isinstance(own.get(name), Attribute):
            own[name].undo(own, name)
    if own.get("forward") is forward:
        del own["forward"]
    for holder, name in _inner_slots(module):
        if holder[name] is forward:
            holder[name] = _stock(module)
    # A wrapper that we cannot see into may still call it. A shallow copy's is not ours to change.
    if forward.module() is module:
        forward.recipe = Recipe(type(module), (), None)
