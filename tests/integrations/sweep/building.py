"""Builds any of transformers' causal language models small, with random parameters.

The family's default config is shrunk by the names of its settings. One layer of each kind stays.
"""

import inspect
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 96
MOST_ELEMENTS = 2_000_000

_LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
_NAMES_BY_SIZE = {
    1: """first_k_dense_replace num_dense_layers moe_layer_start_index topk_group attn_layer_offset
        n_input_layers n_output_layers""",
    2: f"""{_LAYERS} num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts n_group
        n_groups mamba_n_groups linear_num_key_heads num_encoder_layers num_decoder_layers
        index_num_heads num_blocks attn_layer_period zero_expert_num num_expert_group""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads linear_num_value_heads rotary_dim index_n_heads chunk_size
        mamba_chunk_size num_encoder_attention_heads num_decoder_attention_heads linear_num_heads
        swa_num_attention_heads""",
    5: "sliding_window attention_chunk_size sliding_window_size attention_window_size window_size",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    8: """qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size mamba_n_heads
        mamba_num_heads mamba_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim hidden_size_per_layer_input""",
    16: """head_dim v_head_dim kv_lora_rank q_lora_rank index_head_dim global_head_dim d_head
        kv_channels dim_head swa_head_dim o_lora_rank mamba_d_head attention_head_size laurel_rank
        pronunciation_embed_dim shape_embed_dim output_channels hc_lowrank""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size""",
    40: """intermediate_size ffn_dim n_inner d_inner decoder_ffn_dim encoder_ffn_dim dff dim_ff
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size
        first_dense_intermediate_size mlp_only_intermediate_size mlp_dim""",
    64: """hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size embedding_dim hidden_size_global
        image_size crop_size nemo_conv_channels ext_pw_out_channel
        depthwise_separable_out_channel""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size
        pronunciation_vocab_size encoder_hash_byte_group_vocab""",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions mamba_d_ssm",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# What the names alone do not settle.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_EXPERTS = {"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_ADAPTER = {"adapter_in_dim": 64, "adapter_out_dim": 64}
_DOTS3 = {"per_layer_config": {}}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},  # Its own code cannot make a cache.
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"moe_top_k": 2},
    },
    "deepseek_v2": _EXPERTS,
    "doge": {"is_moe": True},
    "dory": {
        "n_recurrent_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
        "initializer_range": 0.6,  # It divides its scales by this, so it must be their size.
    },
    "dots1": _EXPERTS,
    "dots3_note_text": _DOTS3,
    "dots3_note": {
        "text_config": _DOTS3,
        "vision_config": _ADAPTER,
        "audio_config": {
            "adapter_input_size": 64,
            "adapter_out_dim": 64,
            "downsample_hidden_size": 8,
        },
    },
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 16, "mamba_n_heads": 8},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS | {"num_experts": 6, "moe_topk": 2},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "kv_source_layers": None,
        "mlp_only_layers": [0],
    },
    "lfm2": _CONVOLUTION,
    "lfm2_moe": _CONVOLUTION,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "ministral": _HEADS,
    "nemotron": _HEADS,
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
    },
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
}

_DRAFT = "It is a draft model, which runs only on the states of another"
_AUDIO = "It takes several streams of audio codes, and no text"
_UNBUILDABLE = {
    "gemma3n": "Its vision tower needs timm. Its decoder is `gemma3n_text`",
    "gemma4_assistant": _DRAFT,
    "gemma4_unified_assistant": _DRAFT,
    "musicgen": _AUDIO,
    "musicgen_melody": _AUDIO,
}


class UnbuildableError(Exception):
    """The message says why."""


def small(family, **options):
    auto = transformers.AutoModelForCausalLM
    config_class = transformers.CONFIG_MAPPING[family]
    if family in _UNBUILDABLE:
        raise UnbuildableError(_UNBUILDABLE[family])
    config = config_class(**_merged(_shrunk(config_class()), _SPECIAL.get(family, {}) | options))
    with torch.device("meta"):
        outline = auto.from_config(config)
    if sum(t.numel() for t in (*outline.parameters(), *outline.buffers())) > MOST_ELEMENTS:
        raise ValueError(f"{family} stays large: add the names of its sizes to _NAMES_BY_SIZE")
    kinds = " ".join(type(module).__name__.lower() for module in outline.modules())
    if getattr(config, "num_experts_per_tok", None) and not re.search("expert|moe", kinds):
        raise ValueError(f"{family} has lost its layers of experts: add it to _SPECIAL")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.normal_(0, 0.6 if parameter.ndim <= 1 else 0.1)
            for name, buffer in model.named_buffers():
                if name.endswith("bias") and buffer.ndim == 1:  # That of a router.
                    buffer.normal_(0, 0.1)
    return model.eval()


def _merged(settings, changes):
    merged = dict(settings)
    for name, value in changes.items():
        nested = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = _merged(merged[name], value) if nested else value
    return merged


def _shrunk(config):
    """Return the arguments that make a config like this one, but small."""
    taken = inspect.signature(type(config).__init__).parameters
    stored = {name: config.attribute_map.get(name, name) for name in taken}
    given = {name: vars(config)[key] for name, key in stored.items() if key in vars(config)}
    settings = {}
    for name, value in given.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value) | {"model_type": value.model_type}
        elif name == "is_decoder":
            settings[name] = True
        elif type(value) is float and "drop" in name:
            settings[name] = 0.0
        elif type(value) is float and "softcap" in name and value:
            settings[name] = 1.5  # The usual caps would hardly bend the values of a small model.
        elif type(value) is not int:
            continue
        elif name.endswith("num_key_value_heads"):
            settings[name] = 4 if "kv_lora_rank" in given else 2
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            settings[name] = min(value, 1 if name == "pad_token_id" else 2)
        elif name in _SIZES and value > 0:
            settings[name] = min(value, _SIZES[name])
    return settings | _one_layer_of_each_kind(given)


def _one_layer_of_each_kind(given):
    depth = next((name for name in _LAYERS.split() if type(given.get(name)) is int), None)
    lists = {
        name: value
        for name, value in given.items()
        if depth and isinstance(value, list | tuple) and len(value) == given[depth] > 2
    }
    # A list of the numbers of some layers is no setting for each, even if it names them all.
    lists = {name: value for name, value in lists.items() if list(value) != [*range(len(value))]}
    if not lists:
        return {}
    kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})
    if len(kept) > 2 and kinds[0] == kinds[1]:
        kept.remove(1)
    shorter = {name: [value[index] for index in kept] for name, value in lists.items()}
    for name in shorter.keys() & _SIZES.keys():
        shorter[name] = [min(size, _SIZES[name]) for size in shorter[name]]
    return shorter | {depth: len(kept)}
