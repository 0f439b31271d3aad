"""The `kitchen` command.

Each command is a module of this package with `HELP`, `add_arguments(parser)` and
`run(arguments) -> int`. It parses and prints, and holds no logic.
"""

from kitchen.cli.entry import main

__all__ = ["main"]
