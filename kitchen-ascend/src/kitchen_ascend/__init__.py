"""Kitchen's backend for the Ascend 910B. Kitchen finds it by its entry point."""

__all__ = ["clear_caches"]


def clear_caches() -> None:
    """Give the scratch memory of every stream back to PyTorch's allocator.

    Later calls take it anew. Work that is already queued is not disturbed.
    """
    from kitchen_ascend.runtime import arenas

    arenas.clear()
