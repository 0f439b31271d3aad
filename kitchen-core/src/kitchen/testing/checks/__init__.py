"""The checks. Each takes the cases of an op and the kernels under test, and yields trials."""

from kitchen.testing.checks import digests, guards, in_place, invariance, library, refusals, results
from kitchen.testing.checks.trial import Check

#: In the order in which they run. `memory` is first, as it alone survives a stray write.
CHECKS: dict[str, Check] = {
    "memory": guards.memory,
    "inputs": guards.inputs,
    "values": results.values,
    "gradients": results.gradients,
    "nonfinite": results.nonfinite,
    "layout": results.layout,
    "in_place": in_place.in_place,
    "invalid": refusals.invalid,
    "opcheck": library.opcheck,
    "invariant": invariance.invariant,
    "portable": digests.portable,
}
