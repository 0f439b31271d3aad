"""Walks a model, asks each recogniser about each module, and installs what they confirm."""

from __future__ import annotations

import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import nn

from kitchen.dispatch.modes import Level
from kitchen.integrations.patching import forward
from kitchen.integrations.patching.probe import summary
from kitchen.integrations.patching.recogniser import Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.recognisers import RECOGNISERS
from kitchen.integrations.patching.report import Entry, Report
from kitchen.integrations.patching.stand_in import own_tensors
from kitchen.integrations.patching.verdicts import remembering

_UNKNOWN = "no replacement for this kind of module"


class _Verdict(NamedTuple):
    replacements: tuple[Replacement, ...]
    reasons: tuple[str, ...]


def patch(model: nn.Module, *, deterministic: Level = None) -> Report:
    """Run a model's norms, gated MLPs, activations and RoPE on Kitchen's ops, in place.

    A module is recognised by its structure, and replaced only if Kitchen's op agrees with it on a
    probe with random parameters. Only this instance changes, and its classes, parameters and
    state dict stay the same. Patching again starts afresh, with the new mode.

    Args:
        model: Any module, on any device. It is neither run nor are its weights read.
        deterministic: "invariant" (or True) or "portable" binds that mode to the replaced ops,
            forward and backward. Linears and attention remain PyTorch's, and are not covered.

    Returns:
        What was replaced and what was left, with reasons. Print it.
    """
    _check_model(model)
    level = _level(deterministic)
    sites = _sites(model)
    # A new thread has none of the caller's autocast, inference mode, default device or tracers.
    with ThreadPoolExecutor(1, "kitchen-probe") as thread:
        verdicts = thread.submit(_judge_all, sites).result()

    unpatch(model)
    recipes: dict[tuple[type[nn.Module], tuple[Replacement, ...]], forward.Recipe] = {}
    absorbed: set[nn.Module] = set()
    replaced: list[Entry] = []
    left: list[Entry] = []
    for name, (replacements, reasons) in verdicts.items():
        module = sites[name].module
        if replacements:
            key = (type(module), replacements)
            if key not in recipes:
                recipes[key] = forward.Recipe(*key, level)
            forward.install(module, recipes[key])
            absorbed.update(module.get_submodule(c) for r in replacements for c in r.absorbed)
        if module not in absorbed:
            replaced += [Entry(name, type(module).__name__, r.description) for r in replacements]
            left += [Entry(name, type(module).__name__, reason) for reason in reasons]
    return Report(tuple(replaced), tuple(left), str(level) if level else None)


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, so that the model computes its stock bits again."""
    _check_model(model)
    for module in model.modules():
        forward.remove(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but is {type(model).__name__}")


def _level(deterministic: Level) -> Level:
    if deterministic is None or isinstance(deterministic, bool):
        return "invariant" if deterministic else None
    if deterministic not in ("invariant", "portable"):
        raise ValueError(
            "`deterministic` must be 'invariant', 'portable', a bool or None,"
            f" but is {deterministic!r}"
        )
    return deterministic


def _sites(model: nn.Module) -> dict[str, Site]:
    sites = {"": Site(model, ())}
    for name, module in model.named_modules():
        if name:
            parent = sites[name.rpartition(".")[0]]
            sites[name] = Site(module, (parent.module, *parent.ancestors))
    return sites


def _judge_all(sites: dict[str, Site]) -> dict[str, _Verdict]:
    # The stock code may warn about a probe's odd dtypes, which the user never passed.
    with remembering(), warnings.catch_warnings(action="ignore"):
        return {name: _judge(site) for name, site in sites.items()}


def _judge(site: Site) -> _Verdict:
    if isinstance(site.module, torch.jit.ScriptModule):
        return _Verdict((), ("it is compiled by TorchScript",))
    replacements, reasons = [], []
    for recognise in RECOGNISERS:
        try:
            if replacement := recognise(site):
                forward.free_slot(site.module)
                replacements.append(replacement)
        except UnconfirmedError as error:
            reasons.append(str(error))
        except Exception as error:  # One odd module must not cost the model its other patches.
            reasons.append(f"it could not be examined: {summary(error)}")
    if not replacements and not reasons and _computes(site.module):
        reasons.append(_UNKNOWN)
    return _Verdict(tuple(replacements), tuple(dict.fromkeys(reasons)))


def _computes(module: nn.Module) -> bool:
    """Is this more than a container of other modules?"""
    if type(module).forward is nn.Module.forward:
        return False
    return bool(own_tensors(module)) or not any(True for _ in module.children())
