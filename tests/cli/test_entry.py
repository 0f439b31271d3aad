"""What all commands share: help, exit codes, and no traceback for a user's mistake."""

import os
import signal
import sys

import pytest

import kitchen
from kitchen.cli.entry import COMMANDS


def test_version(command):
    assert command("--version") == (0, f"kitchen {kitchen.__version__}\n", "")


@pytest.mark.parametrize("argv", [(), ("--help",)])
def test_help_names_every_command(command, argv):
    outcome = command(*argv)
    assert outcome.code == 0
    assert all(outcome.line(name) for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help_and_json(command, name):
    outcome = command(name, "--help")
    assert outcome.code == 0
    assert "--json" in outcome.out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["lsit"], "did you mean list?"),
        (["xyzzy"], "choose from bench, check, demo, explain, list, ops"),
        (["--json", "list"], "error"),
        (["list", "--colour"], "unrecognized arguments: --colour"),
        (["list", "--js"], "unrecognized arguments: --js"),
        (["ops", "rms_nrom"], "did you mean rms_norm"),
        (["ops", "--backend", "refrence"], "did you mean reference?"),
        (["explain", "swiglue"], "did you mean swiglu"),
        (["bench", "swigloo"], "did you mean swiglu"),
        (["bench", "swiglu wan"], "no row has all the words"),
        (["bench", "--dtype", "int8"], "unknown dtype 'int8'"),
        (["bench", "--peers", "eagre"], "did you mean eager?"),
        (["bench", "--backend", "refrence"], "did you mean reference?"),
        (["bench", "--device", "toaster"], "such as cpu"),
        (["bench", "--device", "cuda:99"], "this machine has only cpu"),
        (["bench", "--threads", "0"], "from 1"),
        (["bench", "--markdown", "--json"], "cannot be combined"),
    ],
)
def test_a_mistake_is_named_on_stderr(command, argv, message):
    outcome = command(*argv)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.parametrize("variable", ["KITCHEN_BACKENDS", "KITCHEN_DETERMINISTIC"])
def test_a_bad_variable_is_one_line(start, variable):
    process = start("explain", "silu", "bf16[4]", **{variable: "nonsense"})
    out, err = process.communicate()
    assert (process.returncode, out) == (2, "")
    (line,) = [line for line in err.splitlines() if line.startswith("kitchen:")]
    assert variable in line
    assert "'nonsense'" in line
    assert "Traceback" not in err


def test_disabling_an_unknown_plugin_warns(command, monkeypatch):
    monkeypatch.setenv("KITCHEN_DISABLE", "troch")
    outcome = command("list", "--json")
    assert outcome.code == 0
    assert "KITCHEN_DISABLE: unknown plugin 'troch'; did you mean torch?" in outcome.err
    assert outcome.json["plugins"]


@pytest.mark.parametrize("argv", [("ops",), ("ops", "--json")])
def test_a_closed_pipe_is_quiet(start, argv):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(*argv, stdout=writer)
    os.close(writer)
    _, err = process.communicate()
    assert process.returncode == 141
    assert "BrokenPipe" not in err


def test_ctrl_c_ends_a_long_run_without_a_traceback(start):
    # A shell starts background jobs with SIGINT ignored, and a child would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = start("bench", "tiny", "--peers", "torch.add", "--rounds", "100000")
    finally:
        signal.signal(signal.SIGINT, previous)
    try:
        assert any(line.startswith("bench 1/") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, out) == (130, "")
    assert "kitchen: interrupted" in err
    assert "Traceback" not in err


def test_check_takes_lists_of_names(command):
    outcome = command("check", "torch", "--op", "silu,gelu", "--check", "layout,invalid", "--json")
    assert outcome.code == 0
    assert {kernel["op"] for kernel in outcome.json["kernels"]} == {"silu", "gelu"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["explain", "silu", "bf16[4]", "--backend", ""], "needs at least one name"),
        (["bench", "--list", "--dtype", ","], "needs at least one name"),
        (["check", "--op", ""], "needs at least one name"),
        (["bench", "--list", "--threads", "3000000000"], "must be at most"),
        (["check", "torch/silu/layout/typo", "torch/gelu/layout/small.bf16"], "'typo'"),
    ],
)
def test_a_value_that_selects_nothing_or_too_much_is_refused(command, argv, message):
    outcome = command(*argv)
    assert outcome.code == 2
    assert message in outcome.err


def test_a_plugin_that_exits_with_words_keeps_them(command, add_backend):
    add_backend("vendor", probe=lambda: sys.exit("no driver"))
    with pytest.raises(SystemExit, match="no driver"):
        command("list")
