"""The first-use check: what is known of a backend's untested kernels, in memory and on disk."""

from __future__ import annotations

import inspect
import json
import os
import platform
import threading
import warnings
from collections.abc import Callable, Sequence

import torch

from kitchen._version import __version__
from kitchen.dispatch import disk, examination
from kitchen.dispatch.examination import Standing
from kitchen.dispatch.kernel import Candidate
from kitchen.dispatch.registry import Plugin

#: Of a stored verdict. It is part of the key, so it must also change when the check does.
FORMAT_VERSION = 1

UNTESTED = Standing("untested")

_CPU = torch.device("cpu")
_KIND = "first_use"
_LASTING = ("passed", "withdrawn", "unreached")
_WORDS = {
    "untested": "is not used before its first-use check",
    "withdrawn": "failed its first-use check, and is withdrawn",
    "unreached": "cannot have its first-use check, and is not used",
    "unchecked": "could not have its first-use check, and is not used",
}

# A check takes too long for a fork to wait for it, so this is not `forking.lock`.
_lock = threading.Lock()


def _renew_lock() -> None:
    """A forked process lacks the thread that held it."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def label(candidate: Candidate) -> str:
    return f"{candidate.name}/{candidate.kernel.op.name}"


def _obstacle(device: torch.device) -> str | None:
    """Say why no child may start now, if that is so."""
    capturing = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    if capturing is not None and capturing():
        return "that cannot run while a graph is captured"
    return None


class Ledger:
    """The standings of one backend's untested kernels on one device."""

    def __init__(self, plugin: Plugin, device: torch.device) -> None:
        self._plugin = plugin
        self._device = device
        self._identity: str | None = None
        self._standings: dict[str, Standing] = {}
        self._warned: set[tuple[str, Standing]] = set()

    @classmethod
    def of(cls, plugin: Plugin, device: torch.device) -> Ledger:
        device = torch.device(device.type, device.index or 0) if device.type != "cpu" else _CPU
        return plugin.ledgers.get(device) or plugin.ledgers.setdefault(device, cls(plugin, device))

    def identity(self) -> str:
        """Return all that a verdict depends on. Devices with one fingerprint share verdicts."""
        if self._identity is None:
            plugin, device = self._plugin, self._device
            assert plugin.backend is not None
            fingerprint = plugin.backend.fingerprint(device)
            if not isinstance(fingerprint, str):
                raise TypeError(f"a fingerprint must be a string, but is {fingerprint!r}")
            self._identity = (
                f"device: {f'{device.type}, {fingerprint}' if fingerprint else device}\n"
                f"versions: {plugin.distribution or plugin.name} {plugin.version or '-'},"
                f" kitchen-core {__version__}, torch {torch.__version__},"
                f" {platform.system()} {platform.machine()}"
            )
        return self._identity

    def _key(self, kernel: str) -> str:
        return f"{FORMAT_VERSION}\n{self.identity()}\n{kernel}"

    def standing(self, candidate: Candidate) -> Standing:
        """Return what this process or the disk knows. It runs nothing."""
        kernel = label(candidate)
        known = self._standings.get(kernel, UNTESTED)
        if known.status in _LASTING or self._plugin.status != "available":
            return known
        try:
            key = self._key(kernel)
        except Exception:  # The device may not be here. `check` reports any other cause.
            return known
        if (stored := disk.load(_KIND, key)) is not None:
            known = self._standings[kernel] = Standing(**json.loads(stored))
        return known

    def untested(self) -> list[Candidate]:
        return [c for c in self._plugin.kernels_on(self._device.type) if c.kernel.untested]

    def settle(self, candidate: Candidate) -> Standing:
        """Return a kernel's standing. If it has none, check it with the rest of its family.

        It stays `untested` only if no child may start at this moment.
        """
        if (standing := self.standing(candidate)) != UNTESTED:
            return standing
        if obstacle := _obstacle(self._device):
            return Standing("untested", obstacle)
        family = candidate.kernel.op.family
        namesakes = [c for c in self.untested() if c.name == candidate.name]
        self.check([candidate, *(c for c in namesakes if c.kernel.op.family == family)])
        return self.standing(candidate)

    def check(
        self,
        candidates: Sequence[Candidate],
        *,
        again: bool = False,
        advance: Callable[[str], None] = lambda kernel: None,
    ) -> dict[str, Standing]:
        """Check those that have no standing, or all `again`. Return the new standings."""
        try:
            identity = self.identity()
        except Exception as error:  # Whatever a plugin raises, the others go on.
            cause = f"the backend's fingerprint raised {type(error).__name__}: {error}"
            return self._give_up(candidates, cause)
        hooks, module = self._plugin.hooks, None
        if self._plugin.distribution is None:
            if not inspect.ismodule(hooks) or hooks.__name__ == "__main__":
                cause = "a child process needs an entry point or a module to import the plugin"
                return self._give_up(candidates, cause)
            module = hooks.__name__

        # Of the threads and ranks that come here at once, one checks and the others read.
        with _lock, disk.locked(_KIND, identity):
            due = [c for c in candidates if again or self.standing(c) == UNTESTED]
            kernels = list(dict.fromkeys(map(label, due)))
            passed = [label(c) for c in self.untested() if self.standing(c).status == "passed"]
            request = examination.Request(
                self._plugin.name,
                module,
                str(self._device),
                identity,
                kernels,
                [kernel for kernel in passed if kernel not in kernels],
                examination.CASE_SECONDS,
            )
            found, kept = {}, True
            for kernel, standing in examination.examine(request):
                found[kernel] = self._standings[kernel] = standing
                if standing.status in _LASTING:
                    data = json.dumps(standing._asdict()).encode()
                    kept &= disk.store(_KIND, self._key(kernel), data)
                advance(kernel)
        if not kept:
            warnings.warn(
                f"Kitchen cannot write to {disk.folder() or 'a home folder'}, so every process"
                " repeats the first-use check. Set KITCHEN_CACHE_DIR to a folder that it can.",
                RuntimeWarning,
                stacklevel=1,
            )
        return found

    def _give_up(self, candidates: Sequence[Candidate], cause: str) -> dict[str, Standing]:
        found = dict.fromkeys(map(label, candidates), Standing("unchecked", cause))
        self._standings.update(found)
        return found

    def report(self, candidate: Candidate, standing: Standing) -> str:
        """Say why a kernel is not used, with all that a bug report needs."""
        op = candidate.kernel.op.name
        lines = [
            f"Kitchen's kernel {candidate.name!r} for {op} on {self._device}"
            f" {_WORDS[standing.status]}: {standing.detail}",
            *(self._identity or "").splitlines(),
            f"To run the check: kitchen check --first-use {candidate.backend}"
            f" --device {self._device}",
        ]
        if standing.status == "withdrawn":
            lines.append("Please send this message to the backend's authors.")
        else:
            lines.append("To use untested kernels without it, set KITCHEN_FIRST_USE=skip.")
        return "\n  ".join(lines)

    def warn_once(self, candidate: Candidate, standing: Standing) -> None:
        if (label(candidate), standing) not in self._warned:
            self._warned.add((label(candidate), standing))
            warnings.warn(self.report(candidate, standing), RuntimeWarning, stacklevel=2)
