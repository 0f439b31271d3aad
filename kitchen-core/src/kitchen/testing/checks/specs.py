"""Faults in an op's own spec, which would let its kernels pass without being judged."""

from __future__ import annotations

from collections.abc import Callable, Container
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kitchen.dispatch import registry
from kitchen.dispatch.kernel import Candidate
from kitchen.dispatch.meta import dtype_name
from kitchen.dispatch.op import Op
from kitchen.testing import variants
from kitchen.testing.memory import is_real
from kitchen.testing.suite import Samples, samples_of


class _Narrowing(TorchFunctionMode):
    """Notes each call that makes a narrower float of an fp64 tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_wide = args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64
        is_narrow = isinstance(result, Tensor) and is_real(result.dtype) and result.itemsize < 8
        name = getattr(func, "__name__", repr(func))
        # The others take nothing but a shape or a device from their argument.
        if is_wide and is_narrow and not name.startswith("new_") and not name.endswith("_like"):
            self.found.append(f"{dtype_name(result.dtype)} in `{name}`")
        return result


def _narrowing(op: Op, samples: Samples) -> str | None:
    """The oracle is the reference on fp64 arguments. After `x.float()` it is one more kernel."""
    if samples.accuracy.exact is not None or not samples.accuracy.forward:
        return None
    sample = next((sample for sample in samples.valid if sample.varied), samples.valid[0])
    given = variants.base_case(samples, sample, sample.dtypes[0]).oracle.arguments()
    with _Narrowing() as watch:
        op.reference(*given)
    if not watch.found:
        return None
    return (
        f"the op's reference rounds fp64 to {watch.found[0]}, but must keep it to be the oracle:"
        " use `kitchen.backend.widen`, or give `Accuracy` an `exact` function"
    )


def _package(owner: object) -> str:
    module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return str(module).partition(".")[0]


def fault(candidate: Candidate, reached: Container[str]) -> str | None:
    """Say why the spec cannot judge this kernel. `reached` has the ops that some case called.

    Only a plugin that defines the op answers for that. Others may serve any op, as uc does.
    """
    op = candidate.kernel.op
    plugin = next(plugin for plugin in registry.plugins() if plugin.name == candidate.backend)
    if plugin.name in registry.builtin or _package(plugin.hooks) != _package(op.reference):
        return None
    if samples := samples_of(op):
        return _narrowing(op, samples)
    if op.name not in reached:
        return "no sample calls this op, so its kernel never ran: give the `Op` its `samples`"
    return None
