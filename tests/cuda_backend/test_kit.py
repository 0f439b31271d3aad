"""The conformance kit. Its digests were recorded from kitchen-cpu, so the bits are the same."""

import importlib

import pytest

import kitchen.testing
from cuda_backend.served import SERVED
from kitchen.backend import ops, register, unregister
from kitchen.testing.checks import CHECKS


def passes(target, checks):
    # Samples are required of the ops that it must serve, which leave out the quantized products.
    required = {"ops": [name for name in sorted(SERVED) if ops[name].samples]}
    options = required | {"require_samples": True} if "values" in checks else {}
    report = kitchen.testing.check(target.backend, device=target.device, checks=checks, **options)
    report.assert_passed()
    assert report.counts["declined"] == 0
    assert {summary.op for summary in report.kernels.values() if summary.passed} == SERVED


def test_the_recorded_digests_are_reproduced(target):
    passes(target, ["portable"])
    # The first-use check runs these cases, so it must reach every variant.
    assert not target.emulator or target.emulator.reverse or target.emulator.never_launched() == []


@pytest.mark.slow
def test_the_kit_passes(target):
    # opcheck tests PyTorch's side of an op, which the emulator shares with kitchen-cpu.
    apart = ["invariant", "opcheck"] if target.emulator else ["invariant"]
    passes(target, [name for name in CHECKS if name not in apart])


@pytest.mark.slow
def test_the_bits_are_invariant(target):
    """It stands apart because its large batches would double the time under the sanitizers."""
    passes(target, ["invariant"])


def test_the_first_use_check_finds_a_fault_in_a_rare_path(emulated, tmp_path, monkeypatch):
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path))
    register(importlib.import_module("cuda_backend.untested_plugin"), "planted")
    try:
        found = kitchen.testing.check_first_use("planted", ops=["rms_norm", "rms_norm_backward"])
    finally:
        unregister("planted")
    verdicts = {result.op: result.status for result in found}
    assert verdicts == {"rms_norm": "passed", "rms_norm_backward": "withdrawn"}, found
    assert "portable/many_rows" in found[1].detail
