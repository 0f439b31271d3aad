"""`kitchen bench`: its options, its output and its exit code."""

import dataclasses

import pytest

from cli.reports import report_of, result_of
from kitchen.backend import Kernel, ops
from kitchen.cli.bench import print_report
from kitchen.testing import benchmark
from kitchen.testing.benchmark import targets

BRIEFLY = ("--quick", "--threads", "1", "--rounds", "1")


def listed(command, *argv):
    return [row["name"] for row in command("bench", "--list", "--json", *argv).json["rows"]]


def test_filters_are_alternatives_of_words(command):
    assert listed(command, "SwiGLU 512 backward", "import") == [
        "swiglu 512x12288 backward",
        "import kitchen",
    ]
    assert listed(command, "--quick") == [row.name for row in benchmark.select(headline=True)]
    assert 3 <= len(listed(command, "--quick")) <= 9


def test_a_whole_name_picks_one_row_and_skip_leaves_rows_out(command):
    name = "linear_logp 4096x151936"
    assert listed(command, name) == [name]
    assert listed(command, "linear_logp", "--skip", "memory") == [name, f"{name} backward"]
    assert "SmolLM2 decode 128" in listed(command, "smollm2")
    assert command("bench", name, "--skip", "logp").code == 2
    assert command("bench", "--skip", "no-such-row").code == 2


def test_listed_arguments_paste_into_explain(command):
    for row in command("bench", "--list", "--json").json["rows"]:
        if not row["name"].startswith(("import", "SmolLM2", "Wan ", "Z-Image ")):
            function = row["name"].split()[0]
            assert command("explain", function, *row["arguments"].split()).code == 0, row


def test_json_is_all_that_stdout_holds(command):
    options = ("--dtype", "fp32,bf16", "--backend", "reference", "--peers", "eager,copy")
    outcome = command("bench", "add 1x12288", "varlen 64x1", "--json", *options, *BRIEFLY)
    assert outcome.code == 0
    assert "bench 3/3" in outcome.err
    report = outcome.json
    assert report["format_version"] == 1
    assert report["machine"]["threads"] == 1
    assert report["machine"]["backends"]["reference"]["description"]
    assert [result["dtype"] for result in report["results"]] == ["fp32", None, "bf16"]
    for result in report["results"]:
        assert result["kernels"] == ["reference"]
        assert set(result["peers"]) == {"eager", "copy"}
        assert result["status"] != "met"  # That would need torch.compile's figure.


def test_markdown(command):
    outcome = command("bench", "swiglu tiny", "--markdown", "--peers", "torch.add", *BRIEFLY)
    assert "| work | Kitchen | torch.add | target |\n|---|--:|--:|---|\n| swiglu" in outcome.out


@pytest.mark.parametrize(
    ("figures", "strict_code"),
    [({"eager": 1, "compile": 1}, 0), ({"eager": 0.01, "compile": 1}, 1), ({"eager": 1}, 1)],
)
def test_only_strict_turns_a_target_into_an_exit_code(command, monkeypatch, figures, strict_code):
    report = report_of([result_of("silu", targets.NO_SLOWER, **figures)])
    monkeypatch.setattr(benchmark, "run", lambda *arguments, progress: report)
    assert command("bench").code == 0
    assert command("bench", "--strict").code == strict_code


def test_a_kernels_error_fails_the_run_and_spares_the_other_rows(command, add_backend):
    add_backend("faulty", Kernel(ops.swiglu, lambda gate, up, limit: 1 / 0))
    outcome = command("bench", "swiglu tiny", "add_rms_norm tiny", "--peers", "torch.add", *BRIEFLY)
    assert outcome.code == 1
    assert outcome.line("swiglu tiny").endswith("failed")
    assert outcome.line("add_rms_norm tiny").endswith(("met", "missed"))
    assert "ZeroDivisionError" in outcome.out


def test_a_backend_that_lacks_the_op_is_not_judged(command):
    outcome = command("bench", "swiglu tiny", "--backend", "torch", *BRIEFLY)
    assert outcome.code == 0
    assert outcome.line("swiglu tiny").endswith("not judged")


def test_a_backend_alone_picks_the_rows_of_its_ops(command, add_backend):
    add_backend("gated", Kernel(ops.swiglu, ops.swiglu.reference))
    forward = listed(command, "swiglu", "--skip", "backward", "--skip", "int8")
    assert listed(command, "--backend", "gated") == forward
    add_backend("trained", Kernel(ops.swiglu_backward, ops.swiglu_backward.reference))
    assert "swiglu 512x12288 backward" in listed(command, "--backend", "gated,trained")
    assert "has no kernel for any row" in command("bench", "--backend", "trained").err


def test_the_widest_report_fits_100_columns(command, capsys):
    rows = benchmark.rows()
    results = [result_of(row.name, row.target, **{p.name: 0.01 for p in row.peers}) for row in rows]
    for row, result in zip(rows, results, strict=True):
        result.peak_bytes = 1 << 30 if row.target.deterministic else None
    results += [result_of("unjudged", row.target) for row in rows]
    known = {peer.name: peer for row in rows for peer in row.peers}
    print_report(dataclasses.replace(report_of(results), peers=list(known.values())))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100
    assert all(any(line.startswith(f"{row.name} ") for line in lines) for row in rows)
