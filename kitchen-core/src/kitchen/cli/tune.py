"""`kitchen tune`: measure the able kernels on this machine, and keep the winners."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from rich.table import Column, Table
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.output import UsageError, console, new_table, print_json, printable, progress
from kitchen.dispatch.inputs import InputError
from kitchen.dispatch.meta import TensorMeta
from kitchen.testing import thread_count
from kitchen.tuning import contents, procedure, winners
from kitchen.tuning.report import Result

HELP = "time the kernels for a model or a trace on this machine, and keep the winners"

_FOR_MEASURING = ("device", "threads", "op", "dry_run", "dtype", "tokens", "batch_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "KITCHEN_TUNING names the tuning file, or is `off`."
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a language model's hub name or folder, or a file from kitchen.save_trace",
    )
    add("--device", help="where to measure (default: a trace's own, or cpu)")
    add("--threads", type=options.threads, metavar="N", help="PyTorch's thread count")
    add("--op", action="append", metavar="NAMES", help="only these ops, with backward")
    add("--dry-run", action="store_true", help="measure, and store nothing")
    add("--all", action="store_true", help="also list the calls that keep their default")

    add = parser.add_argument_group("for a model").add_argument
    add("--dtype", metavar="NAME", help="bf16, fp16 or fp32 (default: the checkpoint's)")
    add("--tokens", action="append", metavar="COUNTS", help="lengths (default: 8,32,128,512)")
    add("--batch-size", action="append", metavar="COUNTS", help="sequences (default: 1)")
    add("--no-backward", action="store_true", help="only prefill and decoding")

    add = parser.add_argument_group("in place of a source").add_argument
    add("--show", action="store_true", help="print what the tuning file holds")
    add("--clear", action="store_true", help="remove the tuning file")


def run(arguments: argparse.Namespace) -> int:
    if (arguments.source is not None) + arguments.show + arguments.clear != 1:
        raise UsageError("give one of a model, a trace's file, --show and --clear")
    try:
        if arguments.source is not None:
            return _tune(arguments)
        for name in (*_FOR_MEASURING, "no_backward"):
            if getattr(arguments, name):
                raise UsageError(f"--{name.replace('_', '-')} needs a model or a trace's file")
        return (_show if arguments.show else _clear)(winners.location(), arguments)
    except InputError as error:
        raise UsageError(printable(str(error))) from None


def _tune(arguments: argparse.Namespace) -> int:
    with thread_count.set_to(arguments.threads or torch.get_num_threads()):
        report = procedure.tune(
            arguments.source,
            device=None if arguments.device is None else options.present_device(arguments.device),
            ops=[options.op(name).name for name in options.names(arguments.op)] or None,
            tokens=options.counts("--tokens", arguments.tokens) or None,
            batch_sizes=options.counts("--batch-size", arguments.batch_size) or None,
            dtype=options.float_dtype(arguments.dtype),
            backward=not arguments.no_backward,
            store=not arguments.dry_run,
            progress=functools.partial(progress, "tune"),
        )
    if arguments.json:
        print_json(report.to_json())
    else:
        out = console()
        listed = [r for r in report.results if r.seconds] if arguments.all else report.changed
        if listed:
            out.print(_table(listed), "")
        for remark in report.remarks():
            out.print(printable(remark), style="yellow", soft_wrap=True)
        out.print(printable(report.summary()), soft_wrap=True)
    return int(any(result.failed for result in report.results))


def _show(file: Path, arguments: argparse.Namespace) -> int:
    sections = contents.of(file)
    if arguments.json:
        print_json({"file": str(file), "sections": [section.to_json() for section in sections]})
        return 0
    out = console()
    out.print(printable(f"{file}{'' if sections else ' has no results'}"), soft_wrap=True)
    for section in sections:
        out.print("", printable(section.heading()), sep="\n", style="bold", soft_wrap=True)
        if listed := [e for e in section.entries if arguments.all or e.winner != e.default]:
            out.print(_table(listed))
    return 0


def _clear(file: Path, arguments: argparse.Namespace) -> int:
    removed = winners.remove(file)
    if arguments.json:
        print_json({"file": str(file), "removed": removed})
    else:
        print(printable(f"Removed {file}" if removed else f"{file} does not exist"))
    return 0


def _table(rows: Iterable[Result | winners.Entry]) -> Table:
    kernels = (Column(name, no_wrap=True) for name in ("default", "winner"))
    table = new_table("op", "tensors", *kernels, Column("gain", justify="right", no_wrap=True))
    table.columns[0].no_wrap = True
    for row in rows:
        tensors = " ".join(_tensor(meta) for meta in row.call.tensors if meta is not None)
        default = _timed(row.default, row.seconds)
        if row.winner == row.default:
            table.add_row(row.call.op.name, tensors, default, "-", "-")
        else:
            winner = Text(_timed(row.winner, row.seconds), "green")
            table.add_row(row.call.op.name, tensors, default, winner, f"{row.gain:.2f}x")
    return table


def _tensor(meta: TensorMeta) -> str:
    """Tell a transposed tensor from others, in the notation of `kitchen explain`."""
    is_plain = not meta.shape or meta.strides[-1] == 1 or meta.shape[-1] == 1
    return str(meta) if is_plain else f"{meta}:{','.join(map(str, meta.strides))}"


def _timed(kernel: str, seconds: Mapping[str, float]) -> str:
    time = seconds[kernel]
    factor, unit = (1, "s") if time >= 0.9995 else (1e3, "ms") if time >= 9.995e-4 else (1e6, "us")
    return printable(f"{kernel} {time * factor:.3g} {unit}")
