"""Keeps transformers and diffusers from taking a quantized layer's codes for float weights."""

from __future__ import annotations

from torch import nn

# `from_pretrained` would cast the codes to floats and drop their scales. transformers only warns
# about an unknown `quant_method`, but both libraries refuse a `quantization_config` that has none.
_NOTE = {"kitchen": "int8", "load": "from_config, kitchen.patch(quantize='int8'), load_state_dict"}


def note_quantized(model: nn.Module, name: str) -> None:
    """Tell each module that contains the layer of this name."""
    parts = name.split(".")
    for depth in range(len(parts)):
        owner = model.get_submodule(".".join(parts[:depth]))
        config = vars(owner).get("config")
        is_transformers = hasattr(config, "get_text_config")
        if is_transformers and getattr(config, "quantization_config", None) is None:
            vars(config)["quantization_config"] = dict(_NOTE)
        register = getattr(type(owner), "register_to_config", None)  # That of diffusers.
        if register and vars(owner).get("_internal_dict", {}).get("quantization_config") is None:
            register(owner, quantization_config=dict(_NOTE))
        if "all_tied_weights_keys" in vars(owner):
            _untie(owner, ".".join([*parts[depth:], "weight"]))


def _untie(owner: nn.Module, weight: str) -> None:
    """Keep `tie_weights` from giving a quantized head the embedding's float matrix again."""
    own = vars(owner)
    tied = own["all_tied_weights_keys"]
    if weight in (*tied, *tied.values()):
        kept = {target: source for target, source in tied.items() if weight not in (target, source)}
        own["all_tied_weights_keys"], own["_tied_weights_keys"] = kept, dict(kept)
