"""The spec of an op: its one definition, from which everything else is derived."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from kitchen.dispatch import autograd, library, registry, shortcut
from kitchen.dispatch.kernel import check_name
from kitchen.dispatch.signature import Signature

if TYPE_CHECKING:
    from kitchen.dispatch.plan import Plan
    from kitchen.dispatch.selection import Route

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _check_backward(name: str, backward: object, parameters: tuple[str, ...]) -> None:
    if not isinstance(backward, autograd.Backward):
        raise TypeError(f"{name}: `backward` must be a Backward, but is {backward!r}")
    saves = () if callable(backward.saves) else backward.saves
    for field, names in (("saves", saves), ("describes", backward.describes)):
        if isinstance(names, str):
            raise TypeError(f"{name}: `{field}` must be a tuple of names, but is {names!r}")
        if unknown := {*names} - {*parameters, *backward.results}:
            raise ValueError(f"{name}: `{field}` names {sorted(unknown)}, which the op lacks")


class Op:
    """An operator. Defining one also defines `torch.ops.kitchen.<name>`.

    `op.call(...)` runs it, with every argument given in the reference's order.

    Args:
        name: Unique in the process. The name of an in-place op ends in `_`.
        family: In deterministic mode, one order of arithmetic serves a whole family. By default
            the op is a family of its own.
        reference: The formula in plain PyTorch, for any device. Its annotations give the op's
            signature, with the tensors first. Kernels take the same arguments.
        check: Takes the same arguments with a `TensorMeta` for each tensor. It raises `TypeError`
            or `ValueError`, or describes the results: a `TensorMeta` where the reference returns
            a tensor. Sizes may be symbolic.
        check_values: Takes the same arguments, and raises if their data is bad. It runs before
            each call on the CPU. On a device that would synchronise, so kernels assert instead.
        backward: The backward pass. Without one, asking for a gradient raises.
        writes: The arguments that an in-place op overwrites. Its reference returns None.
        samples: Where the conformance kit finds the op's samples, as "module:attribute". That
            module is imported only by the kit.
    """

    def __init__(
        self,
        name: str,
        *,
        family: str | None = None,
        reference: Callable[..., Any],
        check: Callable[..., Any],
        check_values: Callable[..., None] | None = None,
        backward: autograd.Backward | None = None,
        writes: tuple[str, ...] = (),
        samples: str | None = None,
    ) -> None:
        check_name("an op", name)
        if name in registry.ops:
            raise ValueError(f"an op named {name!r} is already defined")
        if name.endswith("_") != bool(writes):
            raise ValueError(f"{name}: an op's name ends in `_` if and only if it has `writes`")
        if writes and backward:
            raise ValueError(f"{name}: an in-place op cannot have a backward pass")
        self.name = name
        self.family = family or name
        self.reference = reference
        self.check = check
        self.check_values = check_values
        self.backward = backward
        self.writes = writes
        self.samples = samples
        self.signature = Signature(name, reference, writes)
        if getattr(reference, "__code__", None) and reference.__code__.co_kwonlyargcount:
            raise TypeError(f"{name}: the reference must have no keyword-only parameter")
        if backward is not None:
            _check_backward(name, backward, self.signature.names)

        #: The public functions that spell this op, by name.
        self.functions: dict[str, Callable[..., Any]] = {}
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.misses = 0
        self.routes: dict[tuple[Any, ...], Route] = {}
        self.torch_op = library.register(self)
        self.call = self.caller() if backward or writes else shortcut.deferred_caller(self)
        registry.add_op(self)

    @functools.cached_property
    def nodes(self) -> autograd.Nodes:
        """Made on first use, so that `import kitchen` does not pay for them.

        :meta private:
        """
        return autograd.Nodes(self)

    def caller(self, **spelling: str) -> Callable[..., Any]:
        """Return a function like `call` whose errors use other names: `caller(q="x")`.

        :meta private:
        """
        return shortcut.make_caller(self, spelling)

    def function(self, function: _Function) -> _Function:
        """Mark a public function as a spelling of this op, for `explain`, `use` and the docs.

        The function must hand its tensors to the op untouched.
        """
        self.functions[function.__name__] = function
        return function

    def forget_choices(self) -> None:
        """Choose anew for every call. A backend calls this when a predicate's answer changes."""
        self.plans.clear()

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """An op is pickled by name, and a copy of it is the op itself."""
        return _named, (self.name,)


class _Ops:
    """Every op of the process: `ops.rms_norm`, `ops["rms_norm"]`, `for op in ops`."""

    def __getitem__(self, name: str) -> Op:
        if name not in registry.ops:
            registry.manager()  # A plugin may define it.
        if name not in registry.ops:
            raise KeyError(f"no op is named {name!r}; there are: {', '.join(registry.ops)}")
        return registry.ops[name]

    def __getattr__(self, name: str) -> Op:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError as error:
            raise AttributeError(*error.args) from None

    def __contains__(self, op: object) -> bool:
        """Takes an op or a name."""
        return any(op is known or op == known.name for known in self)

    def __iter__(self) -> Iterator[Op]:
        registry.manager()
        return iter(list(registry.ops.values()))


ops = _Ops()


def _named(name: str) -> Op:
    return ops[name]
