"""Walks a model, asks each recogniser about each module, and installs what they confirm."""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import torch
from torch import nn

from kitchen.dispatch.modes import Level
from kitchen.integrations.patching import forward, mode
from kitchen.integrations.patching.coverage.entrance import Entrance
from kitchen.integrations.patching.coverage.rehearsal import rehearse
from kitchen.integrations.patching.coverage.watch import Finding, refusal
from kitchen.integrations.patching.probe import summary
from kitchen.integrations.patching.quantizing import choice
from kitchen.integrations.patching.quantizing.conversion import Conversion
from kitchen.integrations.patching.recogniser import Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.recognisers import RECOGNISERS, processor
from kitchen.integrations.patching.report import Entry, Report
from kitchen.integrations.patching.stand_in import own_tensors
from kitchen.integrations.patching.verdicts import remembering
from kitchen.integrations.versions import outdated_transformers
from kitchen.nn import Int8Linear

_UNKNOWN = "no replacement for this kind of module"


class _Verdict(NamedTuple):
    replacements: tuple[Replacement, ...]
    reasons: tuple[str, ...]


def patch(
    model: nn.Module,
    *,
    deterministic: Level = None,
    quantize: Literal["int8"] | None = None,
    exclude: str | Iterable[str] = (),
    convrot: bool = True,
) -> Report:
    """Run a model on Kitchen's ops, in place: from its embeddings to its logits and its loss.

    A module is recognised by its structure, and replaced only if Kitchen's op agrees with it on a
    probe with random parameters. Only this instance changes. Without `quantize` its classes,
    config, parameters and state dict stay the same. Patching again starts afresh, in the new mode.

    Args:
        model: Any module, on any device. It is not run, and only `quantize` reads its weights.
        deterministic: "invariant" (or True) or "portable" binds that mode to the model, forward
            and backward. Its logits are then fp32, and its positions do not count padding.
        quantize: "int8" replaces its linear layers by `kitchen.nn.Int8Linear`, for inference. Their
            float weights are freed, so `unpatch` cannot bring them back.
        exclude: The layers to keep in floats, or modules that contain them. Each is a name or some
            whole parts of one, and may have wildcards: "lm_head", "layers.0", "mlp.*_proj".
        convrot: Rotate the quantized layers, which makes them more accurate. A layer whose inputs
            are no multiple of 4 is never rotated.

    Returns:
        What was replaced and what was left, with reasons. Print it.

    Raises:
        NoKernelError: If a mode is asked for, and a part of the model would not keep to it. The
            message names each such part, and the model is unchanged.
        RuntimeError: If the model is from a release of transformers that is too old.
    """
    _check_model(model)
    _check_transformers(model)
    level = _level(deterministic)
    excluded = choice.patterns(exclude)
    _check_quantization(quantize, excluded, convrot)
    # A new thread has none of the caller's autocast, inference mode, default device or tracers.
    with ThreadPoolExecutor(1, "kitchen-probe") as thread:
        chosen = choice.Choice()
        if quantize:
            chosen = thread.submit(choice.choose, _sites(model), excluded).result()
        conversion = Conversion(model, chosen, convrot)
        with conversion.on_trial():
            sites = _sites(model)
            recipes, report = thread.submit(_prepare, sites, level, chosen.reasons).result()
    was_patched = any(map(forward.is_installed, model.modules()))
    _remove(model)
    mode.forget_backends()
    if chosen.layers and was_patched:  # The earlier patch left cycles that hold the float layers.
        gc.collect()
    # The recipes suit only the finished model, so a conversion that fails must leave none.
    conversion.complete()
    for name, recipe in recipes.items():
        forward.install(sites[name].module, recipe)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, so that the model computes its stock bits again.

    Quantized layers stay as they are, with a warning.
    """
    _check_model(model)
    _remove(model)
    if any(isinstance(module, Int8Linear) for module in model.modules()):
        warnings.warn("the int8 layers stay: load the model again for its floats", stacklevel=2)


def _remove(model: nn.Module) -> None:
    for module in model.modules():
        forward.remove(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but is {type(model).__name__}")


def _check_transformers(model: nn.Module) -> None:
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    uses_it = any(kind.__module__.startswith("transformers.") for kind in kinds)
    if uses_it and (problem := outdated_transformers()):
        raise RuntimeError(problem)


def _level(deterministic: Level) -> Level:
    if deterministic is None or isinstance(deterministic, bool):
        return "invariant" if deterministic else None
    if deterministic not in ("invariant", "portable"):
        raise ValueError(
            "`deterministic` must be 'invariant', 'portable', a bool or None,"
            f" but is {deterministic!r}"
        )
    return deterministic


def _check_quantization(quantize: object, exclude: tuple[str, ...], convrot: object) -> None:
    if quantize not in ("int8", None):
        raise ValueError(f"`quantize` must be 'int8' or None, but is {quantize!r}")
    if not isinstance(convrot, bool):
        raise TypeError(f"`convrot` must be a bool, but is {convrot!r}")
    if quantize is None and (exclude or not convrot):
        raise ValueError(f"`{'exclude' if exclude else 'convrot'}` is given, but needs `quantize`")


def _sites(model: nn.Module) -> dict[str, Site]:
    sites = {"": Site(model, ())}
    for name, module in model.named_modules():
        if name:
            parent = sites[name.rpartition(".")[0]]
            sites[name] = Site(module, (parent.module, *parent.ancestors))
    return sites


def _prepare(
    sites: dict[str, Site], level: Level, unquantized: Mapping[str, str]
) -> tuple[dict[str, forward.Recipe], Report]:
    # The stock code may warn about a probe's odd dtypes, which the user never passed.
    with remembering(), warnings.catch_warnings(action="ignore"):
        verdicts = {
            name: _noted(_judge(site), unquantized.get(name)) for name, site in sites.items()
        }
        recipes, report = _recipes(sites, verdicts, level), _report(sites, verdicts, level)
        model = sites[""].module
        if level and (findings := _never_covered(sites) or rehearse(model, recipes, level)):
            reasons = {entry.name: entry.detail for entry in report.left}
            raise refusal(model, str(level), findings, reasons)
    return recipes, report


def _never_covered(sites: dict[str, Site]) -> list[Finding]:
    """A rehearsal cannot guess a diffusion model's inputs, and a compiled call is not watched."""
    return [
        Finding(name, type(site.module).__name__, processor.NOT_DETERMINISTIC)
        for name, site in sites.items()
        if processor.resembles(site.module)
    ]


def _noted(verdict: _Verdict, unquantized: str | None) -> _Verdict:
    if unquantized is None or unquantized in verdict.reasons:
        return verdict
    return verdict._replace(reasons=(*verdict.reasons, f"not quantized: {unquantized}"))


def _recipes(
    sites: dict[str, Site], verdicts: dict[str, _Verdict], level: Level
) -> dict[str, forward.Recipe]:
    share: Callable[..., forward.Recipe] = functools.cache(forward.Recipe)
    changes = bool(level) or any(verdict.replacements for verdict in verdicts.values())
    recipes = {}
    for name, (replacements, _) in verdicts.items():
        module = sites[name].module
        # A wrapper's `generate` calls the transformers model inside it, and not the wrapper.
        if changes and (not name or hasattr(type(module), "main_input_name")) and _is_ours(module):
            replacements = (*replacements, Entrance())
        if any(level or not replacement.is_stock for replacement in replacements):
            recipes[name] = share(type(module), replacements, level)
    return recipes


def _is_ours(module: nn.Module) -> bool:
    """Has the module a `forward` that we may replace?"""
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
        return False
    try:
        forward.free_slot(module)
    except UnconfirmedError:
        return False
    return True


def _report(sites: dict[str, Site], verdicts: dict[str, _Verdict], level: Level) -> Report:
    absorbed: set[nn.Module] = set()
    replaced: list[Entry] = []
    left: list[Entry] = []
    for name, (replacements, reasons) in verdicts.items():
        module = sites[name].module
        absorbed.update(module.get_submodule(c) for r in replacements for c in r.absorbed)
        if module not in absorbed:
            if detail := "; ".join(r.description for r in replacements if r.description):
                replaced.append(Entry(name, type(module).__name__, detail))
            if reasons:
                left.append(Entry(name, type(module).__name__, "; ".join(reasons)))
    return Report(tuple(replaced), tuple(left), str(level) if level else None)


def _judge(site: Site) -> _Verdict:
    if isinstance(site.module, torch.jit.ScriptModule):
        return _Verdict((), ("it is compiled by TorchScript",))
    is_kitchens = type(site.module).forward.__module__.startswith("kitchen.nn.")
    if is_kitchens and not isinstance(site.module, Int8Linear):
        return _Verdict((), ("it calls Kitchen already",))
    replacements: list[Replacement] = []
    reasons: list[str] = []
    for recognise in RECOGNISERS:
        try:
            if replacement := recognise(site):
                forward.free_slot(site.module)
                replacements.append(replacement)
                reasons += replacement.reasons
        except UnconfirmedError as error:
            reasons.append(str(error))
        except Exception as error:  # One odd module must not cost the model its other patches.
            reasons.append(f"it could not be examined: {summary(error)}")
    if not any(r.description for r in replacements) and not reasons and _computes(site.module):
        reasons.append(_UNKNOWN)
    return _Verdict(tuple(replacements), tuple(dict.fromkeys(reasons)))


def _computes(module: nn.Module) -> bool:
    """Is this more than a container of other modules?"""
    if type(module).forward is nn.Module.forward:
        return False
    return bool(own_tensors(module)) or not any(True for _ in module.children())
