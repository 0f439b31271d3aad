"""`kitchen ops`: which backend has a kernel for which op."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.output import console, new_table, print_json
from kitchen.dispatch import registry
from kitchen.dispatch.kernel import Candidate
from kitchen.dispatch.op import Op, ops

HELP = "show the table of ops and backends"

_Kernels = Mapping[str, Mapping[Op, Sequence[Candidate]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="show only these ops, functions or families")
    add("--backend", "--backends", action="append", metavar="NAMES", help="show only these")
    add("--limits", action="store_true", help="list each kernel, with the calls that it accepts")


def run(arguments: argparse.Namespace) -> int:
    chosen, wanted = _chosen(arguments.ops), options.backends(arguments.backend)
    plugins = {plugin.name: plugin for plugin in registry.plugins()}
    infos = [
        info
        for info in registry.backends()
        if not wanted or info.name in {name.partition(".")[0] for name in wanted}
    ]
    kernels = {
        info.name: {
            op: [c for c in row if not wanted or c.name in wanted or c.backend in wanted]
            for op, row in plugins[info.name].table().items()
        }
        for info in infos
        if info.available and info.priority is not None
    }
    left_out = {info.name: info.reason for info in infos if not info.available}
    if arguments.json:
        print_json({"ops": [_as_json(op, kernels) for op in chosen], "unavailable": left_out})
        return 0
    out = console()
    out.print(_limits(chosen, kernels) if arguments.limits else _overview(chosen, kernels))
    if not arguments.limits:
        out.print("\nA cell is the kernel's guarantee, or `yes` if it gives none.", style="dim")
        out.print("Under an op stand the other functions that call it.", style="dim")
    for name, reason in left_out.items():
        out.print(f"{name} is left out: {reason}", style="yellow")
    return 0


def _chosen(names: Sequence[str]) -> list[Op]:
    """Return the named ops, or all, by family. A name that is both means the family."""
    families = {op.family: [other for other in ops if other.family == op.family] for op in ops}
    named = {op for name in names for op in families.get(name) or [options.op(name, families)]}
    return [
        op
        for family in families.values()
        for op in sorted(family, key=lambda op: (not op.functions, op.name))
        if op in named or not names
    ]


def _of(op: Op, kernels: _Kernels) -> list[Candidate]:
    found = [candidate for table in kernels.values() for candidate in table.get(op, ())]
    return sorted(found, key=lambda candidate: -candidate.priority)


def _cell(candidates: Sequence[Candidate]) -> Text:
    lines = []
    for candidate in candidates:
        name = f"{candidate.kernel.name}: " if candidate.kernel.name else ""
        guarantee = candidate.guarantee
        lines.append(Text(f"{name}{guarantee}", "green") if guarantee else Text(f"{name}yes"))
    return Text("\n").join(lines) or Text("-", "dim")


def _overview(chosen: Sequence[Op], kernels: _Kernels) -> Table:
    table = new_table(*(Column(name, no_wrap=True) for name in ("family", "op", *kernels)))
    family = None
    for op in chosen:
        cells = [_cell(row.get(op, ())) for row in kernels.values()]
        spellings = "".join(f"\n  {name}" for name in op.functions if name != op.name)
        names = Text.assemble(op.name, (spellings, "dim"))
        table.add_row("" if op.family == family else op.family, names, *cells)
        family = op.family
    return table


def _limits(chosen: Sequence[Op], kernels: _Kernels) -> Table:
    table = new_table(
        Column("op", no_wrap=True),
        Column("kernel", no_wrap=True),
        Column("priority", justify="right", no_wrap=True),
        Column("guarantee", no_wrap=True),
        "accepts",
    )
    for op in chosen:
        for index, candidate in enumerate(_of(op, kernels)):
            table.add_row(
                "" if index else op.name,
                candidate.name,
                str(candidate.priority),
                str(candidate.guarantee),
                candidate.kernel.accepts.description,
            )
    return table


def _as_json(op: Op, kernels: _Kernels) -> dict[str, Any]:
    return {
        "name": op.name,
        "family": op.family,
        "functions": list(op.functions),
        "kernels": [
            {
                "name": candidate.name,
                "backend": candidate.backend,
                "priority": candidate.priority,
                "guarantee": str(candidate.guarantee),
                "accepts": candidate.kernel.accepts.description,
            }
            for candidate in _of(op, kernels)
        ],
    }
