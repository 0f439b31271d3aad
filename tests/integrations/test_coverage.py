"""Deterministic mode refuses a model whose arithmetic it does not cover, and names the part."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import kitchen

pytest.importorskip("kitchen_cpu")


def refusal(function, *args, **kwargs):
    with pytest.raises(kitchen.NoKernelError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
REFUSED = {
    "activation": ("llama", {"hidden_act": "mish"}, ["layers.0.mlp.act_fn", "`mish`"]),
    "inline": ("diffllama", {}, ["DiffLlamaAttention at model.layers.0.self_attn", "`exp`"]),
    "router": ("phimoe", {"num_local_experts": 4}, ["model.layers.0.mlp.router", "`_softmax`"]),
    "tables": ("llama", {"rope_parameters": DYNAMIC}, ["model.rotary_emb", "longest sequence"]),
    "positions": ("bart", {"decoder_layers": 1}, ["model.decoder", "left padding"]),
    "own attention": ("openai-gpt", {}, ["transformer.h.0.attn", "`_softmax`"]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_real_family_is_refused_and_left_unchanged(name, build, ids):
    family, options, parts = REFUSED[name]
    model = build(family, **options)
    attributes = [dict(vars(module)) for module in model.modules()]
    message = refusal(kitchen.patch, model, deterministic="portable")
    assert all(part in message for part in parts), message
    assert [vars(module) for module in model.modules()] == attributes


def test_a_refusal_keeps_an_earlier_patch(build, ids):
    model = build(hidden_act="mish")
    kitchen.patch(model)
    refusal(kitchen.patch, model, deterministic=True)
    with kitchen.trace() as calls:
        model(ids)
    assert calls


class Inline(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.projection, self.formula = nn.Linear(8, 8), formula

    def forward(self, x):
        return self.formula(self.projection(x))


UNCOVERED = {
    "`sigmoid`": torch.sigmoid,
    "`sum`": lambda x: x.sum(-1),
    "`bmm`": lambda x: x @ x.mT,
    "`add` with `alpha`": lambda x: x.add(x, alpha=0.3),
    "`div` by a Python number": lambda x: x / 3,
    "random numbers": lambda x: x * torch.rand_like(x),
    "`mean`": lambda x: x * x.mean().item(),
    "`mul` of complex numbers": lambda x: (x.cfloat() * (x + 1).cfloat()).real,
    "`sum` for a gradient": lambda x: x * x[:1],
    "`index_put` that accumulates": lambda x: x[[0, 0], [1, 1]],
}


@pytest.mark.parametrize("what", UNCOVERED)
def test_arithmetic_inside_a_forward_is_found(what):
    model = nn.Sequential(nn.LayerNorm(8), Inline(UNCOVERED[what]))
    assert f"Inline at 1 uses {what}" in refusal(kitchen.patch, model, deterministic="portable")


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_call_is_followed_through_casts_and_copies(context):
    model = Inline(lambda x: x.tanh().mT.reshape(-1).half()[1:])
    kitchen.patch(model)
    with context(), kitchen.deterministic():
        assert refusal(model, torch.ones(2, 8)).endswith("Inline uses `tanh`")


def test_exact_arithmetic_passes():
    def formula(x):
        return torch.cat([x.relu() * x, -x / 4 + 0.1, x / (x.abs() + 1)], -1)[:, 1:].half()

    model, x = Inline(formula), torch.randn(2, 3, 8)
    expected = model(x)
    kitchen.patch(model, deterministic="portable")
    torch.testing.assert_close(model(x), expected)
    assert kitchen.patch(Inline(lambda x: x / 3), deterministic="invariant").replaced
    frozen = Inline(UNCOVERED["`sum` for a gradient"]).requires_grad_(False)
    assert kitchen.patch(frozen, deterministic="portable").replaced


def test_a_model_whose_input_cannot_be_guessed_is_refused_when_it_is_called():
    model = nn.Sequential(nn.Flatten(-2), nn.Linear(35, 4), nn.Tanh())
    kitchen.patch(model, deterministic=True)
    for _ in range(2):
        assert "Tanh at 2 uses `tanh`" in refusal(model, torch.ones(2, 5, 7))


def test_a_block_refuses_what_patch_would_have_refused(build, ids):
    model = build(hidden_act="mish")
    kitchen.patch(model)
    with kitchen.deterministic():
        assert "model.layers.0.mlp.act_fn" in refusal(model, ids)
        assert "layers.0.mlp.act_fn" in refusal(model.model, ids)
    assert model(ids).logits.isfinite().all()


def test_a_part_that_is_added_later_is_refused_until_it_is_patched(build, ids):
    model = build()
    mlp = model.model.layers[1].mlp
    unpatched = copy.deepcopy(mlp.up_proj)
    kitchen.patch(model, deterministic="portable")
    expected = model(ids).logits
    mlp.up_proj = unpatched
    assert "Linear at model.layers.1.mlp.up_proj uses `mm`" in refusal(model, ids)
    kitchen.patch(model, deterministic="portable")
    assert torch.equal(model(ids).logits, expected)
    kitchen.unpatch(mlp.down_proj)
    assert "mlp.down_proj uses `mm`" in refusal(model, ids)


def test_dropout_is_refused_only_in_training(build, ids):
    model = build("gpt2", resid_pdrop=0.1).train()
    kitchen.patch(model, deterministic=True)
    model.eval()(ids)
    assert "resid_dropout" in refusal(model.train(), ids)


@pytest.mark.parametrize("setting", [("training", False, True), ("p", 0.0, 0.1)])
def test_dropout_that_is_turned_on_after_the_first_call_is_refused(setting, build, ids):
    name, off, on = setting
    model = build("gpt2", embd_pdrop=0.1).train()
    kitchen.patch(model, deterministic=True)
    setattr(model.transformer.drop, name, off)
    model(ids)
    setattr(model.transformer.drop, name, on)
    message = refusal(model, ids)
    assert "transformer.drop uses random numbers" in message and "set its `p` to 0" in message


def test_a_new_head_or_embedding_asks_for_another_patch(build, ids):
    model = build(tie_word_embeddings=False)
    kitchen.patch(model, deterministic=True)
    model.resize_token_embeddings(100, mean_resizing=False)
    message = refusal(model, ids)
    assert "at lm_head" in message and "patch again" in message
    kitchen.patch(model, deterministic=True)
    assert model(ids).logits.shape[-1] == 100
    model.set_input_embeddings(nn.Embedding(100, 32))
    message = refusal(model, ids)
    assert "at model.embed_tokens" in message and "patch again" in message


def test_a_loss_of_the_users_is_kept_and_checked(build, ids):
    model = build()
    kitchen.patch(model, deterministic=True)
    own = model.loss_function = lambda logits, **unused: logits.mean()
    model(ids)
    assert "`mean`" in refusal(model, ids, labels=ids)
    kitchen.unpatch(model)
    assert model.loss_function is own


def test_a_hook_may_look_but_not_compute(build, ids):
    model, seen = build(), []
    model.model.norm.register_forward_hook(lambda module, x, y: seen.append(y.std().item()))
    kitchen.patch(model, deterministic=True)
    model(ids)
    assert len(seen) == 1
    model.model.norm.register_forward_hook(lambda module, x, y: y.copy_(y.tanh()))
    kitchen.patch(model, deterministic=True)
    assert "at model.norm uses `tanh`" in refusal(model, ids)


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_compiled_layer_is_still_compiled_after_the_first_call(build, ids):
    model, graphs = build(num_hidden_layers=1), []
    kitchen.patch(model, deterministic="portable")
    model.model.layers[0].compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    first, second = (model(ids, use_cache=False).logits for _ in range(2))
    assert len(graphs) == 1 and torch.equal(first, second)


@pytest.mark.usefixtures("fresh_dynamo")
def test_first_calls_that_overlap_leave_the_compiler_on():
    models = [nn.Sequential(nn.Linear(8, 8)) for _ in range(2)]
    x, graphs = torch.ones(2, 8), []
    first_is_in, second_is_in = threading.Event(), threading.Event()

    def wait_for_the_second(*unused):
        first_is_in.set()
        assert second_is_in.wait(30)

    def outlast_the_first(*unused):
        second_is_in.set()
        first.result(30)

    for model, hook in zip(models, (wait_for_the_second, outlast_the_first), strict=True):
        kitchen.patch(model, deterministic=True)
        model[0].register_forward_hook(hook)
    with torch.compiler.set_stance("default"), ThreadPoolExecutor(1) as pool:
        first = pool.submit(models[0], x)
        assert first_is_in.wait(30)
        models[1](x)
        torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g.forward)(x)
    assert len(graphs) == 1
