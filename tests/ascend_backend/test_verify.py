"""`kitchen.verify` of a tiny Qwen3 on the device, gradients included."""

import pytest

import kitchen
from verification.conftest import QUICK, qwen3

pytestmark = pytest.mark.usefixtures("ascend_c")


def check(npu, **options):
    model = qwen3(hidden_size=64, intermediate_size=136, head_dim=16)
    report = kitchen.verify(model, device=npu, **options)
    assert report.passed, report
    assert set(report.served()) == {"ascend.c"}
    gradients = report.cells["left-padded"].gradients
    assert (gradients.parameters, gradients.differing) == (len(list(model.parameters())), 0)


def test_short_sequences(npu):
    check(npu, cells=["left-padded", "decode", "accuracy"], **QUICK)


@pytest.mark.slow
def test_every_cell_with_the_built_in_prompts(npu):
    check(npu)


@pytest.mark.stand_in
def test_more_ranks_than_devices_is_red(npu):
    report = kitchen.verify(qwen3(head_dim=16), device=npu, tp=2, cells=[], **QUICK)
    assert "it needs 2 devices from npu:0 on, but has 1" in report.cells["tp=2"].problems[0]
