"""Reads a report back from the JSON of `kitchen bench --json`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from kitchen.testing.benchmark.peers import Peer
from kitchen.testing.benchmark.results import FORMAT, FORMAT_VERSION, Figure, Report, Result
from kitchen.testing.benchmark.targets import Limit, Target


class _OrNull(NamedTuple):
    form: Any


class _ByName(NamedTuple):
    """An object with any keys, whose values all have one form."""

    form: Any


# Within these, the ratio of any two figures is a finite float.
_LEAST, _MOST = 1e-15, 1e18

# A form is a type, a set of strings, a list of one form, a dict of fields, or one of the above.
_FIGURE = {"value": float, "low": float, "high": float, "samples": int, "spelling": _OrNull(str)}
_TARGET = {
    "title": str,
    "deterministic": _OrNull({"invariant", "portable"}),
    "needs": {"all", "any"},
    "limits": [{"ratio": float, "peers": [str], "description": str}],
}
_RESULT = {
    "name": str,
    "dtype": _OrNull(str),
    "arguments": str,
    "kernels": [str],
    "bytes_moved": _OrNull(int),
    "peak_bytes": _OrNull(int),
    "unit": {"seconds", "bytes"},
    "kitchen": _OrNull(_FIGURE),
    "peers": _ByName(_FIGURE),
    "notes": _ByName(str),
    "target": _TARGET,
    "status": {"met", "missed", "not judged", "failed"},
}
_MACHINE = {
    "system": str,
    "cpu": str,
    "cores": _OrNull(int),
    "threads": int,
    "device_name": _OrNull(str),
    "versions": _ByName(_OrNull(str)),
    "backends": _ByName({"version": _OrNull(str), "description": str}),
    "device": str,
    "matrix_instructions": bool,
    "load": _OrNull(float),
    "guarantee": str,
}
_REPORT = {
    "machine": _MACHINE,
    "results": [_RESULT],
    "peers": [{"name": str, "description": str, "yardstick": bool}],
}


def _printable(text: str) -> str:
    """A file may hold anything, and a terminal would obey its control characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _checked(value: Any, form: Any, where: str) -> Any:
    """Return the parts of `value` that the form names, or say where it departs from the form."""

    def need(holds: bool, needed: str) -> None:
        if not holds:
            raise ValueError(f"`{where}` is {json.dumps(value)[:40]}, but must be {needed}")

    if isinstance(form, _OrNull):
        return None if value is None else _checked(value, form.form, where)
    if isinstance(form, _ByName):
        need(isinstance(value, dict), "an object")
        named = {_printable(name): item for name, item in value.items()}
        return _checked(named, dict.fromkeys(named, form.form), where)
    if isinstance(form, dict):
        need(isinstance(value, dict), "an object")
        places = {name: f"{where}.{name}".removeprefix(".") for name in form}
        if missing := [place for name, place in places.items() if name not in value]:
            raise ValueError(f"`{missing[0]}` is missing")
        return {name: _checked(value[name], form[name], places[name]) for name in form}
    if isinstance(form, list):
        need(isinstance(value, list), "a list")
        return [_checked(item, form[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(form, set):
        need(isinstance(value, str) and value in form, f"one of {', '.join(sorted(form))}")
    elif form is str:
        need(isinstance(value, str), "a string")
        return _printable(value)
    elif form is bool:
        need(isinstance(value, bool), "true or false")
    else:
        kind = "a whole number" if form is int else "a number"
        need(type(value) in (int, form) and 0 <= value <= _MOST, f"{kind} from 0 to {_MOST:g}")
    return value


def _result(fields: dict[str, Any]) -> Result:
    stored = fields["target"]
    target = Target(
        stored["title"],
        tuple(Limit(x["ratio"], tuple(x["peers"]), x["description"]) for x in stored["limits"]),
        needs=stored["needs"],
        deterministic=stored["deterministic"],
    )
    result = Result(
        fields["name"],
        fields["dtype"],
        target,
        unit=fields["unit"],
        arguments=fields["arguments"],
        kitchen=fields["kitchen"] and Figure(**fields["kitchen"]),
        peers={name: Figure(**figure) for name, figure in fields["peers"].items()},
        notes=fields["notes"],
        kernels=tuple(fields["kernels"]),
        bytes_moved=fields["bytes_moved"],
        peak_bytes=fields["peak_bytes"],
        failed=fields["status"] == "failed",
    )
    for figure in (result.kitchen, *result.peers.values()):
        if figure and result.unit == "seconds" and figure.value < _LEAST:
            raise ValueError(f"{result.name!r} has the time {figure.value}, but needs one above 0")
    return result


def read(path: Path) -> Report:
    """Return the stored report. Raise `OSError`, or a `ValueError` that says what is wrong."""
    try:
        # From bytes, json also reads the UTF-16 that a redirection writes in Windows PowerShell.
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'it is no report of `kitchen bench --json`, whose `format` is "{FORMAT}"')
    version = data.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        came = json.dumps(version)[:40]
        raise ValueError(f"its `format_version` is {came}, but must be {FORMAT_VERSION}")
    fields = _checked(data, _REPORT, "")
    if not fields["results"]:
        raise ValueError("`results` is empty, but needs a row")
    peers = [Peer(**peer, entries=lambda case: {}) for peer in fields["peers"]]
    return Report(fields["machine"], list(map(_result, fields["results"])), peers)


def joined(earlier: Report, later: Report) -> Report:
    """Return two runs as one, with the later figures of a row that both have.

    One heading stands for all rows, so the runs may differ only in the load. It gives the higher.
    """
    for name, value in earlier.machine.items():
        if name != "load" and (other := later.machine[name]) != value:
            came, needed = json.dumps(other), json.dumps(value)
            raise ValueError(f"its `machine.{name}` is {came}, but must be {needed}")
    loads = [run.machine["load"] for run in (earlier, later) if run.machine["load"] is not None]
    results = {(r.name, r.dtype): r for r in (*earlier.results, *later.results)}
    peers = {peer.name: peer for peer in (*earlier.peers, *later.peers)}
    machine = {**earlier.machine, "load": max(loads, default=None)}
    return Report(machine, list(results.values()), list(peers.values()))
