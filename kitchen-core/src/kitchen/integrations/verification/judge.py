"""The unpatched model in fp32, which holds only one weight, or a piece of one, in fp32 at a time.

Its parameters are placeholders. Whichever function is given one gets the weight in its place, fresh
from where the model keeps it. The backward pass fetches it again, and keeps of its gradient only
the sketch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from kitchen.integrations.patching.recognisers.frequencies import portable_frequencies, snapped
from kitchen.integrations.verification import digests, layouts, running
from kitchen.integrations.verification.digests import Summary
from kitchen.integrations.verification.running import Run
from kitchen.integrations.verification.settings import Settings
from kitchen.integrations.verification.subject import Subject, twin
from kitchen.integrations.verification.tokens import Tokens
from kitchen.testing import tf32

_METADATA = ("dtype", "device", "shape", "ndim", "requires_grad", "grad", "numel", "size", "dim")


def run(
    source: nn.Module,
    dtype: torch.dtype | None,
    settings: Settings,
    tokens: Tokens,
    trains: bool,
    advance: Callable[[int], None],
) -> Run:
    """Score each sequence alone, with the source's weights as `dtype` rounds them."""
    device = settings.device

    def placeholder(weight: Tensor) -> Tensor:
        if not weight.is_floating_point():
            return weight.to(device)
        return torch.full((), torch.nan, dtype=torch.float32, device=device).expand(weight.shape)

    model = twin(source, device, placeholder)
    _widen_buffers(model)
    weights = {
        id(ours): _Weight(name, theirs.detach(), dtype, device)
        for (name, ours), theirs in zip(model.named_parameters(), source.parameters(), strict=True)
        if ours.is_floating_point()
    }
    subject = Subject(model, dataclasses.replace(settings, stock=True))
    mode = _Fetching(weights)
    with tf32.turned_off(device), saved_tensors_hooks(mode.pack, mode.unpack), mode:
        result = running.run(subject, tokens, layouts.canonical(tokens, 1), trains, advance)
    if trains:
        sketches = {w.name: w.sketch for w in weights.values() if w.sketch is not None}
        result.gradients = {name: Summary("", sketch) for name, sketch in sketches.items()}
    return result


def _widen_buffers(model: nn.Module) -> None:
    """Also undo what `.to(dtype)` did to RoPE's frequencies, as deterministic mode does."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                wide = buffer.float()
                if name.endswith("inv_freq") and (exact := portable_frequencies(module).get(name)):
                    wide = snapped(wide, torch.tensor(exact, dtype=torch.float32))
                module._buffers[name] = wide


@dataclasses.dataclass
class _Weight:
    name: str
    stored: Tensor
    dtype: torch.dtype | None
    device: torch.device
    sketch: Tensor | None = None

    def wide(self, rows: Tensor | None) -> Tensor:
        part = self.stored if rows is None else self.stored[rows.to(self.stored.device)]
        return digests.cast(part, self.dtype).to(self.device).to(torch.float32, copy=True)


class _Fetch(torch.autograd.Function):
    """Gives some rows of a weight, or all of it."""

    @staticmethod
    def forward(context: Any, placeholder: Tensor, weight: _Weight, rows: Tensor | None) -> Tensor:
        context.weight, context.rows = weight, rows
        return weight.wide(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, None]:
        weight, matrix = context.weight, digests.as_matrix(gradient)
        rows = torch.arange(len(matrix)) if context.rows is None else context.rows
        sketch = digests.sketch(matrix, rows)
        weight.sketch = sketch if weight.sketch is None else weight.sketch + sketch
        return None, None, None


class _Fetching(TorchFunctionMode):
    def __init__(self, weights: dict[int, _Weight]) -> None:
        super().__init__()
        self._weights = weights
        self._origins = WeakIdKeyDictionary()  # Of each fetched storage: its weight and its rows.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # An attribute arrives as a method of its descriptor.
        if getattr(getattr(func, "__self__", func), "__name__", None) in _METADATA:
            return func(*args, **kwargs)
        if len(args) > 1 and id(args[1]) in self._weights:
            if func is functional.embedding:
                return self._embedding(args[0], args[1], kwargs.get("padding_idx"))
            if func is functional.linear:
                return self._linear(*args, **kwargs)
        args, kwargs = tree_map_only(nn.Parameter, self._fetched, (args, kwargs))
        return func(*args, **kwargs)

    def _embedding(self, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        found = self._fetched(weight, ids.flatten().cpu()).view(*ids.shape, -1)
        return found if padding is None else found.where(ids[..., None] != padding, found.detach())

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        pieces = torch.arange(len(weight)).split(max(1, digests.PIECE // weight.shape[1]))
        product = torch.cat([functional.linear(x, self._fetched(weight, p)) for p in pieces], -1)
        return product if bias is None else product + self._fetched(bias)

    def _fetched(self, tensor: Tensor, rows: Tensor | None = None) -> Tensor:
        if (weight := self._weights.get(id(tensor))) is None:
            return tensor
        wide = _Fetch.apply(tensor, weight, rows)
        self._origins[wide.untyped_storage()] = (weight, rows)
        return wide

    def pack(self, tensor: Tensor) -> Any:
        if (origin := self._origins.get(tensor.untyped_storage())) is None:
            return tensor.detach()
        return origin, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        (weight, rows), layout = packed
        return weight.wide(rows).as_strided(*layout)
