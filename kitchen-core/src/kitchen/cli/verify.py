"""`kitchen verify`: do a model's rollout and training agree, and where do they first part?"""

from __future__ import annotations

import argparse
import functools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Column
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.output import UsageError, console, new_table, print_json, printable, progress
from kitchen.dispatch.inputs import InputError

if TYPE_CHECKING:
    from kitchen.integrations.verification import Report

HELP = "prove that a model gives the same bits in rollout and in training"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a folder")
    add("--device", default="cpu", help="where the model runs (default: cpu)")
    add("--dtype", metavar="NAME", help="bf16, fp16 or fp32 (default: the checkpoint's)")
    add("--backend", action="append", metavar="NAMES", help="allow only these backends")
    add(
        "--deterministic",
        choices=("invariant", "portable"),
        help="the mode to patch the model in (default: invariant)",
    )
    add("--stock", action="store_true", help="run the cells on the unpatched model")

    texts = parser.add_mutually_exclusive_group().add_argument
    texts("--prompts", metavar="FILE", help="your prompts: text with one a line, or JSON lines")
    texts("--prompt", action="append", metavar="TEXT", help="one prompt; may be repeated")
    add("--prompt-key", metavar="KEY", help="the key that holds the prompt in each JSON object")
    count = functools.partial(add, type=options.positive, metavar="N")
    count("--tokens", help="the length of each answer (default: 16)")
    count("--batch-size", default=4, help="the most sequences in one call (default: 4)")

    add("--cells", action="append", metavar="NAMES", help="only these cells, or `none`")
    add("--threads", action="append", metavar="COUNTS", help="the thread counts to try")
    add("--tp", action="append", metavar="DEGREES", help="tensor-parallel degrees, such as 2,4")
    add("--tolerance", type=float, metavar="X", help="for the error against the fp32 model")
    add("--rollout", metavar="FILE", help="judge token ids and log-probabilities of any engine")
    add(
        "--rollout-tolerance",
        type=float,
        default=0.0,
        metavar="X",
        help="how far each of those may be off (default: it needs the same bits)",
    )
    add("--against", metavar="REPORT", help="compare with the report of another machine")
    add("--report", metavar="FILE", help="write the report as JSON")
    add("--html", metavar="FILE", help="write the report as one HTML page")


def run(arguments: argparse.Namespace) -> int:
    from kitchen.integrations import verification  # The other commands need not pay for it.

    _check_outputs(arguments)
    cells = options.names(arguments.cells)
    try:
        report = verification.verify(
            arguments.model,
            prompts=arguments.prompt or arguments.prompts,
            prompt_key=arguments.prompt_key,
            tokens=arguments.tokens,
            batch_size=arguments.batch_size,
            device=options.present_device(arguments.device),
            dtype=options.float_dtype(arguments.dtype),
            backends=options.names(arguments.backend),
            deterministic=arguments.deterministic,
            stock=arguments.stock,
            cells=[] if cells == ["none"] else cells or None,
            threads=options.counts("--threads", arguments.threads) or None,
            tp=options.counts("--tp", arguments.tp),
            tolerance=arguments.tolerance,
            rollout=arguments.rollout,
            rollout_tolerance=arguments.rollout_tolerance,
            against=arguments.against,
            progress=functools.partial(progress, "verify"),
        )
    except InputError as error:
        raise UsageError(printable(str(error))) from None
    try:
        _write(arguments, report)  # First, so that a closed pipe does not lose a long run.
    finally:
        print_json(report.to_json()) if arguments.json else _print(report)
    return 0 if report.passed else 1


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse now what could not be written after the run, or would replace another of its files."""
    taken: dict[str, str] = {}
    for option in ("prompts", "rollout", "against", "report", "html"):
        if (name := getattr(arguments, option)) is None:
            continue
        path = os.path.realpath(name)
        if option in ("report", "html"):
            if path in taken:
                raise UsageError(f"--{option} is {name!r}, but so is --{taken[path]}")
            options.check_writable(f"--{option}", name)
        taken[path] = option


def _write(arguments: argparse.Namespace, report: Report) -> None:
    failures = []
    for name, text in (
        (arguments.report, lambda: json.dumps(report.to_json(), indent=1) + "\n"),
        (arguments.html, report.to_html),
    ):
        try:
            if name is not None:
                Path(name).write_text(text(), encoding="utf-8", errors="replace")
        except OSError as error:
            failures.append(f"{name!r} cannot be written: {error.strerror}")
    if failures:
        raise UsageError("; ".join(failures))


def _print(report: Report) -> None:
    from kitchen.integrations.verification.report import COLUMNS

    out = console()
    out.print(printable(report.heading()), style="bold", soft_wrap=True)
    table = new_table(*COLUMNS[:4], *(Column(title, justify="right") for title in COLUMNS[4:]))
    for cell in report.cells.values():
        name, verdict, *entries = cell.row()
        table.add_row(name, Text(verdict, "green" if cell.passed else "bold red"), *entries)
    out.print(table, "")
    for kernel, ops in report.served().items():
        out.print(f"{kernel} served {', '.join(ops)}")
    for text, cells in report.findings().items():
        line = Text.assemble((", ".join(cells), "red"), ": ", printable(text))
        out.print(line, soft_wrap=True)
    for note in report.notes:
        out.print(printable(note), style="yellow", soft_wrap=True)
    out.print(report.verdict(), style="bold green" if report.passed else "bold red")
