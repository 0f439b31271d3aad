"""A form with its numbers says all about a call, and a digest all about a reference."""

import array
import functools
import random
import sys
import types

import pytest
import torch

from kitchen.backend import Call, TensorMeta, ops
from kitchen_uc import toolchains
from kitchen_uc.inductor import forms, identity, kernels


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
        lambda factor: eval("lambda x: x * table", {"table": array.array("b", [factor])}),
        in_a_module,
    ],
)
def test_the_digest_follows_all_that_a_reference_reaches(make):
    first, again, other = (identity.digest(make(factor)) for factor in (2, 2, 3))
    assert first == again != other


ROUTES = [
    "import config\ndef scale(c): return c.G\ndef f(x): return x * scale(config)",
    "import config\ndef f(x, c=config): return x * getattr(c, 'G')",
    "def f(x):\n def inner():\n  from config import G\n  return G\n return x * inner()",
    "def f(x):\n from ..types import G\n return x * G",
    "def f(x): return x * f.g\nf.g = {}",
    "class P(typing.NamedTuple):\n a: int\n def f(self, x): return x * {}\nf = P(1).f",
    "@dataclasses.dataclass(slots=True)\nclass P:\n def f(self, x): return x * {}\nf = P().f",
    "class W:\n def __call__(self, x): return x * {}\nf = functools.update_wrapper(W(), abs)",
    "class W:\n def __getattr__(self, k): return dict(g={})[k]\nw = W()\nf = lambda x: x * w.g",
]


@pytest.mark.parametrize("source", ROUTES)
def test_the_digest_follows_indirect_routes(source, monkeypatch):
    def digest(factor):
        for name in ("config", "outer", "outer.types", "outer.inner", "outer.inner.module"):
            module = types.ModuleType(name)
            module.G, module.__package__ = factor, name.rpartition(".")[0]
            monkeypatch.setitem(sys.modules, name, module)
        exec("import dataclasses, functools, typing\n" + source.format(factor), vars(module))
        assert module.f(1) == factor
        return identity.digest(module.f)

    assert digest(2) == digest(2) != digest(3)


def test_the_digest_follows_a_late_import_and_another_ops_reference(monkeypatch):
    def reference(x):
        from late_library import factor

        return ops.silu.reference(x) * factor

    library = types.ModuleType("late_library")
    monkeypatch.setitem(sys.modules, "late_library", library)
    digests = set()
    for factor, formula in [(2, torch.sin), (3, torch.sin), (3, torch.cos)]:
        library.factor = factor
        monkeypatch.setattr(ops.silu, "reference", formula)
        digests.add(identity.digest.__wrapped__(reference))
    assert len(digests) == 3


def test_a_device_that_is_not_here_can_be_explained(monkeypatch):
    monkeypatch.setattr(toolchains, "triton_devices", lambda: ("xpu",))
    (kernel,) = [k for k in kernels.table(("xpu",)) if k.op is ops.silu]
    small, large = (
        Call(ops.silu, (TensorMeta.contiguous((size,), torch.bfloat16, "xpu:9"),), ())
        for size in (8, 1 << 20)
    )
    assert kernel.untested and "too few" in kernel.volunteers.decline(small)
    assert kernel.volunteers.decline(large) is None and kernel.accepts.decline(large) is None
