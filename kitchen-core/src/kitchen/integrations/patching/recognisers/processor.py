"""Attention modules of diffusers, whose `forward` hands all the work to a `processor` object.

The module keeps its processor, which users read, swap and configure. Its `forward` calls a copy of
that processor's `__call__`, with Kitchen's attention, and the norms of q and k fused into RoPE.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from kitchen.integrations.patching.recogniser import Function, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.recognisers import norm
from kitchen.integrations.patching.rewriting import attention, rotation
from kitchen.integrations.patching.rewriting.fusion import Fusion
from kitchen.integrations.patching.rewriting.source import Source
from kitchen.integrations.patching.verdicts import remembered

#: Why a model with such a module cannot be bound to a guarantee.
NOT_DETERMINISTIC = (
    "a processor of diffusers. Kitchen does not cover a diffusion model's timestep embedding, its"
    " RoPE tables or the gradients of its gates: patch it without `deterministic`"
)


@dataclass(frozen=True)
class _Processor:
    """What was found out about one class of processor. `rotations` are by the key of their call."""

    kind: type
    rotations: tuple[tuple[str, tuple[rotation.Form, ...]], ...]
    fused: tuple[str, ...]
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Processors(Replacement):
    """The module's processor comes first, and then the others that its class declares."""

    norms: tuple[str, ...]
    processors: tuple[_Processor, ...]

    @property
    def description(self) -> str:
        current = self.processors[0]
        return f"{', '.join(current.fused)}, in {current.kind.__name__}" if current.fused else ""

    @property
    def reasons(self) -> tuple[str, ...]:
        return self.processors[0].reasons

    def build(self, stock: Function) -> Function:
        copies = tuple(
            (each.kind.__call__, _copy(each, self.norms)) for each in self.processors if each.fused
        )

        def process(processor: Any, /, *args: Any, **kwargs: Any) -> Any:
            for original, copy in copies:
                if type(processor).__call__ is original:
                    return copy(processor, *args, **kwargs)
            return processor(*args, **kwargs)

        return _calling(stock, process)


def _calling(forward: Function, process: Function) -> Function:
    source = Source(forward)
    meant = f"{source.code.co_varnames[0]}.processor"
    if not source.redirect(lambda callee: ast.unparse(callee) == meant, "_kitchen_process"):
        raise UnconfirmedError("its forward does not call its processor")
    return source.function({"_kitchen_process": process})


def _copy(processor: _Processor, norms: tuple[str, ...]) -> Function:
    source, rotations = Source(processor.kind.__call__), dict(processor.rotations)
    names = Fusion(source, 1, norms, lambda call: rotations.get(call.key, ())).names
    if "attention" in processor.fused:
        names |= attention.redirect(source)
    return source.function(names)


def resembles(module: nn.Module) -> bool:
    return hasattr(type(module), "set_processor") and callable(getattr(module, "processor", None))


def recognise(site: Site) -> Processors | None:
    module = site.module
    if not resembles(module):
        return None
    return _confirm(type(module), type(module.processor), norm.among_children(module))


@remembered
def _confirm(owner: type[nn.Module], current: type, centred: dict[str, bool]) -> Processors:
    _calling(owner.forward, current)
    processors = [_examine(current, centred)]
    for kind in getattr(owner, "_available_processors", None) or ():
        if kind is not current:
            with contextlib.suppress(UnconfirmedError):  # Should it be set, it runs as it is.
                processors.append(_examine(kind, centred))
    return Processors(tuple(centred), tuple(processors))


@remembered
def _examine(kind: type, centred: dict[str, bool]) -> _Processor:
    if kind.__call__ is nn.Module.__call__:
        raise UnconfirmedError(f"{kind.__name__} has no `__call__` of its own")
    if not inspect.isfunction(inspect.getattr_static(kind, "__call__")):
        raise UnconfirmedError(f"the `__call__` of {kind.__name__} is not a plain method")
    rotations: dict[str, tuple[rotation.Form, ...]] = {}
    reasons = []

    def judge(call: rotation.Call) -> tuple[rotation.Form, ...]:
        key = call.key
        try:
            rotations[key] = rotations.get(key) or rotation.confirm(call)
        except UnconfirmedError as error:
            reasons.append(f"{call.function.__name__}: {error}")
        return rotations.get(key, ())

    source = Source(kind.__call__)
    fusion = Fusion(source, 1, centred, judge)
    reasons += [
        f"{name} is not called as a plain function of x and tables"
        for name in sorted(fusion.unjudged)
    ]
    ops = {"adaln" if centred[name] else "rms_adaln" for name in fusion.modulated}
    ops |= {"rope" if all(map(centred.get, norms)) else "rms_rope" for norms in fusion.rotated}
    fused = sorted(ops)
    try:
        if not attention.redirect(source):
            raise UnconfirmedError(f"{kind.__name__} computes attention in a way of its own")
        fused.append("attention")
    except UnconfirmedError as error:
        reasons.append(str(error))
    source.function({})
    return _Processor(kind, tuple(rotations.items()), tuple(fused), tuple(reasons))
