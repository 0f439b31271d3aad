"""The styles for a decoder that is built like Llama."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from kitchen.distributed.styles import (
    ColumnParallel,
    HeadNormParallel,
    Replicated,
    RowParallel,
    VocabularyParallel,
)

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_NORMS = ("q_norm", "k_norm")

#: The name of a module, its style, and how many of what the ranks share out there.
_Entry = tuple[str, ParallelStyle, int, str]


def plan(model: nn.Module, size: int) -> dict[str, ParallelStyle]:
    """Return the styles that shard a language model over `size` ranks, for `parallelize_module`.

    It covers attention with `q_proj`, `k_proj`, `v_proj` and `o_proj`, MLPs with `gate_proj`,
    `up_proj` and `down_proj`, the embedding and the head. Every rank repeats what has another
    structure, and gets all the logits.

    Raises:
        ValueError: If `size` does not divide the heads, a width or the vocabulary, or if the model
            has no such attention or MLP.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but is {type(model).__name__}")
    if not isinstance(size, int) or isinstance(size, bool) or size < 1:
        raise ValueError(f"`size` is {size!r}, but must be a number of ranks")
    entries = [each for name, module in model.named_modules() for each in _block(name, module)]
    if not entries:
        raise ValueError(
            f"`model` is a {type(model).__name__}, but must have modules with the linear layers"
            f" {', '.join(_ATTENTION)} or {', '.join(_MLP)}. Give it styles of your own choice"
        )
    entries += _vocabulary(model)
    for name, _, count, what in entries:
        if count % size:
            raise ValueError(f"`size` is {size}, but must divide the {count} {what} of {name}")
    styles = {name: style for name, style, _, _ in entries}
    return {name: Replicated() for name, each in model.named_modules() if _is_layer(each)} | styles


def _is_layer(module: nn.Module) -> bool:
    """Is this a linear layer, an embedding or a norm, with no tensors but its parameters?"""
    kind = type(module)
    is_known = kind.forward in (nn.Linear.forward, nn.Embedding.forward) or "Norm" in kind.__name__
    has_more = module._modules or module._buffers
    return is_known and not has_more and any(True for _ in module.parameters())


def _block(name: str, module: Any) -> Iterator[_Entry]:
    prefix, head_size = f"{name}." if name else "", getattr(module, "head_dim", None)
    holders = {path.partition(".")[0] for path, _ in module.named_parameters()}
    norms = [norm for norm in _NORMS if norm in holders]
    if holders == {*_MLP} and not norms:
        names, unit, what = _MLP, 1, "channels"
    elif holders == {*_ATTENTION, *norms} and isinstance(head_size, int):
        names, unit, what = _ATTENTION, head_size, "heads"  # type: ignore[assignment]
    else:
        return
    *columns, row = layers = [getattr(module, child) for child in names]
    if not all(isinstance(layer, nn.Linear) for layer in layers):
        return
    if any(p.shape != (unit,) for norm in norms for p in getattr(module, norm).parameters()):
        return  # It spans the heads.
    if names is _MLP and not _keeps_channels_apart(module):
        return
    for child, layer in zip(names, columns, strict=False):
        yield prefix + child, ColumnParallel(), layer.out_features // unit, what
    yield prefix + names[-1], RowParallel(), row.in_features // unit, what
    for norm in norms:
        yield prefix + norm, HeadNormParallel(), 0, what


def _keeps_channels_apart(mlp: nn.Module) -> bool:
    """Gemma 3n's does not: it takes a mean over them, which no parameter gives away."""
    trial = _stock(mlp)
    others = {name: _stock(child) for name, child in mlp.named_children() if name not in _MLP}
    vars(trial).update({name: each.forward for name, each in others.items()}, down_proj=torch.clone)

    def between_the_layers(gate: Tensor, up: Tensor) -> Any:
        vars(trial).update(gate_proj=lambda _: gate.clone(), up_proj=lambda _: up.clone())
        return trial.forward(torch.ones_like(gate))

    gate = torch.linspace(-2, 4, 32, dtype=torch.float32, device="cpu").view(1, 1, -1)
    up = gate.cos()
    try:
        whole = between_the_layers(gate, up)
    except (TypeError, AttributeError, RuntimeError):  # It needs more than a plain MLP does.
        return False
    halves = map(between_the_layers, gate.chunk(2, -1), up.chunk(2, -1))
    return isinstance(whole, Tensor) and torch.allclose(whole, torch.cat([*halves], -1), atol=1e-5)


def _stock(module: nn.Module) -> nn.Module:
    """Return a shallow copy in eval mode, whose `forward` is that of its class."""
    stock = object.__new__(type(module))
    vars(stock).update(vars(module), training=False)
    vars(stock).pop("forward", None)
    return stock


def _vocabulary(model: Any) -> Iterator[_Entry]:
    """The two may be tied, so both are sharded or neither."""
    if not hasattr(model, "get_output_embeddings"):
        return
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(table, nn.Embedding) and isinstance(head, nn.Linear | None):
        for name, module in model.named_modules():
            if module is table:
                yield name, VocabularyParallel(), len(table.weight), "tokens"
            elif head is not None and module is head:
                yield name, ColumnParallel(gather=True), len(head.weight), "tokens"
