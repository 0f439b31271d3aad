"""Reads the report of another machine, and compares the canonical run with its own."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.inputs import InputError, shown
from kitchen.dispatch.meta import dtype_name
from kitchen.integrations.patching.tensors import KERNEL_DTYPES
from kitchen.integrations.verification import comparison, drift, provenance, records
from kitchen.integrations.verification.comparison import Comparison
from kitchen.integrations.verification.records import File, Record
from kitchen.integrations.verification.report import (
    FORMAT,
    FORMAT_VERSION,
    Cell,
    Drift,
    Gradients,
    Report,
)
from kitchen.integrations.verification.settings import Guarantee
from kitchen.integrations.verification.tokens import Sequence

_DTYPES = {dtype_name(dtype): dtype for dtype in KERNEL_DTYPES}


@dataclass(frozen=True)
class Other:
    """What is needed of a stored report. `deterministic` is None for the stock model."""

    place: str
    passed: bool
    dtype: torch.dtype
    deterministic: Guarantee | None
    setup: tuple[Any, ...]
    weights: str
    config: dict[str, Any]
    sequences: list[Sequence]
    logprobs: Tensor
    gradients: dict[str, str] | None
    modules: dict[str, dict[str, str]]


def read(against: File | Report | Mapping[str, Any]) -> Other:
    if isinstance(against, str | os.PathLike):
        values = records.json_values(against, records.text_of(against))
        record = Record(os.fspath(against), values[0].value if len(values) == 1 else None)
    else:
        record = Record("`against`", against.to_json() if isinstance(against, Report) else against)
    data = record.value
    if not isinstance(data, Mapping) or data.get("format") != FORMAT:
        raise record.mistake("this is not a report of `kitchen verify`, as --report writes it")
    if data.get("format_version") != FORMAT_VERSION:
        raise record.mistake(
            f"its format_version is {shown(data.get('format_version'))}, but this Kitchen reads"
            f" {FORMAT_VERSION}"
        )
    try:
        return _parsed(record)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise record.mistake(f"the report is damaged ({type(error).__name__}: {error})") from None


def _parsed(record: Record) -> Other:
    data = record.value
    canonical, level = data["canonical"], data["settings"]["deterministic"]
    if canonical["logprobs"] is None:
        raise record.mistake("its canonical run failed, so there is nothing to compare with")
    sequences, logprobs = [], []
    for each in canonical["sequences"]:
        ids, prompt = record.token_ids("token_ids", each["token_ids"]), each["prompt_tokens"]
        if len(each["logprobs"]) != len(ids) - 1 or prompt not in range(1, len(ids)):
            raise ValueError("the lengths of a sequence do not fit together")
        sequences.append(Sequence(ids, int(prompt)))
        logprobs += [math.nan if value is None else value for value in each["logprobs"]]
    if len(sequences) < 2:
        raise ValueError("it has fewer than two sequences")
    if level not in (None, "invariant", "portable"):
        raise ValueError(f"its mode is {shown(level)}")
    return Other(
        place=record.place,
        passed=bool(data["passed"]),
        dtype=_DTYPES[data["settings"]["dtype"]],
        deterministic=level,
        setup=setup(data, data["cells"][0]["served"]),
        weights=data["model"]["weights"],
        config=dict(data["model"]["config"]),
        sequences=sequences,
        logprobs=torch.tensor(logprobs, dtype=torch.float32),
        gradients=None if canonical["gradients"] is None else dict(canonical["gradients"]),
        modules={name: dict(sides) for name, sides in canonical["modules"].items()},
    )


def setup(about: Mapping[str, Any], served: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return what made a canonical run: the machine, the device and the kernels."""
    return about["machine"], about["settings"]["device"], served


def cell(other: Other, here: Comparison, model: Mapping[str, Any]) -> Cell:
    """`model` is what this report says of its own."""
    run = here.canonical
    if run.logprobs is None:
        return Cell("against", (comparison.NO_CANONICAL,))
    problems, gradients, where = [], None, None
    # A tool that rewrote the report may have lost the sign of a zero.
    found = comparison.logprobs(run.logprobs + 0.0, other.logprobs + 0.0, here.tokens.answers)
    if not found.passed:
        problems.append("log-probabilities differ from the other report's")
        where = _first_drift(other, here)
    if run.gradients is None or other.gradients is None:
        problems.append(comparison.NO_GRADIENTS)
    else:
        names = comparison.differing(comparison.digests_of(run.gradients), other.gradients)
        gradients = Gradients(not names, len(other.gradients), len(names))
        if names:
            problems.append("gradients differ from the other report's")
            if found.passed:
                where = drift.of_gradients(names, run.recording, here.types)
    if model["weights"] != other.weights:
        problems.insert(0, "the other report was made with other weights")
    elif problems:
        problems += _likely_causes(other, here, model["config"])
    return Cell("against", tuple(problems), found, gradients, where)


def _first_drift(other: Other, here: Comparison) -> Drift | None:
    recording = here.canonical.recording
    ours = provenance.module_digests(recording)
    for point in recording.checksums:
        theirs = other.modules.get(point.module, {}).get(point.side)
        if theirs not in (None, ours[point.module][point.side]):
            return drift.at(point, here.types)
    return None


def _likely_causes(other: Other, here: Comparison, config: Mapping[str, Any]) -> list[str]:
    causes = []
    keys = set(comparison.differing(config, other.config)) - {"transformers_version", "dtype"}
    if keys:
        causes.append(f"the two configs differ in {', '.join(sorted(keys))}")
    if not here.settings.stock and {other.deterministic, here.settings.deterministic} != {
        "portable"
    }:
        causes.append("only portable mode promises the same bits elsewhere: use it for both")
    return causes
