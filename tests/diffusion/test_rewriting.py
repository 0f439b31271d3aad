"""Code that only looks like a diffusion block must keep its meaning. It needs no diffusers."""

import copy
import importlib.util
import linecache
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import kitchen
from diffusion.models import counts, error, exact, gradients, randomised

WIDTH = 8


def compare(module, *shapes, then=lambda module: None):
    """Return the patched module's ops and the reasons of its report, if it agrees with fp64.

    `then` changes something after the module is patched.
    """
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(shape, generator=generator) for shape in shapes]
    oracle = exact(randomised(module))
    report = kitchen.patch(module)
    then(module)
    then(oracle)
    expected = oracle(*(each.double() for each in arguments))
    # The block lets the ops run where no backend is installed.
    with kitchen.use("reference"), kitchen.trace() as calls:
        found = module(*arguments)
    assert found.shape == expected.shape
    assert error(found, expected) < 1e-6
    if expected.requires_grad:
        wanted = gradients(oracle, expected)
        for name, gradient in gradients(module, found).items():
            assert error(gradient, wanted[name]) < 1e-5
    return counts(calls), "; ".join(entry.detail for entry in report.left)


# Modulation


def usual(self, x, scale, shift):
    return self.norm(x) * (1 + scale) + shift


def reversed_terms(self, x, scale, shift):
    return shift + (scale[:, 0] + 1.0).unsqueeze(1) * self.norm(x)


def through_variables(self, x, scale, shift):
    factor = 1 + scale
    normed = self.norm(x)
    if x.ndim == 3:
        normed = normed * factor
    return normed


def in_a_loop(self, x, scale, shift):
    normed = x
    for _ in range(2):
        x = x + normed.relu()
        normed = self.norm(x)
        x = normed * (1 + scale) + shift
    return x


def used_again(self, x, scale, shift):
    normed = self.norm(x)
    result = normed * (1 + scale) + shift
    normed *= 2
    return result + normed


def in_one_branch(self, x, scale, shift):
    if x.ndim == 2:
        normed = self.norm(x)
    x = torch.tanh(self.norm(x) * (1 + scale) + shift)
    return normed if x.ndim == 2 else x


def input_is_overwritten(self, x, scale, shift):
    x = x.clone()
    normed = self.norm(x)
    x.relu_()
    return normed * (1 + scale) + shift


def has_an_alias(self, x, scale, shift):
    normed = self.norm(x)
    alias = normed.unflatten(-1, (2, -1))
    alias[..., 0] = 0
    return normed * (1 + scale) + shift


def is_captured(self, x, scale, shift):
    def peek():
        return normed.relu()

    normed = self.norm(x)
    return peek() * (1 + scale) + shift


def without_gradient(self, x, scale, shift):
    with torch.no_grad():
        normed = self.norm(x)
    return normed * (1 + scale) + shift


def grows(self, x, scale, shift):
    return self.norm(x[:1]) * (1 + scale) + shift


def by_a_number(self, x, scale, shift):
    return self.norm(x) * (1 + x.shape[0]) + shift


def by_two_plus(self, x, scale, shift):
    return self.norm(x) * (2 + scale) + shift * (1 + scale)


def is_viewed(self, x, scale, shift):
    x = x.transpose(0, 1).contiguous().transpose(0, 1)
    return (self.norm(x) * (1 + scale) + shift).view(-1) + self.norm(x).view(-1)


def lists_its_variables(self, x, scale, shift):
    x = self.norm(x) * (1 + scale) + shift
    return x * len(locals())


def block(forward, norm):
    module = type("Block", (nn.Module,), {"forward": forward})()
    module.norm = norm
    return module


MODULATION = [(2, 5, WIDTH), (2, 1, WIDTH), (2, 1, WIDTH)]


@pytest.mark.parametrize(
    ("forward", "fused"),
    [
        *[(usual, 1), (reversed_terms, 1), (through_variables, 1), (in_a_loop, 2), (used_again, 1)],
        *[(in_one_branch, 1), (input_is_overwritten, 0), (has_an_alias, 0), (is_captured, 0)],
        *[(without_gradient, 0), (grows, 0), (by_a_number, 0), (by_two_plus, 0)],
        *[(is_viewed, 1), (lists_its_variables, 0)],
    ],
)
def test_modulation_is_fused_only_where_that_means_the_same(forward, fused):
    norm = nn.LayerNorm(WIDTH, elementwise_affine=forward is not input_is_overwritten)
    calls, _ = compare(block(forward, norm), *MODULATION)
    assert calls["adaln"] == fused


def through_a_child(self, x, scale, shift):
    x = x.clone()
    normed = self.norm(x)
    other = self.expand(x)
    return normed * (1 + scale) + other


def test_a_child_with_the_name_of_a_tensors_method_may_write():
    module = block(through_a_child, nn.LayerNorm(WIDTH, elementwise_affine=False))
    module.expand = nn.ReLU(inplace=True)
    assert not compare(module, *MODULATION)[0]["adaln"]


GAIN = 1
CALLS = 0


def uses_globals(self, x, scale, shift):
    global CALLS
    CALLS += 1
    return (self.norm(x) * (1 + scale) + shift) * GAIN


def test_globals_are_those_of_the_file(monkeypatch):
    module, before = block(uses_globals, nn.LayerNorm(WIDTH)), CALLS
    calls, _ = compare(
        module, *MODULATION, then=lambda _: monkeypatch.setitem(globals(), "GAIN", 3)
    )
    assert calls["adaln"] == 1
    assert before + 2 == CALLS


def test_a_bias_outlives_its_weight():
    module = block(usual, nn.LayerNorm(WIDTH))
    calls, _ = compare(module, *MODULATION, then=lambda each: setattr(each.norm, "weight", None))
    assert calls["adaln"] == 1


class OffsetNorm(nn.RMSNorm):
    def forward(self, x):
        return functional.rms_norm(x, x.shape[-1:], None, self.eps) * (1 + self.weight)


class ClampedNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-1, 1))


class DoubledNorm(nn.RMSNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("kind", "fused"), [(nn.RMSNorm, 1), (OffsetNorm, 1), (ClampedNorm, 0), (DoubledNorm, 0)]
)
def test_only_a_confirmed_norm_is_fused(kind, fused):
    calls, _ = compare(block(usual, kind(WIDTH, 1e-5)), *MODULATION)
    assert calls["rms_adaln"] == fused


def test_a_norm_that_is_swapped_later_runs():
    module = block(usual, nn.LayerNorm(WIDTH))
    kitchen.patch(module)
    module.norm = nn.Tanh()
    x = torch.randn(2, WIDTH)
    with kitchen.use("reference"):
        assert torch.equal(module(x, x, x), x.tanh() * (1 + x) + x)


class Base(nn.Module):
    def forward(self, x):
        return x.flip(1)


def test_super_private_names_and_closures_keep_their_meaning():
    gain = 3

    class Derived(Base):
        def __init__(self):
            super().__init__()
            self.norm, self.__gain = nn.LayerNorm(WIDTH), 2

        @torch.enable_grad()
        def forward(self, x, scale, shift):
            return super().forward(self.norm(x) * (1 + scale) + shift) * self.__gain * gain

    assert compare(Derived(), *MODULATION)[0]["adaln"] == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "cannot be found"),
        ("def (", "cannot be found"),
        (None, "is not what its source file says"),
    ],
)
def test_a_source_file_that_has_changed_is_not_used(tmp_path, text, reason):
    path = tmp_path / "changing.py"
    source = "def forward(self, x, scale, shift):\n    return self.norm(x) * (1 + scale) + shift\n"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("changing", path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    path.write_text(source.replace("+ shift", "+ scale") if text is None else text)
    linecache.checkcache()
    calls, reasons = compare(block(loaded.forward, nn.LayerNorm(WIDTH)), *MODULATION)
    assert not calls["adaln"]
    assert reason in reasons


# An activation after a projection


def projected(self, x):
    return functional.gelu(self.proj(x), approximate="tanh")


def projected_and_gated(self, x):
    first, second = self.proj(x).chunk(2, -1)
    return first * functional.gelu(second)


def activated_first(self, x):
    return self.proj(functional.gelu(x))


def projected_twice(self, x):
    return functional.gelu(self.proj(self.proj(x)))


@pytest.mark.parametrize(
    ("forward", "served"),
    [(projected, 1), (projected_and_gated, 0), (activated_first, 0), (projected_twice, 0)],
)
def test_only_an_activation_of_one_projection_is_replaced(forward, served):
    module = type("Layer", (nn.Module,), {"forward": forward})()
    module.proj = nn.Linear(WIDTH, WIDTH)
    assert compare(module, (2, 5, WIDTH))[0]["gelu"] == served


# RoPE


class Attention(nn.Module):
    def __init__(self, processor, kind=nn.RMSNorm, width=WIDTH, eps=(1e-5, 1e-5)):
        super().__init__()
        self.norm_q, self.norm_k = kind(width, eps[0]), kind(width, eps[1])
        self.set_processor(processor)

    def set_processor(self, processor):
        self.processor = processor

    def forward(self, *args, **kwargs):
        return self.processor(self, *args, **kwargs)


def split_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)


rope = split_half


class HeadsFirst:
    def __call__(self, attn, q, k, cos, sin):
        q = attn.norm_q(q)
        k = attn.norm_k(k)
        q = rope(q, cos, sin)
        k = rope(k, cos, sin)
        return functional.scaled_dot_product_attention(q, k, k, enable_gqa=True)


class AcrossHeads:
    def __call__(self, attn, q, k, cos, sin):
        q = rope(attn.norm_q(q).unflatten(-1, (3, -1)), cos, sin)
        k = attn.norm_k(k).unflatten(-1, (3, -1))
        k = rope(k, sin, cos)
        return q * k


HEADS_FIRST = [(2, 4, 5, WIDTH), (2, 2, 5, WIDTH), (5, WIDTH), (5, WIDTH)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"rms_rope": 1}),
        ({"kind": OffsetNorm}, {"rms_rope": 1}),
        ({"eps": (1e-5, 0.5)}, {"rms_rope": 2}),
        ({"kind": nn.LayerNorm}, {"layer_norm": 2, "rope": 1}),
    ],
    ids=["plain", "offset", "two epsilons", "centred"],
)
def test_split_half_pairs_and_grouped_heads(options, expected):
    calls, _ = compare(Attention(HeadsFirst(), **options), *HEADS_FIRST)
    assert calls == expected | {"attention": 1}


def test_split_half_pairs_across_heads_with_tables_of_their_own():
    shapes = [(2, 5, 3 * WIDTH)] * 2 + [(2, 5, 1, WIDTH)] * 2
    assert compare(Attention(AcrossHeads(), width=3 * WIDTH), *shapes)[0] == {"rms_rope": 2}


def test_a_table_for_each_head_goes_to_the_stock_function():
    shapes = [(2, 5, 5, WIDTH)] * 2 + [(1, 5, 5, WIDTH)] * 2
    assert compare(Attention(HeadsFirst()), *shapes)[0] == {"rms_norm": 2, "attention": 1}


def test_tables_get_their_gradients():
    module = randomised(Attention(HeadsFirst()))
    arguments = [torch.randn(shape, requires_grad=True) for shape in HEADS_FIRST]
    expected = torch.autograd.grad(module(*arguments).square().sum(), arguments)
    kitchen.patch(module)
    with kitchen.use("reference"):
        found = torch.autograd.grad(module(*arguments).square().sum(), arguments)
    assert all(error(ours, theirs) < 1e-5 for ours, theirs in zip(found, expected, strict=True))


def not_linear(x, cos, sin):
    return split_half(x.tanh(), cos, sin)


def clamped(x, cos, sin):
    return split_half(x, cos, sin).clamp(-1e9, 1e9)


def mixes_tokens(x, cos, sin):
    return split_half(x, cos, sin).roll(1, 2).roll(1, 1)


def only_some_heads(x, cos, sin):
    return torch.cat((split_half(x[:, :3], cos, sin), x[:, 3:]), 1)


def only_many_heads(x, cos, sin):
    heads = x.shape[1]
    is_many = heads > 16
    if is_many:
        return x
    return split_half(x, cos, sin)


def in_blocks(x, cos, sin):
    return torch.cat(list(map(split_half, *(each.split(64, -1) for each in (x, cos, sin)))), -1)


def in_groups(x, cos, sin):
    return split_half(torch.cat(x.split(8, 1)[::-1], 1), cos, sin)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (not_linear, "it differs from rope on ordinary values"),
        (clamped, "it uses the operator `clamp`"),
        (mixes_tokens, "it differs from rope on ordinary values"),
        (only_some_heads, "it "),
        (only_many_heads, "it may take another path for inputs of another size"),
        (in_blocks, "it differs from rope for wide heads"),
        (in_groups, "it differs from rope for many "),
    ],
)
def test_a_function_that_is_not_rope_is_left(monkeypatch, function, reason):
    monkeypatch.setitem(globals(), "rope", function)
    calls, reasons = compare(Attention(HeadsFirst()), *HEADS_FIRST)
    assert calls == {"rms_norm": 2, "attention": 1}
    assert f"{function.__name__}: {reason}" in reasons


TABLES = {}
FIRST = None


def cached_in_a_dictionary(x, cos, sin):
    return split_half(x, *TABLES.setdefault(x.dtype, (cos, sin)))


def cached_in_a_default(x, cos, sin, tables=TABLES):
    return split_half(x, *tables.setdefault(x.dtype, (cos, sin)))


def cached_in_a_global(x, cos, sin):
    global FIRST
    FIRST = FIRST or (cos, sin)
    return split_half(x, *FIRST)


@pytest.mark.parametrize(
    "function", [cached_in_a_dictionary, cached_in_a_default, cached_in_a_global]
)
def test_no_probe_fills_a_users_cache(monkeypatch, function):
    monkeypatch.setitem(globals(), "rope", function)
    report = kitchen.patch(Attention(HeadsFirst()))
    assert (TABLES, FIRST) == ({}, None)
    assert f"{function.__name__}: it depends on" in str(report.left)


INTERLEAVED = False


def interleaved(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def either(x, cos, sin):
    return (interleaved if INTERLEAVED else split_half)(x, cos, sin)


CHANGES = [("INTERLEAVED", True), ("split_half", interleaved), ("rope", interleaved)]


@pytest.mark.parametrize(
    "how", ["eager", "pickled", pytest.param("compiled", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("name", "value"), CHANGES, ids=[name for name, _ in CHANGES])
def test_a_verdict_ends_when_a_global_of_the_function_changes(monkeypatch, name, value, how):
    monkeypatch.setitem(globals(), "rope", either)
    stock = randomised(Attention(HeadsFirst()))
    module, arguments = copy.deepcopy(stock), [torch.randn(shape) for shape in HEADS_FIRST]
    kitchen.patch(module)
    if how == "compiled":
        torch.compiler.reset()
        module.compile(fullgraph=True, backend="eager")
    for fused in (1, 0):
        if how == "pickled":
            module = pickle.loads(pickle.dumps(module))
        with kitchen.use("reference"), kitchen.trace() as calls:
            torch.testing.assert_close(module(*arguments), stock(*arguments))
        assert counts(calls)["rms_rope"] == fused
        monkeypatch.setitem(globals(), name, value)


class OwnOrGiven:
    def __call__(self, attn, q, cos, sin, rope=interleaved):
        if rope is None:

            def rope(x, cos, sin):
                return split_half(x, cos, sin)

        return rope(attn.norm_q(q), cos, sin)


def test_a_nested_function_vouches_for_no_argument_of_its_name():
    assert compare(Attention(OwnOrGiven()), *HEADS_FIRST[1:])[0] == {"rms_norm": 1}


class Viewing:
    def __call__(self, attn, q, cos, sin):
        return rope(attn.norm_q(q.transpose(1, 2)), cos, sin).view(-1)


@pytest.mark.parametrize("fused", ["rms_rope", "rope"])
def test_a_result_that_was_contiguous_stays_so(monkeypatch, fused):
    monkeypatch.setitem(globals(), "rope", stacked)
    module = Attention(Viewing(), nn.RMSNorm if fused == "rms_rope" else nn.LayerNorm)
    assert compare(module, (2, 5, 3, WIDTH), (5, WIDTH // 2), (5, WIDTH // 2))[0][fused] == 1


def stacked(x, cos, sin):
    first, second = x.contiguous().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((first * cos - second * sin, first * sin + second * cos), -1).flatten(-2)


def test_threads_share_a_patched_module():
    stock = randomised(Attention(HeadsFirst()))
    module = copy.deepcopy(stock)
    kitchen.patch(module)

    def check(tokens):
        arguments = [torch.randn(*shape[:-2], tokens, WIDTH) for shape in HEADS_FIRST]
        with kitchen.use("reference"):
            torch.testing.assert_close(module(*arguments), stock(*arguments))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, range(1, 25)))


class Both:
    def __call__(self, attn, q, k, cos, sin):
        q, k = rope_twice(attn.norm_q(q), cos, sin)
        return functional.scaled_dot_product_attention(q, k, k)


def rope_twice(x, cos, sin):
    return split_half(x, cos, sin), split_half(x, sin, cos)


def test_a_function_with_two_results_is_left():
    calls, reasons = compare(Attention(Both()), *HEADS_FIRST)
    assert calls == {"rms_norm": 1, "attention": 1}
    assert "rope_twice: it does not return one tensor" in reasons


# Attention


class Plain:
    def __call__(self, attn, *args, **kwargs):
        return functional.scaled_dot_product_attention(*args, **kwargs)


@pytest.mark.parametrize(
    ("keys", "options", "served"),
    [
        ((2, 2, 3, WIDTH), {"is_causal": True, "scale": 0.9}, 1),
        ((2, 2, 5, WIDTH), {"is_causal": True}, 0),
        ((1, 2, 5, WIDTH), {}, 0),
        ((2, 1, 5, WIDTH), {}, 0),
        ((2, 2, 5, WIDTH), {"dropout_p": 0.5}, 0),
        ((2, 2, 5, WIDTH), {"scale": torch.tensor(0.5)}, 0),
        ((2, 2, 5, WIDTH), {"attn_mask": causal_upper_left(3, 5)}, 0),
        ((2, 2, 5, WIDTH), {"attn_mask": causal_lower_right(3, 5)}, 0),
        ((2, 2, 5, WIDTH), {"attn_mask": torch.tensor([True, False])[:, None, None, None]}, 1),
    ],
)
def test_attention_keeps_the_meaning_that_pytorch_gives_it(keys, options, served):
    stock = Attention(Plain())
    module = copy.deepcopy(stock)
    kitchen.patch(module)
    q, k, v = torch.randn(2, 2, 3, WIDTH), torch.randn(keys), torch.randn(keys)
    torch.manual_seed(0)
    expected = stock(q, k, v, **options)
    torch.manual_seed(0)
    with kitchen.use("reference"), kitchen.trace() as calls:
        torch.testing.assert_close(module(q, k, v, **options), expected)
    assert len(calls) == served


class Static:
    @staticmethod
    def __call__(attn, q, k, v, mask=None):
        return functional.scaled_dot_product_attention(q, k, v, mask)


def test_a_static_method_is_left():
    calls, reasons = compare(Attention(Static()), *[(2, 2, 3, WIDTH)] * 3)
    assert not calls
    assert "is not a plain method" in reasons
