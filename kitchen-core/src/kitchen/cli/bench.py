"""`kitchen bench`: time Kitchen against its peers."""

import argparse
import dataclasses
import math
from collections.abc import Sequence

import torch
from rich.table import Column
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.output import UsageError, console, new_table, print_json, progress, unknown
from kitchen.integrations import model_rows
from kitchen.testing import benchmark
from kitchen.testing.benchmark import catalog, tables
from kitchen.testing.benchmark.workload import Row

__all__ = ["HELP", "add_arguments", "print_report", "run"]

HELP = "time Kitchen against PyTorch, torch.compile and a copy, and judge its targets"

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Beyond the system's limit, OpenMP ends the process.
_MAX_THREADS = 1024
_STYLES = {"met": "green", "missed": "bold red", "failed": "bold red", "not judged": "yellow"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "filters",
        nargs="*",
        metavar="FILTER",
        help="run the rows whose name has all the words of any filter: swiglu 'rope wan'",
    )
    add("--skip", action="append", default=[], metavar="FILTER", help="leave these rows out")
    add("--list", action="store_true", help="list the rows, and run nothing")
    add("--quick", action="store_true", help="a few rows, briefly and without torch.compile")
    add("--dtype", action="append", metavar="NAMES", help="bf16 (the default), fp16, fp32 or all")
    add("--device", default="cpu", help="where the tensors live (default: cpu)")
    add("--backend", "--backends", action="append", metavar="NAMES", help="allow only these")
    add("--threads", type=options.positive, metavar="N", help="PyTorch's thread count")
    add("--peers", action="append", metavar="NAMES", help="time only these peers: eager,copy")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--rounds", type=options.positive, metavar="N", help="the least number of samples")
    add("--strict", action="store_true", help="exit with 1 unless every target is met")
    add("--markdown", action="store_true", help="print Markdown tables")


def run(arguments: argparse.Namespace) -> int:
    if arguments.markdown and (arguments.json or arguments.list):
        raise UsageError("--markdown cannot be combined with --json or --list")
    settings = _settings(arguments)
    rows = _rows(arguments, settings.device)
    if arguments.list:
        _print_rows(rows, settings, arguments.json)
        return 0
    with progress("bench", len(benchmark.steps(rows, settings))) as advance:
        report = benchmark.run(rows, settings, advance)
    if arguments.json:
        print_json(report.as_json())
    elif arguments.markdown:
        print(tables.markdown(report))
    else:
        print_report(report)
    all_met = all(result.status == "met" for result in report.results if result.target.limits)
    return int(bool(report.counts["failed"]) or (arguments.strict and not all_met))


def _rows(arguments: argparse.Namespace, device: torch.device) -> list[Row]:
    rows = benchmark.rows(model_rows.ROWS, device)
    for pattern in (*arguments.filters, *arguments.skip):
        for word in pattern.split():
            if not any(catalog.matches(row, word) for row in rows):
                raise unknown("filter", word, (w for row in rows for w in row.name.split()))
        if not any(catalog.matches(row, pattern) for row in rows):
            raise UsageError(f"no row has all the words of {pattern!r}; --list shows the rows")
    skipped = {row.name for row in catalog.matching(rows, arguments.skip)}
    if arguments.filters:
        rows = catalog.matching(rows, arguments.filters)
    elif arguments.quick:
        rows = [row for row in rows if row.headline]
    if not (rows := [row for row in rows if row.name not in skipped]):
        raise UsageError("--skip leaves no row to run")
    return rows


def _settings(arguments: argparse.Namespace) -> benchmark.Settings:
    if (arguments.threads or 0) > _MAX_THREADS:
        raise UsageError(f"--threads is {arguments.threads}, but must be at most {_MAX_THREADS}")
    base = benchmark.QUICK if arguments.quick else benchmark.Settings()
    dtypes = options.names(arguments.dtype) or ["bf16"]
    for name in dtypes:
        if name != "all" and options.DTYPES.get(name) not in _DTYPES.values():
            raise unknown("dtype", name, [*_DTYPES, "all"])
    dtypes = list(_DTYPES) if "all" in dtypes else dtypes

    without = set(base.without)
    if wanted := options.names(arguments.peers):
        known = {peer.name for row in benchmark.rows() for peer in row.peers}
        for name in wanted:
            if name not in known:
                raise unknown("peer", name, known)
        without = known - set(wanted)
    return dataclasses.replace(
        base,
        dtypes=tuple(dict.fromkeys(options.DTYPES[name] for name in dtypes)),
        device=options.present_device(arguments.device),
        backends=options.backends(arguments.backend),
        threads=arguments.threads,
        without=frozenset(without | ({"compile"} if arguments.no_compile else set())),
        rounds=arguments.rounds or base.rounds,
        long_seconds=math.inf if arguments.rounds else base.long_seconds,
    )


def _print_rows(rows: Sequence[Row], settings: benchmark.Settings, as_json: bool) -> None:
    dtype = settings.dtypes[0]
    listed = [
        {
            "name": row.name,
            "arguments": row.describe(dtype),
            "target": row.target.on(settings.device, dtype).description,
        }
        for row in rows
    ]
    if as_json:
        print_json({"rows": listed})
        return
    table = new_table(Column("work", no_wrap=True), "arguments")
    for entry in listed:
        table.add_row(entry["name"], entry["arguments"])
    console().print(table)


def print_report(report: benchmark.Report) -> None:
    """Print a report's tables, with the machine above and the legend below."""
    out = console()
    out.print("\n".join(tables.heading(report)))
    for section in tables.sections(report):
        first, *middle, last = section.columns
        figures = [Column(name, justify="right", no_wrap=True) for name in middle]
        table = new_table(first, *figures, Column(last, no_wrap=True))
        for name, *cells, status in section.rows:
            marked = [Text(c, "red" if c.startswith(tables.MISS_MARK) else "") for c in cells]
            table.add_row(name, *marked, Text(status, _STYLES[status]))
        out.print(Text.assemble("\n", (section.title, "bold"), f"\nTarget: {section.target}"))
        out.print(table)
    out.print("\n".join(["", *tables.notes(report)]), style="dim")
    out.print(tables.tally(report), style="bold")
