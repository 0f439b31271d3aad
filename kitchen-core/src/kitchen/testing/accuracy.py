"""How far a result may lie from the exact one.

A kernel computes in fp32 and rounds once. So it may be off by half a unit in the last place (ulp)
of its result, and beyond that by a few fp32 ulps of the largest term of its final sum. In a 16-bit
dtype the second part is tiny, and leaves no room for another rounding. An op that admits one says
how much it may cost, as the `slack` of its `Terms`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kitchen.dispatch.call import Call

Results = Tensor | Sequence[Tensor | None]

#: Marks elements of arguments, by name, and of results or their upstream gradients, by number.
Marks = Mapping[Any, Tensor | None]

_EXPONENT_BITS = 0x7FF << 52


class Arguments:
    """The arguments of a call as the op names them, with each float tensor and dtype in fp64.

    Each is an attribute, and `*arguments` gives them in order. `call` has the real dtypes.
    `upstream` has the gradient of each of the op's results: zeros for one that is left unused, and
    None for one that is absent.
    """

    def __init__(self, call: Call, values: Sequence[Any], upstream: Sequence[Any] = ()) -> None:
        self.__dict__.update(zip(call.op.signature.names, values, strict=True))
        self._values = values
        self.call = call
        self.upstream = upstream

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Terms:
    """The sizes of some terms, and an absolute error for roundings that a kernel may add."""

    sizes: Tensor
    slack: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Terms:
        return Terms(function(self.sizes), function(self.slack))


Sizes = Tensor | Terms | None


@dataclass(frozen=True)
class Accuracy:
    """The error bounds of an op. They hold for every backend.

    Integers and fp8 codes must be exact, but for the `slack` of their terms.

    Attributes:
        forward, backward: The error allowed beyond the final rounding, in fp32 ulps of the terms.
        terms: Returns, for each element of each result, the size of the largest term of its
            final sum. The exact result always counts as a term, and by default is the only one.
        gradient_terms: The same for gradients, by the name of the argument. It also takes the
            absolute upstream gradient of each result. Where an argument was broadcast, the kit
            adds up the terms of all the elements that share it.
        exact: Returns the exact results, differentiably. It defaults to the op's reference, and
            is needed only where the op's definition names a rounding on the way.
        floor: An absolute error that is always allowed, for underflow.
        nan_for_infinity: A result may be NaN where the exact one is infinite.
        selects: The op selects terms away where autograd would multiply them by zero. So once
            NaN or infinity is planted, the exact gradients come from the op's own backward pass.
        spreads: Marks the results and gradients that a kernel without a guarantee may turn into
            NaN, given the NaN and infinities among the arguments.
    """

    forward: float
    backward: float = 0.0
    _: KW_ONLY
    terms: Callable[[Arguments], Tensor | Sequence[Sizes]] | None = None
    gradient_terms: Callable[..., Mapping[str, Sizes]] | None = None
    exact: Callable[[Arguments], Results] | None = None
    floor: float = 2.0**-126
    nan_for_infinity: bool = False
    selects: bool = False
    spreads: Callable[[Arguments], Marks] | None = None


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the spacing of `dtype` at each of some fp64 values."""
    limits = torch.finfo(dtype)
    powers = (values.detach().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return powers.clamp(min=limits.smallest_normal) * limits.eps


def rounding(dtype: torch.dtype) -> tuple[float, float]:
    """Return the relative error of a rounding from fp32 to `dtype`, and its absolute error at 0."""
    limits = torch.finfo(dtype)
    if limits.bits >= 32:
        return 0.0, 0.0
    return limits.eps / 2, limits.eps * limits.smallest_normal


def finite(values: Tensor) -> Tensor:
    """Put 0 for NaN and infinity, so that they do not void the terms of other elements."""
    return values.nan_to_num(0.0, 0.0, 0.0)


def scattered(left: Tensor, right: Tensor) -> Tensor:
    """Return the error of `left @ right` if each term has a relative error of its own, up to 1.

    Such errors add as squares, and three times their root is over five standard deviations.
    """
    return torch.minimum(left.abs() @ right.abs(), 3 * (left.square() @ right.square()).sqrt())


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp64 values to `dtype`, keep them in fp64, and let gradients pass unchanged."""
    result = values.clone()
    with torch.no_grad():
        result.copy_(values.to(dtype))
    return result
