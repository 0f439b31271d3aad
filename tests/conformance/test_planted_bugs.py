"""A check that cannot fail is no check. Each kernel here has one bug, which the kit must find."""

import ctypes
import functools
import math

import pytest
import torch
from torch.nn import functional

import kitchen.testing
from kitchen.backend import INVARIANT, PORTABLE, Kernel, ops
from kitchen.ops.attention import reference as attention_reference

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


# Products, attention and tokens


def altered(op, change, **options):
    """Return a kernel that runs `change(reference, **arguments)`. It may override arguments."""
    reference, parameters = ops[op].reference, ops[op].signature.names

    @functools.wraps(reference)
    def kernel(*values):
        given = dict(zip(parameters, values, strict=True))
        return change(lambda **changes: reference(**given | changes), **given)

    return Kernel(ops[op], kernel, **options)


def in_each_dtype(*samples):
    return {f"{sample}.{dtype}" for sample in samples for dtype in ("fp32", "fp16", "bf16")}


def with_bits(tensor, count):
    """Round fp32 to nearest, keeping so many bits of the fraction."""
    unit = 1 << (23 - count)
    return ((tensor.float().view(torch.int32) + unit // 2) & -unit).view(torch.float32)


def truncated(exact):
    rounded = exact.float()
    return torch.where(rounded.abs() > exact.abs(), rounded.nextafter(rounded * 0), rounded)


@pytest.mark.parametrize(("step", "narrow"), [(1, torch.Tensor.float), (16, truncated)])
def test_a_product_may_sum_in_one_chain_or_as_a_matrix_unit(vendor, step, narrow):
    def change(right, x, weight, **others):
        total = torch.zeros(())
        for left, columns in zip(x.split(step, -1), weight.split(step, -1), strict=True):
            total = narrow(total + left.double() @ columns.double().T)
        return total.to(x.dtype)

    vendor(altered("linear", change))
    assert failures("values", case="qwen3.????") == []


def dropped_term(right, x, weight, **others):
    return right(x=x[..., :-1], weight=weight[:, :-1])


def tf32(right, x, weight, **others):
    return right(x=with_bits(x, 10), weight=with_bits(weight, 10), out_dtype=x.dtype)


def halves_rounded(right, x, weight, bias, **others):
    (a, b), (c, d) = x.chunk(2, -1), weight.chunk(2, -1)
    return right(x=a, weight=c, bias=None) + right(x=b, weight=d)


def bias_after_the_rounding(right, bias, **others):
    return right(bias=None) + bias


def logits_rounded(right, x, out_dtype, **others):
    return right(out_dtype=None).to(out_dtype)


@pytest.mark.parametrize(
    ("change", "sample", "dtypes"),
    [
        (dropped_term, "tail", "fp32 fp16 bf16"),
        (dropped_term, "qwen3_decode", "fp32 fp16 bf16"),
        (tf32, "qwen3", "fp32"),
        (halves_rounded, "qwen3", "fp16 bf16"),
        (bias_after_the_rounding, "gpt2", "fp16 bf16"),
        (logits_rounded, "head", "fp16 bf16"),
    ],
)
def test_wrong_linear(vendor, change, sample, dtypes):
    vendor(altered("linear", change))
    assert variants(failures("values", case=f"{sample}.????")) == set(dtypes.split())


def test_weight_gradient_without_the_last_token(vendor):
    vendor(altered("linear_weight_backward", lambda f, grad, x, **_: f(grad=grad[:-1], x=x[:-1])))
    found = kitchen.testing.check("vendor/linear/gradients/many_rows.????").failures
    assert names(found) == in_each_dtype("many_rows")


def test_c_multiplied_by_zero(vendor):
    vendor(altered("gemm", lambda f, c, **_: f() if c is None else f() + (c * 0).to(f().dtype)))
    found = kitchen.testing.check("vendor/gemm/*/unused_c.*").failures
    assert [(outcome.check, outcome.case[-10:]) for outcome in found] == [
        ("nonfinite", "unused_nan")
    ]


def test_det_gemm_that_is_more_exact_than_its_tree(vendor):
    vendor(altered("det_gemm", lambda f, a, b, **_: (a.float() @ b.float()).bfloat16()))
    found = names(failures("values", case="depth*.bf16"))
    assert "depth96.bf16" in found
    assert "depth32.bf16" not in found


def causal_mask(q, k, shift):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(shift)


def one_key_too_many(right, q, k, **others):
    return right(causal=False, attn_mask=causal_mask(q, k, k.shape[2] - q.shape[2] + 1))


def top_left(right, q, k, **others):
    return right(causal=False, attn_mask=causal_mask(q, k, 0))


def heads_in_turn(right, q, k, v, **others):
    copies = q.shape[1] // k.shape[1]
    return right(k=k.repeat(1, copies, 1, 1), v=v.repeat(1, copies, 1, 1))


def last_key_dropped(right, k, v, **others):
    return right(k=k[:, :, :-1], v=v[:, :, :-1])


def window_too_long(right, window, **others):
    return right(window=window + 1)


def window_counts_padding(right, q, k, window, **others):
    shift = k.shape[2] - q.shape[2]
    return right(window=None, attn_mask=~causal_mask(q, k, shift - window))


def lse_in_base_two(right, **others):
    out, lse = right()
    return out, lse / math.log(2)


def blind_rows_uniform(right, q, k, key_padding_mask, **others):
    added = torch.where(key_padding_mask, 0.0, -1e4)[:, None, None]
    return right(key_padding_mask=None, attn_mask=added)


@pytest.mark.parametrize(
    ("change", "sample"),
    [
        (one_key_too_many, "prefill"),
        (one_key_too_many, "chunk"),
        (top_left, "chunk"),
        (top_left, "more_queries"),
        (heads_in_turn, "smollm2"),
        (last_key_dropped, "qwen3_decode"),
        (last_key_dropped, "decode"),
        (window_too_long, "window"),
        (window_counts_padding, "padded_window"),
        (lse_in_base_two, "decode"),
        (blind_rows_uniform, "padded"),
        (lambda right, **_: right(softcap=None), "gemma"),
        (lambda right, **_: right(scale=None), "other_scale"),
        (lambda right, v, **_: right(scale=v.shape[-1] ** -0.5), "latent"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_wrong_attention(vendor, change, sample):
    vendor(altered("attention", change))
    assert names(failures("values", case=f"{sample}.????")) == in_each_dtype(sample)


def on_matrix_units(weights_dtype=None, scores_dtype=torch.float32, with_delta=True):
    """Return kernels for attention that round as those on matrix units do."""

    def operands(q, k, v, key_padding_mask, attn_mask, causal, scale, window, softcap, **others):
        options = (key_padding_mask, attn_mask, causal, scale, window, softcap)
        scores, _, slope = attention_reference._scores(q, k, *options)
        k, v = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
        return scores.to(scores_dtype).float(), k, v, slope, scale

    def rounded(tensor, q):
        return tensor.to(weights_dtype or q.dtype).float()

    def forward(right, q, out_dtype, **others):
        scores, _, v, _, _ = operands(q, **others)
        peak = functional.pad(scores, (0, 1), value=-1e30).amax(-1, keepdim=True)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        out = (rounded(weights, q) @ v / total).nan_to_num()
        return out.to(out_dtype or q.dtype), (peak + total.log()).squeeze(-1)

    def backward(right, grad, grad_lse, out, lse, q, k, **others):
        scores, keys, values, slope, scale = operands(q, k, **others)
        weights, upstream = (scores - lse[..., None]).exp().nan_to_num(), rounded(grad, q)
        delta = (grad.float() * out.float()).sum(-1) - (0 if grad_lse is None else grad_lse)
        of_scores = weights * (upstream @ values.mT - delta[..., None] * with_delta)
        ds = rounded(of_scores * slope, q) * scale
        per_head = ds.mT @ q.float(), rounded(weights, q).mT @ upstream
        shared = [sum(t.to(q.dtype).unflatten(1, (k.shape[1], -1)).unbind(2)) for t in per_head]
        return (ds @ keys).to(q.dtype), *shared, rounded(of_scores, q)

    return altered("attention", forward), altered("attention_backward", backward)


def test_attention_may_round_as_matrix_units_do(vendor):
    vendor(*on_matrix_units())
    report = kitchen.testing.check("vendor/attention/*/*16*", checks=["values", "gradients"])
    report.assert_passed()
    assert report.counts["passed"] > 500


def test_linear_logp_may_round_the_gradient_of_its_logits(vendor):
    def change(right, grad, grad_entropy, hidden, weight, targets, bias, **others):
        logits = ops.linear.reference(hidden, weight, bias, torch.float32, 8)
        kept = {name: value for name, value in others.items() if not name.startswith("want_")}
        of_logits = ops.logp_backward.reference(grad, grad_entropy, logits, targets, **kept)
        rows = of_logits.to(hidden.dtype).float().reshape(targets.numel(), len(weight))
        of_weight = rows.T @ hidden.float().reshape(len(rows), hidden.shape[-1])
        of_bias = None if bias is None else rows.sum(0).to(bias.dtype)
        of_hidden = (rows @ weight.float()).to(hidden.dtype).reshape(hidden.shape)
        return of_hidden, of_weight.to(weight.dtype), of_bias

    vendor(altered("linear_logp_backward", change))
    assert failures("gradients") == []


@pytest.mark.parametrize(
    ("bug", "check", "dtypes"),
    [
        ({"weights_dtype": torch.float16}, "values", "fp32"),
        ({"weights_dtype": torch.bfloat16}, "values", "fp32 fp16"),
        ({"weights_dtype": torch.bfloat16}, "gradients", "fp32 fp16"),
        ({"scores_dtype": torch.bfloat16}, "values", "fp32 fp16 bf16"),
        ({"with_delta": False}, "gradients", "fp32 fp16 bf16"),
    ],
    ids=str,
)
def test_attention_that_rounds_more_or_lacks_a_term(vendor, bug, check, dtypes):
    vendor(*on_matrix_units(**bug))
    assert variants(failures(check, case="sharp.????")) == set(dtypes.split())


@pytest.mark.parametrize(
    ("change", "sample", "wrong"),
    [
        (lambda right, **_: right(grad_lse=None), "decode", "q"),
        (lambda right, **_: right(scale=None), "other_scale", "k"),
        (
            lambda right, grad, **_: right(grad=grad * (torch.arange(133) < 132)[:, None]),
            "prefill",
            "v",
        ),
        (lambda right, window, **_: right(window=window - 1), "window", "k"),
    ],
    ids=["lse_ignored", "scale_ignored", "last_query_dropped", "window_too_short"],
)
def test_wrong_attention_backward(vendor, change, sample, wrong):
    vendor(altered("attention_backward", change))
    found = failures("gradients", case=f"{sample}.????")
    assert names(found) == in_each_dtype(sample)
    assert all(f"`{wrong}`" in outcome.detail for outcome in found)


def leaking(axes, only_padding=False):
    """Let a NaN among the values reach all results that differ from it only along some axes."""

    def change(right, q, v, key_padding_mask, **others):
        out, lse = right()
        if only_padding:
            v = v.where(~key_padding_mask[:, None, :, None], 0)
        leak = (v.isnan().sum(axes, keepdim=True) > 0).expand(-1, v.shape[1], -1, -1)
        return out.masked_fill(leak.repeat_interleave(q.shape[1] // v.shape[1], 1), math.nan), lse

    return change


@pytest.mark.parametrize("sample", ["padded", "padded_prefill", "padded_decode"])
def test_padding_multiplied_by_zero(vendor, sample):
    vendor(altered("attention", leaking((2,), only_padding=True)))
    assert variants(failures("values", "nonfinite", case=f"{sample}.*")) == {"unused_nan"}


@pytest.mark.parametrize(
    ("axes", "options", "excused"),
    [
        ((2,), {}, True),
        ((2,), {"guarantee": INVARIANT}, False),
        ((1, 2), {}, False),
    ],
    ids=["own_head", "with_a_guarantee", "other_head"],
)
def test_a_hidden_nan_is_excused_only_in_its_head(vendor, axes, options, excused):
    vendor(altered("attention", leaking(axes), **options))
    assert (failures("nonfinite", case="small.bf16.v_nan") == []) == excused


def test_a_visible_nan_is_never_excused(vendor):
    vendor(altered("attention", lambda right, v, **_: right(v=v.nan_to_num())))
    assert failures("nonfinite", case="small.bf16.v_nan")


def test_an_idle_query_multiplied_by_zero(vendor):
    def change(right, q, **others):
        of_q, of_k, *rest = right()
        return of_q, of_k + (q * 0).sum(), *rest

    vendor(altered("attention_backward", change))
    assert variants(failures("gradients", "nonfinite", case="prefill.*")) == {"idle_nan"}


def test_a_path_that_only_inference_takes(vendor):
    vendor(altered("attention", lambda f, return_lse, **_: f() if return_lse else f(causal=False)))
    assert variants(failures("values", case="prefill.*")) == {"no_gradient"}


def steady_unless(condition):
    """Compute in float64, which in practice hides the order, except where a condition holds."""

    def change(right, **given):
        if condition(**given):
            return right()
        floats = {n: t for n, t in given.items() if torch.is_tensor(t) and t.is_floating_point()}
        results = right(**{name: tensor.double() for name, tensor in floats.items()})
        if torch.is_tensor(results):
            return results.float()
        return tuple(None if result is None else result.float() for result in results)

    return change


@pytest.mark.parametrize(
    ("op", "condition", "expected"),
    [
        ("attention", lambda **_: False, set()),
        ("attention", lambda q, **_: q.shape[2] == 1, {"token_by_token"}),
        ("attention", lambda q, **_: q.shape[2] == 7, {"in_chunks"}),
        ("attention", lambda k, **_: k.shape[1] == 1, {"head_by_head"}),
        ("attention", lambda key_padding_mask, **_: key_padding_mask is not None, {"with_padding"}),
        ("attention_varlen", lambda **_: True, {"as_varlen"}),
        ("prefix_shared_attention", lambda **_: True, {"as_prefix"}),
    ],
    ids=["honest", "decode", "chunks", "heads", "padding", "varlen", "prefix"],
)
def test_attention_that_is_invariant_only_in_one_form(vendor, op, condition, expected):
    honest = steady_unless(lambda **_: False)
    changes = dict.fromkeys(["attention", "attention_varlen", "prefix_shared_attention"], honest)
    changes[op] = steady_unless(condition)
    vendor(*(altered(name, change, guarantee=INVARIANT) for name, change in changes.items()))
    report = kitchen.testing.check("vendor/attention/invariant/smollm2.fp32.*")
    assert variants(report.failures) == expected
    assert report.counts["passed"] >= 5


@pytest.mark.parametrize(("order", "expected"), [(None, {"unfused"}), ("its_own", set())])
def test_linear_logp_with_other_logits_than_linear(vendor, order, expected):
    honest = steady_unless(lambda **_: False)
    vendor(
        altered("linear", honest, guarantee=INVARIANT),
        altered("logp", honest, guarantee=INVARIANT),
        altered("linear_logp", honest, guarantee=INVARIANT, order=order),
    )
    found = kitchen.testing.check("vendor/linear_logp/invariant/many_rows.fp32.*").failures
    assert variants(found) == expected


def test_sequences_that_see_each_other(vendor):
    def change(right, cu_q_lens, cu_kv_lens, **others):
        return right(cu_q_lens=cu_q_lens[[0, -1]], cu_kv_lens=cu_kv_lens[[0, -1]])

    vendor(altered("attention_varlen", change))
    assert names(failures("values", case="qwen3.????")) == in_each_dtype("qwen3")


def test_prefix_gradient_from_one_response(vendor):
    def change(right, grad, **others):
        first = right(grad=grad * (torch.arange(grad.shape[1]) == 0).view(-1, 1, 1, 1))
        return right()[0], first[1], *right()[2:]

    vendor(altered("prefix_shared_attention_backward", change))
    found = failures("gradients", case="prefill.????")
    assert names(found) == in_each_dtype("prefill")
    assert all(outcome.detail.startswith("the gradient of `k_prefix`") for outcome in found)


def test_softmax_that_adds_its_mask(vendor):
    def kernel(scores):
        queries, keys = scores.shape[-2:]
        added = torch.full((queries, keys), -math.inf).triu(keys - queries + 1)
        return (scores.float() + added).softmax(-1).to(scores.dtype)

    vendor(Kernel(ops.causal_softmax, kernel))
    assert variants(failures("values", "nonfinite", case="prefill.*")) == {"unused_nan"}
    assert names(failures("values", case="more_queries.????")) == in_each_dtype("more_queries")


def test_softmax_backward_without_its_sum(vendor):
    vendor(Kernel(ops.causal_softmax_backward, lambda grad, weights: grad * weights))
    assert names(failures("gradients", case="decode.????")) == in_each_dtype("decode")


def one_logit_short(right, logits, **others):
    return right(logits=logits.index_fill(-1, torch.tensor(1001), -math.inf))


def without_the_peak(right, logits, targets, **others):
    chosen, entropy, statistics = right()
    return chosen + 0 * logits.float().exp().sum(-1).log(), entropy, statistics


def minus_inf_times_zero(right, logits, **others):
    chosen, entropy, statistics = right()
    return chosen, entropy + (logits * 0).sum(-1), statistics


@pytest.mark.parametrize(
    ("op", "change", "check", "sample"),
    [
        ("logp", lambda right, **_: right(temperature=1.0), "values", "other_temperature"),
        ("logp", one_logit_short, "values", "tail"),
        ("logp", without_the_peak, "values", "large_mean"),
        ("logp", minus_inf_times_zero, "values", "minus_inf"),
        ("logp", lambda right, **_: right(ignore_index=-100), "values", "other_ignore_index"),
        ("logp_backward", lambda right, **_: right(grad_entropy=None), "gradients", "long_rows"),
        (
            "logp_backward",
            lambda f, grad, **_: f(grad=grad[:1].expand(2)),
            "gradients",
            "long_rows",
        ),
        ("linear_logp", lambda right, **_: right(temperature=1.0), "values", "other_temperature"),
        ("linear_logp", lambda right, **_: right(bias=None), "values", "small"),
        ("linear_logp_backward", lambda f, **_: f(grad_entropy=None), "gradients", "small"),
        ("embedding_backward", lambda f, **_: f(padding_idx=None), "gradients", "last_is_padding"),
    ],
)
def test_wrong_tokens(vendor, op, change, check, sample):
    vendor(altered(op, change))
    assert names(failures(check, case=f"{sample}.????")) == in_each_dtype(sample)


def test_linear_logp_that_rounds_its_logits(vendor):
    def change(right, hidden, weight, targets, bias, **options):
        return ops.logp.reference(functional.linear(hidden, weight, bias), targets, **options)

    vendor(altered("linear_logp", change))
    assert variants(failures("values", case="smollm2.????")) == {"fp16", "bf16"}


def test_an_ignored_row_multiplied_by_zero(vendor):
    def change(right, hidden, **others):
        of_hidden, of_weight, of_bias = right()
        return of_hidden, of_weight + (hidden * 0).sum(), of_bias

    vendor(altered("linear_logp_backward", change))
    assert variants(failures("gradients", "nonfinite", case="smollm2.*")) == {"unused_nan"}


@pytest.mark.parametrize(
    ("accumulate", "dtypes"), [(False, {"fp32", "fp16", "bf16"}), (True, {"fp16", "bf16"})]
)
def test_embedding_gradient_that_overwrites_or_sums_in_16_bits(vendor, accumulate, dtypes):
    def kernel(grad, ids, rows, padding_idx):
        return grad.new_zeros(rows, grad.shape[-1]).index_put_((ids,), grad, accumulate)

    vendor(Kernel(ops.embedding_backward, kernel))
    assert variants(failures("gradients", case="repeated.????")) == dtypes
