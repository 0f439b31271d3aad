"""The whole kit on each backend. To run a part of it, use `kitchen check`."""

import kitchen.testing

COMPLETE = ("cpu", "reference")


def test_backend_conforms(backend, device):
    report = kitchen.testing.check(backend, device=device, require_samples=backend in COMPLETE)
    report.assert_passed()
    if backend in COMPLETE:
        # On a CPU with matrix instructions, `cpu.vector` is a second name for some calls.
        assert {o.kernel for o in report.outcomes if o.status == "declined"} <= {"cpu.vector"}
    # Other tests define ops without samples, which the reference serves too.
    core = [
        summary
        for summary in report.kernels.values()
        if kitchen.backend.ops[summary.op].reference.__module__.startswith("kitchen.")
    ]
    assert core
    assert [s.op for s in core if not s.passed and not s.declined] == []
