"""The interpreter, as the tests have changed it, can tell right from wrong."""

import pytest
import torch
import triton
import triton.language as tl

import kitchen.testing
from kitchen_uc.tiles.source import attention_tiles
from uc_backend.tiles.interpreter import interpreted
from uc_backend.tiles.stand_in import NAME

OPTIONS = {"debug": False, "sanitize_overflow": False}


@triton.jit
def _copy(given, out, SIZE: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), tl.load(given + tl.arange(0, SIZE)))


@triton.jit
def _squares(given, out):
    rows = tl.load(given + tl.arange(0, 16)[:, None] * 64 + tl.arange(0, 64)[None, :])
    products = tl.dot(rows, tl.trans(rows), input_precision="ieee")
    tl.store(out + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], products)


@triton.jit
def _sum(given, out):
    tl.store(out, tl.sum(tl.load(given + tl.arange(0, 4)), 0))


def run(kernel, given, out, *constants):
    with interpreted():
        kernel[1, 1, 1](given, out, *constants, **OPTIONS)
    return out


def test_bf16_is_rounded_as_torch_rounds_it():
    ties = torch.arange(2**15, 2**31, 2**15 * 61, dtype=torch.int32)[:1024].view(torch.float32)
    values = torch.cat([ties, torch.randn(1022), torch.tensor([3.4e38, -torch.inf])])
    found = run(_copy, values, torch.empty(2048, dtype=torch.bfloat16), 2048)
    assert torch.equal(found, values.bfloat16())


def test_the_place_of_a_term_changes_a_product_as_on_matrix_units():
    rows = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    rows[:, 48:] = 0
    plain, by_one, by_16 = (
        run(_squares, rows.roll(shift, 1), torch.empty(16, 16)) for shift in (0, 1, 16)
    )
    torch.testing.assert_close(plain, rows.float() @ rows.float().T)
    assert torch.equal(plain, by_16)
    assert not torch.equal(plain, by_one)


def test_a_sum_in_the_compilers_order_is_refused():
    with pytest.raises(TypeError, match="the compiler's choice"):
        run(_sum, torch.ones(4), torch.empty(1))


def test_the_kit_sees_a_planted_bug(monkeypatch):
    """Without the second product, a NaN is dropped for the queries that see it too."""
    monkeypatch.setattr(attention_tiles, "_HUGE", tl.constexpr(0.0))
    with interpreted():
        report = kitchen.testing.check(f"{NAME}/attention/nonfinite/small.fp16.v_nan")
    assert report.counts["failed"] == 1
    assert "but must be nan" in str(report)
