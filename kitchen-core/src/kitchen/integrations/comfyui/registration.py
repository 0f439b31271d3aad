"""Kitchen's backend in comfy-kitchen's registry: putting it there, and taking it out."""

from __future__ import annotations

import functools
import inspect
import logging
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kitchen.dispatch import forking, registry
from kitchen.integrations.comfyui import choice
from kitchen.integrations.comfyui.counterparts import Counterpart, counterparts
from kitchen.integrations.comfyui.library import EAGER, NAME, Library
from kitchen.integrations.comfyui.report import Report

_COMPILING = "torch.compile is tracing the call"

_logger = logging.getLogger("kitchen.comfyui")
# It only grows, because another thread may be about to fetch a function that it has chosen.
_functions = types.SimpleNamespace()
_installed: Library | None = None


class _Entry:
    """One op of our backend. The registry asks `refusal`, and its caller then calls `run`."""

    def __init__(
        self, library: Library, counterpart: Counterpart, names: tuple[str, ...], devices: set[str]
    ) -> None:
        self._library = library
        self._counterpart = counterpart
        self._name = counterpart.name
        self._names = names
        self._devices = devices
        self._judge = choice.Judge(counterpart, functools.partial(library.objection, self._name))
        # After a graph break in their code, Dynamo would compile each function that we call.
        self._untraced_refusal = torch.compiler.disable(self._refusal)
        self._untraced_run = torch.compiler.disable(self._run)

    def refusal(self, arguments: Mapping[str, Any]) -> str | None:
        return _COMPILING if is_dynamo_compiling() else self._untraced_refusal(arguments)

    def _refusal(self, arguments: Mapping[str, Any]) -> str | None:
        first = arguments.get(self._names[0])
        if not isinstance(first, torch.Tensor):
            return f"`{self._names[0]}` is not a tensor"
        device = "cpu" if first.is_cpu else first.device.type
        if device not in self._devices and choice.ANY_DEVICE not in self._devices:
            return f"Kitchen has no better kernel on {device}"
        # Ours have never been timed on an accelerator, so there they only replace eager code.
        if device != "cpu" and not self._library.is_preferred:
            # Eager's rules take longer than a launch, and the judge remembers what they say.
            backend = self._library.next_backend(self._name, arguments, before=EAGER)
            if backend is not None:
                return f"comfy-kitchen's backend {backend!r} has a native kernel for the call"
        return self._judge.refusal(arguments)

    def run(self, /, *positional: Any, **arguments: Any) -> Any:
        if positional:
            named = dict(zip(self._names, positional, strict=False))
            if len(named) < len(positional) or not named.keys().isdisjoint(arguments):
                raise TypeError(
                    f"{self._name} takes ({', '.join(self._names)}), but got {len(positional)}"
                    f" positional arguments and {list(arguments)}"
                )
            arguments = named | arguments
        if is_dynamo_compiling():
            return self._library.pass_on(self._name, arguments, _COMPILING)
        return self._untraced_run(arguments)

    def _run(self, arguments: Mapping[str, Any]) -> Any:
        # The registry hands a function out unasked if it is given no arguments, and its callers
        # may keep one for other calls.
        reason = self._refusal(arguments)
        if reason is not None:
            return self._library.pass_on(self._name, arguments, reason)
        return self._counterpart.run(**arguments)


def _signatures_agree(counterpart: Counterpart, theirs: tuple[str, ...]) -> bool:
    """We may have more parameters. They may not, since their functions always pass them all."""
    ours = tuple(inspect.signature(counterpart.run).parameters)
    return bool(theirs) and ours[: len(theirs)] == theirs


def _unserved(devices: set[str]) -> Iterator[str]:
    """Say what keeps Kitchen off a device, given those on which it has better kernels.

    Otherwise a long list of ops on the CPU would pass for success where models run on a GPU.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not devices:
        yield (
            "No backend here has a better kernel. Install kitchen-cpu, kitchen-cuda or"
            " kitchen-ascend."
        )
    elif accelerator is not None and devices.isdisjoint((accelerator.type, choice.ANY_DEVICE)):
        yield f"No backend here serves {accelerator.type}, so models that run there gain nothing."
    for info in registry.backends():
        if info.reason:
            yield f"Kitchen's backend {info.name!r} is off: {info.reason}"


def install() -> Report:
    """Make Kitchen the first backend of comfy-kitchen, for the ops where it has a better kernel.

    Calls that Kitchen declines go on to comfy-kitchen's own backends. It holds for every thread.
    A second call changes nothing, unless Kitchen's backends or comfy-kitchen's priorities have
    changed. The report is also logged, to the logger `kitchen.comfyui`.

    Raises:
        ModuleNotFoundError: comfy-kitchen is not installed.
        RuntimeError: It is a release that Kitchen cannot work with. Nothing has been changed.
    """
    global _installed
    library = Library()
    warnings, constraints = list(library.warnings), {}
    functions: dict[str, object] = {}
    taken: dict[str, list[str]] = {}
    offered = {c: devices for c in counterparts() if (devices := choice.device_types(c))}
    for counterpart, devices in offered.items():
        name = counterpart.name
        if (theirs := library.parameters(name)) is None:
            continue
        if not _signatures_agree(counterpart, theirs):
            warnings.append(f"{name} is left alone: it now takes ({', '.join(theirs)}).")
            continue
        entry = _Entry(library, counterpart, theirs, devices)
        functions[name] = entry.run
        constraints[name] = library.constraints(name, devices, entry.refusal)
        for device in devices:
            taken.setdefault(device, []).append(name)

    with forking.lock:
        vars(_functions).update(functions)
        if constraints:
            library.add(_functions, constraints)
        else:
            library.remove()
        _installed = library

    warnings += _unserved(set().union(*offered.values()))
    if library.is_disabled:
        warnings.append(f"It is disabled until comfy_kitchen.enable_backend({NAME!r}).")
    ops = {device: tuple(sorted(names)) for device, names in sorted(taken.items())}
    report = Report(library.version, ops, tuple(warnings))
    _logger.log(logging.WARNING if warnings else logging.INFO, "%s", report)
    return report


def uninstall() -> None:
    """Take Kitchen out of comfy-kitchen's registry. If it is not there, this does nothing."""
    global _installed
    with forking.lock:
        if _installed is not None:
            _installed.remove()
            _installed = None
            _logger.info("Kitchen has handed every op back to comfy-kitchen.")
