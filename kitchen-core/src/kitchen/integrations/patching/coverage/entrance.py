"""Watches the first call of each kind that a patched model gets in deterministic mode.

A rehearsal cannot know the real arguments, dropout in training, an adapter that is added later, or
a `with` block round a model that was patched without a mode.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling
from torch.nn.modules.dropout import _DropoutNd
from torch.utils.weak import WeakIdKeyDictionary

from kitchen.dispatch import forking, modes
from kitchen.dispatch.kernel import Guarantee
from kitchen.integrations.patching.coverage.watch import Watch, refusal
from kitchen.integrations.patching.mode import is_deterministic
from kitchen.integrations.patching.recogniser import Function, Replacement


class _Thread(threading.local):
    inside = False


_thread = _Thread()


class _Eager:
    """Turns `torch.compile` off until the last thread leaves, since the stance is the process's."""

    def __init__(self) -> None:
        self._threads = 0
        self._stance = contextlib.ExitStack()

    def __enter__(self) -> None:
        with forking.lock:
            if not self._threads:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._threads += 1

    def __exit__(self, *exception: object) -> None:
        with forking.lock:
            self._threads -= 1
            if not self._threads:
                self._stance.close()


_eager = _Eager()


class _Passed:
    """The kinds of call that have passed, while a model's modules and their forwards stay."""

    def __init__(self, model: nn.Module) -> None:
        self.kinds: set[Hashable] = set()
        self._tables = [module._modules for module in model.modules() if module._modules]
        self._attributes = [vars(module) for module in model.modules() if module is not model]
        self._parts = self._list_parts()
        self._dropouts = [module for module in model.modules() if isinstance(module, _DropoutNd)]

    def switches(self) -> Hashable:
        """Return what may turn dropout on in a part of the model."""
        training = map(dict.get, self._attributes, itertools.repeat("training"))
        return (*training, *(dropout.p > 0 for dropout in self._dropouts))

    def is_current(self) -> bool:
        return self._parts == self._list_parts()

    def _list_parts(self) -> list[object]:
        children = itertools.chain.from_iterable(map(dict.values, self._tables))
        return [*children, *map(dict.get, self._attributes, itertools.repeat("forward"))]


@dataclass(frozen=True)
class Entrance(Replacement):
    @property
    def description(self) -> str:
        return ""

    def build(self, stock: Function) -> Function:
        records = WeakIdKeyDictionary()

        def enter(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not is_deterministic() or _thread.inside:
                return stock(module, *args, **kwargs)
            passed = records.get(module)
            if passed is None or not passed.is_current():
                passed = records[module] = _Passed(module)
            given = frozenset(name for name, value in kwargs.items() if value is not None)
            kind = (modes.state.mode, module.training, passed.switches(), len(args), given)
            _thread.inside = True
            try:
                # The callback is set where torch.compile has fallen back to eager code.
                if kind in passed.kinds or get_eval_frame_callback():
                    return stock(module, *args, **kwargs)
                result = _watched(stock, module, args, kwargs)
            finally:
                _thread.inside = False
            passed.kinds.add(kind)
            return result

        return enter


def _watched(function: Function, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    guarantee = modes.guarantee()
    watch = Watch(model, guarantee is Guarantee.PORTABLE)
    # Dynamo would give up for good on a compiled layer that it met under a dispatch mode.
    with _eager, watch:
        result = function(model, *args, **kwargs)
    # What a hook computes on the side, for a log, is no concern of ours.
    if findings := watch.reaching(result):
        raise refusal(model, str(guarantee), findings, _reasons(model))
    return result


def _reasons(model: nn.Module) -> dict[str, str]:
    """Say what to do about the parts that have changed since `patch`."""
    reasons = {}
    for name, module in model.named_modules():
        if isinstance(module, _DropoutNd):
            reasons[name] = "set its `p` to 0, or call `eval()` on it"
        elif isinstance(module, nn.Linear | nn.Embedding) and "forward" not in vars(module):
            reasons[name] = "if it is new, as after `resize_token_embeddings`, patch again"
    return reasons


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Let a patched model run even with arithmetic that deterministic mode does not cover."""
    before, _thread.inside = _thread.inside, True
    try:
        yield
    finally:
        _thread.inside = before


def rehearsing() -> None:
    """Leave the watching to the rehearsal, on its own thread."""
    _thread.inside = True
