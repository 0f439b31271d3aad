"""Puts `Int8Linear` in place of a model's linear layers: first on trial, and then for good."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.quantizing import pretrained
from kitchen.integrations.patching.quantizing.choice import Choice, Layer
from kitchen.nn.int8_linear import Int8Linear, quantized, widest_group

_HOOKS = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)


class Conversion:
    """Has a new layer for each old one. These stay on the meta device until `complete`."""

    def __init__(self, model: nn.Module, choice: Choice, convrot: bool) -> None:
        self._model = model
        self._new = {layer: self._empty(layer, convrot) for layer in choice.layers}
        self._left = [model.get_submodule(name) for name in choice.reasons]

    def _old(self, layer: Layer) -> Any:
        return self._model.get_submodule(layer.names[0])

    def _empty(self, layer: Layer, convrot: bool) -> Int8Linear:
        old = self._old(layer)
        outputs, inputs = _matrix(old, layer).shape
        return Int8Linear(
            inputs,
            outputs,
            getattr(old, "bias", None) is not None,
            "meta",
            old.weight.dtype,
            convrot=convrot and widest_group(inputs) is not None,
            out_dtype=getattr(old, "out_dtype", None),
        ).train(old.training)

    def _put(self, layer: Layer, module: nn.Module) -> None:
        for name in layer.names:
            parent, _, child = name.rpartition(".")
            self._model.get_submodule(parent)._modules[child] = module

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Give the model the structure that it will have, and take it back."""
        old = {layer: self._old(layer) for layer in self._new}
        try:
            for layer, module in self._new.items():
                self._put(layer, module)
            yield
        finally:
            for layer, module in old.items():
                self._put(layer, module)

    def complete(self) -> None:
        """Convert layer by layer. So memory hardly grows, and an error leaves a sound model."""
        for module in self._left:
            hooks = module._load_state_dict_pre_hooks.values()
            if not any(getattr(each, "hook", None) is _refuse_codes for each in hooks):
                module._register_load_state_dict_pre_hook(_refuse_codes)
        # Every weight that is yet to come was alive along with these, so an id is never reused.
        done: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        for layer, new in self._new.items():
            old = self._old(layer)
            key = (id(old.weight), layer.transposed)
            if key not in done:
                done[key] = quantized(_matrix(old, layer), new.convrot_groupsize)
            new.weight, new.weight_scale = done[key]
            new.bias = old._parameters.get("bias")  # Itself, since another module may share it.
            # The same tables, so that the handles of these hooks still remove them.
            vars(new).update({name: vars(old)[name] for name in _HOOKS})
            self._put(layer, new)
            for name in layer.names:
                pretrained.note_quantized(self._model, name)


def _refuse_codes(state: dict[str, Any], prefix: str, *more: Any) -> None:
    """PyTorch would cast them to floats, and with `strict=False` drop their scales."""
    weight, errors = state.get(prefix + "weight"), more[-1]
    if isinstance(weight, Tensor) and weight.dtype == torch.int8:
        del state[prefix + "weight"]
        errors.append(
            f"`{prefix}weight` is int8, but that layer was kept in floats: quantize the model with"
            " the `exclude` of the one that was saved"
        )


def _matrix(module: Any, layer: Layer) -> Tensor:
    return module.weight.T if layer.transposed else module.weight
