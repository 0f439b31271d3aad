"""Kitchen's backend for the Ascend 910B. Kitchen finds it by its entry point."""

__all__ = ["clear_caches"]


def clear_caches() -> None:
    """Give every stream's scratch memory, and the operators' constants, back to the allocator.

    Later calls make them anew. Work that is already queued is not disturbed.
    """
    from kitchen_ascend import operators
    from kitchen_ascend.runtime import arenas

    arenas.clear()
    operators.clear_caches()
