"""The prompts: the user's own or the built-in ones, as tokens."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kitchen.dispatch.inputs import InputError, shown
from kitchen.integrations import loading
from kitchen.integrations.verification import records
from kitchen.integrations.verification.records import File, Record
from kitchen.integrations.verification.settings import is_number

_ID_KEYS = ("prompt_token_ids", "prompt_ids", "input_ids")
_KEYS = (*_ID_KEYS, "prompt", "messages", "question", "problem", "instruction", "text")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".yaml", ".yml", ".gz", ".zst")
# No prompt in plain text begins so, while "[INST]" and "{name}" are common. Or it is all token ids.
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*"|\s*\[[\s\d.,\[\]]*\Z')

# With their answers, these end on both sides of the edge of attention's first block of keys.
_BUILT_IN = (
    "A train leaves at 9:40 and covers 210 km at 84 km/h. When does it arrive?",
    "Why does bread rise?",
    "Write a Python function that takes a list of words and returns those that read the same"
    " backwards, longest first. Ignore case and punctuation, and explain in two sentences how it"
    " works.",
    "Translate into French: the cook salted the soup twice.",
)
_BUILT_IN_LENGTHS = (23, 5, 58, 14)


def read(prompts: File | Iterable[Any], key: str | None = None) -> list[Record]:
    """Return each prompt as a text, a list of messages or a tuple of token ids."""
    if isinstance(prompts, str | os.PathLike):
        found, origin = _from_file(prompts, key), os.fspath(prompts)
    else:
        found, origin = records.given("prompts", prompts), "`prompts`"
    if not found:
        raise InputError(f"{origin} holds no prompt, but must hold at least one")
    return [record._replace(value=_prompt(record, key)) for record in found]


def _from_file(file: File, key: str | None) -> list[Record]:
    suffix = Path(file).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{file} is a {suffix} file, but prompts must be text or JSON lines")
    text = records.text_of(file)
    if key is not None or suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return records.json_values(file, text)
    return records.lines(file, text)


def _prompt(record: Record, key: str | None) -> Any:
    name, value = "", record.value
    if isinstance(value, Mapping):
        name, value = record.field(_KEYS if key is None else [key])
        if not name:
            wanted = f"one of {', '.join(_KEYS)}, or name yours with --prompt-key or `prompt_key`"
            raise record.mistake(
                f"it has the keys {shown(list(record.value))}, but needs a value for"
                f" {wanted if key is None else repr(key)}"
            )
    elif key is not None:
        raise record.mistake(f"it must be an object with the key {key!r}, but is {shown(value)}")
    value = records.listed(value)
    if isinstance(value, str) and value.strip() and name not in _ID_KEYS:
        return value
    if name in _ID_KEYS or (isinstance(value, list) and value and is_number(value[0])):
        return record.token_ids(name or "the prompt", value)
    if isinstance(value, list) and value and all(map(records.is_message, value)):
        return value
    raise record.mistake(
        "a prompt must be some text, a list of token ids or a list of messages with a `role` and"
        f" a `content`, but is {shown(value)}"
    )


def encoded(prompts: list[Record], tokenizer: Any, vocabulary: int) -> list[Record]:
    """Return token ids. A lone prompt gets company, or a batch would prove nothing."""
    if len(prompts) < 2:
        built_in: list[Any] = list(_BUILT_IN)
        if tokenizer is None:
            draw = random.Random(0).random  # The one method whose sequence Python promises.
            built_in = [
                tuple(int(draw() * vocabulary) for _ in range(length))
                for length in _BUILT_IN_LENGTHS
            ]
        added = built_in[:1] if prompts else built_in
        prompts = [*prompts, *(Record("a built-in prompt", prompt) for prompt in added)]
    return [record._replace(value=_ids(record, tokenizer)) for record in prompts]


def _ids(record: Record, tokenizer: Any) -> tuple[int, ...]:
    ids = record.value
    if not isinstance(ids, tuple):
        if tokenizer is None:
            raise record.mistake("the model has no tokenizer, so a prompt must be token ids")
        try:
            ids = tuple(loading.encode(tokenizer, record.value))
        except Exception as error:  # A chat template is a program, and may raise anything.
            raise record.mistake(f"the tokenizer cannot read this prompt: {error}") from error
    if not ids:
        raise record.mistake("this prompt has no tokens, but needs at least one")
    return ids
