"""Turns a run into a cell: compares its results, and says what makes it red."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kitchen.dispatch import modes, registry
from kitchen.integrations.patching.report import some
from kitchen.integrations.verification import drift
from kitchen.integrations.verification.digests import Summary
from kitchen.integrations.verification.report import Cell, Drift, Gradients, Logprobs
from kitchen.integrations.verification.rollouts import Rollout
from kitchen.integrations.verification.running import Run
from kitchen.integrations.verification.settings import Settings
from kitchen.integrations.verification.tokens import Tokens

#: For the root mean square of the errors against fp32. docs/verify.md has measured errors.
ACCURACY = {torch.bfloat16: 0.2, torch.float16: 0.025, torch.float32: 1e-3}
# In units of that tolerance: a token's error, and the relative errors of a layer and a gradient.
# A few gradients are mostly cancellation, so the median of all is held to the tolerance itself.
_TOKEN, _LAYER, _GRADIENT = 10, 0.5, 4
#: For the relative error of each parameter's gradient, where chunks have changed its bits.
CHUNKED_GRADIENTS = {torch.bfloat16: 0.05, torch.float16: 0.01, torch.float32: 1e-4}

NOT_FINITE = "some log-probabilities are not finite"
OTHER_LOGPROBS = "log-probabilities differ from the canonical run's"
OTHER_GRADIENTS = "gradients differ from the canonical run's"
NO_CANONICAL = "the canonical run gave nothing to compare with"
NO_GRADIENTS = "one of the two runs has no gradients to compare"

_CLIP = (0.8, 1.2)


def logprobs(
    found: Tensor, expected: Tensor, answers: Tensor, tolerance: float | None = None
) -> Logprobs:
    """`tolerance` is for the largest difference."""
    differing = int((found.view(torch.int32) != expected.view(torch.int32)).sum())
    gaps = expected.double() - found.double()
    largest, sampled = float(gaps.abs().max()), gaps[answers]
    inside = (sampled.exp() >= _CLIP[0]) & (sampled.exp() <= _CLIP[1])
    return Logprobs(
        passed=largest <= (tolerance or 0) and not (differing and tolerance is None),
        tokens=len(found),
        differing=differing,
        largest=largest,
        rms=float(gaps.square().mean().sqrt()),
        kl=float((sampled.expm1() - sampled).mean()),
        clipped=float((~inside).double().mean()),
        tolerance=tolerance,
    )


def differing(found: Mapping[str, str], expected: Mapping[str, str]) -> list[str]:
    return [name for name in {**expected, **found} if found.get(name) != expected.get(name)]


def digests_of(gradients: Mapping[str, Summary]) -> dict[str, str]:
    return {name: summary.digest for name, summary in gradients.items()}


def _errors(found: Mapping[str, Summary], expected: Mapping[str, Summary]) -> dict[str, float]:
    """Estimate each gradient's relative error. It is infinite if one is missing or not finite."""

    def size(sketch: Tensor) -> float:
        return float(sketch.double().square().mean().sqrt().nan_to_num(math.inf, math.inf))

    sizes = {name: size(each.sketch) for name, each in expected.items()}
    # A gradient that is 0 in theory, like that of the keys' bias, is nothing but rounding.
    floor = statistics.median(sizes.values()) / 10 or 1e-30
    errors = dict.fromkeys({**expected, **found}, math.inf)
    for name in found.keys() & expected.keys():
        if (gap := size(found[name].sketch - expected[name].sketch)) < math.inf:
            errors[name] = gap / max(sizes[name], floor)
    return errors


def missing_backends(settings: Settings) -> list[str]:
    """Say why each backend that was asked for cannot serve. `kitchen.use` would pass some by."""
    problems = []
    for name in settings.backends:
        info = next((i for i in registry.backends() if i.name == name.partition(".")[0]), None)
        if info is None:
            problems.append(f"the backend {name} is not installed")
        elif not info.available:
            problems.append(f"the backend {name} is {info.status}: {info.reason}")
        elif info.devices is not None and settings.device.type not in info.devices:
            problems.append(f"the backend {name} does not serve {settings.device.type} tensors")
        else:
            try:
                modes.check_backend_name(name)
            except ValueError as error:
                problems.append(str(error))
    return problems


@dataclass(frozen=True)
class Comparison:
    """Holds what the cells are compared with."""

    canonical: Run
    tokens: Tokens
    types: drift.Types
    settings: Settings

    def alone(self, name: str, run: Run) -> Cell:
        """Return the cell for what a run shows by itself."""
        problems, where = [*run.problems, *self._fallbacks(run)], None
        if run.logprobs is not None and not run.logprobs.isfinite().all():
            problems.append(NOT_FINITE)
            if (module := run.recording.not_finite) is not None:
                where = Drift(module, self.types[module], "not finite")
        if run.gradients is not None:
            if broken := [name for name, each in run.gradients.items() if not each.finite]:
                problems.append(f"the gradient is not finite for {some(broken)}")
            elif not any(each.sketch.any() for each in run.gradients.values()):
                problems.append("no parameter has a gradient other than 0")
        served = {op: sorted(run.served[op]) for op in sorted(run.served)}
        return Cell(name, tuple(problems), drift=where, served=served, seconds=run.seconds)

    def _fallbacks(self, run: Run) -> list[str]:
        named = set(self.settings.backends)
        ops: dict[str, list[str]] = {}
        for op, kernels in sorted(run.served.items()):
            for kernel in sorted(kernels):
                backend = kernel.partition(".")[0]
                if not {kernel, backend} & named and (named or backend in registry.builtin):
                    ops.setdefault(kernel, []).append(op)
        return [f"a fallback: {kernel} served {', '.join(ops[kernel])}" for kernel in ops]

    def bitwise(self, name: str, run: Run, gradient_tolerance: float | None = None) -> Cell:
        cell, canonical = self.alone(name, run), self.canonical
        if run.logprobs is None:
            return cell
        if canonical.logprobs is None:
            return with_problems(cell, NO_CANONICAL)
        found = logprobs(run.logprobs, canonical.logprobs, self.tokens.answers)
        layers = drift.by_layer(run.recording, canonical.recording)
        cell = dataclasses.replace(cell, logprobs=found, layers=layers)
        if found.differing:
            where = drift.first(run.recording, canonical.recording, self.tokens, self.types)
            cell = dataclasses.replace(
                with_problems(cell, OTHER_LOGPROBS), drift=where or cell.drift
            )
        if run.gradients is None:
            return cell
        if not canonical.gradients:
            return with_problems(cell, NO_CANONICAL)
        return self._with_gradients(cell, run.gradients, canonical.gradients, gradient_tolerance)

    def _with_gradients(
        self,
        cell: Cell,
        found: Mapping[str, Summary],
        expected: Mapping[str, Summary],
        tolerance: float | None,
    ) -> Cell:
        names = differing(digests_of(found), digests_of(expected))
        errors = list(_errors(found, expected).values()) if names else [0.0]
        error, median = max(errors), statistics.median(errors)
        agree = not names or (tolerance is not None and error <= tolerance)
        passed = agree and all(each.finite for each in found.values())
        gradients = Gradients(passed, len(expected), len(names), error, median, tolerance)
        cell = dataclasses.replace(cell, gradients=gradients)
        if agree:
            return cell
        return self._blaming(with_problems(cell, OTHER_GRADIENTS), names)

    def _blaming(self, cell: Cell, parameters: list[str]) -> Cell:
        """Gradients say where a cell drifts only if its forward pass does not."""
        if cell.drift or not (cell.logprobs and cell.logprobs.passed):
            return cell
        where = drift.of_gradients(parameters, self.canonical.recording, self.types)
        return dataclasses.replace(cell, drift=where)

    def accuracy(self, judge: Run, tolerance: float) -> Cell:
        """Hold the canonical run to the fp32 model's."""
        cell, canonical = self.alone("accuracy", judge), self.canonical
        if judge.logprobs is None or canonical.logprobs is None:
            return with_problems(cell, NO_CANONICAL)
        found = logprobs(canonical.logprobs, judge.logprobs, self.tokens.answers)
        close = found.rms <= tolerance and found.largest <= _TOKEN * tolerance
        found = dataclasses.replace(found, passed=close, tolerance=tolerance)
        layers = drift.by_layer(canonical.recording, judge.recording)
        cell = dataclasses.replace(cell, logprobs=found, layers=layers)
        if not close:
            cell = with_problems(
                cell,
                f"log-probabilities are {found.rms:.2g} from the fp32 model's in root mean square"
                f" and {found.largest:.2g} at most, but {tolerance:g} and"
                f" {_TOKEN * tolerance:g} are allowed",
            )
        if far := next((layer for layer in layers if not layer.error <= _LAYER * tolerance), None):
            problem = (
                f"a layer's output has a relative error of {far.error:.2g} against fp32, but"
                f" {_LAYER * tolerance:g} is allowed"
            )
            where = Drift(far.module, self.types[far.module], "accuracy")
            cell = dataclasses.replace(with_problems(cell, problem), drift=where)
        if not (canonical.gradients and judge.gradients):
            return with_problems(cell, NO_GRADIENTS)
        errors = _errors(canonical.gradients, judge.gradients)
        return self._with_gradient_errors(cell, errors, tolerance)

    def _with_gradient_errors(self, cell: Cell, errors: dict[str, float], tolerance: float) -> Cell:
        median, largest = statistics.median(errors.values()), max(errors.values())
        allowed = _GRADIENT * tolerance if median <= tolerance else tolerance
        far = [name for name in errors if errors[name] > allowed]
        gradients = Gradients(not far, len(errors), None, largest, median, tolerance)
        cell = dataclasses.replace(cell, gradients=gradients)
        if not far:
            return cell
        problem = (
            f"gradients have relative errors against fp32 of {median:.2g} in the median and"
            f" {largest:.2g} for {max(errors, key=errors.__getitem__)}, but {tolerance:g} and"
            f" {_GRADIENT * tolerance:g} are allowed"
        )
        return self._blaming(with_problems(cell, problem), far)

    def rollout(self, run: Run, rollouts: list[Rollout], tolerance: float, at: Tokens) -> Cell:
        """Hold an engine's log-probabilities to those of a run on their tokens `at`."""
        recorded = [value for each in rollouts for value in each.logprobs]
        cell = self.alone("rollout", run)
        if run.logprobs is None:
            return cell
        slots = [slot for slot, value in enumerate(recorded) if value is not None]
        # JSON may have lost the sign of a zero, and adding 0 drops it on both sides.
        theirs = torch.tensor([recorded[slot] for slot in slots], dtype=torch.float32) + 0.0
        ours = run.logprobs[slots] + 0.0
        found = logprobs(theirs, ours, torch.ones(len(slots), dtype=torch.bool), tolerance or None)
        cell = dataclasses.replace(cell, logprobs=found)
        if found.passed:
            return cell
        worst = int((theirs - ours).abs().nan_to_num(torch.inf).argmax())
        sequence, position = at.place(slots[worst])
        return with_problems(
            cell,
            f"recorded log-probabilities differ from the model's, most in"
            f" {rollouts[sequence].place}, at token {position + 1} from 0 of prompt and answer:"
            f" {theirs[worst]:.9g} against {ours[worst]:.9g}",
        )


def with_problems(cell: Cell, *problems: str) -> Cell:
    return dataclasses.replace(cell, problems=tuple(dict.fromkeys((*cell.problems, *problems))))
