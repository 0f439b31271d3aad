"""The whole kit on each backend. To run a part of it, use `kitchen check`."""

import kitchen.testing

COMPLETE = ("cpu", "reference")


def test_backend_conforms(backend, device):
    report = kitchen.testing.check(backend, device=device, require_samples=backend in COMPLETE)
    report.assert_passed()
    if backend in COMPLETE:
        assert report.counts["declined"] == 0
    # Other tests define ops without samples, which the reference serves too.
    core = [
        summary
        for summary in report.kernels.values()
        if kitchen.backend.ops[summary.op].reference.__module__.startswith("kitchen.")
    ]
    assert core
    assert [s.op for s in core if not s.passed and not s.declined] == []
