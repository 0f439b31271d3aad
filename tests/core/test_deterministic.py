"""`kitchen.deterministic`, and PyTorch's own flag."""

import pytest
import torch

import kitchen
from kitchen.backend import INVARIANT, PORTABLE, Kernel, multiple_of, ops

pytestmark = pytest.mark.usefixtures("core_alone")

RMS_NORM = (ops.rms_norm, ops.rms_norm_backward)
LAYER_NORM = (ops.layer_norm, ops.layer_norm_backward)


@pytest.fixture
def ladder(add_backend):
    """The stronger the guarantee, the lower the priority."""
    add_backend("fast", ops.silu, priority=300)
    add_backend("invariant", ops.silu, priority=200, guarantee=INVARIANT)
    add_backend("portable", ops.silu, priority=100, guarantee=PORTABLE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((), "invariant"),
        ((True,), "invariant"),
        (("invariant",), "invariant"),
        (("portable",), "portable"),
        ((False,), "fast"),
        ((None,), "fast"),
    ],
)
def test_each_level_takes_the_best_kernel_that_meets_it(ladder, served, x, arguments, expected):
    with kitchen.deterministic(*arguments):
        assert served(kitchen.silu, x) == expected
    assert served(kitchen.silu, x) == "fast"


@pytest.mark.parametrize("inner", ["invariant", False])
def test_an_inner_block_never_weakens_an_outer_one(ladder, served, x, inner):
    with kitchen.deterministic("portable"), kitchen.deterministic(inner):
        assert served(kitchen.silu, x) == "portable"


def test_it_decorates_a_function(ladder, served, x):
    assert kitchen.deterministic("portable")(served)(kitchen.silu, x) == "portable"


@pytest.mark.parametrize("level", ["strict", "", 2, print])
def test_an_unknown_level_is_refused(level):
    with pytest.raises(ValueError, match="`level` must be 'invariant' or 'portable'"):
        kitchen.deterministic(level)


def test_a_portable_kernel_is_also_invariant(add_backend, served, x):
    add_backend("portable", ops.silu, priority=1, guarantee=PORTABLE)
    with kitchen.deterministic():
        assert served(kitchen.silu, x) == "portable"


def test_without_a_kernel_it_fails_and_says_what_to_install(x):
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError) as raised:
        kitchen.silu(x)
    raised.match("reference +excluded +it is not invariant")
    raised.match("Install a backend.*kitchen-cpu")


def test_it_does_not_name_a_backend_that_is_installed_and_lacks_the_op(ladder, x):
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError) as raised:
        kitchen.quant.dynamic_quant(x)
    raised.match("for dynamic_quant on cpu tensors, which the installed ones lack")


def test_use_chooses_among_the_kernels_that_meet_the_level_only(ladder, served, x):
    with kitchen.deterministic():
        with kitchen.use("portable"):
            assert served(kitchen.silu, x) == "portable"
        with kitchen.use("fast", fallback=True):
            assert served(kitchen.silu, x) == "invariant"
        with kitchen.use("fast"), pytest.raises(kitchen.NoKernelError, match="not invariant"):
            kitchen.silu(x)


def test_a_decline_is_an_error_and_not_a_switch_of_order(add_backend, served):
    add_backend("first", ops.silu, priority=300, guarantee=INVARIANT, accepts=multiple_of(size=2))
    add_backend("second", ops.silu, guarantee=INVARIANT)
    assert served(kitchen.silu, torch.ones(7)) == "second"
    with kitchen.deterministic():
        assert served(kitchen.silu, torch.ones(8)) == "first"
        with pytest.raises(kitchen.NoKernelError) as raised:
            kitchen.silu(torch.ones(7))
    raised.match("first +declined +x has size 7")
    raised.match("second +excluded +the order first serves the activation family")


@pytest.mark.parametrize(
    "promise", [{"guarantee": PORTABLE}, {"guarantee": INVARIANT, "order": "shared"}]
)
def test_kernels_of_one_order_may_stand_in_for_each_other(add_backend, served, promise):
    add_backend("first", ops.silu, priority=300, accepts=multiple_of(size=2), **promise)
    add_backend("second", ops.silu, **promise)
    with kitchen.deterministic():
        assert served(kitchen.silu, torch.ones(8)) == "first"
        assert served(kitchen.silu, torch.ones(7)) == "second"


def test_one_fast_kernel_does_not_split_forward_from_backward(add_backend, x):
    add_backend("partial", ops.rms_norm, priority=300, guarantee=INVARIANT)
    add_backend("whole", *RMS_NORM, guarantee=INVARIANT)
    with kitchen.deterministic(), kitchen.trace() as calls:
        kitchen.rms_norm(x.requires_grad_()).sum().backward()
    assert [call.backend for call in calls] == ["whole", "whole"]


def test_priorities_of_single_kernels_do_not_split_a_family(add_backend, x):
    def table(*priorities):
        return [
            Kernel(op, op.reference, guarantee=INVARIANT, priority=priority)
            for op, priority in zip(RMS_NORM, priorities, strict=True)
        ]

    add_backend("forward", *table(300, 100))
    add_backend("backward", *table(100, 200))
    with kitchen.deterministic(), kitchen.trace() as calls:
        kitchen.rms_norm(x.requires_grad_()).sum().backward()
    assert [call.backend for call in calls] == ["forward", "forward"]


def test_an_op_that_the_family_order_lacks_is_an_error_and_not_a_switch(add_backend, x):
    add_backend("most", ops.rms_norm, *LAYER_NORM, guarantee=INVARIANT)
    add_backend("rest", *RMS_NORM, guarantee=INVARIANT)
    with kitchen.deterministic():
        assert kitchen.explain(kitchen.layer_norm, x).backend == "most"
        y = kitchen.rms_norm(x.requires_grad_())
    with pytest.raises(kitchen.NoKernelError, match="rms_norm_backward"):
        y.sum().backward()


def test_families_choose_their_orders_apart(add_backend, served, x):
    add_backend("norms", *RMS_NORM, guarantee=INVARIANT)
    add_backend("activations", ops.silu, guarantee=INVARIANT)
    with kitchen.deterministic():
        assert served(kitchen.rms_norm, x) == "norms"
        assert served(kitchen.silu, x) == "activations"


def test_the_pytorch_flag_changes_a_cached_choice(ladder, served, x, request):
    assert served(kitchen.silu, x) == "fast"
    request.getfixturevalue("deterministic_algorithms")
    assert served(kitchen.silu, x) == "invariant"
    assert served(kitchen.silu, x.requires_grad_()) == "invariant"
    assert kitchen.explain(kitchen.silu, x).backend == "invariant"


def test_the_pytorch_flag_is_no_error_where_no_kernel_offers_it(
    deterministic_algorithms, served, x
):
    assert served(kitchen.rms_norm, x) == "reference"


def test_the_pytorch_flag_yields_to_use(ladder, deterministic_algorithms, served, x):
    with kitchen.use("fast", "invariant"):
        assert served(kitchen.silu, x) == "fast"


def test_a_select_hook_cannot_undo_the_pytorch_flag(
    ladder, deterministic_algorithms, add_plugin, served, x
):
    add_plugin("tuner", kitchen_select=lambda candidates: candidates[-1])
    assert served(kitchen.silu, x) == "invariant"


def test_one_fast_kernel_does_not_win_a_family_for_a_slow_order(core_alone, add_backend, x):
    def kernels(priorities):
        return [
            Kernel(op, op.reference, guarantee=INVARIANT, priority=priority)
            for op, priority in zip((ops.linear, ops.logp), priorities, strict=True)
        ]

    add_backend("uneven", *kernels([40, 100]))
    add_backend("even", *kernels([45, 45]))
    with kitchen.deterministic():
        assert kitchen.explain(kitchen.linear, x, x).backend == "even"
        assert kitchen.explain(kitchen.logp, x, torch.zeros(3, dtype=torch.int64)).backend == "even"
