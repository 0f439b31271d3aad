"""Each causal language model of transformers is patched correctly, or left alone with a reason."""

import functools

import pytest

pytest.importorskip("kitchen_cpu")
pytest.importorskip("transformers")

from integrations.sweep import building, examining, table
from kitchen.integrations.patching import composed
from kitchen.integrations.patching.recognisers import masks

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
