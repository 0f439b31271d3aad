"""Row-parallel and column-parallel `linear` against `kitchen.linear` on one rank."""

import pytest
import torch

import kitchen
from kitchen import distributed


def operands(dtype, outputs, inputs):
    torch.manual_seed(0)
    shapes = ((2, 5, inputs), (outputs, inputs), (outputs,), (2, 5, outputs))
    return [torch.randn(shape).to(dtype) for shape in shapes]


def run(function, x, weight, bias, grad, **options):
    leaves = [None if t is None else t.clone().requires_grad_() for t in (x, weight, bias)]
    y = function(*leaves, **options)
    y.backward(grad.to(y.dtype))
    return [y, *(leaf.grad for leaf in leaves if leaf is not None)]


def compare(group, same):
    def own(tensor, dim):
        return None if tensor is None else tensor.chunk(group.size(), dim)[group.rank()]

    # Sizes that the ranks divide and 8 may not, and parts of more than one leaf.
    for dtype, factor, biased, out_dtype, autocast in [
        (torch.bfloat16, 5, True, None, False),
        (torch.float32, 1100, True, None, False),
        (torch.float16, 33, False, torch.float32, False),
        (torch.float32, 7, True, None, True),
    ]:
        long = factor * group.size()
        with torch.autocast("cpu", enabled=autocast):
            x, weight, bias, grad = operands(dtype, long, 12)
            bias = bias if biased else None
            y, dx, *rest = run(kitchen.linear, x, weight, bias, grad, out_dtype=out_dtype)
            shards = (x, own(weight, 0), own(bias, 0), own(grad, -1))
            got = run(distributed.column_parallel_linear, *shards, group=group, out_dtype=out_dtype)
            same(got, [own(y, -1), dx, *(own(each, 0) for each in rest)])

            x, weight, bias, grad = operands(dtype, 12, long)
            bias = bias if biased else None
            y, dx, dw, *rest = run(kitchen.linear, x, weight, bias, grad, out_dtype=out_dtype)
            shards = (own(x, -1), own(weight, 1), bias, grad)
            got = run(distributed.row_parallel_linear, *shards, group=group, out_dtype=out_dtype)
            same(got, [y, own(dx, -1), own(dw, 1), *rest])


def bit_for_bit(group):
    with kitchen.deterministic("portable"):
        compare(group, lambda got, wanted: torch.testing.assert_close(got, wanted, rtol=0, atol=0))


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_results_and_gradients_have_the_bits_of_one_rank(ranks, size):
    ranks.run(size, bit_for_bit)


def on_three(group):
    def close(got, wanted):
        for ours, theirs in zip(got, wanted, strict=True):
            assert (ours.float() - theirs.float()).norm() < 0.01 * theirs.float().norm()

    compare(group, close)
    x = torch.ones(2, 2)
    for function in (distributed.row_parallel_linear, distributed.column_parallel_linear):
        with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="has 3 ranks"):
            function(x, x, group=group)


def test_other_sizes_work_only_outside_deterministic_mode(ranks):
    ranks.run(3, on_three)
