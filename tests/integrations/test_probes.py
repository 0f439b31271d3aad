"""Variants that a probe must tell apart, and look-alikes that it must leave alone."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import kitchen

WIDTH = 16
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def with_forward(base, forward, *arguments):
    torch.manual_seed(0)
    return type(base.__name__, (base,), {"forward": forward})(*arguments)


def assert_replaced(module, detail):
    stock = copy.deepcopy(module)
    assert detail in [entry.detail for entry in kitchen.patch(module).replaced]
    for scale in (1e-3, 1, 30):
        x = torch.randn(2, 3, WIDTH) * scale
        with kitchen.trace() as calls:
            found = module(x)
        assert detail.partition(",")[0] in [call.op for call in calls]
        expected = stock(x)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


def assert_left(model, reason, name=""):
    random_state = torch.get_rng_state()
    report = kitchen.patch(model)
    assert name not in [entry.name for entry in report.replaced]
    assert reason in {entry.name: entry.detail for entry in report.left}[name]
    if name or not report.replaced:  # A model that has changed gets a `forward` that checks it.
        assert "forward" not in vars(model.get_submodule(name))
    assert torch.equal(torch.get_rng_state(), random_state)


# Norms


class Norm(nn.Module):
    """Its weight starts at one, and its shift at zero, where many formulas coincide."""

    def __init__(self, shift=False):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.shift = nn.Parameter(torch.zeros(WIDTH)) if shift else None
        self.eps = 1e-7
        self.seen = []


def rms(x, eps=1e-7):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def wide(formula):
    """Return a forward that works in fp32."""
    return lambda self, x: formula(self, x.float()).to(x.dtype)


NORMS = [
    (lambda self, x: rms(x, self.eps) * self.weight, "rms_norm"),
    (lambda self, x: rms(x, 1e-5) * self.weight, "rms_norm"),
    (lambda self, x: rms(x) * (1 + self.weight.float()), "rms_norm, weight_offset=1"),
    (lambda self, x: rms(centred(x)) * self.weight, "layer_norm"),
]


@pytest.mark.parametrize(("formula", "detail"), NORMS)
def test_norm_variants(formula, detail):
    assert_replaced(with_forward(Norm, wide(formula)), detail)


@pytest.mark.parametrize(
    ("module", "detail"),
    [
        (nn.RMSNorm(WIDTH), "rms_norm"),
        (nn.RMSNorm(WIDTH, 1e-3, elementwise_affine=False), "rms_norm"),
        (nn.LayerNorm(WIDTH, 1e-12), "layer_norm"),
        (nn.LayerNorm(WIDTH, bias=False), "layer_norm"),
        (nn.LayerNorm(WIDTH, elementwise_affine=False), "layer_norm"),
        (nn.SiLU(), "silu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu, tanh"),
    ],
)
def test_pytorchs_own_modules(module, detail):
    assert_replaced(module, detail)


def remembers(self, x):
    self.seen.append(1)
    return rms(x) * self.weight


NORM_LOOK_ALIKES = {
    "eps outside the root": (
        lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-7) * self.weight,
        "tiny values",
    ),
    "another eps": (lambda self, x: rms(x, self.eps * 2) * self.weight, "tiny values"),
    "another offset": (lambda self, x: rms(x) * (self.weight + 0.5), "ordinary values"),
    "weight first": (lambda self, x: rms(x * self.weight), "ordinary values"),
    "squared weight": (lambda self, x: rms(x) * self.weight**2, "ordinary values"),
    "unbiased variance": (
        lambda self, x: centred(x) * (x.var(-1, keepdim=True) + 1e-7).rsqrt() * self.weight,
        "ordinary values",
    ),
    "groups": (
        lambda self, x: rms(x.unflatten(-1, (2, -1))).flatten(-2) * self.weight,
        "ordinary values",
    ),
    "distant clamp": (lambda self, x: rms(x.clamp(-1e12, 1e12)) * self.weight, "`clamp`"),
    "stopped gradient": (lambda self, x: rms(x) * self.weight.detach(), "gradients"),
    "dropout": (lambda self, x: F.dropout(rms(x), 0.1, self.training) * self.weight, "random"),
    "scale in training": (lambda self, x: rms(x) * self.weight * (1 + self.training), "training"),
    "branch on a value": (lambda self, x: rms(x) * self.weight if x.sum() else x, "value"),
    "branch on a size": (lambda self, x: x if x.shape[0] > 999 else rms(x) * self.weight, "size"),
    "optional gate": (lambda self, x, gate=None: rms(x) * self.weight, "takes (x, gate)"),
    "two results": (lambda self, x: (rms(x) * self.weight, x), "ordinary values"),
    "channels first": (lambda self, x: rms(x) * self.weight[:, None, None], "fails on a probe"),
    "state": (remembers, "its own state"),
}


@pytest.mark.parametrize("name", NORM_LOOK_ALIKES)
def test_norm_look_alikes(name):
    forward, reason = NORM_LOOK_ALIKES[name]
    module = with_forward(Norm, forward)
    assert_left(module, reason)
    assert not module.seen


def test_other_norms_are_left():
    shifted = wide(lambda self, x: rms(x) * self.weight + self.shift)
    assert_left(with_forward(Norm, shifted, True), "ordinary values")
    assert_left(nn.LayerNorm((4, 4)), "[4, 4]")
    assert_left(nn.GroupNorm(1, WIDTH), "groups of channels")
    assert_left(nn.BatchNorm1d(WIDTH), "more tensors")
    assert_left(nn.LazyBatchNorm1d(), "no shape yet")
    assert_left(nn.utils.parametrizations.weight_norm(nn.LayerNorm(WIDTH)), "parametrized")


@pytest.mark.parametrize("module", [nn.SiLU(inplace=True), nn.Mish(), nn.ReLU(), nn.Dropout()])
def test_other_activations_are_left(module):
    assert_left(module, "no replacement")


def test_modules_of_one_class_are_judged_by_their_own_settings():
    first = with_forward(Norm, wide(lambda self, x: rms(x) * self.weight * self.gain))
    second = copy.deepcopy(first)
    first.gain, second.gain = 1.0, 2.0
    report = kitchen.patch(nn.Sequential(first, second))
    assert [[entry.name for entry in part] for part in (report.replaced, report.left)] == [
        ["0"],
        ["1"],
    ]
    assert str(report).splitlines() == [
        "Replaced 1 module",
        "     1  Norm  rms_norm",
        "              at 0",
        "Left 1 module",
        "     1  Norm  it differs from rms_norm and layer_norm on ordinary values",
        "              at 1",
    ]


@pytest.mark.parametrize(
    ("family", "path"),
    [("llama", "model.norm"), ("gemma", "model.norm"), ("t5", "encoder.final_layer_norm")],
)
def test_mixed_dtypes_give_the_stock_result_dtype(family, path, build):
    stock = build(family).get_submodule(path)
    patched = copy.deepcopy(stock)
    kitchen.patch(patched)
    for input_dtype, weight_dtype in itertools.product(FLOATS, FLOATS):
        x = torch.randn(3, 32, dtype=input_dtype)
        with kitchen.trace() as calls:
            found = patched.to(weight_dtype)(x)
        assert len(calls) == 1
        torch.testing.assert_close(found, stock.to(weight_dtype)(x), rtol=0.02, atol=1e-3)


def test_an_accelerators_autocast_gives_the_stock_result_dtype():
    """Fake tensors run PyTorch's real CUDA autocast, with no device."""
    stock, patched = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
    kitchen.patch(patched)
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode(), torch.no_grad(), kitchen.use("reference"):
            x = torch.empty(2, WIDTH, dtype=torch.float16, device="cuda")
            parameters = {name: x.new_empty(WIDTH) for name, _ in stock.named_parameters()}
            expected, found = (
                torch.func.functional_call(module, parameters, x) for module in (stock, patched)
            )
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert found.dtype == expected.dtype == torch.float32


# Linears and embeddings


class Projection(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))


@pytest.mark.parametrize("width", [WIDTH, 70000])
def test_linear_variants(width):
    plain = with_forward(Projection, lambda self, x: x @ self.weight.T, width, WIDTH)
    assert_replaced(plain, "linear")
    transposed = with_forward(Projection, lambda self, x: x @ self.weight, WIDTH, width)
    assert_replaced(transposed, "linear, transposed")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: F.linear(x, self.weight * 0.5, self.bias), "ordinary values"),
        (lambda self, x: F.linear(x, self.weight), "ordinary values"),
        (lambda self, x: F.linear(x, self.weight.detach(), self.bias), "gradients"),
        (lambda self, x: F.linear(x, self.weight.sign(), self.bias), "`sign`"),
        (lambda self, x: F.linear(x, self.weight, self.bias).float(), "bfloat16"),
    ],
)
def test_linear_look_alikes(forward, reason):
    assert_left(with_forward(nn.Linear, forward, WIDTH, 24), reason)


def test_a_parametrized_linear_uses_its_current_weight():
    assert_replaced(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 8)), "linear")


def test_a_weight_of_another_class_keeps_its_own_product():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result * 2 if func is F.linear else result

    module, x = nn.Linear(WIDTH, 8), torch.randn(2, WIDTH)
    kitchen.patch(module)
    expected = F.linear(x, module.weight, module.bias) * 2
    module.weight = nn.Parameter(module.weight.detach().as_subclass(Doubled))
    assert torch.equal(module(x), expected)
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="is a Doubled"):
        module(x)
    assert_left(module, "its weight is a Doubled")


@pytest.mark.parametrize("inside", [False, True])
def test_an_embedding_keeps_its_padding_row_and_its_own_code(inside):
    stock = nn.Embedding(9, 4, 2)
    if inside:
        shifted = lambda self, ids: 3 * nn.Embedding.forward(self, ids + 1)  # noqa: E731
        stock = with_forward(nn.Embedding, shifted, 9, 4, 2)
    patched, ids = copy.deepcopy(stock), torch.tensor([[1, 2, 5, 5]])
    kitchen.patch(patched)
    with kitchen.trace() as calls:
        for module in (stock, patched):
            module(ids).sum().backward()
    assert [call.op for call in calls] == ["embedding", "embedding_backward"]
    assert torch.equal(patched(ids), stock(ids))
    assert torch.equal(patched.weight.grad, stock.weight.grad)


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"sparse": True}])
def test_embeddings_with_other_options_are_left(option):
    assert_left(nn.Embedding(9, 4, **option), next(iter(option)))


# Gated MLPs


class Mlp(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.c = nn.Linear(24, WIDTH)
        self.b = nn.Linear(WIDTH, 48 if fused else 24)
        self.a = None if fused else nn.Linear(WIDTH, 24)
        self.drop = nn.Dropout(0.0)
        self.limit = 7.0


def limited(self, x):
    gate, up = self.a(x).clamp(max=self.limit), self.b(x).clamp(-self.limit, self.limit)
    return self.c(F.silu(gate) * up)


def halves(formula):
    return lambda self, x: self.c(formula(*self.b(x).chunk(2, -1)))


MLPS = [
    (lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)), False, "swiglu"),
    (lambda self, x: self.drop(self.c(self.a(x) * F.silu(self.b(x)))), False, "swiglu"),
    (lambda self, x: self.c(self.drop(F.gelu(self.b(x)) * self.a(x))), False, "geglu"),
    (halves(lambda up, gate: up * F.gelu(gate, approximate="tanh")), True, "geglu, tanh"),
    (halves(lambda gate, up: gate * gate.sigmoid() * up), True, "swiglu"),
    (limited, False, "swiglu, with a limit"),
]


@pytest.mark.parametrize(("forward", "fused", "detail"), MLPS)
def test_mlp_variants(forward, fused, detail):
    assert_replaced(with_forward(Mlp, forward, fused), detail)


def test_a_norm_after_the_product_is_still_called():
    module = with_forward(Mlp, lambda self, x: self.c(self.norm(F.silu(self.a(x)) * self.b(x))))
    module.norm = nn.GroupNorm(1, 3)
    assert_replaced(module, "swiglu")


def gated(formula):
    return lambda self, x: self.c(formula(self.a(x), self.b(x)))


MLP_LOOK_ALIKES = {
    "relu": (gated(lambda a, b: a.relu() * b), "`relu`"),
    "quick gelu": (gated(lambda a, b: a * (1.702 * a).sigmoid() * b), "ordinary values"),
    "shifted up": (gated(lambda a, b: F.silu(a) * (b + 1)), "ordinary values"),
    "only the gate is capped": (gated(lambda a, b: F.silu(a.clamp(max=500)) * b), "large values"),
    "distant clamp": (
        gated(lambda a, b: F.silu(a.double().clamp(max=1e30).to(a.dtype)) * b),
        "`clamp`",
    ),
    "soft cap": (gated(lambda a, b: F.silu(a) * (b / 1e5).tanh() * 1e5), "large values"),
    "stopped gradient": (gated(lambda a, b: F.silu(a).detach() * b), "gradients"),
    "residual": (lambda self, x: x + self.c(F.silu(self.a(x)) * self.b(x)), "ordinary values"),
    "dropout on one side": (
        lambda self, x: self.c(self.drop(F.silu(self.a(x))) * self.b(x)),
        "ordinary values",
    ),
    "functional dropout": (
        lambda self, x: self.c(F.dropout(F.silu(self.a(x)) * self.b(x), 0.1, self.training)),
        "random",
    ),
    "a further argument": (
        lambda self, x, scale=1: self.c(F.silu(self.a(x)) * self.b(x)) * scale,
        "takes (x, scale)",
    ),
}


@pytest.mark.parametrize("name", MLP_LOOK_ALIKES)
def test_mlp_look_alikes(name):
    forward, reason = MLP_LOOK_ALIKES[name]
    assert_left(with_forward(Mlp, forward), reason)


def test_interleaved_gate_and_up_are_left():
    def forward(self, x):
        both = self.b(x)
        return self.c(F.silu(both[..., ::2]) * both[..., 1::2])

    assert_left(with_forward(Mlp, forward, True), "ordinary values")


# RoPE


def apply_rope(x, cos, sin):
    raise AssertionError("each test supplies its own")


class Tables(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.register_buffer("inv_freq", torch.tensor([1.0, 0.3, 0.1, 0.03]))
        self.spread = spread

    def forward(self, x, position_ids):
        angles = self.spread(position_ids[..., None] * self.inv_freq)
        return angles.cos(), angles.sin()


class Attention(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.tables = Tables(spread)

    def forward(self, x):
        cos, sin = self.tables(x, torch.arange(6).view(2, 3))
        return apply_rope(x[:, None], cos=cos, sin=sin)


def twice(angles):
    return torch.cat((angles, angles), -1)


def neighbours(angles):
    return angles.repeat_interleave(2, -1)


def split_half(x):
    return torch.cat((-x[..., 4:], x[..., :4]), -1)


def interleave(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def rope(partner, trailing=False):
    def apply(x, cos, sin):
        part = x[..., -8:] if trailing else x[..., :8]
        rotated = part * cos[:, None] + partner(part) * sin[:, None]
        return torch.cat((x[..., :-8], rotated) if trailing else (rotated, x[..., 8:]), -1)

    return apply


def regrouping(x, cos, sin, position_ids=None):
    return rope(split_half)(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


@pytest.mark.parametrize(
    ("function", "spread", "detail"),
    [
        (rope(split_half), twice, "rotary"),
        (rope(split_half, trailing=True), twice, "rotary"),
        (rope(interleave), neighbours, "rotary, interleaved"),
        (regrouping, twice, "rotary, regrouped"),
    ],
)
def test_rope_variants(function, spread, detail, monkeypatch):
    monkeypatch.setitem(globals(), "apply_rope", function)
    assert_replaced(Attention(spread), f"{detail}, in place of apply_rope")


def moves_the_rest(x, cos, sin):
    rotated = rope(split_half)(x, cos, sin)
    return torch.cat((rotated[..., :8], -rotated[..., 8:]), -1)


def indexed(x, cos, sin, position_ids=None):
    return rope(split_half)(x, cos if position_ids is None else cos[position_ids], sin)


ROPE_LOOK_ALIKES = {
    "the other way round": (rope(lambda x: -split_half(x)), twice, "ordinary values"),
    "tables for the other pairing": (rope(split_half), neighbours, "ordinary values"),
    "unequal halves": (rope(split_half), lambda a: torch.cat((a, 2 * a), -1), "ordinary values"),
    "the rest is changed": (moves_the_rest, twice, "wider than the table"),
    "indexed tables": (indexed, twice, "takes (x, cos, sin, position_ids)"),
    "complex tables": (lambda x, freqs_cis: x, twice, "takes (x, freqs_cis)"),
}


@pytest.mark.parametrize("name", ROPE_LOOK_ALIKES)
def test_rope_look_alikes(name, monkeypatch):
    function, spread, reason = ROPE_LOOK_ALIKES[name]
    monkeypatch.setitem(globals(), "apply_rope", function)
    assert_left(Attention(spread), reason)


def test_rope_is_left_where_the_tables_cannot_be_seen(build):
    report = kitchen.patch(build().model.layers[0])
    assert [(entry.name, "tables was not found" in entry.detail) for entry in report.left] == [
        ("self_attn", True)
    ]


# Modules that agree with an op only at some sizes


@pytest.mark.parametrize("rank", range(1, 7))
def test_a_norm_that_differs_at_one_number_of_axes(rank):
    def formula(self, x):
        return rms(centred(x) if x.ndim == rank else x) * self.weight

    assert_left(with_forward(Norm, wide(formula)), "it differs from rms_norm")


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda x: rms(x.unflatten(-1, (-1, 48))).flatten(-2), "fails on a probe"),
        (lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) / 48 + 1e-6), "another width"),
        (lambda x: x * torch.rsqrt(x[..., :64].square().mean(-1, True) + 1e-6), "would cut"),
        (lambda x: rms(x[:512], 1e-6), "would cut"),
        (lambda x: rms(x[None, ..., -512:], 1e-6)[0], "would cut"),
    ],
)
def test_a_norm_with_a_size_written_into_it(formula, reason):
    members = {"forward": wide(lambda self, x: formula(x))}
    assert_left(type("BareNorm", (nn.Module,), members)(), reason)


@pytest.mark.parametrize("width", [256, 512])
def test_an_activation_of_some_channels(width):
    module = with_forward(nn.Module, lambda self, x: F.silu(x[..., :width]))
    assert_left(module, "no replacement")
