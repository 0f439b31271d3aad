"""What the core does round a kernel: outputs, errors and in-place writes."""

import pytest
import torch

import kitchen
from kitchen.backend import Kernel, ops


class DeviceError(Exception):
    pass


def test_a_prepared_kernel_gets_its_tensors_and_then_the_outputs(add_backend, x):
    seen = []

    def prepare(call):
        def launch(x, residual, weight, normed, total):
            seen.append((weight, normed.stride(), total.stride()))
            normed.fill_(call["eps"])
            total.copy_(x + residual)

        return launch

    add_backend("vendor", Kernel(ops.add_rms_norm, prepare=prepare))
    normed, total = kitchen.add_rms_norm(x.T, x.T, eps=0.25)
    assert seen == [(None, (1, 8), (1, 8))]
    assert normed.eq(0.25).all()
    assert torch.equal(total, 2 * x.T)


def test_an_unwanted_gradient_has_no_output(add_backend, x):
    seen = []

    def launch(grad, x, weight, grad_sum, grad_x, grad_weight):
        seen.append(grad_x)
        grad_weight.fill_(3)

    add_backend("vendor", Kernel(ops.rms_norm_backward, prepare=lambda call: launch))
    weight = torch.ones(8, requires_grad=True)
    kitchen.rms_norm(x, weight).sum().backward()
    assert seen == [None]
    assert weight.grad.eq(3).all()


def test_no_kernel_runs_for_an_empty_result(add_backend):
    add_backend("vendor", Kernel(ops.silu, lambda x: pytest.fail("the kernel ran")))
    assert kitchen.silu(torch.empty(0, 8)).shape == (0, 8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        lambda x: x.view_as(x),
        lambda x: x.contiguous(),
        lambda x: torch.stack((x, x))[1],
    ],
    ids=["the input", "a view of it", "another layout", "an offset"],
)
def test_a_result_is_fresh_and_laid_out_as_the_spec_says(add_backend, x, function):
    add_backend("vendor", Kernel(ops.silu, function))
    result = kitchen.silu(x.T)
    assert torch.equal(result, x.T)
    assert (result.stride(), result.storage_offset()) == ((1, 8), 0)
    assert result.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_two_results_never_share_memory(add_backend, x):
    def twice(x, residual, weight, eps, weight_offset):
        return (x + residual,) * 2

    add_backend("vendor", Kernel(ops.add_rms_norm, twice))
    normed, total = kitchen.add_rms_norm(x, x)
    assert normed.data_ptr() != total.data_ptr()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[0], RuntimeError, r"is fp32\[8\] on cpu, but must be fp32\[3,8\]"),
        (lambda x: x.half(), RuntimeError, r"is fp16\[3,8\]"),
        (lambda x: None, TypeError, "must be a tensor, but is NoneType"),
    ],
)
def test_a_wrong_result_is_laid_at_the_kernels_door(add_backend, x, function, error, message):
    add_backend("vendor", Kernel(ops.silu, function))
    with pytest.raises(error, match=rf"{message}.*'vendor' for silu"):
        kitchen.silu(x)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("stage", ["function", "prepare", "launch"])
def test_a_kernels_error_reaches_the_caller_and_is_not_retried(
    add_backend, x, stage, needs_gradient
):
    def fail(*arguments):
        raise DeviceError("out of steam")

    kernels = {
        "function": Kernel(ops.silu, lambda x: fail()),
        "prepare": Kernel(ops.silu, prepare=fail),
        "launch": Kernel(ops.silu, prepare=lambda call: fail),
    }
    add_backend("vendor", kernels[stage], priority=300)
    add_backend("next", Kernel(ops.silu, lambda x: pytest.fail("the call was retried")))
    for _ in range(2):
        with pytest.raises(DeviceError, match=r"^out of steam \[in kernel 'vendor' for silu"):
            kitchen.silu(x.requires_grad_(needs_gradient))


def test_an_error_with_structured_arguments_keeps_them(add_backend, x):
    def fail(x):
        raise OSError(5, "bus fault")

    add_backend("vendor", Kernel(ops.silu, fail))
    with pytest.raises(OSError, match="in kernel 'vendor'") as raised:
        kitchen.silu(x)
    assert raised.value.args == (5, "bus fault")


def test_the_core_bumps_the_version_for_a_kernel_that_writes_through_a_pointer(add_backend, x):
    add_backend("vendor", Kernel(ops.rope_, prepare=lambda call: lambda q, k, table: None))
    k, table = x.clone(), torch.randn(4, 2, 2)
    kitchen.apply_rope_(x, k, table)
    assert (x._version > 0, k._version > 0, table._version) == (True, True, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((None,), TypeError, "`x` must be a tensor, but is None"),
        (([1.0],), TypeError, "`x` must be a tensor, but is list"),
        ((torch.ones(2), 1e-6), TypeError, "`weight` must be a tensor or None, but is float"),
        ((torch.ones(2), None, "0"), TypeError, "`eps` must be a number, but is str"),
        ((torch.eye(2).to_sparse(),), TypeError, "`x` must be a strided tensor"),
        ((torch.ones(2), torch.ones(2, device="meta")), ValueError, "`weight` is on meta"),
    ],
)
def test_a_wrong_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        kitchen.rms_norm(*arguments)


def test_an_error_names_the_argument_as_the_public_function_does(x):
    table = torch.randn(4, 2, 2)
    with pytest.raises(TypeError, match="`xk` is int64"):
        kitchen.apply_rope(x, x.long(), table)
    with pytest.raises(ValueError, match=r"`scale` has shape \[7\].*`x`"):
        kitchen.rms_rope1(x, table, torch.ones(7))
