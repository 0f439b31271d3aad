"""The public API for plugins. A backend imports this module, and nothing else of Kitchen's.

docs/backends.md shows how the parts fit.
"""

from kitchen.dispatch.autograd import Backward, Saved
from kitchen.dispatch.call import Call
from kitchen.dispatch.disk import cached
from kitchen.dispatch.hooks import hookimpl
from kitchen.dispatch.kernel import Backend, Candidate, Guarantee, Kernel
from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op, ops
from kitchen.dispatch.predicates import (
    Predicate,
    aligned,
    dtypes,
    floats,
    max_rank,
    multiple_of,
    same_dtype,
    unit_stride,
)
from kitchen.dispatch.registry import register, unregister
from kitchen.ops.positions import inverse_frequencies

INVARIANT = Guarantee.INVARIANT
PORTABLE = Guarantee.PORTABLE

__all__ = [
    "INVARIANT",
    "PORTABLE",
    "Backend",
    "Backward",
    "Call",
    "Candidate",
    "Guarantee",
    "Kernel",
    "Op",
    "Predicate",
    "Saved",
    "TensorMeta",
    "aligned",
    "cached",
    "dtypes",
    "floats",
    "hookimpl",
    "inverse_frequencies",
    "max_rank",
    "multiple_of",
    "ops",
    "register",
    "same_dtype",
    "unit_stride",
    "unregister",
]
