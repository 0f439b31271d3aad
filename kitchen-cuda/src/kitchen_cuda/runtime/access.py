"""How kernels reach the rows of a view."""

from __future__ import annotations

from collections.abc import Sequence

from kitchen.backend import View

#: Kernels move this many elements at a time, from addresses that are multiples of so many bytes.
LANES = 8
_ALIGNMENT = 16


def _is_wide(view: View) -> bool:
    unit = _ALIGNMENT // view.dtype.itemsize
    leading = zip(view.shape[:-1], view.strides, strict=False)
    starts = view.alignment >= _ALIGNMENT and all(n == 1 or s % unit == 0 for n, s in leading)
    return starts and view.adjacent and view.width % LANES == 0


def all_wide(*views: View | None) -> bool:
    """Can every row be moved `LANES` elements at a time?"""
    return all(_is_wide(view) for view in views if view)


def rows(view: View | None, shape: Sequence[int] | None = None) -> View | None:
    """Return an optional operand for `Row::of`, after broadcasting it."""
    return view and (view if shape is None else view.expand(shape)).flat_rows()
