"""Which kernels, ops, checks and cases a run covers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from kitchen.dispatch import modes, registry
from kitchen.dispatch.inputs import present_device
from kitchen.dispatch.op import Op
from kitchen.testing.checks import CHECKS
from kitchen.testing.checks.trial import Material
from kitchen.testing.oracle import REFERENCE
from kitchen.testing.suite import samples_of

REQUIRED = "required"
CHECK_NAMES = (*CHECKS, REQUIRED)


def _is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


class _Filter(NamedTuple):
    kernel: str = "*"
    op: str = "*"
    check: str = "*"
    case: str = "*"


def _check_name(name: str) -> str:
    if name not in CHECK_NAMES:
        raise ValueError(f"no check is named {name!r}; there are: {', '.join(CHECK_NAMES)}")
    return name


def _parse(text: str) -> _Filter:
    if not isinstance(text, str):
        raise TypeError(f"a filter must be a string such as 'vendor/rms_norm', but is {text!r}")
    parts = text.split("/")
    if len(parts) > len(_Filter._fields) or not all(parts):
        raise ValueError(f"the filter {text!r} must be KERNEL[/OP[/CHECK[/CASE]]]")
    kernel, op, check, case = _Filter(*parts)
    if not _is_pattern(kernel):
        modes.check_backend_name(kernel)
    op = op if _is_pattern(op) else modes.op_name(op)
    return _Filter(kernel, op, check if _is_pattern(check) else _check_name(check), case)


def listed_names(names: object) -> list[Any]:
    """Read an argument that takes one name, function or op, or several, or None."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


class Scope:
    """The arguments of a run, checked."""

    def __init__(
        self,
        filters: Sequence[str],
        device: torch.device | str = "cpu",
        ops: Iterable[object] | str = (),
        checks: Iterable[str] | str = (),
        require_samples: bool = False,
    ) -> None:
        self.device = present_device(device)
        self._filters = [_parse(text) for text in filters] or [_Filter()]
        self._ops = [modes.op_name(op) for op in listed_names(ops)]
        self._checks = [_check_name(str(name)) for name in listed_names(checks)]
        self._require_samples = require_samples or REQUIRED in self._checks
        self._also = [REQUIRED] if require_samples else []
        #: The backends that were asked for by name. These may not be passed over.
        self.named = {
            f.kernel.partition(".")[0] for f in self._filters if not _is_pattern(f.kernel)
        }
        #: Whether anything but kernels was chosen.
        self.narrowed = bool(self._ops or self._checks) or any(
            f != _Filter(f.kernel) for f in self._filters
        )

        if modes.guarantee():
            raise ValueError(
                "deterministic mode is on, but the kit needs the reference too: leave"
                " `kitchen.deterministic` and unset KITCHEN_DETERMINISTIC"
            )
        if not any(p.name == REFERENCE and p.status == "available" for p in registry.plugins()):
            raise ValueError("the kit needs the `reference` backend: take it off KITCHEN_DISABLE")

    def _matching(self, kernel: str) -> list[_Filter]:
        names = (kernel, kernel.partition(".")[0])
        return [f for f in self._filters if any(fnmatchcase(name, f.kernel) for name in names)]

    def has_kernel(self, kernel: str, op: str | None = None) -> bool:
        """Is this name covered, for this very op if one is given?"""
        if op is not None and self._ops and op not in self._ops:
            return False
        return any(op is None or fnmatchcase(op, f.op) for f in self._matching(kernel))

    def has_all_cases(self, kernel: str, op: str, check: str) -> bool:
        """Does this check run in full on this very op?"""
        if (self._ops and op not in self._ops) or (self._checks and check not in self._checks):
            return False
        return any(
            fnmatchcase(op, f.op) and fnmatchcase(check, f.check) and f.case == "*"
            for f in self._matching(kernel)
        )

    def unmatched(self, cases: Iterable[str]) -> list[str]:
        """Return the filters' patterns of cases that match none of these."""
        names = set(cases)
        return [f.case for f in self._filters if not any(fnmatchcase(n, f.case) for n in names)]

    def _names(self, op: Op) -> bool:
        listed = not self._ops or op.name in self._ops
        return listed and any(fnmatchcase(op.name, f.op) for f in self._filters)

    def materials(self) -> list[Material]:
        """Return the ops to take samples from."""
        registry.manager()
        # An op without a backward pass reaches no other, so its samples need not be loaded to tell.
        candidates = [op for op in list(registry.ops.values()) if op.backward or self._names(op)]
        found = [(op, samples_of(op)) for op in candidates]
        return [
            material
            for material in (Material(op, samples) for op, samples in found if samples)
            if (not self._ops or any(_covers(name, material) for name in self._ops))
            and any(_covers(f.op, material) for f in self._filters)
        ]

    def case_patterns(self, kernel: str, material: Material, check: str) -> list[str]:
        """Return the patterns that cases must match. With none, the check does not run."""
        if self._checks and check not in self._checks + self._also:
            return []
        return [
            f.case
            for f in self._matching(kernel)
            if _covers(f.op, material)
            and fnmatchcase(check, f.check)
            and (check != REQUIRED or self._require_samples or f.check == REQUIRED)
        ]


def _covers(pattern: str, material: Material) -> bool:
    """An op without samples, such as a backward op, stands for those whose samples reach it."""
    if fnmatchcase(material.op.name, pattern):
        return True
    indirect = [n for n, op in registry.ops.items() if not op.samples and fnmatchcase(n, pattern)]
    return bool(indirect) and not material.reach.isdisjoint(indirect)
