"""Real architectures, built small. The oracle is the stock model in float64."""

import copy
from collections import Counter

import pytest
import torch

import kitchen
from integrations.conftest import error

LLAMA = {"rms_norm": 5, "rotary": 2, "swiglu": 2}
ROUTED = {"rms_norm": 5, "rotary": 2, "silu": 2}
# PyTorch's grouped product has no float64.
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5}

# The family, its options, and its norms, RoPE and MLPs in one forward pass through two layers.
FAMILIES = {
    "llama": ("llama", {}, LLAMA),
    "llama-biased": ("llama", {"mlp_bias": True, "rms_norm_eps": 0.03}, LLAMA),
    "mistral": ("mistral", {}, LLAMA),
    "qwen2": ("qwen2", {}, LLAMA),
    "qwen3": ("qwen3", {}, LLAMA | {"rms_norm": 9}),
    "gemma": ("gemma", {}, {"rms_norm": 5, "rotary": 2, "geglu": 2}),
    "gemma2": ("gemma2", CAPS, {"rms_norm": 9, "rotary": 2, "geglu": 2}),
    "gemma3": ("gemma3_text", {}, {"rms_norm": 13, "rotary": 2, "geglu": 2}),
    "t5": ("t5", {}, {"rms_norm": 12}),
    "flan-t5": ("t5", {"feed_forward_proj": "gated-gelu"}, {"rms_norm": 12, "geglu": 4}),
    "gpt2": ("gpt2", {}, {"layer_norm": 5, "gelu": 2}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}, LLAMA),
    "glm": ("glm", {}, LLAMA),
    "cohere": ("cohere", {}, {"layer_norm": 3, "rotary": 2, "swiglu": 2}),
    "olmo": ("olmo", {}, {"layer_norm": 5, "rotary": 2, "swiglu": 2}),
    "gpt-neox": ("gpt_neox", {"rotary_pct": 0.5}, {"layer_norm": 5, "rotary": 2, "gelu": 2}),
    "mixtral": ("mixtral", EXPERTS, ROUTED),
    "gpt-oss": ("gpt_oss", EXPERTS, {"rms_norm": 5, "rotary": 2, "silu": 2}),
}


def assert_calls(calls, model, name):
    """Besides the family's own ops, every linear, embedding and attention must be Kitchen's."""
    counts = Counter(call.op for call in calls)
    kinds = Counter(type(module).__name__ for module in model.modules())
    # Each layer of a mixture looks its tokens up twice. Two to four experts have two products each.
    mixtures = 2 * (FAMILIES[name][1] is EXPERTS)
    # The loss sums with one more product.
    of_experts = counts.pop("linear") - kinds["Linear"] - kinds["Conv1D"] - counts["logp"]
    assert of_experts in range(4 * mixtures, 8 * mixtures + 1, 2)
    assert counts.pop("logp", 0) == ("t5" not in name)
    assert counts.pop("embedding") == {"gpt2": 2, "t5": 4, "flan-t5": 4}.get(name, 1 + 2 * mixtures)
    assert counts.pop("attention", 0) == (0 if "t5" in name else 2)
    assert counts.pop("rotary_tables", 0) == ("rotary" in counts)
    assert counts == FAMILIES[name][2]


def step(model, ids):
    output = model(ids, labels=ids)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return output.logits.detach(), gradients


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_gradients_agree_with_float64(name, build, ids):
    family, options, _ = FAMILIES[name]
    model = build(family, **options)
    expected_logits, expected_gradients = step(copy.deepcopy(model).double(), ids)

    kitchen.patch(model)
    with kitchen.trace() as calls, torch.no_grad():
        model(ids, labels=ids)
    assert_calls(calls, model, name)

    with kitchen.trace() as calls:
        logits, gradients = step(model, ids)
    assert any(call.op.endswith("norm_backward") for call in calls)
    assert error(logits, expected_logits) < 1e-5
    assert gradients.keys() == expected_gradients.keys()
    for key, gradient in gradients.items():
        assert error(gradient, expected_gradients[key]) < 1e-4, key


@pytest.mark.parametrize("name", FAMILIES)
def test_deterministic_mode_agrees_with_float64_or_refuses(name, build, ids):
    family, options, _ = FAMILIES[name]
    model = build(family, **options)
    if "t5" in name:
        with pytest.raises(kitchen.NoKernelError, match="cannot cover"):
            kitchen.patch(model, deterministic="portable")
        return
    expected = copy.deepcopy(model).double()(ids[:1, 2:]).logits[0]
    kitchen.patch(model, deterministic="portable")
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    padded = model(ids, attention_mask=mask).logits[0, 2:]
    assert torch.equal(padded, model(ids[:1, 2:]).logits[0])
    assert error(padded, expected) < 1e-5


def output_dtypes(model, ids):
    dtypes = {}
    for name, module in model.named_modules():

        def note(module, inputs, output, name=name):
            if isinstance(output, torch.Tensor):
                dtypes[name] = output.dtype

        if not name.endswith(("act", "act_fn")):  # A hook there would undo the fusion.
            module.register_forward_hook(note)
    with torch.no_grad():
        return model(ids, labels=ids).logits, dtypes


@pytest.mark.parametrize("setting", ["bf16", "fp16", "autocast", "fp32 norms under autocast"])
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "flan-t5", "gpt2", "cohere"])
def test_low_precision_keeps_every_dtype_and_the_stock_accuracy(name, setting, build, ids):
    family, options, _ = FAMILIES[name]
    stock = build(family, **options)
    stock.to({"fp16": torch.float16, "autocast": torch.float32}.get(setting, torch.bfloat16))
    if setting.startswith("fp32 norms"):
        for module in stock.modules():
            if "Norm" in type(module).__name__:
                module.float()
    with torch.no_grad():
        exact = copy.deepcopy(stock).double()(ids, labels=ids).logits
    patched = copy.deepcopy(stock)
    kitchen.patch(patched)

    with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in setting):
        stock_logits, stock_dtypes = output_dtypes(stock, ids)
        with kitchen.trace() as calls:
            logits, dtypes = output_dtypes(patched, ids)
    assert_calls(calls, patched, name)
    assert dtypes == stock_dtypes
    assert error(logits, exact) < 1.5 * error(stock_logits, exact)


def test_t5_in_fp16_keeps_its_last_projection_in_fp32(build, ids):
    model = build("t5", feed_forward_proj="gated-gelu").half()
    for name, module in model.named_modules():
        if name.endswith(".wo"):
            module.float()
    stock_logits, stock_dtypes = output_dtypes(copy.deepcopy(model), ids)
    kitchen.patch(model)
    logits, dtypes = output_dtypes(model, ids)
    assert dtypes == stock_dtypes
    assert error(logits, stock_logits.double()) < 5e-3


def test_t5_drops_out_the_same_elements_in_training(build, ids):
    stock = build("t5", feed_forward_proj="gated-gelu", dropout_rate=0.3).train()
    patched = copy.deepcopy(stock)
    kitchen.patch(patched)
    logits = []
    for model in (patched, stock):
        torch.manual_seed(3)
        logits.append(model(ids, labels=ids).logits)
    assert error(logits[0], logits[1].double()) < 1e-5


@pytest.mark.network
def test_smollm2_gives_the_stock_answer():
    pytest.importorskip("transformers")
    from kitchen.integrations import demo, loading

    try:
        chat = demo.load(demo.DEFAULT_MODEL)
    except loading.HubUnreachableError as problem:
        pytest.skip(str(problem))
    chat.model.float()
    stock = chat.answer("What is the capital of France?", 10)
    kitchen.patch(chat.model)
    with kitchen.trace() as calls:
        assert chat.answer("What is the capital of France?", 10) == stock
    assert "Paris" in stock
    counts = Counter(call.op for call in calls)
    steps = counts["rotary"] // 30
    each_step = {"embedding": 1, "rotary_tables": 1, "rms_norm": 61, "linear": 211}
    each_step |= dict.fromkeys(("rotary", "attention", "swiglu"), 30)
    assert counts == {op: count * steps for op, count in each_step.items()}
