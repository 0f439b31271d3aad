"""How commands talk: results on stdout, progress and mistakes on stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

__all__ = ["UsageError", "console", "new_table", "print_json", "printable", "progress", "unknown"]

FORMAT_VERSION = 1
# A pipe has no width. Rich would assume 80 columns and fold the tables.
PIPED_WIDTH = 100


class UsageError(Exception):
    """A user's mistake. It is printed without a traceback, and the exit code is 2."""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with 1, which here means that a check failed.
        raise BrokenPipeError


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Return the error for a name that is not in `known`, with the nearest names or all of them."""
    choices = sorted(set(known))
    if close := get_close_matches(name, choices, n=3):
        return UsageError(f"unknown {kind} {name!r}; did you mean {' or '.join(close)}?")
    return UsageError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")


def console(*, stderr: bool = False) -> Console:
    """Return a console that prints strings as they are. Style them with `rich.text.Text`."""
    result = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = max(result.width, PIPED_WIDTH)
    return result


def new_table(*columns: str | Column) -> Table:
    """Return an empty table in the style of all commands. Long cells fold, and are never cut."""
    table = Table(
        *columns,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for column in table.columns:
        column.overflow = "fold"
    return table


def printable(text: str) -> str:
    """A model or a file may hold anything, and a terminal would obey its control characters."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def print_json(data: Mapping[str, Any]) -> None:
    """Print one JSON object, with its format's version."""
    print(json.dumps({"format_version": FORMAT_VERSION, **data}, indent=2))


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[str], None]]:
    """Show progress on stderr. Call the yielded `advance(label)` once for each step.

    A terminal gets a bar that vanishes at the end. A log gets about twenty plain lines.
    """
    stderr = console(stderr=True)
    if not stderr.is_terminal:
        yield _logger(description, total)
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[label]}", markup=False),
        console=stderr,
        transient=True,
        # A refreshing thread would take the GIL in the middle of a timing.
        auto_refresh=False,
        redirect_stdout=False,
    )
    with bar:
        task = bar.add_task(description, total=total, label="")
        yield lambda label: bar.update(task, advance=1, label=label, refresh=True)


def _logger(description: str, total: int) -> Callable[[str], None]:
    stride = max(1, total // 20)
    done = 0

    def advance(label: str) -> None:
        nonlocal done
        done += 1
        if done % stride == 0 or done == total:
            print(f"{description} {done}/{total} {label}", file=sys.stderr, flush=True)

    return advance
