"""Each op is a good citizen of PyTorch in eager mode."""

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import kitchen
from kitchen.backend import Kernel, aligned, ops

WEIGHT = torch.linspace(0.5, 2, 8)
TABLE = torch.linspace(-1, 1, 16).view(4, 2, 2)

# One call for each way in which a family's reference or kernel is put together.
CALLS = {
    "rms_norm": lambda x: kitchen.rms_norm(x, WEIGHT),
    "layer_norm": kitchen.layer_norm,
    "add_layer_norm": lambda x: kitchen.add_layer_norm(x, x, WEIGHT, WEIGHT)[0],
    "gelu": kitchen.gelu,
    "swiglu": lambda x: kitchen.swiglu(x, x, limit=1.0),
    "rms_rope": lambda x: kitchen.rms_rope1(x, TABLE, WEIGHT),
    "partial rotary": lambda x: kitchen.rotary(x, x, WEIGHT[:2], WEIGHT[2:4], offset=2)[1],
}
each_call = pytest.mark.parametrize("function", CALLS.values(), ids=CALLS)


class Tagged(Tensor):
    pass


@each_call
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_autocast_changes_neither_dtype_nor_bits(function, x, dtype):
    def results():
        leaf = x.to(dtype, copy=True).requires_grad_()
        y = function(leaf)
        return function(leaf.detach()), y, *torch.autograd.grad(y, leaf, y)

    expected = results()
    with torch.autocast("cpu", torch.bfloat16):
        found = results()
    assert {result.dtype for result in found} == {dtype}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@each_call
def test_inference_mode(function, x):
    expected = function(x)
    with torch.inference_mode():
        found = function(x.clone())
    assert found.is_inference()
    assert torch.equal(found, expected)


def test_an_inference_tensor_is_written_only_under_inference_mode(x):
    expected = kitchen.apply_rope1(x, TABLE)
    with torch.inference_mode():
        target = kitchen.apply_rope1_(x.clone(), TABLE)
    with pytest.raises(RuntimeError, match="`x` is an inference tensor"):
        kitchen.apply_rope1_(target, TABLE)
    assert torch.equal(target, expected)


@each_call
def test_a_gradient_does_not_change_the_result(function, x):
    parameter = torch.nn.Parameter(x)
    with torch.no_grad():
        without = function(parameter)
    assert type(without) is Tensor
    assert not without.requires_grad
    assert torch.equal(function(parameter), without)


@each_call
def test_a_result_may_be_written_in_place_under_autograd(function, x):
    (expected,) = torch.autograd.grad((function(x.requires_grad_()) * 2).sum(), x)
    (found,) = torch.autograd.grad(function(x).mul_(2).sum(), x)
    assert torch.equal(found, expected)


def test_the_profiler_sees_a_call_that_needs_no_gradient(x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kitchen.rms_norm(x)
    assert "kitchen::rms_norm" in [event.name for event in profile.events()]


def test_the_profiler_sees_the_ops_of_a_backward_pass(x):
    earlier = kitchen.silu(x.requires_grad_())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        kitchen.rms_norm(earlier).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"kitchen::rms_norm", "kitchen::rms_norm_backward", "kitchen::silu_backward"} <= names


def test_dispatch_and_function_modes_see_the_op_and_not_its_insides(x):
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **(kwargs or {}))

    with type("Recorder", (TorchDispatchMode,), {"__torch_dispatch__": record})():
        kitchen.rms_norm(x)
    assert seen == [torch.ops.kitchen.rms_norm.default]
    seen.clear()
    with type("Recorder", (TorchFunctionMode,), {"__torch_function__": record})():
        kitchen.rms_norm(x)
    assert torch.ops.kitchen.rms_norm.default in seen


def test_a_default_device_does_not_move_the_result(x):
    with torch.device("meta"):
        result = kitchen.rms_norm(x)
    assert torch.equal(result, kitchen.rms_norm(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_jit_trace_records_the_op(x):
    traced = torch.jit.trace(lambda x: kitchen.rms_norm(x), x)
    other = torch.randn(5, 8)
    assert torch.equal(traced(other), kitchen.rms_norm(other))


def test_vmap_gives_the_result_for_each_slice(x):
    assert torch.equal(torch.vmap(kitchen.rms_norm)(x), kitchen.rms_norm(x))


def test_torch_func_grad_raises(x):
    with pytest.raises(NotImplementedError, match=r"under torch\.func; use torch\.autograd"):
        torch.func.grad(lambda x: kitchen.rms_norm(x).sum())(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_raises_and_does_not_drop_the_tangent(x):
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="`weight` has a tangent"):
            kitchen.rms_norm(x, forward_ad.make_dual(WEIGHT, WEIGHT))
        assert kitchen.rms_norm(x).shape == x.shape
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(kitchen.silu, (x,), (x,))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_raises_in_a_graph_that_calls_the_torch_op(x):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="`x` has a tangent"):
        torch.ops.kitchen.silu(forward_ad.make_dual(x, x), "")


@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm", "gelu", "swiglu", "rms_rope"])
def test_a_second_derivative_raises(x, name):
    y = CALLS[name](x.requires_grad_())
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


def test_a_rotation_is_its_own_backward_op_so_its_second_derivative_is_right(x):
    leaf = x.double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: kitchen.apply_rope1(x, TABLE), leaf)


def test_autograd_notices_that_an_in_place_op_overwrote_a_saved_tensor(x):
    product = x * torch.ones(8, requires_grad=True)
    kitchen.apply_rope1_(x[1:], TABLE)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_an_in_place_op_refuses_a_target_that_needs_a_gradient(x):
    before = x.clone()
    with pytest.raises(RuntimeError, match="`xk` needs a gradient"):
        kitchen.apply_rope_(x, torch.ones(3, 8, requires_grad=True), TABLE)
    assert torch.equal(x, before)
    with torch.no_grad():
        assert kitchen.apply_rope1_(x.requires_grad_(), TABLE) is x


def test_a_wrapper_subclass_is_unwrapped_before_the_kernel(x):
    result = kitchen.rms_norm(TwoTensor(x, x + 1))
    assert torch.equal(result.a, kitchen.rms_norm(x))
    assert torch.equal(result.b, kitchen.rms_norm(x + 1))


def test_a_plain_subclass_keeps_its_type(x):
    result = kitchen.rms_norm(x.as_subclass(Tagged))
    assert type(result) is Tagged
    assert torch.equal(result, kitchen.rms_norm(x))


def test_in_place_on_a_plain_subclass_writes_it_and_bumps_its_version(x):
    target = x.clone().as_subclass(Tagged)
    assert kitchen.apply_rope1_(target, TABLE) is target
    assert torch.equal(target, kitchen.apply_rope1(x, TABLE))
    assert target._version > 0


def test_a_kernel_never_gets_a_subclass(add_backend, x):
    seen = []
    add_backend(
        "vendor", Kernel(ops.silu, prepare=lambda call: lambda x, out: seen.append(type(x)))
    )
    kitchen.silu(x.as_subclass(Tagged))
    assert seen == [Tensor]


def test_a_misaligned_subclass_is_not_taken_for_aligned(add_backend, served):
    add_backend("vendor", ops.silu, accepts=aligned(to=16))
    assert served(kitchen.silu, torch.ones(9)[1:].as_subclass(Tagged)) != "vendor"


@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_a_tensor_without_data_gets_the_real_layout_and_runs_no_kernel(kind):
    real = torch.randn(4, 6, 8, dtype=torch.bfloat16).transpose(0, 1)
    hollow = FakeTensorMode().from_tensor(real) if kind == "fake" else real.to("meta")
    with kitchen.trace() as calls:
        result = kitchen.rms_norm(hollow.requires_grad_())
        (gradient,) = torch.autograd.grad(result, hollow, result)
    expected = kitchen.rms_norm(real)
    assert calls == []
    assert isinstance(result, FakeTensor) if kind == "fake" else result.is_meta
    for tensor in (result, gradient):
        assert (tensor.shape, tensor.stride()) == (expected.shape, expected.stride())
        assert tensor.dtype == expected.dtype


def test_a_meta_tensor_gets_the_same_error(x):
    with pytest.raises(ValueError, match=r"`weight` has shape \[7\], but must be \[8\]"):
        kitchen.rms_norm(x.to("meta"), torch.ones(7, device="meta"))


@each_call
def test_a_lazily_negated_view_is_read_with_its_sign(function, x):
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(function(negated), function(-x))


def test_a_lazily_negated_target_is_refused(x):
    with pytest.raises(ValueError, match="`x` is a lazily negated view"):
        kitchen.apply_rope1_(torch.complex(x, x).conj().imag, TABLE)


def test_a_lazily_zero_tensor_is_read_as_zeros(x):
    assert torch.equal(kitchen.add(x, torch._efficientzerotensor(3, 8)), x)
