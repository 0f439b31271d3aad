"""The conformance kit, in fp32, fp16 and bf16."""

import pytest

import kitchen.testing
from kitchen.testing.checks import CHECKS, invariance
from uc_backend.tiles.interpreter import interpreted
from uc_backend.tiles.stand_in import NAME

#: The ops that have samples, each with the backward ops that those reach.
OPS = {
    "linear": ["linear_weight_backward"],
    "gemm": [],
    "logp": ["logp_backward"],
    "linear_logp": ["linear_logp_backward"],
    "attention": ["attention_backward"],
    "attention_varlen": ["attention_varlen_backward"],
    "prefix_shared_attention": ["prefix_shared_attention_backward"],
}
#: These have no backward pass.
INFERENCE_OPS = (
    *("quant_gemm", "int8_linear", "convrot_w4a4_linear"),
    *("store_kv_", "paged_attention", "decode_attention", "int8_attention"),
)


def assert_passed(report, ops):
    report.assert_passed()
    assert report.counts["declined"] == 0
    served = {summary.op for summary in report.kernels.values() if summary.passed}
    assert served >= {name for op in ops for name in (op, *OPS.get(op, ()))}


@pytest.fixture
def smaller_crowds(target, monkeypatch):
    """The interpreter has no threads, and would take hours over batches that are made for them."""
    if target.is_interpreted:

        def without_threads(material, subject):
            trials = invariance.invariant(material, subject)
            return (trial for trial in trials if not trial[0].endswith(".threads"))

        monkeypatch.setitem(CHECKS, "invariant", without_threads)
        monkeypatch.setattr(invariance, "_CROWD", 8000)


@pytest.mark.slow
@pytest.mark.parametrize("op", [*OPS, *INFERENCE_OPS])
def test_the_kit_passes(op, target, smaller_crowds):
    assert_passed(kitchen.testing.check(target.kernel, device=target.device, ops=op), [op])


def _some(kernel, cases):
    return [f"{kernel}/{case}" for case in cases]


def test_a_few_cases_of_each_op_pass(target):
    cases = [
        *(f"{op}/{check}/small.bf16" for op in OPS for check in ("memory", "values", "gradients")),
        "gemm/gradients/small.fp32.mixed0",
        "linear/invariant/small.fp16.ranks4",
        "linear_logp/invariant/small.bf16.unfused",
        "attention/nonfinite/small.fp16.v_nan",
        "attention/gradients/additive.fp32",
        "attention/invariant/padded_window.bf16.with_padding",
    ]
    assert_passed(kitchen.testing.check(*_some(target.kernel, cases), device=target.device), OPS)


def test_a_few_cases_of_each_quantized_and_serving_op_pass(target):
    cases = [
        *(f"{op}/{check}/small.bf16" for op in INFERENCE_OPS[1:] for check in ("memory", "values")),
        *(f"quant_gemm/{check}/small.fp32" for check in ("memory", "values")),
        "int8_attention/nonfinite/*.bf16.unused_nan",
        "int8_attention/values/additive.fp32",
    ]
    if target.device != "npu":
        cases += ["int8_linear/portable", "convrot_w4a4_linear/portable/small*"]
    report = kitchen.testing.check(*_some(target.kernel, cases), device=target.device)
    assert_passed(report, INFERENCE_OPS)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "910B"])
def test_so_do_those_ops_on_other_chips(chip):
    cases = [f"{op}/values/*.bf16" for op in INFERENCE_OPS]
    cases += ["*/memory/small.bf16", "*/nonfinite/*.bf16.unused_nan", "*/nonfinite/small.bf16.*"]
    cases += [f"{op}_attention/invariant/*.bf16.as_attention" for op in ("paged", "decode")]
    with interpreted(chip):
        assert_passed(kitchen.testing.check(*_some(NAME, cases), ops=INFERENCE_OPS), INFERENCE_OPS)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "910B"])
def test_the_tiles_and_the_branches_of_other_chips_pass(chip):
    results = ("small.bf16", "small.fp32.mixed0", "qwen3.bf16", "every_option.fp16")
    cases = [
        *(f"*/{check}/{case}" for check in ("memory", "values", "gradients") for case in results),
        "*/nonfinite/*.unused_nan",
        "attention/nonfinite/small.bf16.*",
        "attention/invariant/prefill.bf16.[aiw]*",
        "attention/invariant/padded_window.bf16.with_padding",
        "linear/invariant/smollm2.bf16.ranks*",
        "linear_logp/invariant/long_rows.bf16.unfused",
    ]
    with interpreted(chip):
        assert_passed(kitchen.testing.check(*_some(NAME, cases), ops=OPS), OPS)
