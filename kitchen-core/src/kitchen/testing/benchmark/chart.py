"""A report as a bar chart, in an SVG file that needs no other.

Each bar is a peer's time over Kitchen's. It starts at 1 on a logarithmic axis, so that twice as
slow is as long as twice as fast, and points the other way.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from kitchen.testing.benchmark import tables
from kitchen.testing.benchmark.peers import Peer
from kitchen.testing.benchmark.results import Report, Result

_TITLE = "How many times as fast Kitchen is"

_WIDTH, _MARGIN = 800, 20
_PLOT_LEFT, _PLOT_RIGHT = 290, 670
_LINE, _BAR, _BAR_PITCH, _ROW_PADDING = 17, 11, 15, 7
_MOST_TICKS = 8

#: For a light page, and for a dark one. The chart paints its own background, so it stays legible
#: where a viewer takes the wrong scheme or knows no CSS.
_COLOURS = {
    "paper": ("#ffffff", "#14181f"),
    "ink": ("#1c2128", "#e8ecf1"),
    "faint": ("#59626d", "#a3adb9"),
    "rule": ("#dde2e7", "#323a45"),
    "peer0": ("#1f6fb8", "#5aa9f0"),
    "peer1": ("#c96a00", "#f0a441"),
    "peer2": ("#13876a", "#45c7a2"),
    "peer3": ("#a54a97", "#de93d2"),
    "peer4": ("#6b7480", "#98a3b0"),
    "peer5": ("#c13b3b", "#f2827f"),
    "peer6": ("#7d7a12", "#cfca55"),
}
_PEER_COLOURS = [name for name in _COLOURS if name.startswith("peer")]


class _Group(NamedTuple):
    """One result, and the ratio for each of its peers."""

    result: Result
    seconds: float
    ratios: dict[str, float]


def _text_width(text: str, size: int) -> float:
    """An estimate that holds for the wider of the common sans-serif fonts."""

    def ems(character: str) -> float:
        if character in "mwMW@%" or unicodedata.east_asian_width(character) in "WF":
            return 1.0
        if character in " .,:;'()[]/-fijlrtI":
            return 0.37
        return 0.76 if character.isupper() else 0.64

    return size * sum(map(ems, text))


def _shortened(text: str, size: int, room: float) -> str:
    """Cut out the middle, since the ends of a row's name are what tell it from the next."""
    kept = min(len(text), int(room))
    shown = text
    while _text_width(shown, size) > room and kept > 2:
        kept -= 1
        shown = f"{text[: kept - kept // 2]}…{text[len(text) - kept // 2 :]}"
    return shown


def _wrapped(text: str, size: int, room: float) -> Iterator[str]:
    line = ""
    for word in text.split():
        if line and _text_width(f"{line} {word}", size) > room:
            yield line
            line = ""
        line = f"{line} {word}".lstrip()
    yield line


def _as_xml_text(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


class _Canvas:
    """Elements, painted by the names in `_COLOURS`. `y` is how far down they have come."""

    def __init__(self) -> None:
        self.elements: list[ElementTree.Element] = []
        self.y: float = _MARGIN

    def add(self, tag: str, colour: str, tooltip: str = "", **fields: float | str) -> None:
        attributes = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
            for name, value in fields.items()
        }
        element = ElementTree.Element(tag, attributes, fill=_COLOURS[colour][0])
        element.set("class", colour)
        if tooltip:
            ElementTree.SubElement(element, "title").text = _as_xml_text(tooltip)
        self.elements.append(element)

    def text(
        self, text: str, x: float, y: float, size: int, colour: str, room: float, **style: str
    ) -> None:
        shown = _shortened(text, size, room)
        self.add("text", colour, text if shown != text else "", x=x, y=y, font_size=size, **style)
        self.elements[-1].text = _as_xml_text(shown)

    def paragraph(self, text: str, x: float = _MARGIN) -> None:
        room = _WIDTH - _MARGIN - x
        for line in _wrapped(text, 12, room):
            self.y += _LINE
            self.text(line, x, self.y, 12, "faint", room)


class _Axis:
    """Places ratios. It always holds 1, and has its ticks at round numbers."""

    def __init__(self, ratios: Sequence[float]) -> None:
        least, most = min(1, *ratios), max(2, *ratios)
        decades = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 2)
        for factors in ((1, 1.5, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
            steps = [factor * 10.0**decade for decade in decades for factor in factors]
            low, high = max(s for s in steps if s <= least), min(s for s in steps if s >= most)
            self.ticks = [step for step in steps if low <= step <= high]
            if len(self.ticks) <= _MOST_TICKS:
                break
        stride = math.ceil(len(self.ticks) / _MOST_TICKS)
        self.ticks = self.ticks[self.ticks.index(1) % stride :: stride]
        self._low, self._span = low, math.log(high / low)

    def x(self, ratio: float) -> float:
        return _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * math.log(ratio / self._low) / self._span


def rivals(peers: Sequence[Peer]) -> list[Peer]:
    """Return the peers that get bars. A yardstick, such as a copy, does other work."""
    return [peer for peer in peers if not peer.yardstick]


def _groups(report: Report) -> tuple[list[_Group], Counter[str]]:
    """Return what can be drawn, and count the rest by its reason."""
    groups, left_out = [], Counter[str]()
    for result in report.results:
        names = [peer.name for peer in rivals(report.peers) if peer.name in result.peers]
        if result.failed:
            left_out["failed"] += 1
        elif result.kitchen is None:
            left_out["not measured"] += 1
        elif result.unit != "seconds":
            left_out["of memory"] += 1
        elif not names:
            left_out["with no peer that does the same work"] += 1
        else:
            ours = result.kitchen.value
            groups.append(_Group(result, ours, {n: result.peers[n].value / ours for n in names}))
    return groups, left_out


def _label(peer: str, ratio: float) -> str:
    """It names the peer, so that no reader depends on the colour."""
    return f"{tables.digits(ratio) if ratio >= 0.1 else f'{ratio:.2g}'}x {peer}"


def _reasons(left_out: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in left_out.items())


def _traits(result: Result) -> tuple[str, str, str]:
    level, kernels = result.target.deterministic, "+".join(result.kernels)
    return result.dtype or "", f"{level} mode" if level else "", kernels and f"served by {kernels}"


def _draw_group(
    canvas: _Canvas, group: _Group, axis: _Axis, colours: dict[str, str], shared: set[str]
) -> None:
    result, room = group.result, _PLOT_LEFT - _MARGIN - 10
    own = [trait for trait in _traits(result) if trait and trait not in shared]
    time = tables.amount(group.seconds, "seconds")
    caption = [(line, 13, "ink") for line in _wrapped(result.name, 13, room)]
    caption += [(line, 11, "faint") for line in _wrapped(", ".join([time, *own]), 11, room)]
    bars, lines = len(group.ratios) * _BAR_PITCH, len(caption) * _BAR_PITCH
    middle = canvas.y + _ROW_PADDING + max(bars, lines) / 2

    baseline = middle - lines / 2 + _BAR
    for index, (line, size, colour) in enumerate(caption):
        canvas.text(line, _MARGIN, baseline + index * _BAR_PITCH, size, colour, room)
    for index, (peer, ratio) in enumerate(group.ratios.items()):
        top = middle - bars / 2 + index * _BAR_PITCH + (_BAR_PITCH - _BAR) / 2
        left, right = sorted((axis.x(1), axis.x(ratio)))
        theirs = tables.amount(result.peers[peer].value, "seconds")
        tooltip = f"{result.name}: Kitchen {time}, {peer} {theirs}"
        width = max(right - left, 1)
        canvas.add("rect", colours[peer], tooltip, x=left, y=top, width=width, height=_BAR)
        label = _label(peer, ratio)
        canvas.text(label, right + 5, top + _BAR - 1.5, 11, "ink", _WIDTH - right - 10)
    canvas.y += max(bars, lines) + 2 * _ROW_PADDING


def _draw_plot(
    canvas: _Canvas, groups: Sequence[_Group], colours: dict[str, str], shared: set[str]
) -> None:
    axis = _Axis([ratio for group in groups for ratio in group.ratios.values()])
    canvas.y += 2 * _LINE
    top = canvas.y
    for group in groups:
        canvas.add("rect", "rule", x=_MARGIN, y=canvas.y, width=_WIDTH - 2 * _MARGIN, height=1)
        _draw_group(canvas, group, axis, colours, shared)
    canvas.add("rect", "rule", x=_MARGIN, y=canvas.y, width=_WIDTH - 2 * _MARGIN, height=1)
    for tick in axis.ticks:
        # Lines across the plot would run through the labels, which all lie right of 1.
        x, length = axis.x(tick), canvas.y - top + 4 if tick == 1 else 4
        canvas.add("rect", "faint", x=x - 0.5, y=top - 4, width=1, height=length)
        canvas.text(f"{tick:g}x", x, top - 9, 11, "faint", _WIDTH, text_anchor="middle")
    canvas.y += _LINE / 2


def _document(canvas: _Canvas, description: str) -> str:
    height = str(math.ceil(canvas.y + _MARGIN))
    size = {"width": str(_WIDTH), "height": height}
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    root.attrib |= size | {"viewBox": f"0 0 {_WIDTH} {height}"}
    root.set("font-family", "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif")
    ElementTree.SubElement(root, "title").text = _TITLE
    ElementTree.SubElement(root, "desc").text = _as_xml_text(description)
    dark = " ".join(f".{name}{{fill:{pair[1]}}}" for name, pair in _COLOURS.items())
    ElementTree.SubElement(root, "style").text = f"@media (prefers-color-scheme: dark) {{{dark}}}"
    paper = {"class": "paper", "fill": _COLOURS["paper"][0], "rx": "8"}
    ElementTree.SubElement(root, "rect", size | paper)
    root.extend(canvas.elements)
    root.text = "\n"
    for element in root:  # One a line, for a readable diff.
        element.tail = "\n"
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def svg(report: Report) -> str:
    """Return the chart. Raise `ValueError` if no row has a time to compare."""
    groups, left_out = _groups(report)
    if not groups:
        raise ValueError(f"no row can be drawn: {_reasons(left_out)}")
    peers = [peer for peer in rivals(report.peers) if any(peer.name in g.ratios for g in groups)]
    colours = {peer.name: _PEER_COLOURS[i % len(_PEER_COLOURS)] for i, peer in enumerate(peers)}
    # What all rows share is said once.
    columns = zip(*(_traits(group.result) for group in groups), strict=True)
    shared = [column[0] for column in columns if column[0] and len(set(column)) == 1]

    canvas = _Canvas()
    canvas.y += 14
    canvas.text(_TITLE, _MARGIN, canvas.y, 17, "ink", _WIDTH, font_weight="600")
    canvas.y += 3
    scale = (
        "A bar is a peer's time over Kitchen's, on a log scale. Kitchen's time is under each name."
    )
    canvas.paragraph(f"{scale} All rows: {', '.join(shared)}." if shared else scale)
    _draw_plot(canvas, groups, colours, set(shared))
    for peer in peers:
        top = canvas.y + _LINE - _BAR + 1
        canvas.add("rect", colours[peer.name], x=_MARGIN, y=top, width=_BAR, height=_BAR)
        canvas.paragraph(f"{peer.name}: {peer.description}", _MARGIN + _BAR + 7)
    canvas.y += _LINE / 2
    for line in tables.heading(report):
        canvas.paragraph(line)
    if left_out:
        canvas.paragraph(f"Rows not drawn: {_reasons(left_out)}")

    def in_words(group: _Group) -> str:
        ratios = (_label(peer, ratio) for peer, ratio in group.ratios.items())
        return f"{group.result.name}: {', '.join(ratios)}."

    return _document(canvas, " ".join(map(in_words, groups)))
