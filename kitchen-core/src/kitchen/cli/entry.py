"""The entry point: finds the command, and turns what happens to it into an exit code."""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from kitchen._version import __version__
from kitchen.cli import options
from kitchen.cli.output import UsageError, unknown

COMMANDS = ("list", "ops", "explain", "check", "bench", "tune", "demo", "verify")

USAGE_ERROR = 2
# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
CLOSED_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return the exit code: 0 fine, 1 a check or target failed, 2 usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows, a pipe has a code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            try:
                code = _run(sys.argv[1:] if argv is None else argv)
            except SystemExit as stop:  # From argparse, after its help or its own error.
                if not isinstance(stop.code, int | None):  # A plugin's last words.
                    raise
                code = stop.code or 0
        sys.stdout.flush()
    except UsageError as error:
        print(f"kitchen: error: {error}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        print("kitchen: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    return code


def _print_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"kitchen: warning: {message}", file=sys.stderr)


def _run(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in COMMANDS:
        command = _command(name)
        # An abbreviation would stop working, or change its meaning, when an option is added.
        parser = argparse.ArgumentParser(
            prog=f"kitchen {name}", description=command.HELP, allow_abbrev=False
        )
        command.add_arguments(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        arguments = parser.parse_intermixed_args(argv[1:])
        options.check_environment()
        return command.run(arguments)
    if name == "--version":
        print(f"kitchen {__version__}")
        return 0
    if not name.startswith("-"):
        raise unknown("command", name, COMMANDS)
    _overview().parse_args([name])
    raise UsageError(f"the command must come first: one of {', '.join(COMMANDS)}")


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"kitchen.cli.{name}")


def _overview() -> argparse.ArgumentParser:
    """Return the parser that prints the help. It alone imports every command."""
    parser = argparse.ArgumentParser(
        prog="kitchen",
        description="Inspect, check and time Kitchen's operators and backends.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version, and exit")
    commands = parser.add_subparsers(metavar="COMMAND", title="commands", required=True)
    for name in COMMANDS:
        commands.add_parser(name, help=_command(name).HELP)
    return parser
