"""`kitchen bench --device npu`, on the stand-in. Its figures there mean nothing."""

import argparse
import configparser
import contextlib
import dataclasses
import importlib
from pathlib import Path

import pytest
import torch
import torch._dynamo  # On import it inspects what the test replaces.

from kitchen.testing import benchmark

pytestmark = pytest.mark.stand_in


def test_no_row_asks_an_npu_for_portable_bits(npu):
    levels = {
        row.target.on(npu, torch.bfloat16).deterministic for row in benchmark.rows(device=npu)
    }
    assert levels == {None, "invariant"}


def test_the_report_runs_commands_that_exist():
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(Path(__file__).parents[2] / "tox.ini")
    lines = settings["testenv:ascend"]["commands"].splitlines()
    commands = [line.split()[1:] for line in lines if line.startswith("kitchen ")]
    assert [name for name, *_ in commands] == ["list", "check", "check", "bench"]
    for name, *arguments in commands:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"kitchen.cli.{name}").add_arguments(parser)
        parser.parse_intermixed_args(arguments)


@pytest.mark.parametrize(("model", "times"), [("Z-Image", "2.2x"), ("Wan", "6.6x")])
def test_rope_is_timed_and_judged_against_eager(model, times, npu, ascend_c, monkeypatch):
    # PyTorch offers these only for a device whose backend is in C++, as the real one is.
    for name, stand_in in {
        "synchronize": torch.npu.synchronize,
        "current_stream": torch.npu.current_stream,
        "device_index": contextlib.nullcontext,
        "reset_peak_memory_stats": lambda device: None,
        "memory_allocated": lambda device: 0,
        "max_memory_allocated": lambda device: 0,
    }.items():
        monkeypatch.setattr(torch.accelerator, name, stand_in)
    monkeypatch.setattr(torch, "Event", lambda device, **options: torch.npu.Event(**options))
    (row,) = [r for r in benchmark.rows(device=npu) if r.name == f"apply_rope1 {model} BSND"]
    without = frozenset({"compile", "comfy"})
    settings = benchmark.Settings(device=npu, without=without, rounds=3, seconds=0)
    (result,) = benchmark.run([dataclasses.replace(row, shape=(1, 6, 4, 16))], settings).results
    assert not result.failed, result.notes
    assert result.target.description == f"{times} faster than eager"
    assert result.status in ("met", "missed")
