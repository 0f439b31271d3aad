"""How far a result may lie from the exact one.

A kernel computes in fp32 and rounds once. So it may be off by half a unit in the last place (ulp)
of its result, and beyond that by a few fp32 ulps of the largest term of its final sum. In a 16-bit
dtype the second part is tiny, and leaves no room for another rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kitchen.dispatch.call import Call

Results = Tensor | Sequence[Tensor | None]

_EXPONENT_BITS = 0x7FF << 52


class Arguments:
    """The arguments of a call as the op names them, with each float tensor in fp64.

    Each is an attribute, and `*arguments` gives them in order. `call` has the real dtypes.
    """

    def __init__(self, call: Call, values: Sequence[Any]) -> None:
        self.__dict__.update(zip(call.op.signature.names, values, strict=True))
        self._values = values
        self.call = call

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Accuracy:
    """The error bounds of an op. They hold for every backend. Integer results must be exact.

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
    """

    forward: float
    backward: float = 0.0
    _: KW_ONLY
    terms: Callable[[Arguments], Results] | None = None
    gradient_terms: Callable[..., Mapping[str, Tensor | None]] | None = None
    exact: Callable[[Arguments], Results] | None = None
    floor: float = 2.0**-126
    nan_for_infinity: bool = False


def ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the spacing of `dtype` at each of some fp64 values."""
    limits = torch.finfo(dtype)
    powers = (values.detach().view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return powers.clamp(min=limits.smallest_normal) * limits.eps


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp64 values to `dtype`, keep them in fp64, and let gradients pass unchanged."""
    result = values.clone()
    with torch.no_grad():
        result.copy_(values.to(dtype))
    return result
