"""The collectives, on real processes, against sums that are written out."""

import os
import time
from unittest import mock

import pytest
import torch

from distributed.ranks import Ranks
from kitchen import distributed
from kitchen.distributed import exchange


def addend(rank, shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return (torch.randn(shape, generator=generator) * 100).to(dtype)


def in_a_tree(size, shape, dtype):
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    a = [addend(rank, shape, dtype).to(wide) for rank in range(8)]
    return {
        1: lambda: a[0],
        2: lambda: a[0] + a[1],
        3: lambda: (a[0] + a[1]) + a[2],
        4: lambda: (a[0] + a[1]) + (a[2] + a[3]),
        7: lambda: ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + a[6]),
        8: lambda: ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7])),
    }[size]().to(dtype)


def reduce_everything(group):
    rank, size = group.rank(), group.size()
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int32):
        for shape in ((), (0, 3), (5, 3), (7, 3001), (2, 100_001)):
            x = addend(rank, shape, dtype)
            laid = x.mT.contiguous().mT if shape and rank % 2 else x.clone()
            got = distributed.all_reduce(laid, group=group)
            assert got.dtype == dtype and torch.equal(got, in_a_tree(size, shape, dtype))
            assert torch.equal(laid, x)
    shape = (3, 2 * size, 5)
    piece = distributed.reduce_scatter(addend(rank, shape, torch.float16), -2, group=group)
    whole = in_a_tree(size, shape, torch.float16)
    assert torch.equal(piece, whole[:, 2 * rank : 2 * rank + 2])
    assert torch.equal(distributed.all_gather(piece, 1, group=group), whole)
    flags = distributed.all_gather(torch.tensor([rank % 2 == 1]), group=group)
    assert flags.tolist() == [other % 2 == 1 for other in range(size)]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 8])
def test_ranks_add_in_a_fixed_tree(ranks, size):
    ranks.run(size, reduce_everything)


def as_on_a_device(group):
    with mock.patch.object(exchange, "_sends_singly", return_value=False):
        reduce_everything(group)
        single_elements(group)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_calls_that_a_device_would_make_give_the_same_sums(ranks, size):
    ranks.run(size, as_on_a_device)


def single_elements(group):
    size = group.size()
    x = torch.arange(size * 3.0).view(3, size).T[:, :1]
    assert distributed.reduce_scatter(x, group=group).tolist() == [[size * group.rank()]]


def beside_a_message(group):
    single_elements(group)
    message = torch.full((4,), 7.0 * group.rank())
    sending = group.send([message], 0, 0) if group.rank() else None
    assert distributed.all_reduce(torch.ones(4), group=group).tolist() == [2.0] * 4
    (sending or group.recv([message], 1, 0)).wait()
    assert message.tolist() == [7.0] * 4


def test_a_message_that_is_under_way_is_left_alone(ranks):
    ranks.run(2, beside_a_message)


def cancel(group):
    value = [1e8, 1.0, -1e8, 1.0][group.rank()]
    lengths = (*range(1, 10), 8192, 8193, 100_003)
    buffer = torch.full((max(lengths) + 3,), value)
    views = [buffer[offset : offset + length] for length in lengths for offset in (0, 3)]
    return {sum for view in views for sum in distributed.all_reduce(view, group=group).tolist()}


def test_cancelling_values_sum_to_zero_at_every_offset(ranks):
    assert ranks.run(4, cancel) == [{0.0}] * 4


def differentiate(group):
    rank, size = group.rank(), group.size()
    forms = {
        distributed.all_reduce: lambda xs, rank: sum(xs),
        distributed.all_gather: lambda xs, rank: torch.cat(xs),
        distributed.reduce_scatter: lambda xs, rank: sum(xs).chunk(size)[rank],
    }
    for function, formula in forms.items():
        xs = [addend(other, (size * 2, 3), torch.float64).requires_grad_() for other in range(size)]
        losses = [(formula(xs, other) * (other + 1)).square().sum() for other in range(size)]
        (expected,) = torch.autograd.grad(sum(losses), xs[rank])
        loss = function(xs[rank], group=group).mul_(rank + 1).square().sum()
        torch.testing.assert_close(torch.autograd.grad(loss, xs[rank])[0], expected)


def test_gradients_are_those_of_the_sum_of_the_losses(ranks):
    ranks.run(3, differentiate)


def disagree(group):
    odd, x = group.rank() == 2, torch.ones(6, 6)
    calls = {
        r"rank 0 has a sum of fp32\[6, 6\], and rank 2 has a sum of fp32\[4, 9\]": lambda: (
            distributed.all_reduce(x.view(4, 9) if odd else x, group=group)
        ),
        "a sum of bf16": lambda: distributed.all_reduce(x.bfloat16() if odd else x, group=group),
        "a gather": lambda: distributed.all_gather(x, int(odd), group=group),
        "a scattered sum": lambda: distributed.reduce_scatter(x, int(odd), group=group),
        "rank 2 has a gather": lambda: (distributed.all_gather if odd else distributed.all_reduce)(
            x, group=group
        ),
        r"\.\.\.": lambda: distributed.all_reduce(x.new_ones(*[1] * 50, 1 + odd), group=group),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert torch.equal(distributed.all_reduce(x, group=group), 3 * x)


def test_ranks_that_disagree_all_get_an_error_and_can_go_on(ranks):
    ranks.run(3, disagree)


def lose_a_rank(group, how):
    distributed.all_reduce(torch.ones(4), group=group)
    if group.rank() == 1:
        return os._exit(1) if how == "dies" else None
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        distributed.all_reduce(torch.ones(1 << 16), group=group)
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", "stays away"])
def test_a_lost_rank_is_an_error_within_the_timeout(how):
    pool = Ranks(3, timeout=4)
    try:
        waits = pool.run(3, lose_a_rank, how, may_die=True)
    finally:
        pool.close()
    assert waits[1] is None and max(waits[0], waits[2]) < 30


def misuse(group):
    x = torch.ones(3, 4)
    for error, message, call in [
        (TypeError, "`x` must be a tensor", lambda: distributed.all_reduce([1.0], group=group)),
        (TypeError, "`x` is bool", lambda: distributed.all_reduce(x.bool(), group=group)),
        (TypeError, "`group` is 'tp'", lambda: distributed.all_reduce(x, group="tp")),
        (ValueError, "`dim` is 2", lambda: distributed.all_gather(x, 2, group=group)),
        (ValueError, "multiple of the 2", lambda: distributed.reduce_scatter(x, group=group)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_bad_arguments_are_named(ranks):
    ranks.run(2, misuse)
    with pytest.raises(RuntimeError, match="init_process_group first"):
        distributed.all_reduce(torch.ones(1))
