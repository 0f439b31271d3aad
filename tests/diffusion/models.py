"""Small diffusion transformers with random parameters, and inputs for them."""

import collections
import copy

import torch

import kitchen

HEADS, HEAD, TEXT = 3, 16, 20
_HEADS = {"num_attention_heads": HEADS, "attention_head_dim": HEAD}
_WAN = _HEADS | {
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": TEXT,
    "freq_dim": 16,
    "ffn_dim": 40,
    "num_layers": 1,
    "rope_max_seq_len": 8,
}
_JOINT = _HEADS | {"in_channels": 4, "num_layers": 1, "joint_attention_dim": TEXT}
_FLUX = _JOINT | {"num_single_layers": 1, "axes_dims_rope": (4, 6, 6)}
CONFIGS = {
    "flux": ("FluxTransformer2DModel", _FLUX | {"pooled_projection_dim": 12}),
    "wan": ("WanTransformer3DModel", _WAN),
    "wan-image": ("WanTransformer3DModel", _WAN | {"image_dim": 12, "added_kv_proj_dim": 48}),
    "wan-token-times": ("WanTransformer3DModel", _WAN),
    "z-image": (
        "ZImageTransformer2DModel",
        {
            "in_channels": 4,
            "dim": HEADS * HEAD,
            "n_layers": 1,
            "n_refiner_layers": 1,
            "n_heads": HEADS,
            "n_kv_heads": HEADS,
            "cap_feat_dim": TEXT,
            "axes_dims": [4, 6, 6],
            "axes_lens": [128, 16, 16],
        },
    ),
    "flux2": ("Flux2Transformer2DModel", _FLUX | {"timestep_guidance_channels": 16}),
    "chroma": (
        "ChromaTransformer2DModel",
        _FLUX
        | {"approximator_num_channels": 16, "approximator_hidden_dim": 8, "approximator_layers": 1},
    ),
    "qwen-image": (
        "QwenImageTransformer2DModel",
        _JOINT | {"out_channels": 1, "axes_dims_rope": (4, 6, 6)},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        _JOINT
        | {
            "num_layers": 2,
            "sample_size": 8,
            "caption_projection_dim": HEADS * HEAD,
            "pooled_projection_dim": 12,
            "pos_embed_max_size": 8,
            "qk_norm": "rms_norm",
            "dual_attention_layers": (0,),
        },
    ),
    "hunyuan-video": (
        "HunyuanVideoTransformer3DModel",
        _HEADS
        | {
            "in_channels": 4,
            "num_layers": 1,
            "num_single_layers": 1,
            "num_refiner_layers": 1,
            "text_embed_dim": TEXT,
            "pooled_projection_dim": 12,
            "rope_axes_dim": (4, 6, 6),
        },
    ),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        _HEADS
        | {
            "in_channels": 4,
            "num_layers": 1,
            "time_embed_dim": 8,
            "text_embed_dim": TEXT,
            "use_rotary_positional_embeddings": True,
        },
    ),
    "ltx": (
        "LTXVideoTransformer3DModel",
        _HEADS
        | {
            "in_channels": 4,
            "num_layers": 1,
            "cross_attention_dim": HEADS * HEAD,
            "caption_channels": TEXT,
        },
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        _HEADS
        | {
            "num_layers": 1,
            "sample_size": 8,
            "cross_attention_dim": HEADS * HEAD,
            "caption_channels": TEXT,
        },
    ),
}


def randomised(model):
    """No parameter keeps its default: zero gates and unit weights would hide mistakes."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            spread = 0.6 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
            parameter.normal_(0, spread, generator=generator)
    return model.eval()


def build(family):
    import diffusers

    name, config = CONFIGS[family]
    return randomised(getattr(diffusers, name)(**config))


def inputs(family, dtype=torch.float32):
    generator = torch.Generator().manual_seed(2)

    def random(*shape):  # These values are the same in every dtype.
        return torch.randn(shape, generator=generator).bfloat16().to(dtype)

    # The models multiply a time by 1000 in their own dtype, which leaves these exact.
    times = torch.tensor([1 / 64, 1 / 128])
    if family == "z-image":  # Unequal lengths, so that it pads and masks.
        images = [random(4, 1, 4, 6), random(4, 1, 12, 14)]
        return {"x": images, "t": times, "cap_feats": [random(35, TEXT), random(5, TEXT)]}
    common = {"encoder_hidden_states": random(2, 5, TEXT), "timestep": times}
    video, tokens = {"hidden_states": random(2, 4, 2, 4, 6)}, {"hidden_states": random(2, 6, 4)}
    image, pooled = {"hidden_states": random(2, 4, 8, 8)}, {"pooled_projections": random(2, 12)}
    ids = {"img_ids": random(6, 3).float().mul(3).round(), "txt_ids": random(5, 3).float().round()}
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    masked = {"encoder_attention_mask": mask}
    own = {
        "flux": tokens | ids | pooled,
        "wan": video,
        "wan-image": video
        | {
            "encoder_hidden_states": random(2, 512, TEXT),
            "encoder_hidden_states_image": random(2, 3, 12),
        },
        "wan-token-times": video | {"timestep": random(2, 12).float().abs()},
        "flux2": tokens | ids | {"guidance": times},
        "chroma": tokens | ids,
        "qwen-image": tokens
        | {"img_shapes": [(1, 2, 3)] * 2, "encoder_hidden_states_mask": mask.bool()},
        "sd3": image | pooled,
        "hunyuan-video": video | pooled | masked | {"guidance": times},
        "cogvideox": {
            "hidden_states": random(2, 2, 4, 4, 6),
            "image_rotary_emb": (random(12, HEAD).float(), random(12, HEAD).float()),
        },
        "ltx": tokens | masked | {"num_frames": 1, "height": 2, "width": 3},
        "pixart": image | masked,
    }
    return common | own[family]


def flat(result):
    return torch.cat([each.flatten() for each in result[0]])


def run(model, family, dtype=torch.float32, **changes):
    return flat(model(**inputs(family, dtype) | changes, return_dict=False))


def gradients(model, result):
    """Return the gradient of each parameter that has one, along a fixed random direction."""
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(3))
    model.zero_grad()
    result.backward(upstream.to(result.dtype))
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def exact(model):
    """Return a stock copy in float64."""
    result = copy.deepcopy(model)
    kitchen.unpatch(result)
    return torch.nn.Module.to(result, torch.float64)


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def counts(calls):
    return collections.Counter(call.op for call in calls)
