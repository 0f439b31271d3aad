"""The child process of the first-use check: a few of the kit's cases, one kernel at a time.

A kernel's partners in a sample are kernels that are trusted already, or else the reference. So a
fault has one owner. A portable kernel also runs every sample, since a digest needs no oracle.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import functools
import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator

import torch
import torch._dynamo  # The check `memory` would import it within the time of its first case.

from kitchen.dispatch import modes, registry
from kitchen.dispatch.examination import Request, Standing, tell
from kitchen.dispatch.first_use import Ledger, label
from kitchen.dispatch.kernel import Candidate, Guarantee
from kitchen.dispatch.op import Op, ops
from kitchen.testing import variants
from kitchen.testing.case import Case, Kind
from kitchen.testing.checks import CHECKS
from kitchen.testing.checks.trial import Material
from kitchen.testing.memory import Memory
from kitchen.testing.oracle import REFERENCE
from kitchen.testing.subject import Subject, execute
from kitchen.testing.suite import Samples, samples_of

_CHECKS = ("memory", "values", "gradients", "inputs")
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|alloc_failed|can't allocate memory|blas_status_not_initialized", re.IGNORECASE
)

# A forward kernel and its backward kernels share a case's data and its oracle.
_base_case = functools.cache(variants.base_case)


class _Few(Material):
    """Some base cases of an op, which are known to reach one kernel."""

    def __init__(self, op: Op, samples: Samples, cases: list[Case], reached: Op) -> None:
        super().__init__(op, samples)
        self._few = cases
        self._reached = reached

    def cases(self, *kinds: Kind) -> list[Case]:
        return [case for case in self._few if not kinds or case.kind in kinds]

    @property
    def reach(self) -> frozenset[str]:
        return frozenset({self._reached.name})


@functools.cache
def _backward_ops(op: Op) -> set[str]:
    """Return what an op's small samples call. `Material.reach` would run the large ones too."""
    samples = samples_of(op)
    if samples is None or op.backward is None:
        return set()
    small = [sample for sample in samples.valid if sample.varied] or samples.valid
    with modes.use(REFERENCE):
        runs = [execute(_base_case(samples, s, s.dtypes[0]), Memory("cpu")) for s in small]
    return {record.op for run in runs for record in run.backward}


def _sources(op: Op) -> list[tuple[Op, Samples]]:
    """Return the ops whose samples reach this one."""
    found = [op]
    if op.samples is None:
        found = [o for o in ops if o.family == op.family and op.name in _backward_ops(o)]
        found = found or [other for other in ops if op.name in _backward_ops(other)]
    return [(source, samples) for source in found if (samples := samples_of(source))]


def _few_cases(samples: Samples, serves: Callable[[Case], bool]) -> Iterator[Case]:
    """Yield the varied samples in each dtype, and in the last dtype one of a real model too.

    Each case may cost a compilation. In a dtype in which the kernel declines the varied samples,
    the first that it accepts stands in.
    """
    dtypes = list(dict.fromkeys(dtype for sample in samples.valid for dtype in sample.dtypes))
    for dtype in dtypes:
        valid = [sample for sample in samples.valid if dtype in sample.dtypes]
        small = list(filter(serves, (_base_case(samples, s, dtype) for s in valid if s.varied)))
        yield from small
        if not small or dtype == dtypes[-1]:
            others = sorted((s for s in valid if not s.varied), key=lambda s: not s.required)
            if case := next(filter(serves, (_base_case(samples, s, dtype) for s in others)), None):
                yield case


def _all_cases(samples: Samples, *, gradients: bool) -> list[Case]:
    """Sizes choose among a kernel's paths, and only all the samples together reach them all."""
    cases = [_base_case(samples, s, dtype) for s in samples.valid for dtype in s.dtypes]
    return cases if gradients else [dataclasses.replace(case, wanted=()) for case in cases]


class _Examination:
    """The check of one kernel. `step` is the id of the case that it is on."""

    def __init__(self, candidate: Candidate, subject: Subject, seconds: float) -> None:
        self._candidate = candidate
        self._subject = subject
        self._seconds = seconds
        self.step = ""

    def _begin(self, source: Op, check: str, case: str) -> None:
        self.step = f"{self._subject.name}/{source.name}/{check}/{case}"
        tell(label(self._candidate), "running", self.step)
        # This needs no GIL, and also ends a child whose parent has gone.
        faulthandler.dump_traceback_later(self._seconds, exit=True)

    def _serves(self, source: Op, case: Case) -> bool:
        op = self._candidate.kernel.op
        self._begin(source, "values" if source is op else "gradients", case.name)
        run = self._subject.run(case)
        run.checked_gradients()
        return any(r.op == op.name and self._subject.served(r) for r in run.records)

    def run(self, sources: list[tuple[Op, Samples]]) -> Standing:
        op, count = self._candidate.kernel.op, 0
        for source, samples in sources:
            cases = list(_few_cases(samples, functools.partial(self._serves, source)))
            count += len(cases)
            checks = dict.fromkeys(_CHECKS, cases)
            if cases and self._candidate.guarantee is Guarantee.PORTABLE:
                checks["portable"] = _all_cases(samples, gradients=source is not op)
                count += len(checks["portable"]) - len(cases)
            for check, chosen in checks.items():
                for case, judge in CHECKS[check](_Few(source, samples, chosen, op), self._subject):
                    self._begin(source, check, case)
                    if (finding := judge()) and finding.fault:
                        return Standing("withdrawn", f"{self.step}: {finding.fault}")
        if not count:
            return Standing("unreached", f"it accepts no sample that calls {op.name}")
        return Standing("passed", f"{count} cases")


def _judge(candidate: Candidate, subject: Subject, seconds: float) -> Standing:
    sources = _sources(candidate.kernel.op)
    examination = _Examination(candidate, subject, seconds)
    try:
        with subject.chosen():
            return examination.run(sources)
    except Exception as error:  # Whatever a kernel raises, the others go on.
        detail = f"{type(error).__name__}: {error}"
        starved = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(detail)
        if starved or not examination.step:
            return Standing("unchecked", f"the child process raised {detail}")
        return Standing("withdrawn", f"{examination.step}: {detail}")
    finally:
        faulthandler.cancel_dump_traceback_later()


def _load(request: Request, device: torch.device) -> dict[str, Candidate]:
    """Return the backend's kernels, which must be those that the parent has."""
    if request.module is not None:
        module = importlib.import_module(request.module)
        if any(plugin.name == request.backend for plugin in registry.plugins()):
            registry.unregister(request.backend)
        registry.register(module, request.backend)
    plugin = next((p for p in registry.plugins() if p.name == request.backend), None)
    if plugin is None:
        raise RuntimeError(f"no plugin is named {request.backend!r} there")
    if not (info := plugin.info()).available:
        raise RuntimeError(f"{info.name} is {info.status} there: {info.reason}")
    if (identity := Ledger.of(plugin, device).identity()) != request.identity:
        raise RuntimeError(f"it found another device or other code: {identity!r}")
    return {label(c): c for c in plugin.kernels_on(device.type)}


def main(request: Request) -> None:
    torch.set_num_threads(1)  # The samples are small, and the parent may need the cores.
    device = torch.device(request.device)
    try:
        if device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
            torch.accelerator.set_device_index(device)  # Leave no context on another device.
        kernels = _load(request, device)
    except Exception as error:
        for kernel in request.kernels:
            tell(kernel, "unchecked", f"the child process raised {type(error).__name__}: {error}")
        return

    trusted = {name for name, c in kernels.items() if not c.kernel.untested} | {*request.passed}
    for name in set(request.kernels) - set(kernels):
        tell(name, "unchecked", "the plugin lacks this kernel in the child process")
    # Forward kernels come first, because the digests of gradients need both passes.
    wanted = [kernels[name] for name in request.kernels if name in kernels]
    for candidate in sorted(wanted, key=lambda c: c.kernel.op.samples is None):
        # If the last kernel poisoned the device, this ends the child, and a new one goes on.
        torch.ones(1, device=device).cpu()
        partners = [kernels[n] for n in trusted & set(kernels) if kernels[n].name == candidate.name]
        standing = _judge(candidate, Subject([candidate, *partners], device), request.case_seconds)
        tell(label(candidate), *standing)
        if standing.status == "passed":
            trusted.add(label(candidate))


if __name__ == "__main__":
    with modes.without_first_use():
        main(Request(*json.load(sys.stdin)))
