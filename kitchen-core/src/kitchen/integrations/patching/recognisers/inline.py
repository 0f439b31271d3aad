"""Arithmetic that a transformers model writes into a `forward`: a soft cap, a gate or a router.

In deterministic mode the module's own code runs under a `Substitution`. That needs no probe, since
each function is replaced by one that means the same. The names in the code only tell where the
cost is worth it, and `coverage` refuses whatever they miss.
"""

from __future__ import annotations

import dis
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.mode import is_deterministic
from kitchen.integrations.patching.overlay import globals_read, names_used
from kitchen.integrations.patching.recogniser import Function, Replacement, Site
from kitchen.integrations.patching.recognisers import experts
from kitchen.integrations.patching.substitution import Reach, Substitution, suspended
from kitchen.integrations.patching.verdicts import remembered

_DIVISION, _COMPLEX = "/", "view_as_complex"
_ELEMENTWISE = frozenset({"sigmoid", "tanh", "silu", "gelu", "square", _COMPLEX})
_ROUTING = frozenset({"topk", "softmax", "sum"})
# Latent attention gives all heads one rotated key.
_SHARED_KEY = frozenset({"expand", "ALL_ATTENTION_FUNCTIONS"})


@dataclass(frozen=True)
class Inline(Replacement):
    """With no `reach`, it only keeps the substitution of an outer module out."""

    reach: Reach | None

    @property
    def description(self) -> str:
        return "routing, in deterministic mode" if self.reach == "rows" else ""

    def build(self, stock: Function) -> Function:
        reach = self.reach

        @functools.wraps(stock)  # So that later replacements can look through it.
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_deterministic():
                return stock(module, *args, **kwargs)
            with suspended():
                if reach is None or (reach == "gradients" and not torch.is_grad_enabled()):
                    return stock(module, *args, **kwargs)
                has_rows = reach == "rows" and args and isinstance(args[0], Tensor)
                with Substitution(reach, tuple(args[0].shape[:-1]) if has_rows else ()):
                    return stock(module, *args, **kwargs)

        return forward


def recognise(site: Site) -> Inline | None:
    module, ancestors = site
    if type(module).forward is nn.Module.forward or not any(map(_is_model, (module, *ancestors))):
        return None
    if reach := _reach(module, ancestors[:1]):
        return Inline(reach)
    # A checkpoint runs a layer again outside the modules round it, and must find the same code.
    is_layer = ancestors and isinstance(ancestors[0], nn.ModuleList) and module._modules
    if is_layer and any(_reach(owner, ()) for owner in ancestors):
        return Inline(None)
    return None


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "main_input_name")


def _reach(module: nn.Module, parents: tuple[nn.Module, ...]) -> Reach | None:
    if experts.resembles(module):
        return None
    names = _names(type(module))
    if names & _ROUTING and any(
        experts.resembles(child) for owner in (module, *parents) for child in owner.children()
    ):
        return "rows"
    if names & _ELEMENTWISE or (_DIVISION in names and _is_model(module)):
        return "elements"
    # A parameter beside the children is broadcast over the tokens, as a scale or a sink.
    scales = any(True for _ in module.parameters(recurse=False)) and module._modules
    return "gradients" if scales or names >= _SHARED_KEY else None


@remembered
def _names(owner: type[nn.Module]) -> frozenset[str]:
    """Return the names in `forward`, and in the methods of the same file that it names."""
    names: set[str] = set()
    pending: list[Any] = [owner.forward]
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function):
            continue
        methods = (getattr(owner, name, None) for name in {*function.__code__.co_names} - names)
        pending += [m for m in methods if getattr(m, "__module__", None) == function.__module__]
        names.update(function.__code__.co_names)
        if any(step.argrepr in ("/", "/=") for step in dis.get_instructions(function)):
            names.add(_DIVISION)
    # RoPE in complex numbers is a global function.
    if any(_COMPLEX in names_used(f) for f in globals_read(owner.forward).values() if callable(f)):
        names.add(_COMPLEX)
    return frozenset(names)
