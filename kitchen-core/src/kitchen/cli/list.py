"""`kitchen list`: the installed plugins."""

import argparse
import dataclasses
from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from kitchen.cli.output import console, new_table, print_json
from kitchen.dispatch.registry import BackendInfo, backends

__all__ = ["HELP", "add_arguments", "plugin_table", "run"]

HELP = "list the plugins, and say why one is unavailable"

_STYLES = {"available": "green", "unavailable": "yellow", "broken": "bold red", "disabled": "dim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has none of its own."""


def plugin_table(plugins: Sequence[BackendInfo]) -> Table:
    """Return the table for `kitchen.backends()`."""
    priority = Column("priority", justify="right")
    table = new_table("plugin", "package", "devices", priority, "status", "about")
    for column in table.columns[:-1]:
        column.no_wrap = True
    for plugin in plugins:
        table.add_row(
            Text(plugin.name, "bold"),
            Text(f"{plugin.distribution} {plugin.version}" if plugin.distribution else "-"),
            Text("any" if plugin.devices is None else ", ".join(plugin.devices) or "-"),
            "-" if plugin.priority is None else str(plugin.priority),
            Text(plugin.status, _STYLES[plugin.status]),
            Text(plugin.reason or plugin.description),
        )
    return table


def run(arguments: argparse.Namespace) -> int:
    plugins = backends()
    if arguments.json:
        print_json({"plugins": [dataclasses.asdict(plugin) for plugin in plugins]})
    else:
        console().print(plugin_table(plugins))
    return 0
