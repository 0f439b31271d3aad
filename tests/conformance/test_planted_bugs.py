"""A check that cannot fail is no check. Each kernel here has one bug, which the kit must find."""

import ctypes
import functools

import pytest
import torch
from torch.nn import functional

import kitchen.testing
from kitchen.backend import INVARIANT, PORTABLE, Kernel, ops

right_norm = ops.rms_norm.reference
right_backward = ops.rms_norm_backward.reference


def failures(*checks, case="*"):
    filters = [f"vendor/*/{check}/{case}" for check in checks]
    return kitchen.testing.check(*filters).failures


def names(outcomes):
    return {outcome.case for outcome in outcomes}


def variants(outcomes):
    return {outcome.case.rpartition(".")[2] for outcome in outcomes}


def test_a_right_kernel_passes_what_the_others_fail(vendor):
    def prepare(call):
        return lambda x, weight, out: out.copy_(right_norm(x, weight, *call.scalars))

    vendor(Kernel(ops.rms_norm, prepare=prepare))
    assert failures("memory", "inputs", "values", "gradients", "nonfinite", case="*bf16*") == []


def test_ignored_stride(vendor):
    def kernel(x, weight, eps, weight_offset):
        if weight is not None and weight.stride(0):
            weight = weight.as_strided(weight.shape, (1,))
        return right_norm(x, weight, eps, weight_offset)

    vendor(Kernel(ops.rms_norm, kernel))
    found = variants(failures("values"))
    assert "stepped" in found
    assert all(variant == "stepped" or variant.startswith("mixed") for variant in found)


def test_strides_taken_from_another_input(vendor):
    def kernel(gate, up, limit):
        return ops.swiglu.reference(gate, up.as_strided(up.shape, gate.stride()), limit)

    vendor(Kernel(ops.swiglu, kernel))
    found = variants(failures("values", case="small.*"))
    assert "mixed0" in found
    assert not found & {"transposed", "columns", "sliced", "stepped"}


def test_dropped_tail(vendor):
    def prepare(call):
        body = call["x"].shape[-1] // 8 * 8

        def launch(x, weight, out):
            out[..., :body] = right_norm(x, weight, *call.scalars)[..., :body]

        return launch

    vendor(Kernel(ops.rms_norm, prepare=prepare))
    found = failures("memory")
    assert {"tail.bf16", "small.fp16.width9"} <= names(found)
    assert "small.fp32" not in names(found)
    assert all("unwritten" in outcome.detail for outcome in found)


def test_tail_left_out_of_the_sum(vendor):
    def kernel(x, weight, eps, weight_offset):
        rows = x.float()
        squares = rows[..., : x.shape[-1] // 8 * 8].square().sum(-1, keepdim=True)
        rows = rows * torch.rsqrt(squares / x.shape[-1] + eps)
        return (rows if weight is None else rows * (weight.float() + weight_offset)).to(x.dtype)

    vendor(Kernel(ops.rms_norm, kernel))
    found = names(failures("values"))
    assert {"tail.fp32", "tail.fp16", "tail.bf16", "long_rows.bf16"} <= found
    assert "qwen3.bf16" not in found


@pytest.mark.parametrize("used", [0.0, 1e-6], ids=["missing", "hard_coded"])
def test_wrong_eps(vendor, used):
    vendor(
        Kernel(
            ops.rms_norm,
            lambda x, weight, eps, weight_offset: right_norm(x, weight, used, weight_offset),
        )
    )
    assert {"large_eps.fp32", "large_eps.fp16", "large_eps.bf16"} <= names(failures("values"))


def overrun(tensor, elements=1):
    """Write zeros after a dense tensor, as a native kernel would."""
    ctypes.memset(tensor.data_ptr() + tensor.nbytes, 0, elements * tensor.element_size())


def prepared_overrun(call):
    def launch(x, out):
        overrun(out.copy_(ops.silu.reference(x)))

    return launch


def prepared_underrun(call):
    def launch(x, out):
        ctypes.memset(out.copy_(ops.silu.reference(x)).data_ptr() - 1, 0, 1)

    return launch


def returning_overrun(x):
    out = torch.empty_like(x).copy_(ops.silu.reference(x))
    overrun(out)
    return out


def backward_overrun(call):
    def launch(grad, x, out):
        overrun(out.copy_(ops.silu_backward.reference(grad, x)))

    return launch


@pytest.mark.parametrize(
    "kernel",
    [
        Kernel(ops.silu, prepare=prepared_overrun),
        Kernel(ops.silu, prepare=prepared_underrun),
        Kernel(ops.silu, returning_overrun),
        Kernel(ops.silu_backward, prepare=backward_overrun),
    ],
    ids=["after", "before", "own_allocation", "backward"],
)
def test_write_outside_an_output(vendor, kernel):
    vendor(kernel)
    # Without guards these kernels would corrupt the heap, so the kit must stop at the first case.
    (outcome,) = kitchen.testing.check("vendor").outcomes
    assert (outcome.status, outcome.check) == ("failed", "memory")
    assert "wrote outside" in outcome.detail


def test_in_place_kernel_that_works_on_the_gaps(vendor):
    def kernel(q, k, freqs_cis, interleaved):
        ops.rope_.reference(q, k, freqs_cis, interleaved)
        if q.stride(-1) == 2:
            q.as_strided(q.shape, q.stride(), q.storage_offset() + 1).mul_(2)

    vendor(Kernel(ops.rope_, kernel))
    (outcome,) = failures("memory")
    assert outcome.case == "small.fp32.stepped"
    assert "memory next to `xq` was written" in outcome.detail


def test_read_outside_an_input(vendor):
    def kernel(x):
        beyond = x.as_strided((), (), x.storage_offset() - 1)
        return ops.silu.reference(x) + beyond * 0  # Masked by a product, and not selected away.

    vendor(Kernel(ops.silu, kernel))
    (outcome,) = failures("memory", case="small.bf16")
    assert "has a NaN" in outcome.detail


def test_input_written(vendor):
    def kernel(gate, up, limit):
        result = ops.swiglu.reference(gate, up, limit)
        up.data.neg_()
        return result

    vendor(Kernel(ops.swiglu, kernel))
    (outcome,) = failures("inputs", case="small.bf16")
    assert outcome.detail == "`up` was written"


def test_upstream_gradient_written(vendor):
    def kernel(grad, x):
        return grad.copy_(ops.silu_backward.reference(grad, x))

    vendor(Kernel(ops.silu_backward, kernel))
    (outcome,) = failures("inputs", case="small.bf16")
    assert outcome.detail == "`upstream gradient 0` was written"


def rounded_before_the_weight(x, weight, eps, weight_offset):
    normed = right_norm(x, None, eps, 0.0)
    return (
        normed
        if weight is None
        else (normed.float() * (weight.float() + weight_offset)).to(x.dtype)
    )


def rounded_before_the_gate(gate, up, limit):
    return functional.silu(gate) * up


def sum_not_rounded(x, residual, weight, eps, weight_offset):
    total = x.float() + residual.float()
    return right_norm(total, weight, eps, weight_offset).to(x.dtype), total.to(x.dtype)


def norm_not_rounded(q, k, freqs_cis, q_scale, k_scale, epsilon, interleaved, rot_dim):
    others = (freqs_cis, q_scale, k_scale, epsilon, interleaved, rot_dim)
    return tuple(x.to(q.dtype) for x in ops.rms_rope.reference(q.float(), k.float(), *others))


@pytest.mark.parametrize(
    "kernel",
    [
        Kernel(ops.rms_norm, rounded_before_the_weight),
        Kernel(ops.swiglu, rounded_before_the_gate),
        Kernel(ops.add_rms_norm, sum_not_rounded),
        Kernel(ops.rms_rope, norm_not_rounded),
    ],
    ids=lambda kernel: kernel.function.__name__,
)
def test_one_rounding_too_many_or_too_few(vendor, kernel):
    vendor(kernel)
    assert names(failures("values", case="qwen3.????")) == {"qwen3.fp16", "qwen3.bf16"}


def test_truncation_instead_of_rounding(vendor):
    def kernel(x):
        wide = ops.silu.reference(x.float())
        return (wide.view(torch.int32) & ~0xFFFF).view(torch.float32).to(x.dtype)

    vendor(Kernel(ops.silu, kernel))
    assert failures("values", case="small.bf16")


def test_one_pass_variance(vendor):
    def kernel(x, weight, bias, eps):
        rows = x.float()
        mean = rows.mean(-1, keepdim=True)
        variance = (rows.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
        rows = (rows - mean) * torch.rsqrt(variance + eps)
        return (rows * weight.float() + bias.float()).to(x.dtype)

    vendor(Kernel(ops.layer_norm, kernel))
    assert failures("values", case="qwen3.????") == []
    assert {"large_mean.fp32", "large_mean.fp16"} <= names(failures("values", case="large_mean.*"))


def test_nan_swallowed_by_a_clamp(vendor):
    def kernel(gate, up, limit):
        if limit is not None:
            gate = torch.fmin(gate, gate.new_tensor(limit))
        return ops.swiglu.reference(gate, up, limit)

    vendor(Kernel(ops.swiglu, kernel))
    assert failures("values") == []
    assert variants(failures("nonfinite")) == {"gate_nan"}


def test_backward_without_the_projection(vendor):
    def kernel(grad, x, weight, grad_sum, eps, weight_offset, want_x, want_weight):
        arguments = (grad, x, weight, grad_sum, eps, weight_offset, want_x, want_weight)
        rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
        return (grad.float() * weight.float() * rstd).to(x.dtype), right_backward(*arguments)[1]

    vendor(Kernel(ops.rms_norm_backward, kernel))
    found = kitchen.testing.check("vendor/rms_norm/gradients/qwen3.????").failures
    assert names(found) == {"qwen3.fp32", "qwen3.fp16", "qwen3.bf16"}
    for outcome in found:
        assert outcome.served == ("rms_norm_backward",)
        assert "`x`" in outcome.detail
        assert "`weight`" not in outcome.detail


def test_backward_that_forgets_the_last_row_of_many(vendor):
    def kernel(grad, shape, dtype, alpha):
        rows = grad[:2308] if grad.ndim == 2 and len(shape) == 1 else grad
        return ops.broadcast_backward.reference(rows, shape, dtype, alpha)

    vendor(Kernel(ops.broadcast_backward, kernel))
    found = kitchen.testing.check("vendor/add/gradients/*.????").failures
    assert names(found) == {"many_rows.fp32", "many_rows.fp16", "many_rows.bf16"}


def test_backward_that_is_wrong_when_one_gradient_is_wanted(vendor):
    def kernel(grad, gate, up, limit, want_gate, want_up):
        both = ops.swiglu_backward.reference(grad, gate, up, limit, True, True)
        return both if want_gate else both[::-1]

    vendor(Kernel(ops.swiglu_backward, kernel))
    assert variants(failures("gradients")) == {"only_up"}


def test_error_in_a_kernel(vendor):
    def kernel(x):
        raise RuntimeError("out of registers")

    vendor(Kernel(ops.silu, kernel))
    (outcome,) = failures("values", case="small.fp32")
    assert "RuntimeError: out of registers" in outcome.detail


def exact_norm(x, weight, eps, weight_offset):
    """Rounded from float64, and so in practice the same for any order of the sum."""
    return right_norm(x.double().contiguous(), weight, eps, weight_offset).to(x.dtype)


def switching(condition):
    """Return a kernel that is accurate, but takes another path where `condition(x)` holds."""

    def kernel(x, weight, eps, weight_offset):
        return (right_norm if condition(x) else exact_norm)(x, weight, eps, weight_offset)

    return kernel


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda x: False, set()),
        (lambda x: x.numel() > 100_000, {"crowd"}),
        (lambda x: x.shape[1] == 1, {"tokens_alone"}),
        (lambda x: x.isnan().any(), {"batch_padded", "tokens_padded"}),
        (lambda x: x.data_ptr() % 16, {"offset"}),
        (lambda x: torch.get_num_threads() == 7, {"threads"}),
    ],
    ids=["honest", "large_batch", "decode", "padding", "alignment", "threads"],
)
def test_false_claim_of_invariant(vendor, condition, expected):
    vendor(Kernel(ops.rms_norm, switching(condition), guarantee=INVARIANT))
    threads = torch.get_num_threads()
    report = kitchen.testing.check("vendor/rms_norm/invariant/small.fp32*")
    assert variants(report.failures) == expected
    assert report.counts["passed"] > 10
    assert torch.get_num_threads() == threads


def test_row_position_changes_the_bits(vendor):
    def kernel(x, weight, eps, weight_offset):
        result = exact_norm(x, weight, eps, weight_offset)
        result[0] = right_norm(x, weight, eps, weight_offset)[0]
        return result

    vendor(Kernel(ops.rms_norm, kernel, guarantee=INVARIANT))
    assert "batch_shuffled" in variants(failures("invariant", case="small.fp32.*"))


def test_weight_gradient_that_depends_on_threads(vendor):
    def kernel(grad, shape, dtype, alpha):
        parts = grad.contiguous().chunk(torch.get_num_threads())
        return sum(ops.broadcast_backward.reference(p, shape, dtype, alpha) for p in parts)

    vendor(Kernel(ops.broadcast_backward, kernel, guarantee=INVARIANT))
    (outcome,) = kitchen.testing.check("vendor/add/invariant/many_rows.fp32.threads").failures
    assert "the gradient of `b`" in outcome.detail


def test_false_claim_of_portable(vendor):
    vendor(Kernel(ops.rms_norm, exact_norm, guarantee=PORTABLE))
    assert failures("values", "invariant", case="small.fp32*") == []
    found = failures("portable")
    assert "qwen3.fp32" in names(found)
    assert all("result 0 has the digest" in outcome.detail for outcome in found)


def test_false_claim_of_portable_in_backward(vendor):
    vendor(Kernel(ops.rms_norm_backward, right_backward, guarantee=PORTABLE))
    (outcome,) = kitchen.testing.check("vendor/rms_norm/portable/many_rows.fp32").failures
    assert "the gradient of `weight` has the digest" in outcome.detail


@pytest.mark.parametrize(
    ("op", "name", "check"),
    [
        ("rms_norm", "weight", "values"),
        ("rms_norm_backward", "weight", "gradients"),
        ("rotary_", "cos", "values"),
        ("rotary_tables", "positions", "values"),
    ],
)
def test_data_remembered_by_its_address(vendor, op, name, check):
    reference, position, seen = ops[op].reference, ops[op].signature.names.index(name), {}

    @functools.wraps(reference)
    def kernel(*arguments):
        arguments = list(arguments)
        if (tensor := arguments[position]) is not None:
            key = (tensor.data_ptr(), tensor._version)
            arguments[position] = seen.setdefault(key, (tensor, tensor.clone()))[1]
        return reference(*arguments)

    vendor(Kernel(ops[op], kernel))
    assert variants(failures(check, case="*.bf16*" if op != "rotary_tables" else "*")) == {"reused"}


@pytest.mark.parametrize(
    ("op", "name", "neutral", "usual"),
    [
        ("swiglu", "limit", None, 7.0),
        ("rms_norm", "weight_offset", 0.0, 1.0),
        ("add_rms_norm", "weight_offset", 0.0, 1.0),
        ("rotary_tables", "scaling", 1.0, 1.14),
    ],
)
def test_a_number_taken_for_a_flag(vendor, op, name, neutral, usual):
    reference, position = ops[op].reference, ops[op].signature.names.index(name)

    @functools.wraps(reference)
    def kernel(*arguments):
        arguments = list(arguments)
        if arguments[position] != neutral:
            arguments[position] = usual
        return reference(*arguments)

    vendor(Kernel(ops[op], kernel))
    found = names(failures("values"))
    assert found
    assert all(case.startswith("other_") for case in found)
