"""Norms over the last axis: modules without children that have an epsilon, or say they are one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.utils import parametrize

from kitchen.integrations.patching.autocast import AcceleratorAutocast
from kitchen.integrations.patching.forward import Forward, has_hooks
from kitchen.integrations.patching.mode import refuse_if_deterministic
from kitchen.integrations.patching.probe import FLOATS, Probe, Trial, check_forward, value_trials
from kitchen.integrations.patching.recogniser import (
    Function,
    Replacement,
    Site,
    UnconfirmedError,
)
from kitchen.integrations.patching.stand_in import Random, own_tensors, settings, stand_in
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.norm import layer_norm_op, rms_norm_op

# For a forward that has its epsilon written into it.
_USUAL_EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)
# For a norm that has no parameters, and so takes any width.
_ANY_WIDTH = 48
_READER = "kitchen_operands"

#: The result's dtype for each pair of the input's and the parameters'.
_Dtypes = tuple[tuple[tuple[torch.dtype, torch.dtype], torch.dtype], ...]


class Operands(NamedTuple):
    """What a norm's op takes besides its input, and what the module's result is like."""

    centred: bool
    weight: Tensor | None
    bias: Tensor | None
    offset: float
    eps: float
    dtype: torch.dtype
    contiguous: bool


@dataclass(frozen=True)
class Norm(Replacement):
    """`weight` and `bias` name attributes. `eps` names one, or is the number itself.

    The op keeps its input's order in memory. If the module's result is `contiguous` all the same,
    its caller may rely on that for a `view`.
    """

    centred: bool
    weight: str | None
    bias: str | None
    offset: float
    eps: str | float
    dtypes: _Dtypes
    accelerator_autocast_dtypes: _Dtypes
    contiguous: bool = False

    @property
    def description(self) -> str:
        if self.centred:
            return "layer_norm"
        return "rms_norm, weight_offset=1" if self.offset else "rms_norm"

    @property
    def ops(self) -> tuple[str, ...]:
        return ("layer_norm" if self.centred else "rms_norm",)

    def build(self, stock: Function) -> Function:
        norm = (layer_norm_op if self.centred else rms_norm_op).call
        centred, offset, weight_name, bias_name = self.centred, self.offset, self.weight, self.bias
        eps_source, contiguous = self.eps, self.contiguous
        plain, widened = dict(self.dtypes), dict(self.accelerator_autocast_dtypes)
        autocast_matters = plain != widened

        def read(module: nn.Module, x: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
            weight: Any = module._parameters.get(weight_name or "")  # Quicker than an attribute.
            if weight is None and weight_name:
                weight = getattr(module, weight_name)
            bias = getattr(module, bias_name) if bias_name else None
            dtypes = widened if autocast_matters and _in_accelerator_autocast(x) else plain
            wanted = dtypes.get((dtype, dtype if weight is None else weight.dtype))
            eps = getattr(module, eps_source) if isinstance(eps_source, str) else eps_source
            if eps is None and wanted is not None:  # As in torch.nn.RMSNorm.
                eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
            return centred, weight, bias, offset, eps, wanted, contiguous

        def forward(module: nn.Module, x: Tensor) -> Any:
            dtype = x.dtype
            _, weight, bias, _, eps, wanted, _ = read(module, x, dtype)
            if wanted is None:
                beside = "" if weight is None else f" with a weight of {weight.dtype}"
                refuse_if_deterministic(module, f"it got an input of {dtype}{beside}")
                return stock(module, x)
            if wanted != dtype:  # Round once, to the stock module's dtype.
                x = x.to(torch.promote_types(dtype, wanted))
            result = norm(x, weight, bias, eps) if centred else norm(x, weight, eps, offset)
            if contiguous:
                result = result.contiguous()
            return result if wanted == dtype else result.to(wanted)

        vars(forward)[_READER] = read
        return forward


def operands_of(module: Any, x: Tensor, dtype: torch.dtype) -> Operands | None:
    """Describe a patched norm's call on x as `dtype`, if nothing would notice its absence."""
    forward = getattr(module, "forward", None)
    if type(forward) is not Forward or has_hooks(module) or _has_any_global_hook():
        return None
    if type(module).__call__ is not nn.Module.__call__:
        return None
    read = getattr(forward.recipe.function, _READER, None)
    operands = None if read is None else Operands(*read(module, x, dtype))
    return None if operands is None or operands.dtype is None else operands


def _in_accelerator_autocast(x: Tensor) -> bool:
    return not (x.is_cpu or x.is_meta) and torch.is_autocast_enabled(x.device.type)


def resembles(module: nn.Module) -> bool:
    children = module._modules.keys() - {"parametrizations"}
    return not children and bool(_epsilons(module) or "norm" in type(module).__name__.lower())


def recognise(site: Site) -> Norm | None:
    return _confirm(site.module) if resembles(site.module) else None


def among_children(module: nn.Module) -> dict[str, bool]:
    """Return the names of the children that are confirmed norms, and whether each is centred."""
    found = {}
    for name, child in module._modules.items():
        if child is not None and resembles(child):
            with contextlib.suppress(UnconfirmedError):  # The child's own entry has the reason.
                found[name] = _confirm(child).centred
    return found


def _epsilons(module: nn.Module) -> list[str]:
    return [
        name
        for name, value in settings(module).items()
        if any(word in ("eps", "epsilon") for word in name.lower().split("_"))
        and (value is None or isinstance(value, int | float))
    ]


@remembered
def _confirm(module: nn.Module) -> Norm:
    if parametrize.is_parametrized(module):
        raise UnconfirmedError("its parameters are parametrized")
    if type(module).forward is nn.GroupNorm.forward:  # UNets and VAEs are full of these.
        raise UnconfirmedError("it normalises groups of channels, and not the last axis")
    check_forward(module)
    stock = type(module).forward
    template = stand_in(module, Random())
    width = _width(template)
    probe = Probe(stock, _trials(template, width))
    dtypes = (probe.dtypes(), _accelerator_autocast_dtypes(template, width))
    norm = probe.choose(_candidates(template, dtypes), "rms_norm and layer_norm")
    transposed = Random()((2, 3, width)).transpose(0, 1)
    return replace(norm, contiguous=stock(template, transposed).is_contiguous())


def _width(module: nn.Module) -> int:
    tensors = own_tensors(module)
    if len(tensors) > 2:
        raise UnconfirmedError(
            f"it has more tensors than a weight and a bias: {', '.join(tensors)}"
        )
    shapes = {tuple(tensor.shape) for tensor in tensors.values()}
    if isinstance(declared := getattr(module, "normalized_shape", None), tuple | list):
        shapes.add(tuple(declared))
    shape, *others = sorted(shapes) or [(_ANY_WIDTH,)]
    if others or len(shape) != 1 or shape[0] < 2:
        found = " and ".join(str(list(shape)) for shape in sorted(shapes))
        raise UnconfirmedError(f"its shape is {found}, and not one row of channels")
    return shape[0]


def _dtype_pairs(module: nn.Module) -> list[tuple[torch.dtype, torch.dtype]]:
    if own_tensors(module):
        return list(itertools.product(FLOATS, FLOATS))
    return list(zip(FLOATS, FLOATS, strict=True))


def _trials(module: nn.Module, width: int) -> Iterator[Trial]:
    random = Random()

    def make(label: str, x: Tensor, training: bool) -> Trial:
        return Trial(label, (stand_in(module, random, training=training), x))

    yield from value_trials(width, random, make)
    if not own_tensors(module) and not hasattr(module, "normalized_shape"):
        # The width was our choice, and the module may have that very number written into it.
        yield make("on another width", random((1, 2, width + 1)), False)
    for pair in _dtype_pairs(module):
        arguments = (stand_in(module, random, pair[1]), random((1, 2, width), pair[0]))
        label = f"for an input of {pair[0]} with parameters of {pair[1]}"
        yield Trial(label, arguments, optional=True, key=pair)
        if {*pair} <= {torch.float32, torch.bfloat16}:
            yield Trial("under autocast", arguments, optional=True, autocast=True)


def _candidates(module: nn.Module, dtypes: tuple[_Dtypes, _Dtypes]) -> Iterator[Norm]:
    names: list[str | None] = [*own_tensors(module)]
    epsilons: list[str | float] = [*_epsilons(module), *_USUAL_EPSILONS]
    for eps, order in itertools.product(epsilons, itertools.permutations(names)):
        weight, bias = (*order, None, None)[:2]
        if bias is None:
            for offset in (0.0, 1.0) if weight else (0.0,):
                yield Norm(False, weight, None, offset, eps, *dtypes)
        yield Norm(True, weight, bias, 0.0, eps, *dtypes)


def _accelerator_autocast_dtypes(module: nn.Module, width: int) -> _Dtypes:
    random, found = Random(), []
    for pair in _dtype_pairs(module):
        copy, x = stand_in(module, random, pair[1]), random((1, 2, width), pair[0])
        try:
            with torch.no_grad(), AcceleratorAutocast():
                found.append((pair, copy(x).dtype))
        except Exception:  # The module refuses this pair, so it gets no entry.
            continue
    return tuple(found)
