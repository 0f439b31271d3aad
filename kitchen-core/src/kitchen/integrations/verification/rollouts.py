"""Reads the token ids and log-probabilities that an engine recorded."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kitchen.dispatch.inputs import InputError, shown
from kitchen.integrations.verification import records
from kitchen.integrations.verification.records import File, Record
from kitchen.integrations.verification.settings import is_number
from kitchen.integrations.verification.tokens import Sequence

FORMAT_VERSION = 1

_PROMPT_KEYS = ("prompt_token_ids", "prompt_ids")
_TOKEN_KEYS = ("token_ids", "completion_ids", "response_ids", "output_ids")
_LOGPROB_KEYS = ("logprobs", "log_probs")
# An engine's rounding may lift a certain token's log-probability a little above 0.
_HIGHEST = 1e-3


class Rollout(NamedTuple):
    """`logprobs` has an entry for each token but the first, and None where none is recorded."""

    place: str
    sequence: Sequence
    logprobs: list[float | None]


def read(rollout: File | Iterable[Mapping[str, Any]]) -> list[Rollout]:
    if isinstance(rollout, str | os.PathLike):
        found, origin = records.json_values(rollout, records.text_of(rollout)), os.fspath(rollout)
    else:
        found, origin = records.given("rollout", rollout), "`rollout`"
    rollouts = [_rollout(record) for record in found]
    if not judged(rollouts):
        raise InputError(f"{origin} holds no log-probability, but must hold at least one")
    return rollouts


def judged(rollouts: list[Rollout]) -> list[Rollout]:
    return [each for each in rollouts if any(value is not None for value in each.logprobs)]


def left_out(rollouts: list[Rollout]) -> int:
    """Count the answers' tokens that have null, which is how some libraries write a NaN."""
    return sum(each.logprobs[each.sequence.prompt - 1 :].count(None) for each in rollouts)


def _rollout(record: Record) -> Rollout:
    if not isinstance(record.value, Mapping):
        raise record.mistake(f"a rollout must be an object, but is {shown(record.value)}")
    if (version := record.field(["format_version"])[1]) not in (None, FORMAT_VERSION):
        raise record.mistake(
            f"its format_version is {shown(version)}, but this Kitchen reads {FORMAT_VERSION}"
        )
    for keys in (_TOKEN_KEYS, _LOGPROB_KEYS):
        if not record.field(keys)[0]:
            raise record.mistake(
                f"it has the keys {shown(list(record.value))}, but needs a value for {keys[0]}"
            )
    name, value = record.field(_PROMPT_KEYS)
    prompt = record.token_ids(name, value) if name else ()
    name, value = record.field(_TOKEN_KEYS)
    if not prompt and name != _TOKEN_KEYS[0]:
        raise record.mistake(f"it has {name}, and so needs {_PROMPT_KEYS[0]} too")
    ids, logprobs = record.token_ids(name, value), _logprobs(record)
    if not prompt and len(logprobs) == len(ids) - 1:
        logprobs.insert(0, None)
    if len(logprobs) != len(ids):
        raise record.mistake(
            f"it has {len(ids)} {name} and {len(logprobs)} logprobs, but needs one for each token"
        )
    logprobs = [*[None] * len(prompt), *logprobs]
    if logprobs and logprobs[0] is not None:
        raise record.mistake(
            "the first token of a sequence has no log-probability: give the tokens before it as"
            f" {_PROMPT_KEYS[0]}, or null in its place"
        )
    first = next((index for index, value in enumerate(logprobs) if value is not None), 1)
    sequence = Sequence(prompt + ids, len(prompt) or first, _temperature(record))
    return Rollout(record.place, sequence, logprobs[1:])


def _logprobs(record: Record) -> list[float | None]:
    name, value = record.field(_LOGPROB_KEYS)
    values = records.listed(value)
    if not isinstance(values, list):
        raise record.mistake(f"{name} must be a list of numbers, but is {shown(values)}")
    for each in values:
        if each is not None and not is_number(each):
            raise record.mistake(
                f"{name} must hold one number or null for each token, but has {shown(each)}"
            )
        if each is not None and each > _HIGHEST:
            raise record.mistake(f"{name} has {shown(each)}, but a log-probability is at most 0")
    return list(values)


def _temperature(record: Record) -> float:
    name, value = record.field(["temperature"])
    if not name:
        return 1.0
    if not is_number(value) or not 0 < value < math.inf:
        raise record.mistake(
            f"temperature is {shown(value)}, but must be above 0. Leave it out if the"
            " log-probabilities are those of the logits as they are, as in greedy decoding"
        )
    return float(value)
