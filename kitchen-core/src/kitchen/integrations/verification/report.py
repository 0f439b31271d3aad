"""The result of `verify`, and its stored form. docs/verify.md describes that form, a promise."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = "kitchen verification"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Logprobs:
    """A cell's log-probabilities against those that it is compared with.

    Attributes:
        differing: How many of the `tokens` have other bits.
        kl: The mean of `ratio - 1 - log(ratio)` over the answers' tokens. The ratio is the
            probability that is expected over the cell's own, as a trainer's over a rollout's.
        clipped: The share of those ratios outside [0.8, 1.2].
        tolerance: None where the bits must be the same.
    """

    passed: bool
    tokens: int
    differing: int
    largest: float
    rms: float
    kl: float
    clipped: float
    tolerance: float | None = None

    def __str__(self) -> str:
        if self.tolerance is not None:
            return f"{'close' if self.passed else 'too far'}: rms {self.rms:.2g}"
        if self.differing:
            return f"{self.differing} of {self.tokens} differ"
        return "same bits" if self.passed else "not finite"


@dataclass(frozen=True)
class Gradients:
    """A cell's gradients against those that it is compared with.

    Attributes:
        differing: How many of the `parameters` have a gradient with other bits. None against fp32.
        error: An estimate of the largest relative error in norm, if there is one.
        tolerance: None where the bits must be the same.
    """

    passed: bool
    parameters: int
    differing: int | None
    error: float | None = None
    median_error: float | None = None
    tolerance: float | None = None

    def __str__(self) -> str:
        if self.differing is None:
            return f"{'close' if self.passed else 'too far'}: median {self.median_error:.2g}"
        if not self.differing:
            return "same bits" if self.passed else "not finite"
        if self.passed:
            return "only within tolerance"
        return f"{self.differing} of {self.parameters} differ"


@dataclass(frozen=True)
class Drift:
    """Where a cell first parts from what it is compared with.

    Attributes:
        module: Its name, as in `named_modules`.
        kind: "output" if the module's output differs and nothing before it does. "inside" if its
            own code has made the input of its child `before` differ. "gradient" if only gradients
            differ, and this is the last module with such a parameter. "not finite" for the first
            NaN or infinity, and "accuracy" for the first layer that is beyond the tolerance.
        sequence: With `position`, the first token at which it differs there, counting from 0.
    """

    module: str
    type: str
    kind: Literal["output", "inside", "gradient", "not finite", "accuracy"]
    before: str | None = None
    sequence: int | None = None
    position: int | None = None

    def __str__(self) -> str:
        module = f"{self.module or 'the model'} ({self.type})"
        text = {
            "output": f"the output of {module} drifts first",
            "inside": f"{module} drifts first, in its own code before it calls {self.before}",
            "gradient": f"going backward, the gradient of {module} drifts first",
            "not finite": f"the output of {module} is the first that is not finite",
            "accuracy": f"{module} is the first layer beyond the tolerance",
        }[self.kind]
        if self.sequence is None:
            return text
        return f"{text}, at token {self.position} of sequence {self.sequence}"


@dataclass(frozen=True)
class Layer:
    """`error` is the root mean square, over tokens, of its output's relative error in norm."""

    module: str
    error: float


@dataclass(frozen=True)
class Cell:
    """One way to run the model, and how that came out.

    Attributes:
        problems: Why it is red. It is green if there is none.
        logprobs: None if it could not run, or is the canonical run.
        gradients: None also if it does not train.
        served: The kernels that served each op.
    """

    name: str
    problems: tuple[str, ...] = ()
    logprobs: Logprobs | None = None
    gradients: Gradients | None = None
    drift: Drift | None = None
    layers: tuple[Layer, ...] = ()
    served: dict[str, list[str]] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.problems

    def row(self) -> tuple[str, ...]:
        """Return its entries under `COLUMNS`.

        :meta private:
        """
        found, figures = self.logprobs, ("", "", "")
        if found is not None:
            figures = (f"{found.largest:.2g}", f"{found.kl:.2g}", f"{found.clipped:.1%}")
        verdict = "green" if self.passed else "RED"
        return (self.name, verdict, str(found or "-"), str(self.gradients or "-"), *figures)


COLUMNS = ("cell", "", "log-probabilities", "gradients", "largest difference", "KL", "clipped")


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `verify`. Printed, it has a row for each cell and the reasons of red ones.

    Attributes:
        cells: By name, in the order in which they ran.
        notes: What qualifies the verdict, and does not make it red.
        provenance: The model, the settings and the machine.
        canonical: The sequences, with the canonical run's log-probabilities and digests.
    """

    cells: dict[str, Cell]
    notes: tuple[str, ...]
    provenance: dict[str, Any]
    canonical: dict[str, Any]

    @property
    def passed(self) -> bool:
        return all(cell.passed for cell in self.cells.values())

    def heading(self) -> str:
        """:meta private:"""
        model, settings = self.provenance["model"], self.provenance["settings"]
        mode = "stock" if settings["stock"] else f"{settings['deterministic']} mode"
        return f"{model['name']}: {settings['dtype']} on {settings['device']}, {mode}"

    def verdict(self) -> str:
        """:meta private:"""
        red = sum(not cell.passed for cell in self.cells.values())
        if red:
            return f"Red: {red} of {len(self.cells)} cells"
        return f"Green: all {len(self.cells)} cells"

    def findings(self) -> dict[str, list[str]]:
        """Return each drift and each problem once, with the cells that have it.

        :meta private:
        """
        found: dict[str, list[str]] = {}
        for cell in self.cells.values():
            if cell.drift:
                found.setdefault(str(cell.drift), []).append(cell.name)
        for cell in self.cells.values():
            for problem in cell.problems:
                found.setdefault(problem, []).append(cell.name)
        return found

    def served(self) -> dict[str, list[str]]:
        """Return the ops that each kernel served, in any cell.

        :meta private:
        """
        ops: dict[str, set[str]] = {}
        for cell in self.cells.values():
            for op, kernels in cell.served.items():
                for kernel in kernels:
                    ops.setdefault(kernel, set()).add(op)
        return {kernel: sorted(ops[kernel]) for kernel in sorted(ops)}

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, for `json.dump`. A number that is not finite is None there."""
        cells = [
            {"name": cell.name, "passed": cell.passed, **dataclasses.asdict(cell)}
            for cell in self.cells.values()
        ]
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, "passed": self.passed}
        body = {"notes": self.notes, "cells": cells, "canonical": self.canonical}
        return _plain(head | self.provenance | body)

    def to_html(self) -> str:
        """Return one page that needs no other file."""
        from kitchen.integrations.verification import page  # It imports this module.

        return page.render(self)

    def __repr__(self) -> str:
        rows = [COLUMNS, *(cell.row() for cell in self.cells.values())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        grid = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        findings = [f"{', '.join(cells)}: {text}" for text, cells in self.findings().items()]
        return "\n".join([self.heading(), *grid, *findings, *self.notes, self.verdict()])


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
