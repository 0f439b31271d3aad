"""Loads a causal language model and its tokenizer, from a folder or the hub."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from kitchen.dispatch.inputs import first_line
from kitchen.integrations import versions

_HUB_SECONDS = 5


class LoadingError(Exception):
    """The model cannot be loaded. The message says what to change."""


class HubUnreachableError(LoadingError):
    """The model is not on this machine, and the hub does not answer."""


def import_transformers() -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise LoadingError(f"this needs transformers: {versions.INSTALL_TRANSFORMERS}")
    import transformers

    if problem := versions.outdated_transformers():
        raise LoadingError(problem)
    return transformers


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hold back the advice of transformers, which is about calls that the user did not write."""
    logger = logging.getLogger("transformers")
    if "transformers" not in sys.modules and importlib.util.find_spec("transformers"):
        importlib.import_module("transformers")  # That sets the level.
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)


@quietly()
def load(name: str, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """Return a model and its tokenizer, from a folder, the hub's cache, or else the hub.

    The tokenizer is None for a folder that has none.
    """
    transformers = import_transformers()
    try:
        return _from_pretrained(transformers, name, dtype, local_files_only=True)
    except LoadingError:
        if os.path.isdir(name):
            raise
    _check_hub(name)
    return _from_pretrained(transformers, name, dtype, local_files_only=False)


def _from_pretrained(
    transformers: Any, name: str, dtype: torch.dtype | None, **options: Any
) -> tuple[Any, Any]:
    adapters = dict(options)  # With PEFT installed, it looks for one, and not as `options` say.
    options["trust_remote_code"] = False
    try:
        model, outcome = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype or "auto",
            output_loading_info=True,
            adapter_kwargs=adapters,
            **options,
        )
        tokenizer = None
        if not os.path.isdir(name) or any(map(_is_of_a_tokenizer, os.listdir(name))):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except Exception as error:  # Each file format and each library below has errors of its own.
        raise LoadingError(
            f"{name!r} cannot be loaded as a causal language model: {first_line(error)}"
        ) from error
    if missing := sorted(outcome["missing_keys"]):  # transformers would fill them at random.
        raise LoadingError(
            f"{name!r} lacks {len(missing)} of the weights of a {type(model).__name__},"
            f" such as {missing[0]}"
        )
    return model, tokenizer


def _is_of_a_tokenizer(file: str) -> bool:
    return file.startswith(("tokenizer", "vocab")) or file.endswith((".model", "tekken.json"))


def _check_hub(name: str) -> None:
    """Ask once, with a timeout of our own. `from_pretrained` may wait and retry for minutes."""
    import huggingface_hub as hub

    unknown = f"{name!r} is not a folder, and the hub has no such model that you may read"
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=_HUB_SECONDS)
    except hub.errors.HFValidationError as error:
        raise LoadingError(f"{name!r} is neither a folder nor a name like owner/model") from error
    except Exception as error:  # The type of a network error depends on the hub's HTTP library.
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise LoadingError(unknown) from error
        raise HubUnreachableError(
            f"{name} is not on this machine, and the hub cannot be reached ({type(error).__name__})"
        ) from error


def encode(tokenizer: Any, prompt: str | Sequence[Mapping[str, Any]]) -> list[int]:
    """Return the tokens of a text or a conversation, in the chat template if there is one."""
    if isinstance(prompt, str):
        if not tokenizer.chat_template:
            return tokenizer(prompt)["input_ids"]
        prompt = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True)["input_ids"]


def cache_argument(model: nn.Module) -> str:
    """Return the name under which a model takes its cache."""
    inner = next((m for m in model.modules() if hasattr(type(m), "main_input_name")), model)
    names = inspect.signature(type(inner).forward).parameters
    return "cache" if "cache" in names else "past_key_values"
