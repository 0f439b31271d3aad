"""Everything that the kit needs to know about one op."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from kitchen.dispatch.call import Call
from kitchen.dispatch.op import Op
from kitchen.testing.accuracy import Accuracy, Arguments, Marks
from kitchen.testing.sample import Invalid, Sample


@dataclass(frozen=True, eq=False)
class Samples:
    """What an op's `samples="module:attribute"` names.

    Attributes:
        valid: Calls that must work. Variants are derived from them.
        accuracy: The error bounds.
        invalid: Calls that must be refused.
        flops: Returns the floating-point operations of a forward call.
        digests: The file that holds the bits which portable kernels must reproduce.
        row_major: Results are row-major, and do not take the axis order of the first input.
        unused: Marks the elements of arguments and upstream gradients that are masked or unused.
            NaN there must change nothing.
        idle: An input whose rows take no part in the backward pass, whatever they hold, where
            their upstream gradients are all zero.
    """

    valid: Sequence[Sample]
    accuracy: Accuracy
    _: KW_ONLY
    invalid: Sequence[Invalid] = ()
    flops: Callable[[Call], int] | None = None
    digests: Path | None = None
    row_major: bool = False
    unused: Callable[[Arguments], Marks] | None = None
    idle: str | None = None

    def __post_init__(self) -> None:
        if not self.valid:
            raise ValueError("`valid` is empty, but needs at least one sample")
        for names in ([s.name for s in self.valid], [s.name for s in self.invalid]):
            if repeated := sorted({name for name in names if names.count(name) > 1}):
                raise ValueError(f"each sample needs its own name, but {repeated} are used twice")


def samples_of(op: Op) -> Samples | None:
    """Return an op's samples. A backward op has none: those of its forward op reach it."""
    if op.samples is None:
        return None
    samples = pkgutil.resolve_name(op.samples)
    if not isinstance(samples, Samples):
        came = type(samples).__name__
        raise TypeError(f"{op.samples} must be a kitchen.testing.Samples, but is {came}")
    return samples
