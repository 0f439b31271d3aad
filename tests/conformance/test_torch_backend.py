"""What the `torch` backend serves, and its accuracy on each of PyTorch's paths for a product."""

import itertools
import math

import pytest
import torch

import kitchen
import kitchen.testing
from kitchen.backend import ops
from kitchen.testing import Input, Sample, samples_of
from kitchen.testing.case import Problem


@pytest.mark.parametrize(
    ("op", "sample", "served"),
    [
        ("linear", "qwen3.bf16", {"linear", "linear_weight_backward"}),
        ("linear", "gpt2.bf16", {"linear", "linear_weight_backward"}),
        ("gemm", "small.bf16", {"gemm"}),
        ("embedding", "smollm2.fp32", {"embedding_backward"}),
        *(
            ("attention", f"{name}.bf16", {"attention_backward"})
            for name in ("qwen3", "qwen3_decode", "chunk", "padded_prefill", "boolean", "window")
        ),
    ],
)
def test_it_serves_what_models_call(op, sample, served):
    filters = [f"torch/{op}/{check}/{sample}" for check in ("values", "gradients")]
    outcomes = kitchen.testing.check(*filters).outcomes
    assert [(outcome.status, set(outcome.served)) for outcome in outcomes] == [
        ("passed", {op}),
        ("passed", served),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 19), (19, 1), (7, 19)])
@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrix", "batch"])
def test_a_long_sum_is_rounded_once_in_each_layout(device, dtype, rows, columns, batch):
    orders = [None, (*range(len(batch)), len(batch) + 1, len(batch))]
    scaled = {"c": Input((columns,)), "alpha": 0.3, "beta": -1.7}
    for of_a, of_b, options in itertools.product(orders, orders, [{}, scaled]):
        a, b = Input((*batch, rows, 1003), order=of_a), Input((*batch, 1003, columns), order=of_b)
        sample = Sample("long", kitchen.gemm, {"a": a, "b": b, **options})
        (expected,) = Problem(
            sample, samples_of(ops.gemm).accuracy, sample.values(dtype)
        ).oracle.results
        with kitchen.use("torch"):
            assert expected.judge(kitchen.gemm(**sample.build(dtype, device)))[1] is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("spoiled", range(3), ids=["q", "k", "v"])
def test_attention_loses_no_nan_at_any_length(device, dtype, causal, spoiled):
    torch.manual_seed(0)
    for tokens, number in itertools.product((1, 5, 16, 100, 600), (math.nan, math.inf)):
        for place in {0, tokens // 2, tokens - 1}:
            tensors = list(torch.randn(3, 1, 1, tokens, 16).to(device, dtype))
            tensors[spoiled][0, 0, place, 3] = number
            with kitchen.use("reference"):
                expected = kitchen.attention(*tensors, causal=causal)
            with kitchen.use("torch"):
                found = kitchen.attention(*tensors, causal=causal)
            assert not (found.isfinite() & ~expected.isfinite()).any(), (tokens, number, place)
