"""`kitchen check` runs the conformance kit."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import functools
import os
import shlex
import subprocess
from typing import TYPE_CHECKING

from rich.table import Column
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.output import UsageError, console, new_table, print_json, progress

if TYPE_CHECKING:
    from kitchen.testing import Report

HELP = "hold backends to the specs: values, gradients, memory and guarantees"

# One fault usually fails many cases of a check. `--json` has them all.
_SHOWN_PER_CHECK = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "filters",
        nargs="*",
        metavar="KERNEL[/OP[/CHECK[/CASE]]]",
        help="a backend, a kernel or the id of a failure; `*` matches anything (default: all)",
    )
    parser.add_argument("--device", default="cpu", help="where the tensors go (default: cpu)")
    parser.add_argument("--op", action="append", metavar="NAMES", help="only these ops")
    parser.add_argument("--check", action="append", metavar="NAMES", help="only these checks")
    parser.add_argument(
        "--require-samples",
        action="store_true",
        help="also fail for each required sample that a backend does not serve",
    )
    parser.add_argument(
        "--record-digests",
        action="store_true",
        help="check nothing else, but store the bits of KERNEL as those that are portable",
    )
    parser.add_argument(
        "--first-use",
        action="store_true",
        help="run only the first-use check of untested kernels, and store its verdicts anew",
    )


def run(arguments: argparse.Namespace) -> int:
    from kitchen import testing  # The other commands need not pay for it.

    try:
        options.device(arguments.device)  # It names the backend that lacks a vendor's library.
        if arguments.first_use:
            return _first_use(arguments)
        if arguments.record_digests:
            return _record(arguments)
        report = testing.check(
            *arguments.filters,
            device=arguments.device,
            ops=options.names(arguments.op),
            checks=options.names(arguments.check),
            require_samples=arguments.require_samples,
            progress=functools.partial(progress, "Checking"),
        )
    except ValueError as error:
        raise UsageError(str(error)) from error
    if arguments.json:
        print_json(report.to_json())
    else:
        _print_kernels(report)
        _print_failures(report)
    return 0 if report.passed else 1


def _record(arguments: argparse.Namespace) -> int:
    from kitchen import testing

    if len(arguments.filters) != 1 or arguments.check or arguments.require_samples:
        raise UsageError("--record-digests takes one KERNEL, and only --op and --device with it")
    ops = options.names(arguments.op)
    files = testing.record_digests(arguments.filters[0], device=arguments.device, ops=ops)
    if arguments.json:
        print_json({"recorded": list(map(str, files))})
    else:
        for file in files:
            console().print(f"Recorded {file}", soft_wrap=True)
    return 0


def _first_use(arguments: argparse.Namespace) -> int:
    from kitchen import testing

    has_ids = any("/" in name for name in arguments.filters)
    if has_ids or arguments.check or arguments.require_samples or arguments.record_digests:
        raise UsageError("--first-use takes KERNELs, and only --op and --device with them")
    results = testing.check_first_use(
        *arguments.filters,
        device=arguments.device,
        ops=options.names(arguments.op),
        progress=functools.partial(progress, "Checking"),
    )
    passed = not any(result.status in ("withdrawn", "unchecked") for result in results)
    if arguments.json:
        kernels = list(map(dataclasses.asdict, results))
        print_json({"device": arguments.device, "passed": passed, "kernels": kernels})
    elif results:
        table = new_table(*(Column(n, no_wrap=True) for n in ("kernel", "op", "verdict")), "note")
        for result in results:
            style = "green" if result.status == "passed" else "bold red"
            table.add_row(result.kernel, result.op, Text(result.status, style), result.detail)
        console().print(table)
    else:
        console().print(f"No available kernel in scope is untested on {arguments.device}.")
    return 0 if passed else 1


def _print_kernels(report: Report) -> None:
    numbers = [Column(name, justify="right") for name in ("passed", "failed", "declined", "ulps")]
    table = new_table("kernel", "op", "guarantee", *numbers, "note")
    for row in report.kernels.values():
        notes = [reason for reason, _ in row.declined.most_common(1)]
        if not row.passed and not row.failed:
            notes.insert(0, "never ran")
        table.add_row(
            row.kernel,
            row.op,
            row.guarantee,
            str(row.passed),
            Text(str(row.failed), style="bold red" if row.failed else ""),
            str(row.declined.total()),
            "" if row.error is None else f"{row.error:.2g}",
            "; ".join(notes),
        )
    if report.kernels:
        console().print(table, "")


def _print_failures(report: Report) -> None:
    out = console()
    groups = collections.defaultdict(list)
    for failure in report.failures:
        groups[failure.kernel, failure.op, failure.check].append(failure)
    for failures in groups.values():
        for failure in failures[:_SHOWN_PER_CHECK]:
            out.print(Text.assemble(("FAILED ", "bold red"), failure.id), soft_wrap=True)
            out.print(f"    {failure.detail}", soft_wrap=True)
        if len(failures) > _SHOWN_PER_CHECK:
            out.print(f"    and {len(failures) - _SHOWN_PER_CHECK} more cases of this check")
    if report.failures:
        device = [] if report.device == "cpu" else ["--device", report.device]
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        command = join(["kitchen", "check", report.failures[0].id, *device])
        out.print(f"\nTo run one again: {command}", soft_wrap=True)
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items())
    out.print(Text(f"{counts} on {report.device}", style="green" if report.passed else "bold red"))
