"""Mixtures of experts: what the sweep of all families does not try."""

import copy
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kitchen
from integrations.conftest import error
from integrations.test_same_bits import assert_same_bits, in_chunks, logits, step, tokens

transformers = pytest.importorskip("transformers")

from cpu import native  # noqa: E402
from integrations.sweep.building import small  # noqa: E402

FAMILIES = ["qwen3_moe", "deepseek_v3", "gpt_oss"]


def portable(family):
    model = small(family)
    kitchen.patch(model, deterministic="portable")
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_has_the_same_bits_on_any_threads_and_instruction_set(family):
    model, ids = portable(family).bfloat16(), tokens(2, 21)
    expected = step(model, ids)
    with native.threads(3):
        assert torch.equal(step(model, ids), expected)
    with native.instruction_set("generic"), kitchen.use("generic"):
        assert torch.equal(step(model, ids), expected)
    assert torch.equal(step(pickle.loads(pickle.dumps(model)), ids), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_text_in_chunks_and_under_autocast(family):
    model, ids = portable(family), tokens(1, 100)
    for autocast in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            cache = transformers.DynamicCache(config=model.config)
            assert_same_bits(in_chunks(model, ids, [1, 70, 1, 1, 27], cache), logits(model, ids))


def test_sinks_give_no_gradient_to_left_padding():
    model, ids = portable("gpt_oss"), tokens(1, 9)
    mask = (torch.arange(9) >= 3)[None].long()
    gradients = []
    for start in (0, 3):
        result = model(ids[:, start:], attention_mask=mask[:, start:]).logits[:, -6:].sum()
        gradients.append(torch.autograd.grad(result, model.model.layers[0].self_attn.sinks)[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("family", FAMILIES)
def test_invariant_gradients_need_frozen_experts(family):
    model, ids = portable(family), tokens(4, 11)

    def gradients(batches):
        model.zero_grad()
        with kitchen.invariant_gradients(model):
            for batch in batches:
                model(batch, labels=batch, num_items_in_batch=40).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    with pytest.raises(RuntimeError, match=r"experts.* got a gradient from autograd"):
        gradients([ids])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." not in name and "sinks" not in name)
    assert_same_bits(gradients(ids.flip(0).split(3)), gradients([ids]))


def test_the_balancing_loss_is_right_by_default_and_refused_in_deterministic_mode(ids):
    stock = small("mixtral")
    model = copy.deepcopy(stock)
    kitchen.patch(model)
    outputs = [each(ids, labels=ids, output_router_logits=True) for each in (model, stock)]
    torch.testing.assert_close(*((output.loss, output.aux_loss) for output in outputs))
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="`sum`"):
        model(ids, labels=ids, output_router_logits=True)


def test_a_balancing_loss_in_the_config_is_refused_by_name():
    with pytest.raises(kitchen.NoKernelError, match="set `output_router_logits` to False"):
        kitchen.patch(small("mixtral", output_router_logits=True), deterministic=True)


def test_experts_may_have_a_narrower_dtype_than_the_model(ids):
    model = small("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.bfloat16()
    expected = logits(model, ids)
    kitchen.patch(model)
    assert error(logits(model, ids), expected) < 0.01


def test_experts_with_another_formula_are_left_and_refused(monkeypatch):
    model = small("mixtral")
    kind = type(model.model.layers[0].mlp.experts)
    usual = kind.forward.__wrapped__
    monkeypatch.setattr(kind, "forward", lambda self, x, i, w: usual(self, x.clamp(-50, 50), i, w))
    reasons = {entry.detail for entry in kitchen.patch(model).left}
    assert reasons == {"it differs from a weighted sum of its experts on large values"}
    with pytest.raises(kitchen.NoKernelError, match="MixtralExperts"):
        kitchen.patch(model, deterministic=True)


def jit_trace(function, *inputs):
    return torch.jit.trace(function, inputs, check_trace=False)


def fx_trace(function, *inputs):
    return make_fx(function)(*inputs)


@pytest.mark.filterwarnings("ignore")  # The tracer warns about transformers' own code.
@pytest.mark.parametrize("record", [jit_trace, fx_trace])
def test_a_trace_follows_another_routing(record):
    experts = small("mixtral").requires_grad_(False).model.layers[0].mlp.experts
    x, weights = torch.randn(3, 64), torch.rand(3, 2)
    first, second = torch.tensor([[0, 1]] * 3), torch.tensor([[2, 3], [3, 4], [5, 0]])
    expected = experts(x, second, weights)
    kitchen.patch(experts)
    assert error(record(experts, x, first, weights)(x, second, weights), expected) < 1e-5
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="a trace would keep"):
        record(experts, x, first, weights)


def test_experts_on_other_ranks_are_refused(ids):
    model = portable("mixtral")
    model.model.layers[0].mlp.experts._is_expert_parallel = True
    with pytest.raises(kitchen.NoKernelError, match="spread over ranks"):
        model(ids)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", *FAMILIES])
def test_at_full_width_on_the_meta_device(family):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=4)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert kitchen.patch(model, deterministic="portable").left == ()


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize(("family", "whole"), [("gemma2", True), ("qwen3_moe", False)])
def test_inline_arithmetic_keeps_its_bits_when_compiled(family, whole, ids):
    model = portable(family)
    compiled = torch.compile(model, backend="eager", fullgraph=whole)
    assert_same_bits(*(logits(each, ids, use_cache=False) for each in (compiled, model)))
