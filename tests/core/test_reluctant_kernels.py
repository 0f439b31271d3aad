"""Kernels that serve only some devices, volunteer for only some calls, or decline late."""

import pytest
import torch

import kitchen
from kitchen.backend import INVARIANT, DeclinedError, Kernel, Predicate, TensorMeta, ops

pytestmark = pytest.mark.usefixtures("core_alone")

LARGE = Predicate("large", lambda call: "too small" if call["x"].numel < 100 else None)


def served(x):
    with kitchen.trace() as calls:
        torch.testing.assert_close(kitchen.silu(x), torch.nn.functional.silu(x))
    return calls[0].backend


def test_a_kernel_that_does_not_volunteer_serves_by_name(add_backend, x):
    add_backend("shy", ops.silu, volunteers=LARGE)
    assert [served(x), served(torch.ones(100))] == ["torch", "shy"]
    assert "too small" in str(kitchen.explain(kitchen.silu, x))
    for block in (kitchen.use("shy"), kitchen.use("shy", fallback=True)):
        with block:
            assert served(x) == "shy"
    with kitchen.use("shy", ops="gelu"):
        assert served(x) == "torch"


def test_a_backend_can_have_its_choices_made_anew(add_backend, x):
    reasons = ["not yet"]
    add_backend("shy", ops.silu, volunteers=Predicate("later", lambda call: reasons[0]))
    assert served(x) == "torch"
    reasons[0] = None
    assert served(x) == "torch"
    ops.silu.forget_choices()
    assert served(x) == "shy"


def test_a_guarantee_cannot_depend_on_size():
    with pytest.raises(ValueError, match="must volunteer for every call"):
        Kernel(ops.silu, ops.silu.reference, guarantee=INVARIANT, volunteers=LARGE)


def refuse(call):
    raise DeclinedError("the compiler gave up")


def test_a_kernel_that_declines_while_it_prepares_hands_the_call_on(add_backend, x):
    add_backend("late", Kernel(ops.silu, prepare=refuse))
    with pytest.warns(RuntimeWarning, match="'late' cannot serve silu: the compiler gave up"):
        assert served(x) == "torch"
    with kitchen.use("late"), pytest.raises(kitchen.NoKernelError, match="the compiler gave up"):
        kitchen.silu(x)


def test_declining_late_never_switches_the_order_of_arithmetic(add_backend, x):
    add_backend("late", Kernel(ops.silu, prepare=refuse, guarantee=INVARIANT))
    add_backend("other", ops.silu, guarantee=INVARIANT, priority=100)
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="compiler gave up"):
        kitchen.silu(x)


def test_a_kernel_for_another_device_does_not_claim_the_family(add_backend, x):
    elsewhere = Kernel(ops.silu, ops.silu.reference, guarantee=INVARIANT, devices=("cuda",))
    here = Kernel(ops.silu, ops.silu.reference, devices=("cpu",))
    add_backend("wide", elsewhere, here, devices=("cpu", "cuda"))
    add_backend("narrow", ops.silu, guarantee=INVARIANT, priority=100)
    assert served(x) == "wide"
    with kitchen.deterministic():
        assert served(x) == "narrow"
        on_a_gpu = TensorMeta.contiguous((4,), torch.float32, "cuda:0")
        assert kitchen.explain(kitchen.silu, on_a_gpu).backend == "wide"


def test_namesakes_may_not_share_a_device(add_backend):
    twins = [Kernel(ops.silu, ops.silu.reference, devices=d) for d in (("cpu",), None)]
    add_backend("twins", *twins, devices=("cpu", "cuda"))
    with pytest.warns(RuntimeWarning, match="two kernels for silu are named twins"):
        kitchen.backends()
