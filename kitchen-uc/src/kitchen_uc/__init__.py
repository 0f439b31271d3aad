"""Kitchen's compiler backend. Kitchen finds it by its entry point."""

from collections.abc import Iterable
from typing import Any

__all__ = ["compile_ahead"]


def compile_ahead(calls: Iterable[Any]) -> int:
    """Compile for the calls of a `kitchen.trace()` that the reference served, however small.

    From then on uc serves such calls at any size, in later processes too. Return the number of
    compilations. An op that cannot be compiled gives a warning, and a missing compiler an error.
    """
    from kitchen_uc.inductor import kernels

    return kernels.compile_ahead(calls)
