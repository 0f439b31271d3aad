import warnings

import pytest
import torch

SMALL = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL_T5 = {
    "vocab_size": 96,
    "d_model": 32,
    "d_ff": 40,
    "d_kv": 8,
    "num_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
#: The ops of one forward pass through the small Llama.
LLAMA_CALLS = {
    "embedding": 1,
    "rotary_tables": 1,
    "rms_norm": 5,
    "linear": 15,
    "rotary": 2,
    "attention": 2,
    "swiglu": 2,
}


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def enable_checkpointing(model, **options):
    with warnings.catch_warnings(action="ignore"):  # Its newer name is not in every release.
        model.gradient_checkpointing_enable(options)


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def small_model(family="llama", **options):
    """Build a small model of a family. No parameter keeps its default, which hides mistakes."""
    import transformers

    small, auto = SMALL, transformers.AutoModelForCausalLM
    if family == "t5":
        small, auto = SMALL_T5, transformers.AutoModelForSeq2SeqLM
    if family == "gpt2":
        small = {name: value for name, value in SMALL.items() if "key_value" not in name}
        small |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **small | options))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_meta:
                parameter.normal_(0, 0.6 if parameter.ndim == 1 else 0.15, generator=generator)
    return model.eval()


@pytest.fixture
def build():
    pytest.importorskip("transformers")
    return small_model


@pytest.fixture
def ids():
    return torch.randint(3, 96, (2, 7), generator=torch.Generator().manual_seed(2))
