"""Ways to lay a tensor out in memory. Each maps a shape to strides and an offset, in elements."""

from collections.abc import Callable, Iterable, Sequence

Placement = tuple[tuple[int, ...], int]
Layout = Callable[[Sequence[int]], Placement]


def strides_for(
    shape: Sequence[int], outer_to_inner: Iterable[int], *, gap: int = 0, step: int = 1
) -> tuple[int, ...]:
    """Return strides with `gap` unused places at the end of each axis."""
    strides = [0] * len(shape)
    for axis in reversed(list(outer_to_inner)):
        strides[axis] = step
        step *= max(shape[axis], 1) + gap
    return tuple(strides)


def contiguous(shape: Sequence[int]) -> Placement:
    return strides_for(shape, range(len(shape))), 0


def transposed(shape: Sequence[int]) -> Placement:
    """The leading axes are in reverse order, and rows stay whole."""
    axes = list(range(len(shape)))
    return strides_for(shape, axes[-2::-1] + axes[-1:]), 0


def columns(shape: Sequence[int]) -> Placement:
    """All axes are in reverse order, so the last has the largest stride."""
    return strides_for(shape, reversed(range(len(shape)))), 0


def sliced(shape: Sequence[int]) -> Placement:
    """Each axis is part of a longer one, so no two axes can be merged."""
    return strides_for(shape, range(len(shape)), gap=1), 0


def stepped(shape: Sequence[int]) -> Placement:
    """Every second element of the last axis is used."""
    return strides_for(shape, range(len(shape)), step=2), 0


def offset(shape: Sequence[int]) -> Placement:
    """The tensor starts one element past an aligned address."""
    return strides_for(shape, range(len(shape))), 1


STRIDED: tuple[Layout, ...] = (transposed, columns, sliced, stepped, offset)
