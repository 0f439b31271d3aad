"""`explain`, `trace` and `backends`."""

import threading

import pytest
import torch

import kitchen
from kitchen.backend import PORTABLE, Backend, Kernel, TensorMeta, multiple_of, ops

pytestmark = pytest.mark.usefixtures("core_alone")


def test_explain_gives_every_candidate_a_verdict(add_backend, x):
    add_backend("wide", ops.silu, priority=300, accepts=multiple_of(size=16))
    add_backend("vendor", ops.silu, guarantee=PORTABLE)
    add_backend("absent", ops.silu, probe=lambda: "no driver")
    with kitchen.use("wide", "vendor", "torch"):
        explanation = kitchen.explain(kitchen.silu, x)
    assert (explanation.op, explanation.backend, explanation.kernel) == ("silu", "vendor", "vendor")
    assert str(explanation).splitlines() == [
        "silu  x=fp32[3,8] on cpu",
        "  wide       declined     x has size 8 on axis -1, not a multiple of 16",
        "  vendor     chosen       priority 200, portable",
        "  torch      able         priority 50",
        "  absent     unavailable  no driver",
        "  reference  excluded     only wide, vendor, torch may be used",
    ]


def test_explain_runs_nothing(add_backend, x):
    add_backend("vendor", Kernel(ops.rope_, prepare=lambda call: pytest.fail("it was prepared")))
    with kitchen.trace() as calls:
        explanation = kitchen.explain(kitchen.apply_rope1_, x, freqs_cis=torch.ones(4, 2, 2))
    assert (explanation.backend, calls, x._version) == ("vendor", [], 0)


@pytest.mark.parametrize("spelling", [kitchen.gelu, "gelu", ops.gelu])
def test_explain_takes_a_function_a_name_or_an_op(x, spelling):
    assert kitchen.explain(spelling, x.requires_grad_(), "tanh").backend == "torch"


def test_explain_needs_neither_memory_nor_the_device():
    huge = TensorMeta.contiguous((2**30, 2**20), torch.bfloat16, "xla:3")
    explanation = kitchen.explain(kitchen.rms_norm, huge)
    assert explanation.call == "rms_norm  x=bf16[1073741824,1048576] on xla:3"
    assert explanation.backend == "reference"
    with pytest.raises(TypeError, match=r"only kitchen\.explain takes a TensorMeta"):
        kitchen.rms_norm(huge)


def test_explain_says_so_when_nothing_can_serve(x):
    with kitchen.deterministic():
        explanation = kitchen.explain(kitchen.silu, x)
    assert (explanation.backend, explanation.kernel) == (None, None)
    assert {verdict.status for verdict in explanation.candidates} == {"excluded"}


def test_explain_refuses_what_the_call_would_refuse(x):
    with pytest.raises(ValueError, match="`weight` has shape"):
        kitchen.explain(kitchen.rms_norm, x, torch.ones(7))
    with pytest.raises(TypeError, match="`weight` must be a tensor or None"):
        kitchen.explain(kitchen.rms_norm, x, 3)
    with pytest.raises(ValueError, match="not a Kitchen op"):
        kitchen.explain(torch.relu, x)


def test_a_trace_records_calls_in_order_with_their_backward_passes(x):
    with kitchen.trace() as calls:
        kitchen.silu(kitchen.rms_norm(x.requires_grad_())).sum().backward()
    kitchen.silu(x)
    assert [(call.op, call.backend) for call in calls] == [
        ("rms_norm", "reference"),
        ("silu", "torch"),
        ("silu_backward", "torch"),
        ("rms_norm_backward", "reference"),
    ]
    assert calls[0].call["x"].shape == (3, 8)


def test_traces_nest_and_end_on_an_exception(x):
    with kitchen.trace() as outer:
        with pytest.raises(ZeroDivisionError), kitchen.trace() as inner:
            kitchen.silu(x)
            raise ZeroDivisionError
        kitchen.gelu(x)
    assert [call.op for call in inner] == ["silu"]
    assert [call.op for call in outer] == ["silu", "gelu"]


def test_a_trace_does_not_see_another_thread(x):
    results = []
    with kitchen.trace() as calls:
        thread = threading.Thread(target=lambda: results.append(kitchen.silu(x)))
        thread.start()
        thread.join()
    assert (len(results), calls) == (1, [])


def test_backends_lists_each_plugin_by_priority(add_backend, add_plugin):
    add_backend("absent", priority=70, devices=("xla",), probe=lambda: "no driver")
    add_plugin("tuner", kitchen_select=lambda: None)
    rows = [(b.name, b.available, b.reason, b.priority, b.devices) for b in kitchen.backends()]
    assert rows == [
        ("absent", False, "no driver", 70, ("xla",)),
        ("torch", True, None, 50, None),
        ("reference", True, None, 0, None),
        ("tuner", True, None, None, ()),
    ]


def test_backends_gives_versions_and_descriptions(add_plugin):
    vendor = Backend("vendor", devices=None, priority=1, kernels=list, describe=lambda: "rev. B")
    add_plugin("vendor", kitchen_backend=lambda: vendor)
    listed = {info.name: info for info in kitchen.backends()}
    assert listed["vendor"].description == "rev. B"
    reference = listed["reference"]
    assert (reference.distribution, reference.version) == ("kitchen-core", kitchen.__version__)
