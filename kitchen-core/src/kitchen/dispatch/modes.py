"""Modes: which backends a thread allows, and which guarantee it asks for.

A mode is a string, so that it can be a cache key, a constant that Dynamo guards, and an argument
of a torch.library op. Each `with` block appends one clause:

    deterministic=portable;
    use=vendor,reference;
    prefer=vendor.c ops=rms_norm,silu;
    backward=rms_norm;                      what follows belongs to this op's backward pass
    first_use=waived;                       the conformance kit runs untested kernels as they are

Exported graphs hold these strings, so a clause must keep its meaning.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling
from torch.utils._contextlib import context_decorator

from kitchen.dispatch import checkpointing, registry
from kitchen.dispatch.kernel import Guarantee

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

Level = Literal["invariant", "portable"] | bool | None


class _State(threading.local):
    def __init__(self) -> None:
        self.mode = ""
        self.outer: tuple[str, ...] = ()
        #: Sees each call that autograd records: see `autograd.Recorded`.
        self.diverter: Callable[[Any], Any] | None = None


state = _State()


class Block:
    """A `with` block, or a decorator, that adds clauses to the thread's mode.

    It keeps nothing about its use, so threads and recursive calls can share one.
    """

    def __init__(self, clauses: str) -> None:
        self.clauses = clauses

    def __enter__(self) -> None:
        if self.clauses and not is_dynamo_compiling():
            checkpointing.install(_bind_current_mode)
        state.outer = (*state.outer, state.mode)
        state.mode = joined(state.mode, self.clauses)

    def __exit__(self, *exception: object) -> None:
        state.mode = state.outer[-1]
        state.outer = state.outer[:-1]

    def __call__(self, function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        clauses = self.clauses
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"`function` is the async {function.__qualname__}, but a mode belongs to a thread:"
                " put a `with` block round code that does not await"
            )
        if inspect.isgeneratorfunction(function):  # The mode must hold only while it runs.
            return context_decorator(lambda: Block(clauses), function)

        @functools.wraps(function)
        def in_block(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
            with Block(clauses):  # Dynamo enters only a block that was made in the frame.
                return function(*args, **kwargs)

        return in_block


def joined(outer: str, inner: str) -> str:
    """Return the mode for `inner` inside `outer`. A carried mode often repeats the thread's."""
    return inner if inner.startswith(outer) else outer + inner


def _bind_current_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    function = Block(state.mode)(function) if state.mode else function
    return diverting(state.diverter)(function) if state.diverter else function


@contextlib.contextmanager
def diverting(diverter: Callable[[Any], Any] | None) -> Iterator[None]:
    """Give the thread another diverter for a while."""
    outer, state.diverter = state.diverter, diverter
    try:
        yield
    finally:
        state.diverter = outer


def deterministic(level: Level = "invariant") -> Block:
    """Allow only kernels whose bits meet a guarantee, in a `with` block or a decorated function.

    With "invariant" (or True), a result does not depend on batch, padding, chunking, strides or
    threads. With "portable", it does not depend on the machine or the backend either. False and
    None ask for nothing. A block never weakens what an outer one asked for.

    A call that no kernel can honour raises `NoKernelError`. The mode is the thread's own, and
    also holds for the backward pass of what ran in the block.
    """
    if level is None or level is False:
        return Block("")
    if level is True:
        level = "invariant"
    if level not in ("invariant", "portable"):
        raise ValueError(f"`level` must be 'invariant' or 'portable', but is {level!r}")
    return Block(f"deterministic={level};")


def use(
    *backends: str,
    fallback: bool = False,
    ops: Iterable[str | Callable[..., Any]] | str | Callable[..., Any] | None = None,
) -> Block:
    """Allow only these backends, in this order, in a `with` block or a decorated function.

    If none can serve a call, it raises `NoKernelError` with the reason of each. The block binds
    only the device types that these backends serve. The mode is the thread's own, and also holds
    for the backward pass of what ran in the block.

    Args:
        backends: Names of backends ("vendor") or of their kernels ("vendor.c").
        fallback: Prefer these backends, and allow the others after them.
        ops: Bind only these ops and their backward passes. Give functions or names.
    """
    narrowed = None
    if ops is not None:
        single = isinstance(ops, str) or not isinstance(ops, Iterable)
        narrowed = (ops,) if single else tuple(ops)  # type: ignore[arg-type]
    return Block(_use_clause(backends, bool(fallback), narrowed))


def without_first_use() -> Block:
    """Run untested kernels with no first-use check, and withdrawn ones too."""
    return Block("first_use=waived;")


def _use_clause(backends: tuple[str, ...], fallback: bool, ops: tuple[Any, ...] | None) -> str:
    if not backends:
        raise ValueError("`backends` is empty, but must name at least one backend")
    for name in backends:
        check_backend_name(name)
    clause = f"{'prefer' if fallback else 'use'}={','.join(backends)}"
    if ops is None:
        return f"{clause};"
    return f"{clause} ops={','.join(op_name(op) for op in ops)};" if ops else ""


# What torch.compiler.assume_constant_result does, without the import of Dynamo that it costs.
_use_clause._dynamo_marked_constant = True  # type: ignore[attr-defined]


def check_backend_name(name: object, source: str = "") -> None:
    """Raise unless `name` is a backend's, or that of one of its kernels."""
    if not isinstance(name, str):
        raise TypeError(f"a backend's name must be a string, but is {name!r}")
    plugins = registry.plugins()
    known = [plugin.name for plugin in plugins]
    for plugin in plugins:
        if name == plugin.name:
            return
        if name.startswith(f"{plugin.name}."):
            known = sorted({c.name for row in plugin.table().values() for c in row})
            unavailable = plugin.status != "available"
            if name in known or (unavailable and name.replace(".", "_").isidentifier()):
                return
    raise ValueError(f"{source}no backend is named {name!r}; there are: {', '.join(known)}")


def op_name(wanted: object) -> str:
    """Return the name of the op behind an op, a public function, or the name of either."""
    registry.manager()
    for op in list(registry.ops.values()):
        if wanted in (op, op.name, *op.functions, *op.functions.values()):
            return op.name
    hint = ", and `@op.function` marks a plugin's own" if callable(wanted) else ""
    raise ValueError(f"{wanted!r} is not a Kitchen op or function; `kitchen ops` lists them{hint}")


class Override(NamedTuple):
    """One `use` block. An empty `ops` binds every op."""

    backends: tuple[str, ...]
    fallback: bool
    ops: tuple[str, ...]


class Mode(NamedTuple):
    """A mode, parsed. Overrides go from the outermost to the innermost."""

    guarantee: Guarantee
    overrides: tuple[Override, ...]
    backward_of: str | None
    waives_first_use: bool


def parse(mode: str) -> Mode:
    """Parse a mode, with the environment's variables as its outermost block."""
    guarantee, backward_of, waived = Guarantee.NONE, None, False
    overrides = []
    for clause in filter(None, (_process_mode() + mode).split(";")):
        head, _, ops = clause.partition(" ops=")
        kind, _, value = head.partition("=")
        if kind == "deterministic" and value in ("invariant", "portable"):
            guarantee = max(guarantee, Guarantee[value.upper()])
        elif kind in ("use", "prefer"):
            narrowed = tuple(ops.split(",")) if ops else ()
            overrides.append(Override(tuple(value.split(",")), kind == "prefer", narrowed))
        elif kind == "backward":
            backward_of = value
        elif clause == "first_use=waived":
            waived = True
        else:
            raise ValueError(f"the mode {mode!r} has a clause that is not known: {clause!r}")
    return Mode(guarantee, tuple(overrides), backward_of, waived)


def guarantee() -> Guarantee:
    """Return what this thread's blocks and the environment ask for."""
    return parse(state.mode).guarantee


_LEVELS: dict[str, Level] = {
    **dict.fromkeys(("", "0", "false", "off", "no"), False),
    **dict.fromkeys(("1", "true", "on", "yes", "invariant"), True),
    "portable": "portable",
}


@functools.cache
def _process_mode() -> str:
    level = os.environ.get("KITCHEN_DETERMINISTIC", "")
    if level.strip().lower() not in _LEVELS:
        raise ValueError(
            f"KITCHEN_DETERMINISTIC must be invariant (or 1), portable or 0, but is {level!r}"
        )
    mode = deterministic(_LEVELS[level.strip().lower()]).clauses
    first_use = os.environ.get("KITCHEN_FIRST_USE", "")
    if first_use.strip().lower() not in ("", "check", "skip"):
        raise ValueError(f"KITCHEN_FIRST_USE must be check or skip, but is {first_use!r}")
    if first_use.strip().lower() == "skip":
        mode += without_first_use().clauses
    backends = registry.names_in("KITCHEN_BACKENDS")
    for name in backends:
        check_backend_name(name, source="KITCHEN_BACKENDS: ")
    return mode + (use(*backends).clauses if backends else "")
