"""A report as tables of text, for a terminal or a Markdown page."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kitchen.testing.benchmark.peers import Peer
from kitchen.testing.benchmark.results import Report, Result

MISS_MARK = "!"
_UNITS = {
    "seconds": ((1.0, "s"), (1e-3, "ms"), (1e-6, "us")),
    "bytes": ((1 << 20, "MiB"), (1 << 10, "KiB")),
}


class Section(NamedTuple):
    """The results that share a target. Each row starts with its name and ends with its status."""

    title: str
    target: str
    columns: list[str]
    rows: list[list[str]]


def digits(value: float) -> str:
    """Return a number with two decimals, or fewer if it is large."""
    return f"{value:.{0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2}f}"


def amount(value: float, unit: str) -> str:
    """Return seconds or bytes, in the unit that suits their size."""
    scale, name = next((pair for pair in _UNITS[unit] if value >= pair[0]), _UNITS[unit][-1])
    return f"{digits(value / scale)} {name}"


def _cell(result: Result, name: str, peer: Peer | None) -> str:
    if name not in result.peers or result.kitchen is None:
        return "n/a" if name in result.notes else "-"
    theirs, ours = result.peers[name].value, result.kitchen.value
    mark = MISS_MARK if name in result.missed_peers else ""
    if result.unit == "bytes":
        return mark + amount(theirs, result.unit)
    if peer is None:
        return f"{mark}{ours / theirs:.1%} of {amount(theirs, result.unit)}"
    return f"{mark}{digits(ours / theirs if peer.yardstick else theirs / ours)}x"


def _section(results: Sequence[Result], peers: Sequence[Peer]) -> Section:
    known = {peer.name: peer for peer in peers}
    present = dict.fromkeys(name for result in results for name in (*result.peers, *result.notes))
    names = [name for name in {**known, **present} if name in present and name != "Kitchen"]

    # What all rows share goes into the title, to leave the width to the figures.
    dtypes = [result.dtype or "" for result in results]
    kernels = ["+".join(result.kernels) for result in results]
    title, varying = results[0].target.title, {}
    for column, values, joint in (("dtype", dtypes, " in "), ("backend", kernels, ", served by ")):
        distinct = set(values) - {""}
        if len(distinct) > 1:
            varying[column] = values
        elif distinct:
            title += joint + distinct.pop()

    has_peak = any(result.peak_bytes is not None for result in results)
    rows = [
        [
            result.name,
            *(values[index] for values in varying.values()),
            amount(result.kitchen.value, result.unit) if result.kitchen else "n/a",
            *(_cell(result, name, known.get(name)) for name in names),
            *(
                ["-" if result.peak_bytes is None else amount(result.peak_bytes, "bytes")]
                * has_peak
            ),
            result.status,
        ]
        for index, result in enumerate(results)
    ]
    columns = ["work", *varying, "Kitchen", *names, *["peak"] * has_peak, "target"]
    return Section(title, results[0].target.description, columns, rows)


def sections(report: Report) -> list[Section]:
    """Return one table for each target."""
    targets = dict.fromkeys(result.target for result in report.results)
    return [
        _section([result for result in report.results if result.target == target], report.peers)
        for target in targets
    ]


def heading(report: Report) -> list[str]:
    """Return the lines that say what ran where."""
    machine = report.machine
    device = f"{machine['device_name']} with " if machine["device_name"] else ""
    versions = ", ".join(f"{name} {found}" for name, found in machine["versions"].items() if found)
    served = {kernel.partition(".")[0] for result in report.results for kernel in result.kernels}
    load = "" if machine["load"] is None else f", load at the start: {machine['load']}"
    mode = "" if machine["guarantee"] == "none" else f", deterministic: {machine['guarantee']}"
    return [
        f"{device}{machine['cpu']}, {machine['system']}, threads: {machine['threads']}{load}{mode}",
        versions,
        *(
            f"backend {name}: {backend['description']}"
            for name, backend in machine["backends"].items()
            if name in served and backend["description"]
        ),
    ]


def notes(report: Report) -> list[str]:
    """Return the legend, and why each missing figure is missing."""
    timed = {name for result in report.results if result.unit == "seconds" for name in result.peers}
    lines = [
        f"{peer.name}: Kitchen's time as a multiple of {peer.description}"
        if peer.yardstick
        else f"{peer.name}: how many times faster Kitchen is than {peer.description}"
        for peer in report.peers
        if peer.name in timed
    ]
    if any(result.peak_bytes is not None for result in report.results):
        lines.append("peak: the most memory that Kitchen's first call held beyond its outputs")
    if report.counts["missed"]:
        lines.append(f"{MISS_MARK} marks a figure that misses its target")
    affected: dict[tuple[str, str], list[str]] = {}
    for result in report.results:
        for note in result.notes.items():
            affected.setdefault(note, []).append(result.name)
    for (contender, reason), names in affected.items():
        where = ", ".join(names) if len(names) <= 2 else f"{len(names)} rows"
        lines.append(f"{contender} ({where}): {reason}")
    return lines


def tally(report: Report) -> str:
    """Return how many targets were met, missed and not judged."""
    counts = report.counts
    parts = [f"{counts[s]} {s}" for s in ("missed", "not judged", "failed") if counts[s]]
    return "Targets: " + ", ".join([f"{counts['met']} met", *parts])


def _escaped(text: str) -> str:
    """Keep names and error messages from being read as Markdown or HTML."""
    return re.sub(r"[\\`*|<>\[\]&~]|(?<![^\W_])_", r"\\\g<0>", " ".join(text.split()))


def markdown(report: Report) -> str:
    """Return the report as Markdown, with headings of the third level."""

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escaped, cells))} |"

    blocks = ["\n".join(f"- {_escaped(text)}" for text in heading(report))]
    for section in sections(report):
        rule = "|---|" + "--:|" * (len(section.columns) - 2) + "---|"
        table = "\n".join([line(section.columns), rule, *map(line, section.rows)])
        blocks += [f"### {_escaped(section.title)}", f"Target: {_escaped(section.target)}.", table]
    blocks += ["\n".join(f"- {_escaped(text)}" for text in notes(report)), f"{tally(report)}."]
    return "\n\n".join(filter(None, blocks))
