"""A form with its numbers says all about a call, and a digest all about a reference."""

import functools
import random
import types

import pytest
import torch

from kitchen.backend import Call, TensorMeta, ops
from kitchen_uc.inductor import forms, identity


def test_a_layout_and_its_numbers_give_back_the_strides():
    generator = random.Random(0)
    for _ in range(2000):
        shape = tuple(generator.choices([1, 2, 3, 6], k=generator.randrange(5)))
        strides = tuple(generator.choices([0, 1, 2, 3, 6, 12, 18, 36], k=len(shape)))
        meta = TensorMeta(shape, strides, torch.float32, torch.device("cpu"))
        form, numbers = forms.split(Call(ops.silu, (meta,), ()))
        layout, number = form.tensors[0], iter(numbers).__next__
        sizes = tuple(number() if size == forms.NUMBER else size for size in layout.sizes)
        found = layout.strides(sizes, number)
        assert sizes == shape
        assert all(n == 1 or a == b for n, a, b in zip(shape, found, strides, strict=True))


def test_a_packed_view_keeps_its_form_at_any_length():
    def form(length):
        q = torch.empty(2, length, 12, 64, device="meta")[:, :, :8].transpose(1, 2)
        return forms.split(Call(ops.silu, (TensorMeta.of(q),), ()))[0]

    assert len({form(length) for length in range(2, 100)}) == 1


class Settings:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return x * self.factor


def in_a_module(factor):
    module = types.ModuleType("library")
    exec(f"FACTOR = {factor}\ndef helper(x): return x * FACTOR", vars(module))
    return eval("lambda x: library.helper(x)", {"library": module})


@pytest.mark.parametrize(
    "make",
    [
        lambda factor: eval(f"lambda x: x * {factor}"),
        lambda factor: eval(f"lambda x: [y * {factor} for y in x]"),
        lambda factor: lambda x: x * factor,
        lambda factor: lambda x, default=factor: x * default,
        lambda factor: eval("lambda x: x * table", {"table": torch.full((2000,), factor)}),
        lambda factor: eval("lambda x: f(x)", {"f": [None, None, torch.sin, torch.cos][factor]}),
        lambda factor: functools.partial(torch.mul, other=factor),
        lambda factor: Settings(factor).apply,
        lambda factor: functools.cache(lambda x: x * factor),
        in_a_module,
    ],
)
def test_the_digest_follows_all_that_a_reference_reaches(make):
    first, again, other = (identity.digest(make(factor)) for factor in (2, 2, 3))
    assert first == again != other
