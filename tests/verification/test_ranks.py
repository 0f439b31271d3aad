"""Tensor-parallel cells, as real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import kitchen
from kitchen.integrations.verification import ranks
from verification import planted
from verification.conftest import QUICK, qwen3, red

pytestmark = pytest.mark.slow

DIVISIBLE = {"hidden_size": 64, "num_attention_heads": 16, "num_key_value_heads": 8}

SCRIPT = """
import functools, sys
import torch.distributed as dist
import kitchen
from verification import planted
from verification.conftest import QUICK, qwen3

print("the script runs", flush=True)
model = qwen3()
{}
print(kitchen.verify(model, tp=2, cells=[], **QUICK))
"""


def test_a_fault_reaches_the_ranks_and_a_degree_that_cannot_run_is_red(model):
    name = planted.plant(model, 1, planted.by_degree)
    report = kitchen.verify(model, tp=[1, 2, 3], cells=[], **QUICK)
    assert red(report) == {"tp=2", "tp=2 decode", "tp=3", "tp=3 decode"}, report
    assert report.cells["tp=1"].gradients.parameters == len(list(model.parameters()))
    assert report.cells["tp=2"].drift.module == report.cells["tp=2 decode"].drift.module == name
    assert "could not run: ValueError" in report.cells["tp=3"].problems[0]


@pytest.mark.parametrize("tied", [False, True])
def test_a_qwen3_is_green_at_every_degree(tied):
    model = qwen3(tie_word_embeddings=tied, intermediate_size=136, **DIVISIBLE)
    report = kitchen.verify(model, tp=[1, 2, 4, 8], cells=[], tokens=8)
    assert report.passed and len(report.cells) == 9, report
    assert all(report.cells[f"tp={degree}"].gradients.passed for degree in (1, 2, 4, 8))


def test_ranks_that_start_as_they_do_for_a_device(model, monkeypatch):
    method = ranks._start_method(torch.device("cuda"))
    monkeypatch.setattr(ranks, "_start_method", lambda device: method)
    report = kitchen.verify(model, tp=2, cells=[], **QUICK)
    assert method == "spawn" and report.passed, report


def test_the_stock_model_is_red_but_close(model):
    report = kitchen.verify(model, tp=[1, 2], stock=True, cells=[], **QUICK)
    assert report.cells["tp=1"].passed, report
    cell = report.cells["tp=2"]
    assert cell.drift.module == "model.layers.0.self_attn.o_proj"
    assert 0 < cell.logprobs.largest < 0.05 and 0 < cell.gradients.error < 0.1


def test_a_rank_that_dies_is_named_and_the_next_degree_runs():
    model = qwen3(**DIVISIBLE)
    planted.plant(model, 1, planted.kills_the_second_of_two_ranks)
    report = kitchen.verify(model, tp=[2, 4], cells=[], **QUICK)
    assert red(report) == {"tp=2", "tp=2 decode"}
    assert report.cells["tp=2"].problems[0].startswith("rank 1 was killed by signal 9")


def run_script(tmp_path, line):
    (tmp_path / "script.py").write_text(SCRIPT.format(line))
    (tmp_path / "temporary").mkdir()
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path / "temporary")}
    # A shell starts background jobs with SIGINT ignored, and a child would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        command = [sys.executable, tmp_path / "script.py"]
        return subprocess.Popen(command, env=os.environ | paths, stdout=subprocess.PIPE, text=True)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_code_of_the_users_script_reaches_the_ranks_but_the_script_runs_once(tmp_path):
    line = "planted.plant(model, 1, lambda x: x * 2 if dist.is_initialized() else x)"
    out, _ = run_script(tmp_path, line).communicate(timeout=300)
    assert out.count("the script runs") == 1
    assert "tp=2, tp=2 decode: the output of model.layers.1.mlp.1 (Fault) drifts first" in out


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_nothing_is_left_behind(ending, tmp_path):
    line = f"planted.plant(model, 0, functools.partial(planted.hangs_in_ranks, {str(tmp_path)!r}))"
    with run_script(tmp_path, line) as process:
        try:
            eventually(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
            pids = {pid for file in tmp_path.glob("pid-*") for pid in file.name.split("-")[1:]}
            assert len(pids) == 3 and all(map(is_running, pids))
            assert list(tmp_path.glob("temporary/kitchen-verify-*"))
            process.send_signal(ending)
            process.wait(60)
        finally:
            process.kill()
    eventually(lambda: not any(map(is_running, pids)))
    assert not list(tmp_path.glob("temporary/kitchen-verify-*"))
