"""`kitchen.verify` of a tiny Qwen3, gradients included, and against kitchen-cpu's report."""

import pytest

import kitchen
from verification.conftest import QUICK, qwen3


def check(target, cells, **options):
    model = qwen3()
    on_the_cpu = kitchen.verify(
        model, backends="cpu", deterministic="portable", cells="decode", **options
    )
    report = kitchen.verify(
        model, device=target.device, backends=target.backend, against=on_the_cpu, cells=cells
    )
    assert report.passed and not report.notes, report
    assert set(report.served()) == {target.backend}
    assert report.cells["against"].gradients.parameters == len(list(model.parameters()))


def test_short_sequences(target):
    check(target, ["left-padded", "decode"], **QUICK)


@pytest.mark.slow
def test_every_cell_with_the_built_in_prompts(target):
    check(target, None)
