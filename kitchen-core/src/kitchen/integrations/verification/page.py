"""Shows a report as one HTML page, with no script and no other file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from html import escape

from kitchen.integrations.verification.report import COLUMNS, Cell, Layer, Report

_STYLE = """
:root { color-scheme: light dark; --line: #8885; --green: #17753a; --red: #c4232b }
@media (prefers-color-scheme: dark) { :root { --green: #5ccb82; --red: #ff8088 } }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 }
h2 { font-size: 1.1rem; margin-top: 2rem }
p, dd, li { overflow-wrap: anywhere }
dt { font-weight: 600 }
dd { margin: 0 0 .4rem 1.5rem; white-space: pre-wrap }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid var(--line); padding: .25rem .6rem; text-align: left }
th, td { white-space: nowrap }
tr > :nth-child(n + 5) { text-align: right }
.green { color: var(--green) }
.red { color: var(--red) }
td.green { background: #2da44e1c }
td.red { background: #e5484d26; font-weight: 600 }
.plot { width: 100%; min-width: 36rem }
.plot text { fill: currentColor; font-size: 13px }
.plot line { stroke: var(--line) }
.series { fill: none; stroke-width: 2 }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; list-style: none; padding: 0 }
"""
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6bb1")
_DASHES = ("none", "7 4", "2 3")
_WIDTH, _HEIGHT = 900, 340
# The edges of the plotted area. An error of 0 has a line of its own below the logarithmic scale.
_LEFT, _RIGHT, _TOP, _BOTTOM, _ZERO = 64, 884, 12, 262, 292
_MOST_TICKS = 16


def render(report: Report) -> str:
    findings = [(", ".join(cells), text) for text, cells in report.findings().items()]
    served = [(kernel, ", ".join(ops)) for kernel, ops in report.served().items()]
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<link rel="icon" href="data:,">',
        f"<title>kitchen verify {escape(report.heading())}</title>",
        f"<style>{_STYLE}</style>",
        f'<h1 class="{_colour(report.passed)}">{report.verdict()}</h1>',
        f"<p>{escape(report.heading())}</p>",
        *(f"<p>{escape(note)}</p>" for note in report.notes),
        _grid(report.cells.values()),
        _section("Why cells are red", findings),
        "<h2>Drift by layer</h2>",
        *_drift(list(report.cells.values())),
        _section("Who served each op", served),
        _section("Provenance", _provenance(report)),
        "</html>\n",
    ]
    return "\n".join(filter(None, parts))


def _colour(passed: bool) -> str:
    return "green" if passed else "red"


def _grid(cells: Iterable[Cell]) -> str:
    rows = ["".join(f'<th scope="col">{title or "verdict"}</th>' for title in COLUMNS)]
    for cell in cells:
        name, *entries = map(escape, cell.row())
        judged = (cell, cell.logprobs, cell.gradients)
        classes = [f' class="{_colour(each.passed)}"' if each else "" for each in judged]
        pairs = itertools.zip_longest(classes, entries, fillvalue="")
        rows.append(f'<th scope="row">{name}</th>' + "".join(f"<td{c}>{e}</td>" for c, e in pairs))
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="wide"><table>\n{body}\n</table></div>'


def _section(title: str, entries: Iterable[tuple[str, str]]) -> str:
    items = [
        f"<dt>{escape(term)}</dt>" + "".join(f"<dd>{escape(text)}</dd>" for _, text in group)
        for term, group in itertools.groupby(entries, lambda entry: entry[0])
    ]
    return "\n".join([f"<h2>{title}</h2>", "<dl>", *items, "</dl>"]) if items else ""


def _provenance(report: Report) -> Iterator[tuple[str, str]]:
    model, machine = report.provenance["model"], report.provenance["machine"]
    lengths = [len(each["token_ids"]) for each in report.canonical["sequences"]]
    yield "Made", report.provenance["created"]
    yield "Model", f"{model['type']}, {model['parameters']:,} parameters"
    yield "Model", f"weights {model['weights']}"
    yield "Canonical run", f"{len(lengths)} sequences of {min(lengths)} to {max(lengths)} tokens"
    yield "Canonical run", f"log-probabilities {report.canonical['logprobs'] or 'missing'}"
    hardware = (machine["system"], machine["cpu"], machine["device_name"])
    yield "Machine", ", ".join(filter(None, hardware))
    yield "Machine", ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    for name, backend in machine["backends"].items():
        yield "Backends", f"{name}: {backend['description']}"


def _drift(cells: list[Cell]) -> Iterator[str]:
    drifting = [cell for cell in cells if any(layer.error for layer in cell.layers)]
    if drifting:
        yield (
            "<p>The relative error of each layer's output: against the canonical run, and for"
            " accuracy that of the canonical run against fp32. A line ends where it is not"
            " finite.</p>"
        )
        yield from _plot(drifting)
    if still := [cell.name for cell in cells if cell.layers and cell not in drifting]:
        yield f"<p>No layer drifts in {escape(', '.join(still))}.</p>"
    elif not drifting:
        yield "<p>No cell has layers to compare.</p>"


def _plot(cells: list[Cell]) -> Iterator[str]:
    errors = [layer.error for cell in cells for layer in cell.layers]
    powers = [math.log10(error) for error in errors if 0 < error < math.inf] or [0.0]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    count = max(len(cell.layers) for cell in cells)

    def x(index: int) -> float:
        return round(_LEFT + (index + 0.5) / count * (_RIGHT - _LEFT), 1)

    def y(error: float) -> float:
        if not error:
            return _ZERO
        return round(_BOTTOM - (math.log10(error) - low) / (high - low) * (_BOTTOM - _TOP), 1)

    yield f'<div class="wide"><svg class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img"'
    yield ' aria-label="Relative error by layer">'
    decades = range(low, high + 1, math.ceil((high - low) / _MOST_TICKS * 2))
    for label, height in [("0", _ZERO), *((f"1e{power}", y(10.0**power)) for power in decades)]:
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{height}" y2="{height}"/>'
        yield f'<text x="{_LEFT - 8}" y="{height + 4}" text-anchor="end">{label}</text>'
    for index in range(0, count, math.ceil(count / _MOST_TICKS)):
        yield f'<text x="{x(index)}" y="{_ZERO + 20}" text-anchor="middle">{index}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">layer</text>'

    legend = []
    styles = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    curves: dict[tuple[Layer, ...], list[str]] = {}
    for cell in cells:  # Equal curves would hide one another.
        finite = itertools.takewhile(lambda layer: math.isfinite(layer.error), cell.layers)
        curves.setdefault(tuple(finite), []).append(cell.name)
    for (layers, names), (dashes, colour) in zip(curves.items(), styles, strict=False):
        name = ", ".join(names)
        pen = f'class="series" stroke="{colour}" stroke-dasharray="{dashes}"'
        points = " ".join(f"{x(index)},{y(layer.error)}" for index, layer in enumerate(layers))
        yield f'<polyline {pen} points="{points}"/>'
        for index, layer in enumerate(layers):
            title = escape(f"{name}, {layer.module}: {layer.error:.2g}")
            dot = f'cx="{x(index)}" cy="{y(layer.error)}" r="3" fill="{colour}"'
            yield f"<circle {dot}><title>{title}</title></circle>"
        sample = f'<svg width="28" height="10"><path {pen} d="M0 5H28"/></svg>'
        legend.append(f"<li>{sample} {escape(name)}</li>")
    yield "</svg></div>"
    yield f'<ul class="legend">{"".join(legend)}</ul>'
