"""Notes each operator that a model runs and whose bits may vary, with the module that ran it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from kitchen.dispatch.selection import NoKernelError
from kitchen.integrations.patching.coverage.exact import objection
from kitchen.integrations.patching.report import some

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Finding(NamedTuple):
    """What ran, in the module of this name and type."""

    name: str
    type: str
    what: str


class Watch(TorchDispatchMode):
    """`findings` has all that ran. `reaching` tells what bears on some tensors."""

    def __init__(self, model: nn.Module, portable: bool) -> None:
        super().__init__()
        self.findings: dict[Finding, None] = {}
        self._model = model
        self._portable = portable
        self._names = {id(module): name for name, module in model.named_modules()}
        self._sources = WeakIdKeyDictionary()  # Of each storage: the findings that it depends on.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode an operator arrives whole, where autograd would have taken it apart.
        if _is_composite(func):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        result = self.run(func, args, kwargs, inputs)
        outputs = tensors_in(result)
        floats = any(t.is_floating_point() or t.is_complex() for t in inputs + outputs)
        sources = self._sources_of(inputs) if self.findings else set()
        if what := objection(func, args, kwargs, floats, self._portable):
            finding = self.finding(what)
            self.findings[finding] = None
            sources.add(finding)
        if sources:
            for storage in _storages(outputs):
                self._sources[storage] = sources
        return result

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        return func(*args, **kwargs)

    def finding(self, what: str) -> Finding:
        return self.blame(self.running(), what)

    def running(self) -> nn.Module:
        return self.innermost(_callers())

    def innermost(self, frames: Iterable[FrameType]) -> nn.Module:
        """Return the first module of the model that one of these frames got as `self`."""
        for frame in frames:
            code = frame.f_code
            if code.co_argcount and code.co_varnames[0] in ("self", "module"):
                owner = frame.f_locals.get(code.co_varnames[0])
                if isinstance(owner, nn.Module) and id(owner) in self._names:
                    return owner
        return self._model

    def blame(self, module: nn.Module, what: str) -> Finding:
        return Finding(self._names[id(module)], type(module).__name__, what)

    def reaching(self, results: Any) -> list[Finding]:
        sources = self._sources_of(tensors_in(results))
        return [finding for finding in self.findings if finding in sources]

    def _sources_of(self, tensors: list[Tensor]) -> set[Finding]:
        return {found for storage in _storages(tensors) for found in self._sources.get(storage, ())}


@functools.cache
def _is_composite(operator: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return operator.namespace == "aten" and has_kernel(operator.name(), _COMPOSITE)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in nested containers, or in the attributes of a result's own class."""
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, Mapping):
            found += tensors_in(dict(leaf))
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            found += [each for each in tree_leaves(vars(leaf)) if isinstance(each, Tensor)]
    return found


def _storages(tensors: list[Tensor]) -> list[Any]:
    return [t.untyped_storage() if t.layout == torch.strided else t for t in tensors]


def _callers() -> Iterable[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def refusal(
    model: nn.Module, level: str, findings: Iterable[Finding], reasons: Mapping[str, str]
) -> NoKernelError:
    """Return the error that names each part, with the reason for which `patch` left it."""
    parts: dict[tuple[str, str], tuple[dict[str, None], dict[str, None]]] = {}
    for finding in findings:
        names, whats = parts.setdefault((finding.type, reasons.get(finding.name, "")), ({}, {}))
        names[finding.name] = whats[finding.what] = None
    lines = [f"{level} mode cannot cover all of {type(model).__name__}:"]
    for (kind, reason), (names, whats) in parts.items():
        place = f" at {some([name for name in names if name])}" if any(names) else ""
        lines.append(f"  {kind}{place} uses {', '.join(whats)}")
        lines += [f"    It is not replaced: {reason}"] if reason else []
    return NoKernelError("\n".join(lines))
