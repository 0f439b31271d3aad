"""Predicates: the limits of a kernel, built from small named parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch

from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import TensorMeta, dtype_name


class Predicate:
    """A limit on the calls that a kernel serves. Join several with `&`.

    `decline(call)` returns None to accept, or a reason that a user can act on. It sees metadata
    only, and its answer is cached. `description` stands in the capability table. `tensors` names
    the tensors that it reads, so that a kernel for an op without them is refused at once.
    """

    def __init__(
        self, description: str, decline: Callable[[Call], str | None], tensors: tuple[str, ...] = ()
    ) -> None:
        self.description = description
        self.tensors = tensors
        self.decline = decline

    def __and__(self, other: Predicate) -> Predicate:
        if not isinstance(other, Predicate):
            return NotImplemented
        first, second = self.decline, other.decline
        return Predicate(
            "; ".join(dict.fromkeys(f"{self}; {other}".split("; "))),
            lambda call: first(call) or second(call),
            self.tensors + other.tensors,
        )

    def __bool__(self) -> bool:
        """`first and second` would drop the first limit without a word."""
        raise TypeError(f"the predicate ({self}) has no truth value: join with `&`, not `and`")

    def __repr__(self) -> str:
        return self.description


def _tensors(call: Call, names: tuple[str, ...]) -> Iterator[tuple[str, TensorMeta]]:
    for name in names or call.op.signature.names[: len(call.tensors)]:
        meta = call[name]
        if meta is not None:
            yield name, meta


def _each(
    limit: str, names: tuple[str, ...], fault: Callable[[TensorMeta], str | None]
) -> Predicate:
    """Build a predicate that holds for each named tensor, or for all if none is named."""

    def decline(call: Call) -> str | None:
        # Most calls are accepted, so the names are looked up only for a reason.
        for meta in map(call.__getitem__, names) if names else call.tensors:
            if meta is not None and (reason := fault(meta)):
                name = next(name for name, other in _tensors(call, names) if other is meta)
                return f"{name} {reason}"
        return None

    return Predicate(f"{', '.join(names)}: {limit}" if names else limit, decline, names)


def dtypes(*names: str, among: Iterable[torch.dtype]) -> Predicate:
    """The named tensors, or all, have one of these dtypes."""
    listed = tuple(among)
    allowed = frozenset(listed)
    limit = "/".join(map(dtype_name, listed))

    def fault(meta: TensorMeta) -> str | None:
        return None if meta.dtype in allowed else f"is {dtype_name(meta.dtype)}, not {limit}"

    return _each(limit, names, fault)


def floats(*names: str) -> Predicate:
    """The named tensors, or all, are fp32, fp16 or bf16."""
    return dtypes(*names, among=(torch.float32, torch.float16, torch.bfloat16))


def same_dtype(*names: str) -> Predicate:
    """The named tensors, or all, have one dtype."""

    def decline(call: Call) -> str | None:
        present = list(_tensors(call, names))
        for name, meta in present[1:]:
            first_name, first = present[0]
            if meta.dtype != first.dtype:
                came, needed = dtype_name(meta.dtype), dtype_name(first.dtype)
                return f"{name} is {came}, not {needed} like {first_name}"
        return None

    return Predicate(f"{', '.join(names)}: one dtype" if names else "one dtype", decline, names)


def max_rank(*names: str, rank: int) -> Predicate:
    """The named tensors, or all, have at most `rank` axes."""

    def fault(meta: TensorMeta) -> str | None:
        return None if len(meta.shape) <= rank else f"has {meta.ndim} axes, more than {rank}"

    return _each(f"at most {rank} axes", names, fault)


def unit_stride(*names: str, dim: int = -1) -> Predicate:
    """The named tensors, or all, are contiguous along axis `dim`, if they have it."""

    def fault(meta: TensorMeta) -> str | None:
        if not -meta.ndim <= dim < meta.ndim or meta.shape[dim] <= 1 or meta.strides[dim] == 1:
            return None
        return f"has stride {meta.strides[dim]} on axis {dim}, not 1"

    return _each(f"stride 1 on axis {dim}", names, fault)


def multiple_of(*names: str, size: int, dim: int = -1) -> Predicate:
    """Axis `dim` of the named tensors, or of all, is a multiple of `size`."""

    def fault(meta: TensorMeta) -> str | None:
        length = meta.shape[dim] if -meta.ndim <= dim < meta.ndim else 1
        if length % size == 0:
            return None
        return f"has size {length} on axis {dim}, not a multiple of {size}"

    return _each(f"axis {dim} a multiple of {size}", names, fault)


def aligned(*names: str, to: int) -> Predicate:
    """The named tensors, or all, start at a multiple of `to` bytes, which is at most 64."""
    if to not in (1, 2, 4, 8, 16, 32, 64):  # `TensorMeta.alignment` cannot tell any other.
        raise ValueError(f"`to` is {to!r}, but must be a power of two up to 64")

    def fault(meta: TensorMeta) -> str | None:
        return None if meta.alignment >= to else f"is aligned to {meta.alignment} bytes, not {to}"

    return _each(f"aligned to {to} bytes", names, fault)


ANYTHING = Predicate("any call", lambda call: None)
