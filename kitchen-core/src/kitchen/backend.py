"""The public API for plugins. A backend imports this module, and nothing else of Kitchen's.

docs/backends.md shows how the parts fit, and docs/plugin-api.md describes each.
"""

from kitchen.dispatch.autograd import Backward, Saved
from kitchen.dispatch.call import Call
from kitchen.dispatch.disk import cached, digest_of_files
from kitchen.dispatch.hooks import hookimpl
from kitchen.dispatch.kernel import Backend, Candidate, DeclinedError, Guarantee, Kernel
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
from kitchen.dispatch.processor import cpu_capabilities
from kitchen.dispatch.registry import register, unregister
from kitchen.native.limits import DESCRIBABLE
from kitchen.native.program import Program
from kitchen.native.view import View
from kitchen.ops.positions import inverse_frequencies
from kitchen.ops.precision import widen

INVARIANT = Guarantee.INVARIANT
PORTABLE = Guarantee.PORTABLE

#: The priority of a kernel that PyTorch's own operator beats. It still serves deterministic mode.
BELOW_TORCH = 40

__all__ = [
    "BELOW_TORCH",
    "DESCRIBABLE",
    "INVARIANT",
    "PORTABLE",
    "Backend",
    "Backward",
    "Call",
    "Candidate",
    "DeclinedError",
    "Guarantee",
    "Kernel",
    "Op",
    "Predicate",
    "Program",
    "Saved",
    "TensorMeta",
    "View",
    "aligned",
    "cached",
    "cpu_capabilities",
    "digest_of_files",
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
    "widen",
]
