"""`kitchen bench`: time Kitchen against its peers."""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import torch
from rich.table import Column
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.output import UsageError, console, new_table, print_json, progress, unknown
from kitchen.dispatch.meta import dtype_name
from kitchen.integrations import block_rows, model_rows
from kitchen.testing import benchmark
from kitchen.testing.benchmark import catalog, chart, stored, tables
from kitchen.testing.benchmark.catalog import NamedT
from kitchen.testing.benchmark.workload import Row

__all__ = ["HELP", "add_arguments", "print_report", "run"]

HELP = "time Kitchen against PyTorch, torch.compile and a copy, and judge its targets"

_FOR_MEASURING = ("list", "quick", "device", "backend", "threads", "rounds")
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
    add("--device", help="where the tensors live (default: cpu)")
    add(
        "--backend",
        action="append",
        metavar="NAMES",
        help="allow only these; without a filter, run the rows of the ops that they serve",
    )
    add("--threads", type=options.threads, metavar="N", help="PyTorch's thread count")
    add("--peers", action="append", metavar="NAMES", help="time only these peers: eager,copy")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--rounds", type=options.positive, metavar="N", help="the least number of samples")
    add("--strict", action="store_true", help="exit with 1 unless every target is met")
    add("--markdown", action="store_true", help="print Markdown tables")
    add("--chart", metavar="FILE.svg", help="also draw the figures as a bar chart")
    add(
        "--from",
        action="append",
        dest="stored",
        metavar="FILE",
        help="measure nothing, and read what --json printed; repeat it to join runs",
    )


def run(arguments: argparse.Namespace) -> int:
    _check_options(arguments)
    if arguments.stored is not None:
        report = _stored(arguments)
        _write_chart(report, arguments.chart)
        _print(report, arguments)
    else:
        settings = _settings(arguments)
        rows = _rows(arguments, settings)
        if arguments.list:
            _print_rows(rows, settings, arguments.json)
            return 0
        report = benchmark.run(rows, settings, progress=functools.partial(progress, "bench"))
        _print(report, arguments)  # First, so that a chart that fails does not lose the figures.
        _write_chart(report, arguments.chart)
    all_met = all(result.status == "met" for result in report.results if result.target.limits)
    return int(bool(report.counts["failed"]) or (arguments.strict and not all_met))


def _print(report: benchmark.Report, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print_json(report.to_json())
    elif arguments.markdown:
        print(tables.markdown(report))
    else:
        print_report(report)


def _check_options(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise come out only after a long run."""
    if arguments.markdown and (arguments.json or arguments.list):
        raise UsageError("--markdown cannot be combined with --json or --list")
    if arguments.stored is not None:
        for name in _FOR_MEASURING:
            if getattr(arguments, name) not in (None, False):
                raise UsageError(f"--{name} cannot be combined with --from, which measures nothing")
    if arguments.chart is not None:
        if arguments.list:
            raise UsageError("--chart cannot be combined with --list")
        path, given = Path(arguments.chart), f"--chart is {arguments.chart!r}"
        if path.suffix.lower() != ".svg" or os.path.isdir(path):
            raise UsageError(f"{given}, but must be a file whose name ends in .svg")
        options.check_writable("--chart", arguments.chart)


def _write_chart(report: benchmark.Report, name: str | None) -> None:
    if name is None:
        return
    try:
        Path(name).write_bytes(chart.svg(report).encode())
    except ValueError as error:
        raise UsageError(f"--chart {name!r} is not written, since {error}") from None
    except OSError as error:
        raise UsageError(f"--chart {name!r} cannot be written: {error.strerror}") from None


def _filtered(arguments: argparse.Namespace, rows: Sequence[NamedT]) -> list[NamedT]:
    for pattern in (*arguments.filters, *arguments.skip):
        for word in pattern.split():
            if not any(catalog.matches(row, word) for row in rows):
                near = get_close_matches(word, {w for row in rows for w in row.name.split()})
                kinds = (row.name.partition(" ")[0] for row in rows)  # And not every size.
                raise unknown("filter", word, near or kinds)
        if not any(catalog.matches(row, pattern) for row in rows):
            hint = "; --list shows the rows" if arguments.stored is None else ""
            raise UsageError(f"no row has all the words of {pattern!r}{hint}")
    skipped = {row.name for row in catalog.matching(rows, arguments.skip)}
    chosen = catalog.matching(rows, arguments.filters or [""])
    if not (chosen := [row for row in chosen if row.name not in skipped]):
        raise UsageError("--skip leaves no row")
    return chosen


def _rows(arguments: argparse.Namespace, settings: benchmark.Settings) -> list[Row]:
    models: list[Row] = [*model_rows.ROWS, *block_rows.ROWS]
    rows = _filtered(arguments, benchmark.rows(models, device=settings.device))
    if settings.backends and not arguments.filters:
        rows = catalog.served_by(settings.backends, settings.device, rows)
        if not rows:
            raise UsageError(
                f"--backend {','.join(settings.backends)} has no kernel for any row on"
                f" {settings.device}; `kitchen list` shows its devices, and whether it is available"
            )
    if arguments.quick and not arguments.filters:
        rows = [row for row in rows if row.headline]
        if not rows:
            raise UsageError("the options leave none of the rows of --quick; name some rows")
    if arguments.chart is not None:
        rivals = {peer.name for row in rows for peer in chart.rivals(row.peers)}
        if rivals <= settings.without:
            raise UsageError("--chart needs a peer that does a row's work, such as eager")
    return rows


def _read(name: str) -> benchmark.Report:
    given = f"--from is {name!r}"
    try:
        return stored.read(Path(name))
    except OSError as error:
        raise UsageError(f"{given}, which cannot be read: {error.strerror}") from None
    except ValueError as error:
        needed = "must hold the output of `kitchen bench --json`"
        raise UsageError(f"{given}, but {needed}, and {error}") from None


def _stored(arguments: argparse.Namespace) -> benchmark.Report:
    first, *later = arguments.stored
    report = _read(first)
    for name in later:
        try:
            report = stored.joined(report, _read(name))
        except ValueError as error:
            raise UsageError(f"--from {name!r} cannot join {first!r}: {error}") from None
    results = _filtered(arguments, report.results)
    if arguments.dtype:
        dtypes = [dtype_name(dtype) for dtype in _dtypes(arguments)]
        if not (results := [result for result in results if result.dtype in (None, *dtypes)]):
            raise UsageError(f"--dtype is {','.join(dtypes)}, but no chosen row was stored in it")
    without = _without(arguments, {peer.name for peer in report.peers})
    return dataclasses.replace(report, results=results).without(without)


def _dtypes(arguments: argparse.Namespace) -> tuple[torch.dtype, ...]:
    names = options.names(arguments.dtype) or ["bf16"]
    for name in names:
        if name != "all" and options.DTYPES.get(name) not in options.FLOAT_DTYPES.values():
            raise unknown("dtype", name, [*options.FLOAT_DTYPES, "all"])
    names = list(options.FLOAT_DTYPES) if "all" in names else names
    return tuple(dict.fromkeys(options.DTYPES[name] for name in names))


def _without(arguments: argparse.Namespace, known: set[str]) -> frozenset[str]:
    """Return the peers that the options leave out."""
    wanted = options.names(arguments.peers)
    for name in wanted:
        if name not in known:
            raise unknown("peer", name, known)
    without = known - set(wanted) if wanted else benchmark.QUICK.without if arguments.quick else ()
    return frozenset({*without, *["compile"] * arguments.no_compile})


def _settings(arguments: argparse.Namespace) -> benchmark.Settings:
    base = benchmark.QUICK if arguments.quick else benchmark.Settings()
    rows = benchmark.rows() if arguments.peers else []
    return dataclasses.replace(
        base,
        dtypes=_dtypes(arguments),
        device=options.present_device("cpu" if arguments.device is None else arguments.device),
        backends=options.backends(arguments.backend),
        threads=arguments.threads,
        without=_without(arguments, {peer.name for row in rows for peer in row.peers}),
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
