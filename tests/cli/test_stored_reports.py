"""`kitchen bench --from`: what `--json` printed is a report again."""

import functools
import json
import operator
from pathlib import Path

import pytest

from cli.reports import report_of, result_of
from kitchen.testing import benchmark
from kitchen.testing.benchmark import Report, targets


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchmark, "run", lambda *arguments, progress: pytest.fail("it measured"))
    return tmp_path


@pytest.fixture
def data():
    silu = result_of("silu 1x8", targets.NO_SLOWER, eager=0.3, compile=0.05)
    gelu = result_of("gelu 1x8", targets.NO_SLOWER, eager=0.2, compile=0.2)
    gelu.dtype = "fp32"
    return json.loads(json.dumps(report_of([silu, gelu]).to_json()))


@pytest.fixture
def read(command, folder):
    """`read(data, "--json")` stores the data, and runs the command on the file."""

    def run(data, *argv):
        (folder / "run.json").write_text(json.dumps(data))
        return command("bench", "--from", "run.json", *argv)

    return run


@pytest.mark.parametrize("form", [(), ("--markdown",), ("--json",)])
def test_every_row_prints_as_it_did_in_the_run(command, monkeypatch, read, form):
    rows = benchmark.rows()
    results = [result_of(row.name, row.target, **{p.name: 0.12 for p in row.peers}) for row in rows]
    results[0].failed, results[0].notes, results[1].kitchen = True, {"Kitchen": "it raised"}, None
    results[2].unit, results[3].peak_bytes = "bytes", 1 << 20
    known = {peer.name: peer for row in rows for peer in row.peers}
    report = Report(report_of([]).machine, results, list(known.values()))
    monkeypatch.setattr(benchmark, "run", lambda *arguments, progress: report)
    live, again = command("bench", *form), read(command("bench", "--json").json, *form)
    assert (again.code, again.out) == (1, live.out)


def test_a_report_of_version_1_opens_whole(read):
    stored = json.loads(Path(__file__).with_name("benchmark_version_1.json").read_text())
    assert read(stored, "--json").json == stored


def test_options_choose_among_the_stored_figures(read, data):
    def chosen(*argv):
        results = read(data, "--json", *argv).json["results"]
        return [(result["name"], *result["peers"], result["status"]) for result in results]

    assert chosen("silu") == [("silu 1x8", "eager", "compile", "missed")]
    assert chosen("--skip", "silu") == chosen("--dtype", "fp32") == chosen()[1:]
    assert chosen("silu", "--no-compile") == [("silu 1x8", "eager", "not judged")]
    assert chosen("gelu", "--peers", "compile") == [("gelu 1x8", "compile", "not judged")]
    assert [read(data, name, "--strict").code for name in ("gelu", "silu")] == [0, 1]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (("--quick",), "--quick cannot be combined with --from"),
        (("--threads", "1"), "--threads cannot be combined with --from"),
        (("--dtype", "fp16"), "--dtype is fp16, but no chosen row"),
        (("swiglu",), "unknown filter 'swiglu'"),
        (("rope",), "unknown filter 'rope'; choose from gelu, silu"),
        (("--from", "absent.json"), "'absent.json', which cannot be read"),
        (("--peers", "copy", "--chart", "a.svg"), "no row can be drawn: 2 with no peer"),
    ],
)
def test_mistakes_leave_an_earlier_chart_alone(read, data, folder, argv, message):
    (folder / "a.svg").write_text("earlier")
    outcome = read(data, "--chart", "a.svg", *argv)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
    assert (folder / "a.svg").read_text() == "earlier"


def test_runs_of_one_machine_join(read, data, folder):
    later = report_of([result_of(n, targets.NO_SLOWER, eager=0.7) for n in ("add", "silu 1x8")])
    later = later.to_json() | {"machine": data["machine"] | {"load": 99.0}}
    (folder / "later.json").write_text(json.dumps(later))
    joined = read(data, "--from", "later.json", "--json").json
    figures = [(result["name"], result["peers"]["eager"]["value"]) for result in joined["results"]]
    assert figures == [("silu 1x8", 0.7), ("gelu 1x8", 0.2), ("add", 0.7)]
    assert joined["machine"]["load"] == 99

    data["machine"]["threads"] = 512
    refused = read(data, "--from", "later.json")
    assert refused.code == 2
    assert "'later.json' cannot join 'run.json': its `machine.threads` is" in refused.err


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("format_version",), 2, "`format_version` is 2, but must be 1"),
        (("format_version",), True, "`format_version` is true, but must be 1"),
        (("results",), [], "`results` is empty"),
        (("machine",), {}, "`machine.system` is missing"),
        (("results", 1, "name"), 7, "`results[1].name` is 7, but must be a string"),
        (("results", 0, "unit"), "ms", "must be one of bytes, seconds"),
        (("results", 0, "kitchen", "value"), 0, "has the time 0, but needs one above 0"),
        (("results", 0, "peers", "eager", "value"), float("nan"), "eager.value` is NaN"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(read, data, place, value, message):
    functools.reduce(operator.getitem, place[:-1], data)[place[-1]] = value
    outcome = read(data)
    assert outcome.code == 2
    assert message in outcome.err


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1, "mach', b"\xff\xfe\x00", b"[]"])
def test_a_file_that_is_no_report_is_refused(command, folder, content):
    (folder / "run.json").write_bytes(content)
    outcome = command("bench", "--from", "run.json")
    assert outcome.code == 2
    assert "must hold the output of `kitchen bench --json`" in outcome.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_redirected_is_read(command, data, folder, encoding):
    (folder / "run.json").write_text(json.dumps(data, indent=2), encoding, newline="\r\n")
    assert command("bench", "--from", "run.json", "--json").json == data


def test_stored_names_reach_the_terminal_as_text(read, data):
    data["results"][0]["name"] = "[red]a\x1b[2J|<b>"
    assert read(data).line(r"[red]a\x1b[2J|<b>").endswith("missed")
    assert r"| \[red\]a\\x1b\[2J\|\<b\> |" in read(data, "--markdown").out
