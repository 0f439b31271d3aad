"""Every batching gives each parameter the same bits, and those are the right gradient."""

import copy

import pytest
import torch

import kitchen
from gradients import batchings
from gradients.batchings import BATCHINGS, differing, gradients, samples, single
from integrations.conftest import enable_checkpointing, error
from kitchen.gradients import account, addends


def patched(model):
    kitchen.patch(model, deterministic="portable")
    return model


def in_float64(model, some):
    stock = copy.deepcopy(model).double()
    for ids, targets, weights in some:
        logps = stock(ids[None]).logits[0].log_softmax(-1).gather(1, targets[:, None])
        (logps[:, 0] * weights).sum().backward()
    return batchings.taken(stock)


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("qwen3", torch.bfloat16, {"tie_word_embeddings": True}),
        ("qwen2", torch.float16, {}),
        ("gpt2", torch.float32, {}),
        ("gemma3_text", torch.float32, {}),
    ],
)
def test_every_batching_has_the_bits_of_single_samples(build, family, dtype, options):
    model, some = build(family, **options).to(dtype), samples()
    exact = in_float64(model, some)
    expected = gradients(patched(model), single, some)
    whole = [torch.cat([g.flatten() for g in each.values()]) for each in (expected, exact)]
    assert error(*whole) < 10 * torch.finfo(dtype).eps
    for batching in BATCHINGS:
        assert differing(gradients(model, batching, some), expected) == [], batching.__name__

    single(model, some)
    by_autograd = batchings.taken(model)
    batchings.right_padded(model, some)
    assert differing(batchings.taken(model), by_autograd)


def test_a_fused_head_has_the_bits_of_logp_on_the_logits(build):
    model, some = patched(build("qwen3", tie_word_embeddings=True).bfloat16()), samples()
    expected = gradients(model, single, some)
    for batching in (single, *BATCHINGS):
        assert differing(gradients(model, batching, some, batchings.fused_loss), expected) == []


def test_runs_tiles_and_early_sums_do_not_depend_on_the_batching(build, monkeypatch):
    """So many tokens outgrow the sums of these small weights."""
    model, some = build("llama"), samples((70, 130, 41, 100))
    exact = in_float64(model, some)
    for module in (account, addends):
        monkeypatch.setattr(module, "RUN", 32)
    expected = gradients(patched(model), single, some)
    assert max(error(expected[name], exact[name]) for name in exact) < 1e-5
    monkeypatch.setattr(account, "_TILE_ON_CPU", 700)
    for batching in (batchings.left_padded, batchings.packed):
        assert differing(gradients(model, batching, some), expected) == []
    for loss in (batchings.loss, batchings.fused_loss):
        assert differing(gradients(model, batchings.chunked, some, loss, 50), expected) == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_autocast_keep_the_bits(build, reentrant):
    model, some = patched(build("qwen3")).train(), samples()
    with torch.autocast("cpu"):
        expected = gradients(model, single, some)
        assert differing(gradients(model, batchings.chunked, some), expected) == []
        enable_checkpointing(model, use_reentrant=reentrant)
        assert differing(gradients(model, batchings.packed, some), expected) == []
    assert {gradient.dtype for gradient in expected.values()} == {torch.float32}


@pytest.mark.parametrize("frozen", [False, True])
def test_heads_that_run_after_several_calls_find_their_own_samples(build, frozen):
    def heads_last(model, some):
        parts = []

        def keep(model, ids, targets, weights, **arguments):
            parts.append((model.model(ids, **arguments).last_hidden_state, targets, weights))
            return torch.zeros((), requires_grad=True)

        batchings.packed(model, some[:2], keep)
        batchings.packed(model, some[2:], keep)
        for hidden, targets, weights in parts:
            (kitchen.logp(model.lm_head(hidden), targets) * weights).sum().backward()

    model, some = patched(build()), samples((9, 4, 4, 9))
    model.model.requires_grad_(not frozen)
    assert differing(gradients(model, heads_last, some), gradients(model, single, some)) == []


def test_a_layer_before_the_model_does_not_take_the_samples_of_the_last_call(build):
    def run(both, order):
        for index in order:
            vectors = both[0](images[index]).flatten(0, 1)[None]
            both[1](inputs_embeds=vectors).logits.square().sum().backward()

    both = torch.nn.ModuleList([kitchen.nn.Linear(8, 32), patched(build())])
    both[1].requires_grad_(False)
    images = torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    assert differing(gradients(both, run, (0, 1)), gradients(both, run, (1, 0))) == []


def test_a_slice_of_the_rows_and_a_scaled_loss_keep_the_bits(build):
    def kept(model, ids, targets, weights, **arguments):
        logits = model(ids, logits_to_keep=9, **arguments).logits
        last = slice(-logits.shape[1], None)
        scaler.scale((kitchen.logp(logits, targets[:, last]) * weights[:, last]).sum()).backward()
        return torch.zeros((), requires_grad=True)

    model, some, scaler = patched(build()), samples(), torch.amp.GradScaler("cpu", 4.0)
    expected = {name: 4 * each for name, each in gradients(model, single, some).items()}
    found = gradients(model, batchings.left_padded, some, kept)
    assert differing(found, gradients(model, single, some, kept)) == []
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("trained", ["v_proj", "k_proj", "q_proj", "lm_head"])
def test_chunks_of_a_model_that_is_mostly_frozen(build, trained):
    model, some = patched(build()), samples()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    expected = gradients(model, single, some)
    assert differing(gradients(model, batchings.chunked, some), expected) == []


def test_a_cache_that_drops_keys_gives_the_right_gradient(build):
    model, some = build("mistral", sliding_window=5), samples()
    exact = in_float64(model, some)
    found = gradients(patched(model), batchings.chunked, some)
    assert max(error(found[name], exact[name]) for name in exact) < 1e-5


def test_two_continuations_of_one_prompt_give_the_right_gradient(build):
    def shared_prompt(model, some):
        cache, total = model(some[0][0][None, :5]).cache, 0
        for sample in some:
            own = copy.copy(cache)
            own.layers = [copy.copy(layer) for layer in cache.layers]
            total += batchings.loss(model, *(column[None, 5:] for column in sample), cache=own)
        total.backward()

    model, some = build(), samples((15, 18))
    some[1][0][:5] = some[0][0][:5]
    some[1][1][:4] = some[0][1][:4]
    exact = in_float64(model, some)
    found = gradients(patched(model), shared_prompt, some)
    assert max(error(found[name], exact[name]) for name in exact) < 1e-5


def test_lora_adapters(build):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model, some = peft.get_peft_model(build("qwen3"), config), samples()
    exact = in_float64(model, some)
    expected = gradients(patched(model), single, some)
    assert len(exact) == 28 and max(error(expected[name], exact[name]) for name in exact) < 1e-5
    for batching in BATCHINGS:
        assert differing(gradients(model, batching, some), expected) == []
