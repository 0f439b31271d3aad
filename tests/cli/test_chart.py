"""`kitchen bench --chart`, read as a reader would: by the axis and the labels."""

import math
import re
from xml.etree import ElementTree

import pytest

from cli.reports import report_of, result_of
from kitchen.testing import benchmark
from kitchen.testing.benchmark import Peer, Report, Result, chart, targets

SVG = "{http://www.w3.org/2000/svg}"


def row(name, /, **ratios):
    return result_of(name, targets.NO_SLOWER, **{peer: 0.1 * r for peer, r in ratios.items()})


def drawn(*results):
    return ElementTree.fromstring(chart.svg(report_of(results)))


def texts(root):
    return [element.text for element in root.iter(f"{SVG}text")]


def bars(root):
    """Return the left and right end of each bar, which is a rectangle with a tooltip."""
    found = [rect for rect in root.iter(f"{SVG}rect") if len(rect)]
    return [(float(r.get("x")), float(r.get("x")) + float(r.get("width"))) for r in found]


def ticks(root):
    labels = [text for text in root.iter(f"{SVG}text") if text.get("text-anchor") == "middle"]
    return {float(label.text.removesuffix("x")): float(label.get("x")) for label in labels}


def contrast(*colours):
    """The contrast ratio of WCAG 2."""

    def luminance(colour):
        parts = [part / 255 for part in bytes.fromhex(colour[1:])]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize(
    "ratios", [(1.2, 1.7), (0.25, 4), (0.02, 0.5), (1.1, 299), (1e-9, 1e9)], ids=str
)
def test_a_bar_runs_from_one_to_its_ratio_on_the_axis(ratios):
    root = drawn(*(row(f"row {ratio}", eager=ratio) for ratio in ratios))
    axis = ticks(root)
    assert 2 <= len(axis) <= 9
    furthest = max(axis, key=lambda tick: abs(math.log(tick)))
    scale = (axis[furthest] - axis[1]) / math.log(furthest)
    for ratio, ends in zip(ratios, bars(root), strict=True):
        expected = sorted((axis[1], axis[1] + scale * math.log(ratio)))
        assert ends == pytest.approx(expected, abs=0.3)
        assert 0 < ends[0] < ends[1] < float(root.get("width"))


def test_labels_give_the_figures_and_the_machine():
    report = report_of([row("silu 1x8", eager=2.5, compile=0.8, copy=0.5)])
    root = ElementTree.fromstring(chart.svg(report))
    assert {"silu 1x8", "100 ms", "2.50x eager", "0.80x compile"} <= set(texts(root))
    assert len(bars(root)) == 2  # A copy does other work.
    assert report.machine["cpu"] in " ".join(texts(root))
    assert root.find(f"{SVG}desc").text == "silu 1x8: 2.50x eager, 0.80x compile."


def test_a_tiny_ratio_is_not_shown_as_zero():
    assert "0.0031x eager" in texts(drawn(row("slow", eager=0.00312)))


def test_rows_that_have_no_bar_are_counted():
    failed, memory = row("wrong", eager=50), row("memory", eager=2)
    failed.failed, memory.unit = True, "bytes"
    others = [failed, memory, row("tiny", copy=1), Result("absent", "bf16", targets.NO_SLOWER)]
    root = drawn(row("fine", eager=2), *others)
    assert len(bars(root)) == 1
    assert "Rows not drawn: 1 failed, 1 of memory, 1 with no peer" in " ".join(texts(root))
    with pytest.raises(ValueError, match="no row can be drawn: 1 failed"):
        drawn(*others)


@pytest.mark.parametrize("dark", [False, True])
def test_everything_stands_out_from_the_charts_own_background(dark):
    rivals = [Peer(f"p{index}", "a peer", lambda case: {}) for index in range(8)]
    report = report_of([row("silu", **{peer.name: 2 for peer in rivals})])
    root = ElementTree.fromstring(chart.svg(Report(report.machine, report.results, rivals)))
    style = root.find(f"{SVG}style").text
    assert style.startswith("@media (prefers-color-scheme: dark)")
    rules = dict(re.findall(r"\.(\w+)\{fill:(#\w+)\}", style))

    def fill(element):
        return rules[element.get("class")] if dark else element.get("fill")

    paper, *shapes = root.iter(f"{SVG}rect")
    assert (paper.get("width"), paper.get("height")) == (root.get("width"), root.get("height"))
    assert (contrast(fill(paper), "#000000") < 2) == dark
    assert min(contrast(fill(text), fill(paper)) for text in root.iter(f"{SVG}text")) >= 4.5
    assert min(contrast(fill(bar), fill(paper)) for bar in shapes if len(bar)) >= 3


@pytest.mark.parametrize("name", ["<b>a</b> & 'c\"", "]]><!-- &amp;", "a}.b{fill:red", "行列 é"])
def test_names_stay_text(name):
    def chart_of(name):
        result = row(name, **{name: 1.1})
        result.kernels = (name,)
        machine = {**report_of([]).machine, "cpu": name}
        report = Report(machine, [result], [Peer(name, name, lambda case: {})])
        return ElementTree.fromstring(chart.svg(report).encode())

    root, plain = chart_of(name), chart_of("plain")
    assert {name, f"{name}: {name}", f"1.10x {name}"} <= set(texts(root))
    assert {e.tag for e in root.iter()} == {e.tag for e in plain.iter()}
    assert root.find(f"{SVG}style").text == plain.find(f"{SVG}style").text


def test_characters_that_xml_lacks_are_replaced():
    assert "a\ufffd\ufffd\ufffdb" in texts(drawn(row("a\0\x1b\ud800b", eager=2)))


def test_a_long_word_keeps_its_ends_and_is_whole_in_a_tooltip():
    name = f"first_{'word_' * 40}last"
    (label,) = [t for t in drawn(row(name, eager=2)).iter(f"{SVG}text") if "…" in t.text]
    assert re.fullmatch("first_.{10,40}_last", label.text)
    assert label[0].text == name


def test_no_name_of_our_own_is_cut():
    rows = [r for r in benchmark.rows() if chart.rivals(r.peers)]
    known = {peer.name: peer for r in rows for peer in r.peers}
    results = [row(r.name, **{peer.name: 100 for peer in r.peers}) for r in rows]
    report = Report(report_of([]).machine, results, list(known.values()))
    assert [text for text in texts(ElementTree.fromstring(chart.svg(report))) if "…" in text] == []


def test_a_run_draws_what_its_stored_report_draws(command, tmp_path):
    briefly = ("--quick", "--threads", "1", "--rounds", "1", "--json")
    run = command("bench", "silu 1x12288", *briefly, "--chart", str(tmp_path / "run.svg"))
    (tmp_path / "run.json").write_text(run.out)
    again = command("bench", f"--from={tmp_path}/run.json", f"--chart={tmp_path}/again.svg")
    assert (run.code, again.code) == (0, 0)
    assert (tmp_path / "run.svg").read_bytes() == (tmp_path / "again.svg").read_bytes()
    (result,) = run.json["results"]
    ratio = result["peers"]["eager"]["value"] / result["kitchen"]["value"]
    (label,) = re.findall(r">([\d.]+)x eager<", (tmp_path / "run.svg").read_text())
    assert float(label) == pytest.approx(ratio, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--chart", "a.png"), "must be a file whose name ends in .svg"),
        (("--chart", ""), "must be a file whose name ends in .svg"),
        (("--chart", "folder.svg"), "must be a file whose name ends in .svg"),
        (("--chart", "absent/a.svg"), "its folder does not exist"),
        (("--chart", "a.svg", "--list"), "cannot be combined with --list"),
        (("--chart", "a.svg", "--peers", "copy"), "needs a peer that does a row's work"),
    ],
)
def test_a_chart_that_cannot_be_is_refused_before_the_run(
    command, monkeypatch, tmp_path, options, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchmark, "run", lambda *arguments, progress: pytest.fail("it measured"))
    (tmp_path / "folder.svg").mkdir()
    outcome = command("bench", "silu", *options)
    assert outcome.code == 2
    assert message in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["folder.svg"]
