"""What a report says of its model, its machine and its canonical run. It names no host or user."""

from __future__ import annotations

import datetime
import hashlib
import json
from typing import Any

import torch
from torch import nn

from kitchen.dispatch.inputs import InputError
from kitchen.dispatch.meta import dtype_name
from kitchen.integrations.verification import digests
from kitchen.integrations.verification.comparison import digests_of
from kitchen.integrations.verification.recorder import Recording
from kitchen.integrations.verification.running import Run
from kitchen.integrations.verification.settings import Settings
from kitchen.integrations.verification.tokens import Tokens
from kitchen.testing import machine

_CHECKSUM_DIGITS = 16


def describe(
    name: str,
    model: nn.Module,
    weights: str,
    dtype: torch.dtype,
    settings: Settings,
    batch_size: int,
) -> dict[str, Any]:
    return {
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "model": {
            "name": name,
            "type": type(model).__name__,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "weights": weights,
            "config": _config(model.config),
        },
        "settings": {
            "stock": settings.stock,
            "deterministic": None if settings.stock else settings.deterministic,
            "dtype": dtype_name(dtype),
            "device": str(settings.device),
            "backends": list(settings.backends),
            "batch_size": batch_size,
        },
        "machine": machine.describe(settings.device, "transformers"),
    }


def _config(config: Any) -> dict[str, Any]:
    try:
        return json.loads(config.to_json_string())
    except TypeError as error:
        raise InputError(f"the config of `model` must be plain data, but: {error}") from error


def canonical(tokens: Tokens, run: Run) -> dict[str, Any]:
    """Return all that another machine needs to repeat the run and to compare its own."""
    logprobs = run.logprobs
    sequences = [
        {
            "token_ids": list(sequence.ids),
            "prompt_tokens": sequence.prompt,
            "logprobs": None if logprobs is None else logprobs[tokens.slots(index)].tolist(),
        }
        for index, sequence in enumerate(tokens.sequences)
    ]
    return {
        "sequences": sequences,
        "logprobs": None if logprobs is None else digests.digest([logprobs]),
        "gradients": None if run.gradients is None else digests_of(run.gradients),
        "modules": module_digests(run.recording),
    }


def module_digests(recording: Recording) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for (module, side), checksums in recording.checksums.items():
        digest = hashlib.sha256(checksums).hexdigest()
        found.setdefault(module, {})[side] = digest[:_CHECKSUM_DIGITS]
    return found
