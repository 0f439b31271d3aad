"""Matrix products follow the documented order of arithmetic, bit for bit."""

import functools
import math

import pytest
import torch

import kitchen
from cpu import product_model as model
from cpu.bits import FLOATS, assert_same, same_bits, tensors, transposed, wide, with_gradients
from cpu.order_model import F, column_sum, row_sum
from kitchen.backend import ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow and NaN

BF16, FP32 = torch.bfloat16, torch.float32


def layouts(tensor):
    return [tensor, transposed(tensor)]


@functools.cache
def linear_case(dtype, weight_dtype, columns, length):
    (x,) = tensors(dtype, (13, length))
    weight, bias = tensors(weight_dtype, (columns, length), columns, seed=1)
    return x, weight, bias, model.product(wide(x), wide(weight).T)


# A length of 5 leaves parts empty, 2100 has a short second leaf, and 4096 has whole leaves. The
# multiples of 64 have a kernel of their own for a few rows.
@pytest.mark.parametrize(
    ("columns", "length"),
    [(1, 1), (9, 5), (67, 203), (35, 2100), (33, 4096), (71, 64), (3, 2112)],
)
@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [*zip(FLOATS, FLOATS, strict=True), (FP32, BF16), (BF16, FP32)],
    ids=str,
)
def test_linear(isa, dtype, weight_dtype, columns, length):
    x, weight, bias, sums = linear_case(dtype, weight_dtype, columns, length)
    for count in (1, 2, 3, 4, 5, 13):
        for rows in layouts(x[:count]):
            for matrix in layouts(weight):
                assert_same(kitchen.linear(rows, matrix, out_dtype=FP32), sums[:count])
                assert_same(kitchen.linear(rows, matrix, bias), sums[:count] + wide(bias))


# Each gradient reduces over another axis, and each of those is long once.
@pytest.mark.parametrize("shape", [(1, 37, 45), (3, 2100, 19), (9, 2100, 3), (2100, 11, 19)])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_gradients_of_linear(isa, dtype, shape):
    count, columns, length = shape
    x, weight, bias, grad = tensors(
        dtype, (count, length), (columns, length), columns, (count, columns)
    )
    expected = [
        model.product(wide(grad), wide(weight)),
        model.product(wide(grad).T, wide(x)),
        column_sum(wide(grad)),
    ]
    for matrix in layouts(weight):
        found = torch.autograd.grad(kitchen.linear(x, matrix, bias), (x, matrix, bias), grad)
        for gradient, sums in zip(found, expected, strict=True):
            assert_same(gradient, sums)


@pytest.mark.parametrize("count", [1, 3, 7])
@pytest.mark.parametrize("length", [77, 128])
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_zeros_subnormals_and_infinities(isa, dtype, length, count):
    x, weight = (t.detach() for t in tensors(dtype, (count, length), (21, length)))
    x *= 2.0**-70
    weight[0], weight[1] = -0.0, -x[0].sign() * 2.0**-100
    weight[2] *= 2.0**-68
    weight[3, 76], weight[4, 0], weight[5, 40:42] = math.inf, math.nan, math.inf
    for matrix in layouts(weight):
        sums = model.product(wide(x), wide(weight).T)
        assert_same(kitchen.linear(x, matrix, out_dtype=FP32), sums)
        if dtype == BF16:
            assert_same(kitchen.det_gemm(x, matrix.T), model.det_gemm(wide(x), wide(weight).T))


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("length", [8, 1000, 4104])
def test_the_ranks_of_tensor_parallelism_add_up_to_the_whole(isa, length, ranks):
    x, weight = tensors(BF16, (9, length), (37, length))
    for rows in (x[:1], x[:4], x):
        for matrix in layouts(weight):
            shards = zip(rows.chunk(ranks, -1), matrix.chunk(ranks, -1), strict=True)
            sums = [ops.linear.call(a, b, None, FP32, 8 // ranks) for a, b in shards]
            while len(sums) > 1:
                sums = list(map(torch.add, sums[::2], sums[1::2]))
            assert same_bits(sums[0], kitchen.linear(rows, matrix, out_dtype=FP32))


@pytest.mark.parametrize("parts", [1, 2, 4])
def test_fewer_parts_of_a_length_that_they_do_not_divide(isa, parts):
    x, weight = tensors(FP32, (6, 1103), (19, 1103))
    sums = model.product(wide(x), wide(weight).T, parts)
    for count in (1, 6):
        for matrix in layouts(weight):
            assert_same(ops.linear.call(x[:count], matrix, None, None, parts), sums[:count])


@pytest.mark.parametrize("count", [2, 11])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gemm(isa, dtype, count):
    a, b, c, grad = tensors(dtype, (3, count, 70), (3, 70, 37), (count, 37), (3, count, 37))
    expected = [
        model.gemm(wide(a), wide(b), wide(c), 0.3, -1.7),
        model.product(wide(grad), wide(b.mT)) * F(0.3),
        model.product(wide(a.mT), wide(grad)) * F(0.3),
        column_sum(wide(grad)) * F(-1.7),
    ]
    for left in layouts(a):
        for right in layouts(b):
            result = kitchen.gemm(left, right, c, alpha=0.3, beta=-1.7)
            found = with_gradients(result, (left, right, c), grad)
            for tensor, sums in zip(found, expected, strict=True):
                assert_same(tensor, sums)
    unread = kitchen.gemm(a, b, c * math.nan, alpha=-0.3, beta=0)
    assert_same(unread, model.gemm(wide(a), wide(b), None, -0.3, 0))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_gradients_of_broadcast_operands(isa, dtype):
    a, b, c, grad = tensors(dtype, (11, 30, 9), (9, 37), (1, 1), (11, 30, 37))
    of_b, of_c = torch.autograd.grad(kitchen.gemm(a, b, c), (b, c), grad)
    assert_same(of_b, model.product(wide(a).reshape(-1, 9).T, wide(grad).reshape(-1, 37)))
    assert_same(of_c, row_sum(column_sum(wide(grad).reshape(-1, 37))))

    shared = model.product(wide(a).reshape(-1, 9).T, wide(grad).reshape(-1, 37)) * F(0.3)
    for matrix in (b, b[None]):
        (of_b,) = torch.autograd.grad(kitchen.gemm(a, matrix, alpha=0.3), b, grad)
        assert_same(of_b, shared)
    (of_a,) = torch.autograd.grad(kitchen.gemm(b.T, a.mT, alpha=0.3), b, grad.mT)
    assert_same(of_a, shared)

    a, b, grad = tensors(dtype, (11, 2, 5, 9), (2, 9, 37), (11, 2, 5, 37))
    (of_b,) = torch.autograd.grad(kitchen.gemm(a, b, alpha=0.3), b, grad)
    assert_same(of_b, column_sum(model.product(wide(a.mT), wide(grad))) * F(0.3))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_column_has_the_bits_of_many(isa, dtype):
    x, weight, bias = tensors(dtype, (3, 41, 700), (7, 700), 7)
    for rows in (x, x[:, 1:], x.mT.contiguous().mT):
        whole = kitchen.linear(rows, weight, bias)
        assert torch.equal(kitchen.linear(rows, weight[2:3], bias[2:3]), whole[..., 2:3])
    whole = kitchen.gemm(x, x.mT, x[..., :41], alpha=0.3)
    assert torch.equal(kitchen.gemm(x, x[:, :1].mT, x[..., :1], alpha=0.3), whole[..., :1])
