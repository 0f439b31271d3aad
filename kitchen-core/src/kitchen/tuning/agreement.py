"""Whether a kernel's results are the default's, but for roundings.

This is no conformance test. It keeps a kernel that is fast because it is wrong from winning.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kitchen.dispatch.call import Call
from kitchen.testing.memory import bits, is_real

# The difference allowed in norm, by the coarsest dtype of a call. In 16 bits that is two units in
# the last place, since attention rounds its weights too. In fp32 it is for long sums in two orders.
_TOLERANCES = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9}
_FINE_TOLERANCE = 2.0**-14
# One element may be off by this many tolerances of the largest, so that a wrong tail shows.
_SINGLE = 2
# The tuner's data is of size 1. This much may be left where terms cancel, and the true result is 0.
_CANCELLED = 2.0**-16
_CHUNK = 1 << 20


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    return (chunk.float() for chunk in tensor.reshape(-1).split(_CHUNK))


def has_nan(results: Sequence[Tensor | None]) -> bool:
    return any(r is not None and is_real(r.dtype) and bool(r.isnan().any()) for r in results)


def fault(call: Call, found: Sequence[Tensor | None], due: Sequence[Tensor | None]) -> str | None:
    """Say how results differ from those of the default, if they do."""
    dtypes = {meta.dtype for meta in call.tensors + call.outputs if meta is not None}
    tolerance = max(_TOLERANCES.get(dtype, _FINE_TOLERANCE) for dtype in dtypes)
    for number, (ours, theirs) in enumerate(zip(found, due, strict=True)):
        if ours is None or theirs is None or torch.equal(bits(ours), bits(theirs)):
            continue
        name = f"result {number}" if len(due) > 1 else "result"
        if not is_real(theirs.dtype):
            return f"its {name} has other codes"
        error = _error(ours, theirs)
        if not error <= tolerance:
            return f"its {name} is off by {error:.2g}, where {tolerance:.2g} is allowed"
    return None


def _error(found: Tensor, due: Tensor) -> float:
    """Return the relative difference: in norm, or of the worst element if that is more."""
    off = size = worst = largest = 0.0
    for ours, theirs in zip(_chunks(found), _chunks(due), strict=True):
        difference = (ours - theirs).masked_fill_(ours == theirs, 0).abs_()
        if not math.isfinite(peak := difference.max().item()):
            return math.inf
        sizes = theirs.nan_to_num(0, 0, 0).abs_()
        off, size = math.hypot(off, difference.norm()), math.hypot(size, sizes.norm())
        worst, largest = max(worst, peak), max(largest, sizes.max().item())
    if worst <= _CANCELLED:
        return 0.0
    return max(off / size, worst / largest / _SINGLE) if size else math.inf
