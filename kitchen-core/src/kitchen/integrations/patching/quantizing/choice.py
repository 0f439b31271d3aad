"""Says which linear layers are quantized, and why each other one is not."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import nn

from kitchen.integrations.patching import forward
from kitchen.integrations.patching.probe import summary
from kitchen.integrations.patching.quantizing.readers import reads_weight
from kitchen.integrations.patching.recogniser import Site, UnconfirmedError
from kitchen.integrations.patching.recognisers import linear
from kitchen.integrations.patching.report import some
from kitchen.integrations.patching.tensors import KERNEL_DTYPES, PLAIN_TENSORS, describe_weight
from kitchen.integrations.patching.verdicts import remembering
from kitchen.nn import Int8Linear, Linear
from kitchen.ops.quant.checks import LONGEST_INT8_SUM


class Layer(NamedTuple):
    """A layer to quantize, by every name that it has. A `transposed` weight is `(K, N)`."""

    names: tuple[str, ...]
    transposed: bool


class Choice(NamedTuple):
    """It holds no module, so that each float weight can be freed as soon as it is converted."""

    layers: tuple[Layer, ...] = ()
    reasons: Mapping[str, str] = {}


def patterns(exclude: str | Iterable[str]) -> tuple[str, ...]:
    found = tuple(exclude) if isinstance(exclude, Iterable) else (exclude,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"`exclude` must be the names of modules, but is {exclude!r}")
    return (exclude,) if isinstance(exclude, str) else found


def _matches(name: str, pattern: str) -> bool:
    """Does the pattern match some whole parts of the name?"""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _check_pattern(pattern: str, names: Mapping[nn.Module, list[str]]) -> None:
    found = {n: module for module in names for n in names[module] if n and _matches(n, pattern)}
    if not found:
        raise ValueError(f"`exclude` has {pattern!r}, but no module of `model` has such a name")
    if late := [name for name, module in found.items() if isinstance(module, Int8Linear)]:
        raise ValueError(
            f"`exclude` has {pattern!r}, but {late[0]} is int8 already: load the model again for"
            " its floats"
        )


def choose(sites: Mapping[str, Site], exclude: tuple[str, ...]) -> Choice:
    """Call this on a thread of its own, since it runs probes."""
    model = sites[""].module
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    for pattern in exclude:
        _check_pattern(pattern, names)
    layers, reasons = [], {}
    with remembering(), warnings.catch_warnings(action="ignore"):
        for name, site in sites.items():
            try:
                if (transposed := _orientation(site)) is not None:
                    layer = Layer(tuple(names[site.module]), transposed)
                    if reason := next(_obstacles(model, layer, exclude), None):
                        raise UnconfirmedError(reason)
                    layers.append(layer)
            except UnconfirmedError as error:
                reasons[name] = str(error)
            except Exception as error:  # One odd module must not keep the others in floats.
                reasons[name] = f"it could not be examined: {summary(error)}"
    if not layers and not any(isinstance(module, Int8Linear) for module in names):
        why = [f"{name or 'the model'}: {reason}" for name, reason in reasons.items()]
        raise ValueError("`model` has no linear layer to quantize" + f" ({some(why)})" * bool(why))
    return Choice(tuple(layers), reasons)


def _orientation(site: Site) -> bool | None:
    """Return whether a linear layer's weight is transposed, or None for another kind of module."""
    if type(site.module).forward is Linear.forward:
        return False
    found = linear.recognise(site)
    return None if found is None else found.transposed


def _obstacles(model: nn.Module, layer: Layer, exclude: tuple[str, ...]) -> Iterator[str]:
    module = model.get_submodule(layer.names[0])
    if module is model:
        yield "it cannot be replaced in place: use `Int8Linear.from_float`"
    if any(_matches(name, pattern) for name in layer.names for pattern in exclude):
        yield "it is excluded"
    if "_hf_hook" in vars(module):
        yield "accelerate moves its weights"
    if _diffusers_hooks(module):
        yield "it has a hook of diffusers: quantize first"
    forward.free_slot(module)
    weight = module._parameters.get("weight")
    others = {*module._parameters, *module._buffers, *module._modules} - {"weight", "bias"}
    if weight is None or others:
        yield "it holds more than the parameters `weight` and `bias`"
    elif type(weight) not in PLAIN_TENSORS or weight.dtype not in KERNEL_DTYPES:
        yield describe_weight(weight)
    elif weight.shape[0 if layer.transposed else 1] > LONGEST_INT8_SUM:
        yield f"it has more than {LONGEST_INT8_SUM} inputs"
    for name in layer.names:
        parts = name.split(".")
        for depth in range(len(parts)):
            owner = model.get_submodule(".".join(parts[:depth]))
            if reads_weight(owner, parts[depth:]):
                yield f"{type(owner).__name__} reads its weight"
            if "group_offloading" in _diffusers_hooks(owner):
                yield "a hook of diffusers moves its weights: quantize first"


def _diffusers_hooks(module: nn.Module) -> Mapping[str, object]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})
