"""`explain` and `kitchen ops` for a backend whose device is not here."""

import json

import pytest
import torch

import kitchen
from kitchen.backend import PORTABLE, Backend, Kernel, TensorMeta, multiple_of, ops
from kitchen.cli import main

pytestmark = pytest.mark.usefixtures("core_alone")


@pytest.fixture
def add_remote(add_plugin):
    """Registers an unavailable backend, and returns the list of its parts that have run."""

    def add(devices=("xla",), offline=True, table=None):
        ran = []
        accepts = multiple_of(size=8)
        kernel = Kernel(
            ops.silu, ops.silu.reference, accepts=accepts, guarantee=PORTABLE, untested=True
        )
        backend = Backend(
            "remote",
            devices=devices,
            priority=100,
            probe=lambda: ran.append("probe") or "no driver; install one",
            kernels=lambda: ran.append("kernels") or table or [kernel],
            fingerprint=lambda device: ran.append("fingerprint"),
            offline=offline,
        )
        add_plugin("remote", kitchen_backend=lambda: backend)
        return ran

    return add


def rows(width):
    return TensorMeta.contiguous((4, width), torch.bfloat16, "xla:1")


def test_explain_runs_its_predicates(add_remote):
    ran = add_remote()
    explanation = kitchen.explain(kitchen.silu, rows(16))
    assert explanation.backend == "remote"
    assert [v.status for v in explanation.candidates if v.backend == "remote"] == ["chosen"]
    (remark,) = explanation.remarks
    assert remark.startswith("remote is unavailable on this machine")
    assert str(explanation).endswith("no driver; install one")

    declined = kitchen.explain(kitchen.silu, rows(12))
    assert (declined.backend, declined.candidates[0].status) == ("torch", "declined")
    with kitchen.deterministic("portable"), kitchen.use("remote"):
        assert kitchen.explain(kitchen.silu, rows(16)).backend == "remote"
        assert "it has no kernel for gelu" in str(kitchen.explain(kitchen.gelu, rows(16)))
    assert "fingerprint" not in ran
    assert not kitchen.backends()[0].available


def test_a_backend_that_is_not_offline_is_not_asked(add_remote):
    ran = add_remote(offline=False)
    explanation = kitchen.explain(kitchen.silu, rows(16))
    assert (explanation.backend, explanation.remarks, ran) == ("torch", (), ["probe"])


def test_on_a_device_that_is_present_it_is_just_unavailable(add_remote, served, x):
    add_remote(devices=("cpu", "xla"))
    assert kitchen.explain(kitchen.silu, rows(16)).backend == "remote"
    explanation = kitchen.explain(kitchen.silu, x)
    assert (explanation.backend, explanation.remarks) == ("torch", ())
    assert served(kitchen.silu, x) == "torch"
    with kitchen.use("remote"), pytest.raises(kitchen.NoKernelError, match="no driver"):
        kitchen.silu(x)


def test_the_cpu_does_not_wake_it(add_remote, x):
    ran = add_remote()
    kitchen.silu(x)
    assert main(["explain", "silu", "fp32[8]"]) == main(["ops", "--backend", "torch"]) == 0
    assert ran == []


def test_a_malformed_table_makes_it_broken(add_remote):
    add_remote(table=["not a kernel"])
    with pytest.warns(RuntimeWarning, match="'remote' is broken"):
        explanation = kitchen.explain(kitchen.silu, rows(16))
    assert (explanation.backend, explanation.remarks) == ("torch", ())


def test_the_commands_mark_it_unavailable(add_remote, capsys):
    def printed(*argv):
        assert main(argv) == 0
        return " ".join(capsys.readouterr().out.split())

    add_remote()
    explained = printed("explain", "silu", "bf16[4,16]", "--device", "xla:0")
    assert "remote chosen priority 100, portable, untested" in explained
    assert "remote is unavailable on this machine" in explained
    table = printed("ops", "silu", "--backend", "remote")
    assert "(unavailable)" in table
    assert "silu portable (untested)" in table
    assert "remote is unavailable on this machine: no driver" in table
    assert "(unavailable) (untested)" in printed("ops", "silu", "--limits")
    listed = json.loads(printed("ops", "silu", "--json"))
    assert [kernel["available"] for kernel in listed["ops"][0]["kernels"]] == [False, True, True]
    assert listed["unavailable"] == {"remote": "no driver; install one"}
