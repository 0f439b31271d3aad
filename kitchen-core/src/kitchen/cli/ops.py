"""`kitchen ops`: which backend has a kernel for which op."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from rich.table import Column, Table
from rich.text import Text

from kitchen.cli import options
from kitchen.cli.output import console, new_table, print_json
from kitchen.dispatch import registry
from kitchen.dispatch.first_use import Ledger
from kitchen.dispatch.kernel import Candidate
from kitchen.dispatch.op import Op, ops
from kitchen.dispatch.registry import Plugin

HELP = "show the table of ops and backends"

_STYLES = {"passed": "dim", "withdrawn": "bold red"}


class _Entry(NamedTuple):
    candidate: Candidate
    available: bool
    first_use: str | None


#: The heading of a backend's column -> op -> kernels.
_Kernels = Mapping[str, Mapping[Op, Sequence[_Entry]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help="show only these ops, functions or families")
    add("--backend", action="append", metavar="NAMES", help="show only these")
    add("--limits", action="store_true", help="list each kernel, with the calls that it accepts")
    add("--device", help="show this device's first-use verdicts (default: each backend's first)")


def run(arguments: argparse.Namespace) -> int:
    chosen, wanted = _chosen(arguments.ops), options.backends(arguments.backend)
    device = options.device(arguments.device) if arguments.device else None
    named = {name.partition(".")[0] for name in wanted}
    plugins = [plugin for plugin in registry.plugins() if not wanted or plugin.name in named]
    plugins.sort(key=lambda plugin: -plugin.backend.priority if plugin.backend else 0)
    tables = {plugin: plugin.offline_table() for plugin in plugins}
    kernels = {
        plugin.name + ("\n(unavailable)" if plugin.is_offline else ""): {
            op: [
                _Entry(c, not plugin.is_offline, _first_use(plugin, c, device))
                for c in tables[plugin].get(op, ())
                if not wanted or c.name in wanted or c.backend in wanted
            ]
            for op in chosen
        }
        for plugin in plugins
        if plugin.backend and (plugin.status == "available" or plugin.is_offline)
    }
    missing = [plugin for plugin in plugins if plugin.status != "available"]
    if arguments.json:
        reasons = {plugin.name: plugin.reason for plugin in missing}
        print_json({"ops": [_as_json(op, kernels) for op in chosen], "unavailable": reasons})
        return 0
    shown = chosen
    if wanted and not arguments.ops:
        shown = [op for op in chosen if _of(op, kernels)]
    out = console()
    out.print(_limits(shown, kernels) if arguments.limits else _overview(shown, kernels))
    if not arguments.limits:
        out.print("\nA cell is the kernel's guarantee, or `yes` if it gives none.", style="dim")
        if any(entry.first_use for op in chosen for entry in _of(op, kernels)):
            out.print("In brackets is the verdict of its first-use check.", style="dim")
        out.print("Under an op stand the other functions that call it.", style="dim")
    if lacking := len(chosen) - len(shown):
        out.print(f"Ops that have no kernel there, and are left out: {lacking}.", style="dim")
    for plugin in missing:
        fate = "unavailable on this machine" if plugin.is_offline else "left out"
        out.print(f"{plugin.name} is {fate}: {plugin.reason}", style="yellow")
    return 0


def _first_use(plugin: Plugin, candidate: Candidate, device: torch.device | None) -> str | None:
    if not candidate.kernel.untested:
        return None
    if device is None or not candidate.serves(device.type):
        try:
            device = torch.device((candidate.devices or ("cpu",))[0])
        except RuntimeError:  # PyTorch learns of some device types only from the vendor's library.
            return "untested"
    return Ledger.of(plugin, device).standing(candidate).status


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


def _of(op: Op, kernels: _Kernels) -> list[_Entry]:
    found = [entry for table in kernels.values() for entry in table[op]]
    return sorted(found, key=lambda entry: -entry.candidate.priority)


def _notes(*notes: str | None) -> list[Text]:
    return [Text(f"({note})", _STYLES.get(note, "yellow")) for note in notes if note]


def _devices(candidate: Candidate) -> list[Text]:
    """Name the device types of a kernel that lacks some of its backend's."""
    own = candidate.kernel.devices
    return [Text(f" on {', '.join(own)}", "dim")] if own else []


def _cell(entries: Sequence[_Entry]) -> Text:
    lines = []
    for candidate, _, first_use in entries:
        name = f"{candidate.kernel.name}: " if candidate.kernel.name else ""
        guarantee = candidate.guarantee
        lines.append(Text(f"{name}{guarantee}", "green") if guarantee else Text(f"{name}yes"))
        lines += _devices(candidate) + _notes(first_use)
    return Text("\n").join(lines) or Text("-", "dim")


def _overview(chosen: Sequence[Op], kernels: _Kernels) -> Table:
    table = new_table(*(Column(name, no_wrap=True) for name in ("op", *kernels)))
    family = None
    for op in chosen:
        cells = [_cell(row[op]) for row in kernels.values()]
        spellings = "".join(f"\n  {name}" for name in op.functions if name != op.name)
        names = Text.assemble(op.name, (spellings, "dim"))
        if op.family != family:
            table.add_row(Text(op.family.upper(), "bold"))
        table.add_row(names, *cells)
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
        for index, (candidate, available, first_use) in enumerate(_of(op, kernels)):
            notes = _notes(None if available else "unavailable", first_use)
            table.add_row(
                "" if index else op.name,
                Text("\n").join([Text(candidate.name), *_devices(candidate), *notes]),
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
                "devices": candidate.devices and list(candidate.devices),
                "priority": candidate.priority,
                "guarantee": str(candidate.guarantee),
                "accepts": candidate.kernel.accepts.description,
                "available": available,
                "first_use": first_use,
            }
            for candidate, available, first_use in _of(op, kernels)
        ],
    }
