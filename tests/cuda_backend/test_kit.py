"""The conformance kit. Its digests were recorded from kitchen-cpu, so the bits are the same."""

import pytest

import kitchen.testing
from kitchen.backend import ops
from kitchen.testing.checks import CHECKS


def passes(target, checks):
    report = kitchen.testing.check(
        target.backend, device=target.device, checks=checks, require_samples="values" in checks
    )
    report.assert_passed()
    assert report.counts["declined"] == 0
    core = {op.name for op in ops if op.reference.__module__.startswith("kitchen.")}
    assert {summary.op for summary in report.kernels.values() if summary.passed} == core


def test_the_recorded_digests_are_reproduced(target):
    passes(target, ["portable"])


@pytest.mark.slow
def test_the_whole_kit_passes(target):
    # opcheck tests PyTorch's side of an op, which the emulator shares with kitchen-cpu.
    passes(target, [name for name in CHECKS if name != "opcheck" or not target.emulator])
