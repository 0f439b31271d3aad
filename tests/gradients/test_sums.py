"""The order-independent sums, against exact rational arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

import kitchen
from kitchen.gradients.sums import Sums


def addends(count=40, width=300):
    """Each column has its own scale, from subnormal to huge, and spans 2^70 about it."""
    generator = torch.Generator().manual_seed(0)
    powers = torch.linspace(-150, 85, width) + torch.randint(
        -35, 35, (count, width), generator=generator
    )
    return (
        torch.randn(count, width, generator=generator).double() * powers.double().exp2()
    ).float()


def summed(pieces, backend):
    sums = Sums.zeros(1, pieces[0].shape[-1], torch.device("cpu"))
    with kitchen.use(backend):
        for piece in pieces:
            sums.add(piece)
        return sums.total(torch.float32)[0]


def test_the_order_the_grouping_and_the_backend_change_no_bit(backend, device):
    rows = addends()
    expected = summed([rows], "reference")
    for seed in range(3):
        shuffled = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
        assert torch.equal(summed(shuffled.split(1 + 3 * seed), backend), expected)


def test_the_error_is_below_that_of_one_rounding_for_each_addend():
    rows = addends()
    for column, total in zip(rows.T.tolist(), summed([rows], "reference").tolist(), strict=True):
        exact, largest = sum(map(Fraction, column)), max(map(abs, column))
        bound = len(column) * largest * 2**-27 + abs(exact) * 2**-23
        assert abs(Fraction(total) - exact) <= bound


def test_one_addend_is_kept_exactly(backend, device):
    row = addends(1, 5000)
    assert torch.equal(summed([row], backend), row[0])


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_what_is_not_finite_spoils_only_its_own_sum(backend, device, bad):
    rows = torch.tensor([[3e38, 1.0], [bad, 2.0], [1.0, 4.0]])
    for order in (rows, rows.flip(0)):
        total = summed(order.split(1), backend)
        assert total[0].isnan() and total[1] == 7


def test_rows_that_are_scattered_have_the_bits_of_rows_that_are_stacked():
    rows, places = addends(), torch.arange(40) % 3 * 2
    sums = Sums.zeros(5, 300, torch.device("cpu"))
    for some in torch.arange(40).flip(0).split(7):
        sums.add_to_rows(places[some], rows[some])
    for place, total in enumerate(sums.total(torch.float32)):
        assert torch.equal(total, summed([rows[places == place]], "reference"))
