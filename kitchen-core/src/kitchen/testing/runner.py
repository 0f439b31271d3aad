"""Runs the checks on the kernels in scope, and gathers the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from kitchen.dispatch import modes, registry
from kitchen.dispatch.kernel import Guarantee
from kitchen.dispatch.tracing import Record
from kitchen.testing import tf32
from kitchen.testing.checks import CHECKS, digests, specs
from kitchen.testing.checks.trial import Finding, Material, StrayWriteError
from kitchen.testing.memory import Memory
from kitchen.testing.progress import Progress, silent
from kitchen.testing.report import KernelSummary, Outcome, Report, Status
from kitchen.testing.scope import REQUIRED, Scope
from kitchen.testing.subject import Subject, execute, subjects


def check(
    *filters: str,
    device: torch.device | str = "cpu",
    ops: Iterable[str | Callable[..., Any]] | str = (),
    checks: Iterable[str] | str = (),
    require_samples: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Run the conformance kit, and return its report.

    It changes which kernels are chosen and PyTorch's number of threads while it runs, so let no
    other thread use Kitchen meanwhile.

    Args:
        filters: Each is `KERNEL[/OP[/CHECK[/CASE]]]`, with `*` allowed in any part. A backend's
            name covers all its kernels, and an outcome's id is a filter. The default is every
            available backend that serves the device.
        device: Where the tensors go.
        ops: Only these ops. A backward op brings the forward ops that reach it.
        checks: Only these checks.
        require_samples: Also fail for each required sample that the backend does not serve.
        progress: Shows how far the run has come.
    """
    scope = Scope(filters, device, ops, checks, require_samples)
    report = Report(str(scope.device))
    backends = _backends(scope, report)
    for subject in [subject for group in backends.values() for subject in group]:
        for op, candidate in subject.kernels.items():
            summary = KernelSummary(subject.name, op, str(candidate.guarantee))
            report.kernels[subject.name, op] = summary

    materials = scope.materials()
    unsafe: set[str] = set()
    with tf32.turned_off(scope.device), (progress or silent)(len(materials)) as advance:
        while materials:  # An op's data and oracle serve every backend, and are then freed.
            material = materials.pop(0)
            for backend, group in backends.items():
                for subject in group:
                    _check_op(material, subject, scope, report, unsafe)
                if unsafe.isdisjoint(f"{s.name}/{op}" for s in group for op in material.reach):
                    whole = scope.has_kernel(backend)
                    for name in [backend] if whole else [subject.name for subject in group]:
                        _check_required(material, name, scope, report)
            advance(material.op.name)

    for backend, group in backends.items():
        _check_coverage(backend, group, scope, report)
    if not report.outcomes:
        raise ValueError(f"the filters select nothing that runs on {scope.device}")
    # A mistyped case must not pass on the strength of another filter.
    if report.passed and (unmatched := scope.unmatched(o.case for o in report.outcomes)):
        raise ValueError(f"no case in scope matches {unmatched[0]!r}")
    report.kernels = {
        key: summary
        for key, summary in report.kernels.items()
        if scope.has_kernel(*key) or summary.passed or summary.failed or summary.declined
    }
    return report


def _backends(scope: Scope, report: Report) -> dict[str, list[Subject]]:
    """Return the subjects of each backend in scope. One that was named and cannot run fails."""
    found = {}
    for info in registry.backends():
        fault = None
        if not info.available:
            fault = f"it is {info.status}: {info.reason}"
        elif info.devices is not None and scope.device.type not in info.devices:
            fault = f"it serves {', '.join(info.devices) or 'no device'}, not {scope.device.type}"
        if fault is None:
            group = [s for s in subjects(info.name, scope.device) if scope.has_kernel(s.name)]
            if group or scope.has_kernel(info.name):
                found[info.name] = group
        elif info.name in scope.named:
            report.add(Outcome(info.name, "", "", "", "failed", fault))
    return found


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _check_op(
    material: Material, subject: Subject, scope: Scope, report: Report, unsafe: set[str]
) -> None:
    if material.reach.isdisjoint(subject.kernels):
        return
    with subject.chosen():
        for name, trials in CHECKS.items():
            patterns = scope.case_patterns(subject.name, material, name)
            for case, judge in trials(material, subject) if patterns else ():
                if not _matches(case, patterns):
                    continue
                where = (subject.name, material.op.name, name, case)
                try:
                    finding = judge()
                except StrayWriteError as error:
                    detail = f"{error}. It is not safe to run, so this op's other checks did not"
                    report.add(Outcome(*where, "failed", detail))
                    unsafe.update(f"{subject.name}/{op}" for op in material.reach)
                    return
                except Exception as error:  # Whatever a kernel raises, the other cases go on.
                    report.add(Outcome(*where, "failed", f"{type(error).__name__}: {error}"))
                else:
                    if finding and (outcome := _outcome(where, finding, subject)):
                        report.add(outcome)


def _launched(record: Record) -> bool:
    """The core starts no kernel for a call whose results are all empty."""
    call = record.call
    return any(meta and meta.numel for meta in call.outputs or [call[n] for n in call.op.writes])


def _outcome(
    where: tuple[str, str, str, str], finding: Finding, subject: Subject
) -> Outcome | None:
    """A finding counts only if the trace shows the kernel under test at work."""
    own = [record for record in finding.records if subject.served(record)]
    declined = {
        record.op: subject.kernels[record.op].kernel.accepts.decline(record.call) or "not chosen"
        for record in finding.records
        if record.op in subject.kernels and not subject.served(record)
    }
    if finding.records and not own:
        detail = "; ".join(declined.values())
        return Outcome(*where, "declined", detail, declined=declined) if declined else None
    if not finding.records and where[2] not in ("invalid", "in_place") and not finding.fault:
        return None
    served = tuple(dict.fromkeys(record.op for record in own if _launched(record)))
    status: Status = "failed" if finding.fault else "passed"
    return Outcome(*where, status, finding.fault or "", served, declined, finding.error)


def _check_required(material: Material, backend: str, scope: Scope, report: Report) -> None:
    """The backend, or the kernels of one name, must serve required samples, backward included."""
    patterns = scope.case_patterns(backend, material, REQUIRED)
    for case in material.cases("base") if patterns else ():
        if not case.problem.sample.required or not _matches(case.name, patterns):
            continue
        where = (backend, material.op.name, REQUIRED, case.name)
        try:
            with modes.without_first_use(), modes.use(backend):
                run = execute(case, Memory(scope.device))
            run.checked_gradients()
        except Exception as error:
            report.add(Outcome(*where, "failed", f"{type(error).__name__}: {error}"))
        else:
            served = tuple(dict.fromkeys(record.op for record in run.records))
            report.add(Outcome(*where, "passed", served=served))


def _check_coverage(backend: str, group: Sequence[Subject], scope: Scope, report: Report) -> None:
    """Silence is no pass: a backend must have run something, and a claim must have been tried."""
    outcomes = [o for o in report.outcomes if o.kernel.partition(".")[0] == backend]
    if any(outcome.status == "failed" for outcome in outcomes):
        return
    reached = {op for outcome in outcomes for op in (*outcome.served, *outcome.declined)}
    for subject in group:
        for op, candidate in subject.kernels.items():
            # A backward op's kernel is reached only by the check of gradients.
            needed = ("values",) if candidate.kernel.op.samples else ("values", "gradients")
            in_scope = all(scope.has_all_cases(subject.name, op, check) for check in needed)
            if in_scope and (fault := specs.fault(candidate, reached)):
                report.add(Outcome(subject.name, op, "", "", "failed", fault))
    passed_over = scope.narrowed and backend not in scope.named
    only_declined = not any(o.served for o in outcomes) and any(o.declined for o in outcomes)
    if (not outcomes or only_declined) and not passed_over:
        cause = "its kernels declined every case" if outcomes else "no case in scope applies to it"
        report.add(Outcome(backend, "", "", "", "failed", f"it ran nothing: {cause}"))
    for subject in group:
        for op, level in _untried_claims(subject, outcomes):
            if scope.has_all_cases(subject.name, op, level):
                detail = f"it claims to be {level}, but no case was served by such kernels alone"
                report.add(Outcome(subject.name, op, level, "", "failed", detail))


def _untried_claims(subject: Subject, outcomes: Sequence[Outcome]) -> Iterator[tuple[str, str]]:
    """A kernel that declined every case, as one for other hardware does, is let off."""
    own = [outcome for outcome in outcomes if outcome.kernel == subject.name]
    tried = {(op, o.check) for o in own for op in o.served}
    absent = {op for o in own for op in o.declined} - {op for op, _ in tried}
    for op, candidate in subject.kernels.items():
        if candidate.guarantee and op not in absent and (op, str(candidate.guarantee)) not in tried:
            yield op, str(candidate.guarantee)


def record_digests(
    kernel: str,
    *,
    device: torch.device | str = "cpu",
    ops: Iterable[str | Callable[..., Any]] | str = (),
) -> list[Path]:
    """Store the bits of these portable kernels as those that all must give. Return the files.

    It covers each op for which they have a portable kernel, and keeps what is stored for others.
    Nothing is written unless their values and gradients are right, and an unchanged sample keeps
    the bits that are stored for it.
    """
    scope = Scope([kernel], device, ops)
    found = [s for s in subjects(kernel.partition(".")[0], scope.device) if s.name == kernel]
    portable = {
        op for s in found for op, c in s.kernels.items() if c.guarantee is Guarantee.PORTABLE
    }
    materials = [material for material in scope.materials() if material.op.name in portable]
    if not materials:
        raise ValueError(f"{kernel!r} has no portable kernel for these ops to record from")
    names = [material.op.name for material in materials]
    report = check(kernel, device=device, ops=names, checks=("memory", "values", "gradients"))
    if not report.passed:
        raise ValueError(f"digests must be right results, but {kernel} has {report}")

    files: dict[Path, digests.Digests] = {}
    for material in materials:
        path, name = material.samples.digests, material.op.name
        if path is None:
            raise ValueError(f"the samples of {name} need a `digests` file to record in")
        if path not in files:
            files[path] = digests.read(path)
        with found[0].chosen():
            cases = digests.cases(material)
            measured = {case.name: digests.measure(case, found[0]) for case in cases}
        if changed := digests.changed(files[path].get(name, {}), measured):
            raise ValueError(
                f"{kernel} gives other bits for {name}/{changed[0]} than {path} has, and those are"
                " a promise. Narrow the run to your own ops, or delete their entries in that file"
            )
        files[path][name] = measured
    for path, recorded in files.items():
        digests.write(path, recorded)
    return list(files)
