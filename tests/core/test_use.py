"""`kitchen.use`."""

import pytest
import torch

import kitchen
from kitchen.backend import Kernel, TensorMeta, multiple_of, ops

ODD = torch.ones(7)


@pytest.fixture(autouse=True)
def rivals(core_alone, add_backend):
    """Both rank below `torch`. `even` has only silu, and declines odd sizes."""
    add_backend("even", ops.silu, priority=10, accepts=multiple_of(size=2))
    add_backend("full", *ops, priority=-10)


def test_the_order_of_names_beats_priority(served, x):
    with kitchen.use("full", "even"):
        assert served(kitchen.silu, x) == "full"
    with kitchen.use("even", "full"):
        assert served(kitchen.silu, x) == "even"
        assert served(kitchen.silu, ODD) == "full"
    assert served(kitchen.silu, x) == "torch"


def test_a_named_backend_never_falls_back_and_each_gives_its_reason(add_backend):
    add_backend("absent", ops.silu, probe=lambda: "no driver")
    add_backend("other", ops.gelu)
    with kitchen.use("even", "absent", "other"), pytest.raises(kitchen.NoKernelError) as raised:
        kitchen.silu(ODD)
    raised.match(r"silu +x=fp32\[7\] on cpu")
    raised.match(r"even +declined +x has size 7 on axis -1, not a multiple of 2")
    raised.match(r"absent +unavailable +no driver")
    raised.match(r"other +unavailable +it has no kernel for silu")


def test_with_fallback_it_is_a_preference(served, x):
    with kitchen.use("even", fallback=True):
        assert served(kitchen.silu, x) == "even"
        assert served(kitchen.silu, ODD) == "torch"
        assert served(kitchen.rms_norm, x) == "reference"


def test_a_kernel_name_works_like_a_backend_name(add_backend, served, x):
    kernels = [Kernel(ops.silu, ops.silu.reference, name=name) for name in ("c", "library")]
    add_backend("vendor", *kernels)
    for name in ("vendor.c", "vendor.library"):
        with kitchen.use(name):
            assert served(kitchen.silu, x) == name
    with pytest.raises(ValueError, match=r"'vendor\.cc'; there are: vendor\.c, vendor\.library"):
        kitchen.use("vendor.cc")


@pytest.mark.parametrize("narrowed", [kitchen.silu, "silu", ops.silu, [kitchen.silu, "add"]])
def test_ops_narrows_the_block(served, x, narrowed):
    with kitchen.use("full", ops=narrowed):
        assert served(kitchen.silu, x) == "full"
        assert served(kitchen.gelu, x) == "torch"


def test_an_empty_ops_binds_nothing(served, x):
    with kitchen.use("full", ops=[]):
        assert served(kitchen.silu, x) == "torch"


def test_a_function_stands_for_every_spelling_of_its_op(served, x):
    with kitchen.use("full", ops="apply_rope"):
        assert served(kitchen.apply_rope_split_half1, x, torch.randn(4, 2, 2)) == "full"


def test_ops_also_binds_the_backward_pass_of_those_ops_only(x):
    with kitchen.use("full", ops=kitchen.silu):
        y = kitchen.rms_norm(kitchen.silu(x.requires_grad_()))
    with kitchen.trace() as calls:
        y.sum().backward()
    chosen = {call.op: call.backend for call in calls}
    assert chosen == {"rms_norm_backward": "reference", "silu_backward": "full"}


def test_the_inner_block_wins_and_the_outer_one_returns(served, x):
    with kitchen.use("full"):
        with kitchen.use("even"):
            assert served(kitchen.silu, x) == "even"
            with kitchen.use("full"):
                assert served(kitchen.silu, x) == "full"
            with pytest.raises(kitchen.NoKernelError):
                kitchen.silu(ODD)
        assert served(kitchen.silu, x) == "full"


def test_an_inner_preference_falls_back_to_the_outer_block(served, x):
    with kitchen.use("full"), kitchen.use("even", fallback=True):
        assert served(kitchen.silu, x) == "even"
        assert served(kitchen.silu, ODD) == "full"


def test_a_narrowed_inner_block_leaves_other_ops_to_the_outer_one(served, x):
    with kitchen.use("full"), kitchen.use("even", ops="silu"):
        assert served(kitchen.silu, x) == "even"
        assert served(kitchen.gelu, x) == "full"


def test_an_exception_ends_the_block(served, x):
    with pytest.raises(ZeroDivisionError), kitchen.use("full"):
        raise ZeroDivisionError
    assert served(kitchen.silu, x) == "torch"


def test_it_binds_only_the_devices_that_its_backends_serve(add_backend, served, x):
    add_backend("device", ops.silu, devices=("xla",), priority=-10)
    there = TensorMeta.contiguous((8,), torch.float32, "xla")
    with kitchen.use("device"):
        assert served(kitchen.silu, x) == "torch"
        assert kitchen.explain(kitchen.silu, there).backend == "device"
        assert kitchen.explain(kitchen.gelu, there).backend is None
    with kitchen.use("full"), kitchen.use("device"):
        assert served(kitchen.silu, x) == "full"


def test_it_decorates_a_function_even_a_recursive_one(served, x):
    @kitchen.use("full")
    def descend(depth):
        """Go down."""
        below = descend(depth - 1) if depth else []
        return [*below, served(kitchen.silu, x)]

    assert descend(2) == ["full"] * 3
    assert (descend.__name__, descend.__doc__) == ("descend", "Go down.")
    assert served(kitchen.silu, x) == "torch"


def test_a_decorated_generator_has_the_mode_only_while_it_runs(served, x):
    @kitchen.use("full")
    def stream():
        yield served(kitchen.silu, x)
        yield served(kitchen.silu, x)

    steps = [(inside, served(kitchen.silu, x)) for inside in stream()]
    assert steps == [("full", "torch")] * 2


def test_it_refuses_to_decorate_a_coroutine_function():
    async def respond(): ...

    with pytest.raises(TypeError, match="a mode belongs to a thread"):
        kitchen.use("full")(respond)


@pytest.mark.parametrize(
    ("names", "options", "error", "message"),
    [
        ((), {}, ValueError, "at least one backend"),
        (("ful",), {}, ValueError, "no backend is named 'ful'; there are: .*full"),
        (("full;use=even",), {}, ValueError, "no backend is named"),
        ((["full"],), {}, TypeError, "must be a string"),
        (("full",), {"ops": "sillu"}, ValueError, "'sillu' is not a Kitchen op"),
        (("full",), {"ops": torch.relu}, ValueError, "is not a Kitchen op"),
    ],
)
def test_a_mistake_is_refused_before_the_block_starts(names, options, error, message):
    with pytest.raises(error, match=message):
        kitchen.use(*names, **options)
