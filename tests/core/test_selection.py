"""Priorities, named kernels, probes and the select hook."""

import pytest
import torch

import kitchen
from kitchen.backend import PORTABLE, Kernel, TensorMeta, multiple_of, ops, unregister

pytestmark = pytest.mark.usefixtures("core_alone")


def silu_kernel(**options):
    return Kernel(ops.silu, ops.silu.reference, **options)


def test_torch_serves_its_fused_operators_and_reference_the_rest(served, x):
    assert served(kitchen.silu, x) == "torch"
    assert served(kitchen.gelu, x) == "torch"
    assert served(kitchen.layer_norm, x) == "torch"
    assert served(kitchen.rms_norm, x) == "reference"
    assert served(kitchen.silu, x.double()) == "reference"


@pytest.mark.parametrize("priorities", [(60, 70), (70, 60), (10, 20), (-1, 51)])
def test_the_highest_priority_wins_whoever_came_first(add_backend, served, x, priorities):
    ranking = {"torch": 50, "first": priorities[0], "second": priorities[1]}
    for name in ("first", "second"):
        add_backend(name, ops.silu, priority=ranking[name])
    assert served(kitchen.silu, x) == max(ranking, key=ranking.get)


def test_a_kernel_may_have_its_own_priority(add_backend, served, x):
    add_backend("vendor", silu_kernel(priority=0), ops.gelu)
    assert served(kitchen.silu, x) == "torch"
    assert served(kitchen.gelu, x) == "vendor"


def test_the_chosen_kernel_is_the_one_that_runs(add_backend, x):
    add_backend("vendor", Kernel(ops.silu, lambda x: torch.full_like(x, 7)))
    assert kitchen.silu(x).eq(7).all()


def test_a_declined_call_goes_to_the_next_kernel(add_backend, served):
    add_backend("wide", ops.silu, priority=300, accepts=multiple_of(size=16))
    add_backend("narrow", ops.silu, accepts=multiple_of(size=4))
    chosen = [served(kitchen.silu, torch.ones(width)) for width in (16, 8, 7, 32)]
    assert chosen == ["wide", "narrow", "torch", "wide"]


def test_named_kernels_of_one_backend_compete(add_backend):
    add_backend(
        "vendor",
        silu_kernel(name="library"),
        silu_kernel(name="c", priority=300, accepts=multiple_of(size=8)),
    )
    with kitchen.trace() as calls:
        kitchen.silu(torch.ones(8))
        kitchen.silu(torch.ones(7))
    assert [(call.backend, call.kernel) for call in calls] == [
        ("vendor", "vendor.c"),
        ("vendor", "vendor.library"),
    ]


def test_a_backend_serves_only_its_devices(add_backend, served, x):
    add_backend("vendor", ops.silu, devices=("xla",))
    assert served(kitchen.silu, x) == "torch"
    elsewhere = TensorMeta.contiguous((8,), torch.float32, "xla:1")
    assert kitchen.explain(kitchen.silu, elsewhere).backend == "vendor"


def test_a_probe_runs_once_and_only_when_its_device_is_seen(add_backend, x):
    probes = []
    add_backend("vendor", ops.silu, ops.gelu, devices=("xla",), probe=lambda: probes.append(1))
    kitchen.silu(x)
    assert probes == []
    for function in (kitchen.silu, kitchen.gelu):
        kitchen.explain(function, TensorMeta.contiguous((8,), torch.float32, "xla"))
    kitchen.backends()
    assert probes == [1]


@pytest.mark.filterwarnings("error")
def test_an_unavailable_backend_is_passed_over_quietly(add_backend, served, x):
    add_backend("vendor", ops.silu, probe=lambda: "no driver: install one")
    assert served(kitchen.silu, x) == "torch"


def test_registering_and_unregistering_change_a_cached_choice(add_backend, served, x):
    assert served(kitchen.silu, x) == "torch"
    add_backend("vendor", ops.silu)
    assert served(kitchen.silu, x) == "vendor"
    unregister("vendor")
    assert served(kitchen.silu, x) == "torch"


def test_the_select_hook_gets_the_able_kernels_best_first_and_decides(
    add_backend, add_plugin, served, x
):
    seen = []

    def last(call, candidates):
        seen.append((call["x"].shape, [candidate.name for candidate in candidates]))
        return candidates[-1]

    add_backend("declines", ops.silu, priority=300, accepts=multiple_of(size=16))
    add_backend("vendor", ops.silu)
    add_plugin("tuner", kitchen_select=last)
    assert served(kitchen.silu, x) == "reference"
    assert seen == [((3, 8), ["vendor", "torch", "reference"])]
    assert kitchen.explain(kitchen.silu, x).backend == "reference"


def test_a_select_hook_may_pass(add_plugin, served, x):
    add_plugin("tuner", kitchen_select=lambda: None)
    assert served(kitchen.silu, x) == "torch"


def test_a_select_hook_cannot_escape_a_mode(add_backend, add_plugin, served, x):
    add_backend("steady", ops.silu, guarantee=PORTABLE)
    add_plugin("tuner", kitchen_select=lambda candidates: candidates[-1])
    with kitchen.use("torch"):
        assert served(kitchen.silu, x) == "torch"
    with kitchen.deterministic():
        assert served(kitchen.silu, x) == "steady"


def test_a_select_hook_must_return_a_candidate(add_plugin, x):
    add_plugin("tuner", kitchen_select=lambda: "reference")
    with pytest.raises(TypeError, match=r"kitchen_select.*'reference'"):
        kitchen.silu(x)
