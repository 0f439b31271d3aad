"""The calls that a patched language model makes in prefill, in decoding and in training."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.inputs import InputError
from kitchen.dispatch.tracing import Record, trace
from kitchen.integrations import loading
from kitchen.integrations.patching import patch

#: Each length reaches from half to twice itself, so these leave no gap from 4 tokens to 1024.
TOKENS = (8, 32, 128, 512)


def load(name: str, device: torch.device, dtype: torch.dtype | None) -> Any:
    try:
        model, _ = loading.load(name, dtype)
    except loading.LoadingError as error:
        raise InputError(str(error)) from error
    patch(model.to(device))
    return model


def shapes(model: Any, batch_sizes: Sequence[int], tokens: Sequence[int]) -> list[tuple[int, int]]:
    """Return each batch to run. Without `tokens`, the usual lengths are cut to the model's."""
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    longest = room - 1 if isinstance(room, int) and room > 1 else max(*TOKENS, *tokens)
    if max(tokens, default=0) > longest + 1:
        raise InputError(f"`tokens` has {max(tokens)}, but the model has {room} positions")
    lengths = dict.fromkeys(min(length, longest) for length in tokens or TOKENS)
    return list(itertools.product(batch_sizes, lengths))


@loading.quietly()
def record(
    model: Any, batches: Sequence[tuple[int, int]], backward: bool, advance: Callable[[str], None]
) -> list[Record]:
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    with trace() as calls:
        for shape in batches:
            label = f"{shape[0]} x {shape[1]} tokens"
            ids = torch.randint(vocabulary, shape, generator=generator, device="cpu")
            try:
                _generate(model.eval(), ids.to(model.device))
                if backward:
                    _train(model.train(), ids.to(model.device))
            except torch.OutOfMemoryError:
                raise InputError(
                    f"the model has no memory for {label}; ask for fewer, or for no backward pass"
                ) from None
            advance(f"traced {label}")
    if not calls:
        raise InputError("the patched model calls no Kitchen op; `kitchen.patch` reports why")
    return calls


def _generate(model: Any, ids: Tensor) -> None:
    """Run a prefill and one step of decoding, whatever the checkpoint's settings for sampling."""
    config = loading.import_transformers().GenerationConfig
    model.generation_config = config(max_new_tokens=2, do_sample=False, use_cache=True)
    model.generate(ids, attention_mask=torch.ones_like(ids))


@torch.enable_grad()
def _train(model: Any, ids: Tensor) -> None:
    devices = [] if ids.is_cpu else [ids.device]
    with torch.random.fork_rng(devices, device_type=ids.device.type):  # Dropout draws numbers.
        model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()
