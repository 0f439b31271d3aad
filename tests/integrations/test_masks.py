"""Patched attention sees the keys that stock attention sees, or says that it cannot."""

import copy
import sys

import pytest
import torch

import kitchen
from integrations.conftest import error

WINDOWED = {"sliding_window": 4}
CAPPED = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": None, "sliding_window": 4}
MODELS = {
    "llama": ("llama", {}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "window": ("mistral", WINDOWED),
    "capped": ("gemma2", CAPPED | {"attn_implementation": "eager", "query_pre_attn_scalar": 4}),
}
LEVELS = [None, "portable"]


@pytest.fixture
def pair(build):
    """Builds a stock model and its patched copy."""

    def pair(name, level, **more):
        family, options = MODELS[name]
        stock = build(family, **options | more)
        patched = copy.deepcopy(stock)
        kitchen.patch(patched, deterministic=level)
        return stock, patched

    return pair


def attention_calls(model, *args, **kwargs):
    """Return the logits, and the arguments of each call of attention."""
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.kitchen.attention.default:
                seen.append(dict(zip([a.name for a in func._schema.arguments], args, strict=True)))
            return func(*args, **(kwargs or {}))

    with Spy():
        return model(*args, **kwargs).logits, seen


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", MODELS)
def test_padding_windows_and_caps_become_options(name, level, pair, ids):
    stock, patched = pair(name, level)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = stock(ids, attention_mask=mask, position_ids=positions).logits
    given = {} if level else {"position_ids": positions}
    logits, calls = attention_calls(patched, ids, attention_mask=mask, **given)
    assert error(logits[mask.bool()], expected[mask.bool()]) < 1e-5
    for call in calls:
        assert call["attn_mask"] is None and call["causal"]
        assert torch.equal(call["key_padding_mask"], mask.bool())
        assert call["softcap"] == (1.0 if name == "capped" else None)
    windows = {"window": [4, 4], "capped": [4, None]}.get(name, [None, None])
    assert [call["window"] for call in calls] == windows


def test_a_window_over_inner_padding_keeps_its_stock_meaning(pair, ids):
    stock, patched = pair("window", None)
    mask = torch.tensor([[1, 1, 1, 0, 0, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
    torch.testing.assert_close(*(m(ids, attention_mask=mask).logits for m in (patched, stock)))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_mask_that_a_hook_changes_acts(in_place, context, pair, ids):
    def hide_a_key(module, args, kwargs):
        mask = kwargs["attention_mask"] if in_place else kwargs["attention_mask"].clone()
        mask[..., 4:, 3] = False
        return args, kwargs | {"attention_mask": mask}

    models, mask = pair("llama", None), torch.ones_like(ids)
    mask[0, 0] = 0
    for model in models:
        model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with context():
        torch.testing.assert_close(*(model(ids, attention_mask=mask).logits for model in models))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", MODELS)
def test_packed_sequences_do_not_see_each_other(name, level, pair, ids):
    stock, patched = pair(name, level)
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0], [0, 1, 0, 1, 2, 3, 4]])
    with kitchen.trace() as calls:
        for model in (stock.double(), patched):
            model(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
    assert [call.op for call in calls].count("attention_varlen") == 2
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < 1e-4


GENERATION = {
    "dynamic": {},
    "static": {"cache_implementation": "static"},
    "beams": {"num_beams": 2},
    "chunks": {"prefill_chunk_size": 3},
    "static chunks": {"cache_implementation": "static", "prefill_chunk_size": 3},
    "no cache": {"use_cache": False},
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", MODELS)
def test_generate_gives_the_stock_logits(name, level, pair, ids):
    stock, patched = pair(name, level, eos_token_id=None)
    padded = torch.ones_like(ids)
    padded[0, :3] = 0
    for way, options in GENERATION.items():
        for mask in (padded, torch.ones_like(ids)):
            options |= {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False}
            options |= {"return_dict_in_generate": True, "output_logits": True}
            expected = stock.generate(ids, **options)
            with kitchen.trace() as calls:
                found = patched.generate(ids, **options)
            assert any(call.op.startswith("attention") for call in calls), way
            assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-5, way


@pytest.mark.parametrize("shape", [(2, 6), (2, 8), (3, 7), (2, 7, 7)])
def test_a_mask_of_the_wrong_shape_is_an_error(shape, pair, ids):
    stock, patched = pair("llama", None)
    mask = torch.ones(shape, dtype=torch.int64)
    mask[0, 0] = 0
    with kitchen.deterministic(), pytest.raises(ValueError, match=r"`attention_mask` .* \[2, 7\]"):
        patched(ids, attention_mask=mask, use_cache=False)
    if shape[0] == 2:  # transformers ignores further rows.
        for model in (stock, patched):
            with pytest.raises(RuntimeError):
                model(ids, attention_mask=mask, use_cache=False)


def test_a_call_that_is_not_causal(pair, ids):
    stock, patched = pair("llama", "portable")
    torch.testing.assert_close(*(model(ids, is_causal=False).logits for model in (patched, stock)))


def own_mask():
    mask = torch.rand(2, 1, 7, 7, generator=torch.Generator().manual_seed(4)) < 0.5
    return mask | torch.eye(7, dtype=torch.bool)


UNSERVED = {
    "4-D mask": ("llama", {}, {"attention_mask": own_mask()}),
    "attention dropout is 0.5": ("llama", {"attention_dropout": 0.5}, {}),
    "`output_attentions`": ("gpt2", {"attn_implementation": "eager"}, {"output_attentions": True}),
    "takes `position_bias`": ("llama", {}, {"position_bias": own_mask().float()}),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_other_calls_are_right_by_default_and_refused_in_deterministic_mode(reason, pair, ids):
    name, options, arguments = UNSERVED[reason]
    stock, patched = pair(name, None, **options)
    outputs = []
    for model in (patched, stock):
        torch.manual_seed(5)
        output = model.train()(ids, **arguments)
        outputs.append((output.logits, output.attentions))
    torch.testing.assert_close(*outputs)
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match=reason):
        patched(ids, **arguments)


def test_another_implementation_is_called_by_default_and_refused_otherwise(pair, ids, monkeypatch):
    from transformers import AttentionInterface

    def silent(module, query, *args, **kwargs):
        return torch.zeros_like(query).transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "silent", silent)
    stock, patched = pair("llama", None)
    for model in (stock, patched):
        model.set_attn_implementation("silent")
    torch.testing.assert_close(patched(ids).logits, stock(ids).logits)
    with pytest.raises(kitchen.NoKernelError, match="`attn_implementation` is 'silent'"):
        kitchen.patch(patched, deterministic=True)


def test_attention_with_another_formula_is_left(build, monkeypatch):
    model = build()
    source = sys.modules[type(model).__module__]
    usual = source.eager_attention_forward

    def capped(module, query, *args, **kwargs):
        return usual(module, 30 * (query / 30).tanh(), *args, **kwargs)

    monkeypatch.setattr(source, "eager_attention_forward", capped)
    reasons = {entry.detail for entry in kitchen.patch(model).left}
    assert reasons == {"eager_attention_forward: it differs from attention on ordinary values"}


def test_a_sliding_cache_with_inner_padding_is_refused(pair, ids):
    _, patched = pair("window", "portable")
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    with pytest.raises(kitchen.NoKernelError, match="pad on the left"):
        patched.generate(ids, attention_mask=mask, max_new_tokens=2, min_new_tokens=2)


def test_a_cache_that_drops_keys_which_the_mask_shows_is_refused(pair, ids):
    from transformers import DynamicCache

    _, patched = pair("llama", "portable")
    config = copy.deepcopy(patched.config)
    config.sliding_window = 3
    cache = DynamicCache(config=config)
    patched(ids[:, :5], cache=cache)
    with pytest.raises(kitchen.NoKernelError, match="drops keys which the model's mask shows"):
        patched(ids[:, 5:], cache=cache)


def test_attention_that_ignores_its_causal_mask_is_not_made_causal(build, ids):
    model = build("gemma", use_bidirectional_attention=True)
    with pytest.raises(kitchen.NoKernelError, match="its attention is not causal"):
        kitchen.patch(model, deterministic=True)
    expected = copy.deepcopy(model).double()(ids).logits
    kitchen.patch(model)
    assert error(model(ids).logits, expected) < 1e-5


def test_only_a_hook_that_may_read_the_weights_gets_stock_attention(build, ids):
    model = build("gemma2", attn_implementation="eager")
    kitchen.patch(model)

    def attention_calls(**options):
        with kitchen.trace() as calls:
            model(ids, **options)
        return sum(call.op == "attention" for call in calls)

    assert attention_calls(output_hidden_states=True) == 2
    weights = model(ids, output_attentions=True).attentions
    assert [layer.shape for layer in weights] == [(2, 4, 7, 7)] * 2
    assert attention_calls() == 2
    model.model.layers[0].self_attn.register_forward_hook(lambda *arguments: None)
    assert attention_calls() == 1
