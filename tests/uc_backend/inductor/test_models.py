"""A patched model with no other backend beside the core's."""

import copy

import pytest
import torch
import transformers

import kitchen
import kitchen_uc
from kitchen.integrations import demo

FUSED = ("rms_norm", "rotary", "swiglu")


def backends(calls):
    return {op: {call.backend for call in calls if call.op == op} for op in FUSED}


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_runs_its_norms_rope_and_activations_on_uc(compilations):
    stock = demo.load(demo.DEFAULT_MODEL).model.float()
    model = copy.deepcopy(stock)
    kitchen.patch(model)
    ids = torch.randint(49152, (1, 128), generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), kitchen.trace() as calls:
        found = model(ids).logits
    assert backends(calls) == {op: {"uc"} for op in FUSED}
    torch.testing.assert_close(found, stock(ids).logits, atol=2e-3, rtol=1e-3)


@pytest.mark.slow
def test_decoding_runs_on_uc_once_it_is_compiled_ahead(compilations):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    kitchen.patch(model)

    def generate(length):
        with kitchen.trace() as calls:
            model.generate(torch.ones(1, length, dtype=torch.int64), max_new_tokens=3)
        return calls

    calls = generate(5)
    assert backends(calls) == {op: {"reference"} for op in FUSED}
    count = kitchen_uc.compile_ahead(calls)
    assert backends(generate(9)) == {op: {"uc"} for op in FUSED}
    assert compilations() == count
