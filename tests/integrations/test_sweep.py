"""Each causal language model of transformers is patched correctly, or left alone with a reason."""

import copy
import functools

import pytest
import torch

pytest.importorskip("kitchen_cpu")
pytest.importorskip("transformers")

import kitchen
from integrations.sweep import building, examining, table
from kitchen.integrations.patching import composed
from kitchen.integrations.patching.recognisers import experts, masks

finding_of = functools.cache(examining.examine)

# Each needs something that no other test's model does.
ALWAYS = {
    "deepseek_v2": "RoPE in complex numbers",
    "deepseek_v3": "latent attention, and a router with groups",
    "dots1": "masks that are made in a lambda",
    "fuyu": "positions that an outer model makes",
    "gemma3": "masks that an outer model makes",
}
POPULAR = """llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 gpt2
    mixtral qwen2_moe qwen3_moe gpt_oss glm4_moe olmoe ministral granitemoe""".split()  # noqa: SIM905


def slow_unless_always(family):
    return pytest.param(family, marks=[] if family in ALWAYS else [pytest.mark.slow])


@pytest.mark.parametrize("family", [slow_unless_always(family) for family in building.FAMILIES])
def test_a_family_is_right_or_refused(family):
    finding = finding_of(family)
    if finding.unbuilt:
        pytest.skip(finding.unbuilt)
    assert finding.faults == []
    assert set(table.EVERYWHERE) <= set(finding.ops)
    if family in ALWAYS or family in POPULAR:
        assert (finding.refusal, finding.refused_calls, finding.untried) == ("", [], [])
        assert "attention" in finding.ops


YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "mscale": 0.7,
    "mscale_all_dim": 1.0,
}
# Values are narrower than keys. And a sum of only two experts has the same bits in any order.
LATENT = {"v_head_dim": 12, "rope_parameters": YARN, "num_experts_per_tok": 4}
LATENT |= {"n_group": 3, "topk_group": 2}
SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KEYS |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
#: Kinds of setting that checkpoints have, and that the small default configs lack.
SETTINGS = [
    ("gemma4_text", SHARED_KEYS | {"use_double_wide_mlp": True}),
    ("deepseek_v3", LATENT | {"rope_interleave": False, "attn_implementation": "eager"}),
    ("deepseek_v2", LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    ("gemma4_unified_text", SHARED_KEYS),
    (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3}
        | {"moe_intermediate_size": 24, "attention_k_eq_v": True, "final_logit_softcapping": 1.5},
    ),
    ("qwen3_moe", {"norm_topk_prob": True, "num_experts_per_tok": 5, "mlp_only_layers": [0]}),
    ("granitemoe", {"logits_scaling": 6.0, "residual_multiplier": 0.22, "num_experts_per_tok": 3}),
    ("olmoe", {"clip_qkv": 0.5}),
    ("gpt_oss", {"swiglu_limit": 0.5, "num_experts_per_tok": 4}),
]


@pytest.mark.parametrize(
    ("family", "settings"),
    [*SETTINGS[:2], *(pytest.param(*each, marks=pytest.mark.slow) for each in SETTINGS[2:])],
)
def test_settings_of_checkpoints_are_covered(family, settings):
    finding = examining.examine(family, **copy.deepcopy(settings))
    assert finding.faults == []
    assert (finding.refusal, finding.refused_calls, finding.untried) == ("", [], [])
    assert "attention" in finding.ops


def test_shared_keys_keep_their_bits_for_the_last_logits():
    model = building.small("gemma4_text", **SHARED_KEYS)
    kitchen.patch(model, deterministic="portable")
    ids, mask = examining.tokens(), examining.padding()
    whole = examining.logits(model, ids, attention_mask=mask)
    last = examining.logits(model, ids, attention_mask=mask, logits_to_keep=5)
    assert examining.same(last, whole[:, -5:])
    packed = {"position_ids": torch.arange(examining.LENGTH)[None] % 5, "use_cache": False}
    with pytest.raises(kitchen.NoKernelError, match="logits_to_keep"):
        examining.logits(model, ids, logits_to_keep=5, **packed)


@pytest.mark.slow
def test_the_page_is_current():
    expected = table.page([finding_of(family) for family in building.FAMILIES])
    remedy = "run `python -m integrations.sweep` in tests/"
    assert table.PAGE.read_text().splitlines() == expected.splitlines(), remedy


def test_the_sweep_finds_a_wrong_result_and_other_bits(monkeypatch):
    tanh = composed.tanh
    monkeypatch.setattr(composed, "tanh", lambda x: tanh(x) * 1.0001)
    monkeypatch.setattr(masks, "_fill_in_positions", lambda arguments: None)
    faults = examining.examine("gemma2").faults
    assert "plain in portable mode: logits is off by 1.0e-04" in faults
    assert "left_padding changes bits in torch.float32" in faults
    assert not any("default mode" in fault for fault in faults)


@pytest.mark.slow
def test_the_sweep_finds_a_wrong_gradient_and_a_result_that_depends_on_the_batch(monkeypatch):
    mix = experts._mix

    def planted(module, x, chosen, weights, counts):
        return mix(module, x, chosen, weights.detach() + 0 * weights + 1e-7 * len(x), counts)

    monkeypatch.setattr(experts, "_mix", planted)
    faults = examining.examine("mixtral").faults
    assert any(fault.startswith("training in default mode") for fault in faults)
    assert "in_a_batch changes bits in torch.float32" in faults
