"""Scalars at the edge of what kernels hold mean the same on every backend, or are refused."""

import math

import pytest
import torch

import kitchen

X, Q = torch.ones(2, 3), torch.ones(1, 1, 2, 3)
TARGETS = torch.tensor([0, 1], dtype=torch.int32)


@pytest.fixture(params=[info.name for info in kitchen.backends() if info.available])
def each_backend(request):
    with kitchen.use(request.param, fallback=True):
        yield


@pytest.mark.parametrize("ignore_index", [2**32 + 1, -(2**63)])
def test_a_large_ignore_index_does_not_wrap_onto_int32_targets(each_backend, ignore_index):
    expected = torch.full((2,), -math.log(3))
    torch.testing.assert_close(kitchen.logp(X, TARGETS, ignore_index=ignore_index), expected)
    fused = kitchen.linear_logp(X, torch.ones(3, 3), TARGETS, ignore_index=ignore_index)
    torch.testing.assert_close(fused, expected)


@pytest.mark.parametrize("alpha", [0.0, 1e-60])
def test_an_alpha_of_zero_keeps_a_nan(each_backend, alpha):
    assert kitchen.gemm(X * math.nan, X.T, torch.ones(2, 2), alpha=alpha).isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kitchen.gemm(X, X.T, alpha=1e39), "`alpha` is 1e.39, but must fit fp32"),
        (lambda: kitchen.gemm(X, X.T, beta=-1e39), "`beta` is -1e.39, but must fit fp32"),
        (lambda: kitchen.attention(Q, Q, Q, scale=1e39), "`scale` is 1e.39, but must fit fp32"),
        (lambda: kitchen.attention(Q, Q, Q, causal=True, window=2**70), "`window` .* fit int64"),
        (lambda: kitchen.logp(X, TARGETS, ignore_index=2**70), "`ignore_index` .* fit int64"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
