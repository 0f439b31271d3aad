"""The check of `portable`: every backend and machine gives the bits that were recorded."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from kitchen.dispatch.kernel import PORTABLE_ORDER, Guarantee
from kitchen.dispatch.meta import TensorMeta
from kitchen.testing.case import Case
from kitchen.testing.checks.promises import claims, label, narrowed, promised
from kitchen.testing.checks.trial import Finding, Material, Trial
from kitchen.testing.memory import bits, is_real
from kitchen.testing.subject import Subject
from kitchen.testing.variants import free_inputs, planted

FORMAT_VERSION = 1

#: Op -> case -> "(call)", the number of a result or the name of a gradient -> digest.
Digests = dict[str, dict[str, dict[str, str]]]

_CALL = "(call)"
_HOW = "record them with `kitchen check BACKEND --record-digests`"


def _digest(tensors: Iterable[Tensor], *scalars: object) -> str:
    """Return the first 64 bits of the SHA-256 of dtypes, shapes and row-major bytes."""
    summary = hashlib.sha256(repr(scalars).encode())
    for tensor in tensors:
        summary.update(str(TensorMeta.of(tensor)).encode())
        if tensor.numel():
            raw = bytearray(tensor.nbytes)
            integers = bits(tensor)
            torch.frombuffer(raw, dtype=integers.dtype).view(tensor.shape).copy_(integers)
            summary.update(raw)
    return summary.hexdigest()[:16]


def _call_digest(case: Case) -> str:
    problem = case.problem
    upstream = [grad for grad in problem.upstream if grad is not None]
    return _digest([*problem.values.values(), *upstream], *problem.call.scalars)


def _subnormal(value: Tensor) -> Tensor:
    """Clear the exponents in the first half of a tensor."""
    copy = value.clone(memory_format=torch.contiguous_format)
    fraction = round(1 / torch.finfo(value.dtype).eps) - 1
    integers = bits(copy).view(-1)
    integers[: len(integers) // 2] &= torch.iinfo(integers.dtype).min | fraction
    return copy


def cases(material: Material) -> Iterator[Case]:
    """Yield each sample, and each varied one again with unusual numbers in its first input."""
    for base in material.cases("base"):
        yield base
        problem = base.problem
        floats = [n for n in free_inputs(problem) if is_real(problem.values[n].dtype)]
        for name in floats[:1] if problem.sample.varied else ():
            value = problem.values[name]
            unusual = {
                "subnormal": _subnormal(value),
                # A NaN with its sign set shows whether the one that is stored is canonical.
                "nonfinite": planted(value, math.inf, -math.inf, -0.0, math.nan),
            }
            bits(unusual["nonfinite"]).view(-1)[-1:] = -1
            for variant, changed in unusual.items():
                yield Case(f"{base.name}.{variant}", "shape", problem.with_values({name: changed}))


def read(path: Path) -> Digests:
    if not path.exists():
        return {}
    stored = json.loads(path.read_text("utf-8"))
    found = (stored.get("format_version"), stored.get("order"))
    if found != (FORMAT_VERSION, PORTABLE_ORDER):
        raise ValueError(
            f"{path} has the format and order {found}, but must have"
            f" {(FORMAT_VERSION, PORTABLE_ORDER)}; delete it and {_HOW}"
        )
    digests: Digests = stored["ops"]
    return digests


def write(path: Path, digests: Digests) -> None:
    """Write one case to a line, so that a diff shows which bits moved."""

    def block(op: str) -> str:
        lines = [f"  {json.dumps(name)}: {json.dumps(one)}" for name, one in digests[op].items()]
        return f" {json.dumps(op)}: {{\n" + ",\n".join(lines) + "\n }"

    head = f'{{"format_version": {FORMAT_VERSION}, "order": {json.dumps(PORTABLE_ORDER)}, "ops": {{'
    text = head + "\n" + ",\n".join(map(block, sorted(digests))) + "\n}}\n"
    path.write_text(text, "utf-8", newline="\n")


def measure(case: Case, subject: Subject) -> dict[str, str]:
    """Return a case's digests. Portable kernels of the subject must serve all of it."""
    run = subject.run(case)
    records, tensors = promised(case, run, subject, Guarantee.PORTABLE)
    if len(records) != len(run.records):
        raise ValueError(
            f"{subject.name} cannot record {case.problem.call.op.name}/{case.name}: it needs"
            f" portable kernels for {', '.join(dict.fromkeys(r.op for r in run.records))}"
        )
    return {_CALL: _call_digest(case)} | {name: _digest([t]) for name, t in tensors.items()}


def changed(stored: dict[str, dict[str, str]], measured: dict[str, dict[str, str]]) -> list[str]:
    """Return the cases of an op whose call is the stored one, but whose bits are not."""
    return [
        case
        for case, found in measured.items()
        if (old := stored.get(case, {})).get(_CALL) == found[_CALL]
        and any(old.get(name, digest) != digest for name, digest in found.items())
    ]


def _portable(case: Case, subject: Subject, stored: dict[str, str] | None) -> Finding:
    case = narrowed(case, subject, Guarantee.PORTABLE)
    run = subject.run(case)
    records, tensors = promised(case, run, subject, Guarantee.PORTABLE)
    if not records:
        return Finding([record for record in run.records if not subject.served(record)])
    if stored is None:
        return Finding(records, f"no digests are stored for this case; {_HOW}")
    if stored[_CALL] != _call_digest(case):
        return Finding(records, f"the sample has changed since its digests were stored; {_HOW}")
    faults = [
        f"{label(name)} has the digest {found}, but must have {stored.get(name)}"
        for name, tensor in tensors.items()
        if (found := _digest([tensor])) != stored.get(name)
    ]
    return Finding(records, "; ".join(faults) or None)


def portable(material: Material, subject: Subject) -> Iterator[Trial]:
    """Results and gradients have the stored digests."""
    if claims(material, subject, Guarantee.PORTABLE):
        path = material.samples.digests
        stored = read(path).get(material.op.name, {}) if path else {}
        for case in cases(material):
            yield case.name, functools.partial(_portable, case, subject, stored.get(case.name))
