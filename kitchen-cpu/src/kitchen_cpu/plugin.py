"""The entry point. The native library is loaded only when a CPU tensor is first seen."""

from __future__ import annotations

import functools
import os

import torch

from kitchen.backend import Backend, Kernel, cpu_capabilities, hookimpl

KITCHEN_API = 1

_VARIABLE = "KITCHEN_CPU_ISA"


def _forced() -> str:
    return os.environ.get(_VARIABLE, "").strip().lower()


@functools.cache
def _instruction_set() -> str:
    from kitchen_cpu import _native

    supported = _native.instruction_sets()
    if _forced() and _forced() not in supported:
        raise ValueError(
            f"{_VARIABLE} is {_forced()!r}, but must be one that this CPU runs:"
            f" {', '.join(supported)}"
        )
    return _forced() or supported[0]


def _probe() -> str | None:
    from kitchen_cpu.threads import share_torch_threads

    _instruction_set()
    return share_torch_threads()


def _kernels() -> list[Kernel]:
    from kitchen_cpu import _native, kernels, ranking, untested

    def launcher(name: str) -> kernels.Launcher:
        return functools.partial(_native.Launch, _native.find(_instruction_set(), name))

    # Plain C++ is slower than PyTorch, so unless asked for it serves only deterministic mode.
    if _instruction_set() == "generic" and not _forced():
        return kernels.table(launcher, priority=-1)
    ranked = ranking.ranked(kernels.table(launcher), cpu_capabilities())
    return untested.marked(ranked, _instruction_set())


def _describe() -> str:
    from kitchen_cpu import dot_units

    best = dot_units.present(_instruction_set())[-1:]
    return ", int8 by ".join((f"{_instruction_set()} kernels", *best))


def _fingerprint(device: torch.device) -> str:
    from kitchen_cpu import untested

    return untested.fingerprint(_instruction_set())


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "cpu",
        devices=("cpu",),
        priority=100,
        probe=_probe,
        kernels=_kernels,
        describe=_describe,
        fingerprint=_fingerprint,
    )
