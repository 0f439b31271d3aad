"""The parts from which a kernel's limits are built, and their reasons."""

import pytest
import torch

import kitchen
from kitchen.backend import (
    Call,
    Kernel,
    Predicate,
    TensorMeta,
    aligned,
    dtypes,
    floats,
    max_rank,
    multiple_of,
    ops,
    same_dtype,
    unit_stride,
)

ROWS = torch.zeros(4, 16)
WEIGHT = torch.zeros(16)
SHIFTED = torch.zeros(65)[1:].view(4, 16)
COLUMNS = torch.zeros(16, 4).T

CASES = [
    (floats(), ROWS.half(), WEIGHT.bfloat16(), None),
    (floats(), ROWS, WEIGHT.double(), "weight is fp64, not fp32/fp16/bf16"),
    (floats("x"), ROWS, WEIGHT.double(), None),
    (floats("weight"), ROWS.double(), None, None),
    (dtypes("x", among=[torch.float16]), ROWS, None, "x is fp32, not fp16"),
    (same_dtype(), ROWS, WEIGHT, None),
    (same_dtype(), ROWS, None, None),
    (same_dtype(), ROWS, WEIGHT.half(), "weight is fp16, not fp32 like x"),
    (max_rank(rank=2), ROWS, WEIGHT, None),
    (max_rank(rank=1), ROWS, WEIGHT, "x has 2 axes, more than 1"),
    (unit_stride(), ROWS, WEIGHT, None),
    (unit_stride("x"), COLUMNS, None, "x has stride 4 on axis -1, not 1"),
    (unit_stride("x", dim=0), COLUMNS, None, None),
    (unit_stride("x"), COLUMNS[:, :1], None, None),
    (unit_stride("weight", dim=1), ROWS, WEIGHT, None),
    (multiple_of(size=8), ROWS, WEIGHT, None),
    (multiple_of("x", size=8, dim=0), ROWS, None, "x has size 4 on axis 0, not a multiple of 8"),
    (aligned(to=64), ROWS, WEIGHT, None),
    (aligned(to=4), SHIFTED, None, None),
    (aligned(to=16), SHIFTED, None, "x is aligned to 4 bytes, not 16"),
    (floats() & max_rank(rank=2), ROWS, None, None),
    (floats() & max_rank(rank=1), ROWS, None, "x has 2 axes, more than 1"),
    (floats() & max_rank(rank=1), ROWS.double(), None, "x is fp64, not fp32/fp16/bf16"),
]


@pytest.mark.parametrize(("predicate", "x", "weight", "reason"), CASES)
def test_a_predicate_accepts_or_gives_its_reason(predicate, x, weight, reason):
    metas = (TensorMeta.of(x), None if weight is None else TensorMeta.of(weight))
    assert predicate.decline(Call(ops.rms_norm, metas, (1e-6, 0.0))) == reason


def test_joined_predicates_read_as_a_sentence():
    predicate = floats("x") & unit_stride("x") & same_dtype()
    assert predicate.description == "x: fp32/fp16/bf16; x: stride 1 on axis -1; one dtype"


def test_a_predicate_sees_metadata_and_scalars_but_no_data(add_backend, x):
    calls = []
    add_backend("vendor", ops.rms_norm, accepts=Predicate("records", calls.append))
    kitchen.rms_norm(x.T, eps=0.5)
    (call,) = calls
    assert call["x"] == TensorMeta((8, 3), (1, 8), torch.float32, torch.device("cpu"), 64)
    assert (call["weight"], call["eps"]) == (None, 0.5)
    assert call.outputs == (call["x"],)
    with pytest.raises(KeyError, match="rms_norm has no parameter `bias`"):
        call["bias"]


def test_a_predicate_is_not_asked_about_an_invalid_call(add_backend, x):
    calls = []
    add_backend("vendor", ops.rms_norm, accepts=Predicate("records", calls.append))
    with pytest.raises(ValueError, match=r"`weight` has shape \[7\], but must be \[8\]"):
        kitchen.rms_norm(x, torch.ones(7))
    assert calls == []


@pytest.mark.parametrize(
    ("decline", "error"), [(lambda call: 1 / 0, ZeroDivisionError), (lambda call: True, TypeError)]
)
def test_a_faulty_predicate_is_named_and_not_taken_for_a_refusal(add_backend, x, decline, error):
    add_backend("vendor", ops.silu, accepts=Predicate("faulty", decline))
    with pytest.raises(error, match="predicate of 'vendor' for silu"):
        kitchen.silu(x)


@pytest.mark.parametrize("name", ["bias", "eps"])
def test_a_predicate_on_a_tensor_that_the_op_lacks_is_refused_at_registration(name):
    with pytest.raises(TypeError, match=f"names `{name}`"):
        Kernel(ops.rms_norm, ops.rms_norm.reference, accepts=floats("x") & floats(name))
