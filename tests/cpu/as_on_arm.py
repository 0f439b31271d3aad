"""This CPU's kernels as a backend, all marked untested as those for NEON are."""

import dataclasses

from kitchen.backend import hookimpl
from kitchen_cpu import plugin, untested

KITCHEN_API = 1


@hookimpl
def kitchen_backend():
    real = plugin.kitchen_backend()
    return dataclasses.replace(
        real, name="as_on_arm", kernels=lambda: untested.marked(real.kernels(), "neon")
    )
