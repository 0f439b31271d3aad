"""Whether strided tensors share memory. In-place ops ask before they write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import TensorMeta

# The search is exact, and takes a few steps for any view made by slicing and permuting. A layout
# from `as_strided` could make it long, and then we give up and refuse.
_MAX_STEPS = 100_000

# A stride, and the least and the greatest multiple of it that may be taken.
_Term = tuple[int, int, int]


def _can_sum(terms: Sequence[_Term], low: int, high: int) -> bool:
    """Can one multiple of each stride be chosen so that their sum lies in [low, high]?"""
    merged: dict[int, tuple[int, int]] = {}
    for stride, least, greatest in terms:
        if stride:
            before = merged.get(stride, (0, 0))
            merged[stride] = (before[0] + least, before[1] + greatest)
    ordered = sorted(merged.items(), reverse=True)
    steps = 0

    def search(index: int, low: int, high: int) -> bool:
        nonlocal steps
        steps += 1
        if index == len(ordered) or steps > _MAX_STEPS:
            return steps > _MAX_STEPS or low <= 0 <= high
        stride, (least, greatest) = ordered[index]
        rest_least = sum(step * bounds[0] for step, bounds in ordered[index + 1 :])
        rest_greatest = sum(step * bounds[1] for step, bounds in ordered[index + 1 :])
        first = max(least, -((rest_greatest - low) // stride))
        last = min(greatest, (high - rest_least) // stride)
        return any(
            search(index + 1, low - count * stride, high - count * stride)
            for count in range(first, last + 1)
        )

    return search(0, low, high)


def overlaps_itself(meta: TensorMeta) -> bool:
    """Do two indices of a tensor that is not empty lead to one element?"""
    axes = sorted(zip(meta.strides, meta.shape, strict=True))
    reach = 0
    for index, (stride, size) in enumerate(axes):
        if size > 1 and stride <= reach:
            # Two indices differ by at least 1 here, and the smaller strides make up for it.
            smaller = [(step, 1 - length, length - 1) for step, length in axes[:index]]
            if _can_sum([(stride, 1, size - 1), *smaller], 0, 0):
                return True
        reach += stride * (size - 1)
    return False


@functools.lru_cache(maxsize=1024)
def overlaps(first: TensorMeta, second: TensorMeta, distance: int) -> bool:
    """Do two tensors share a byte, if the second starts `distance` bytes after the first?"""
    first_size, second_size = first.dtype.itemsize, second.dtype.itemsize
    terms = [(s * first_size, 0, n - 1) for n, s in zip(first.shape, first.strides, strict=True)]
    terms += [
        (s * second_size, 1 - n, 0) for n, s in zip(second.shape, second.strides, strict=True)
    ]
    return _can_sum(terms, distance - first_size + 1, distance + second_size - 1)


def _extent(meta: TensorMeta | None) -> int:
    """Return the number of bytes from a tensor's first to its last."""
    if meta is None or 0 in meta.shape:
        return 0
    last = 0
    for size, stride in zip(meta.shape, meta.strides, strict=True):
        last += (size - 1) * stride
    return (last + 1) * meta.dtype.itemsize


def write_check(call: Call) -> Callable[[Sequence[Tensor]], None]:
    """Refuse a target that overlaps itself, and return the check that needs the addresses."""
    names, written = call.op.signature.names, call.op.signature.written
    extents = [_extent(meta) for meta in call.tensors]
    metas = {index: meta for index, meta in enumerate(call.tensors) if meta and extents[index]}
    pairs = []
    for target in written:
        if target in metas:
            meta = metas[target]
            if overlaps_itself(meta):
                raise ValueError(
                    f"`{names[target]}` has internal overlap (shape {list(meta.shape)}, strides"
                    f" {list(meta.strides)}), but each element of a target needs its own memory"
                )
            pairs += [(target, other) for other in metas if other > target or other not in written]

    def check(tensors: Sequence[Tensor]) -> None:
        for target, other in pairs:
            distance = tensors[other].data_ptr() - tensors[target].data_ptr()
            near = -extents[other] < distance < extents[target]
            if near and overlaps(metas[target], metas[other], distance):
                rule = "must be non-overlapping" if other in written else "must not overlap"
                raise ValueError(
                    f"`{names[target]}` and `{names[other]}` share memory, but {rule}"
                    " in an in-place call"
                )

    return check
