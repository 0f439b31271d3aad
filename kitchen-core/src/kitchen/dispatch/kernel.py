"""What a plugin declares: a backend and its kernels."""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import torch

from kitchen.dispatch.call import Call
from kitchen.dispatch.predicates import ANYTHING, Predicate

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op

#: The version of the plugin API. A plugin states the one it was written for as `KITCHEN_API`.
API_VERSION = 1

#: The order of arithmetic that every portable kernel follows. See docs/numerics.md.
PORTABLE_ORDER = "portable-1"


class Guarantee(enum.IntEnum):
    """What a kernel's bits do not depend on. Each level includes the one before."""

    NONE = 0
    INVARIANT = 1
    PORTABLE = 2

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)


class DeclinedError(Exception):
    """Raised by `prepare`, with a reason, for a call that the kernel turns out not to serve.

    No kernel has started by then, so the call goes to the next one, with a warning.
    """


def check_name(kind: str, name: object) -> None:
    """Refuse a name that could not be written in a mode or an environment variable."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(
            f"the name of {kind} must be lower-case letters, digits and `_`, but is {name!r}"
        )


def _check_devices(devices: object) -> None:
    if not isinstance(devices, tuple | None):
        raise TypeError(f"`devices` must be a tuple such as ('cpu',), but is {devices!r}")
    for device in devices or ():  # No tensor's `device.type` would equal "cuda:0" or "CUDA".
        if not isinstance(device, str) or not re.fullmatch(r"[a-z]\w*", device):
            raise ValueError(f"`devices` has {device!r}, but needs device types such as 'cuda'")


@dataclass(frozen=True, eq=False)
class Kernel:
    """One way to compute one op. Give either `function` or `prepare`.

    Attributes:
        op: The op that it serves, from `kitchen.backend.ops`.
        function: Takes the op's arguments and returns its results, like the reference.
        prepare: Takes a `Call`, once for each cache entry, and returns `launch`. For each call
            the core allocates the outputs and runs `launch(*tensor_arguments, *outputs)`, with
            None for a tensor that is absent.
        accepts: The calls that it can serve.
        volunteers: Those of them that it takes when it has not been asked for by name.
        devices: Narrows the backend's device types.
        guarantee: What its bits do not depend on.
        order: Names the order of arithmetic of an invariant kernel. Kernels with one order agree
            with each other. It defaults to the kernel's full name.
        priority: The highest wins. It defaults to the backend's.
        name: Tells a backend's kernels for one op apart: "c" in `vendor` gives "vendor.c".
        untested: Its authors have never run it on this kind of hardware. Before its first use on
            a device, the core checks it in a child process, and withdraws it if it fails.
    """

    op: Op
    function: Callable[..., Any] | None = None
    _: KW_ONLY
    prepare: Callable[[Call], Callable[..., object]] | None = None
    accepts: Predicate = ANYTHING
    volunteers: Predicate = ANYTHING
    devices: tuple[str, ...] | None = None
    guarantee: Guarantee = Guarantee.NONE
    order: str | None = None
    priority: int | None = None
    name: str | None = None
    untested: bool = False

    def __post_init__(self) -> None:
        if not hasattr(self.op, "signature"):
            raise TypeError(f"`op` must come from kitchen.backend.ops, but is {self.op!r}")
        owner = f"the kernel for {self.op.name}"
        if (self.function is None) == (self.prepare is None):
            raise TypeError(f"{owner} needs exactly one of `function` and `prepare`")
        tensors = [parameter.name for parameter in self.op.signature.tensors]
        for field, predicate in (("accepts", self.accepts), ("volunteers", self.volunteers)):
            if not isinstance(predicate, Predicate):
                raise TypeError(f"`{field}` of {owner} must be a Predicate, but is {predicate!r}")
            for name in predicate.tensors:
                if name not in tensors:
                    raise TypeError(
                        f"`{field}` of {owner} names `{name}`, but the tensors are"
                        f" {', '.join(tensors)}"
                    )
        if self.guarantee and self.volunteers is not ANYTHING:
            raise ValueError(f"{owner} gives a guarantee, so it must volunteer for every call")
        _check_devices(self.devices)
        if not isinstance(self.guarantee, Guarantee):
            raise TypeError(
                f"`guarantee` of {owner} must be INVARIANT or PORTABLE, but is {self.guarantee!r}"
            )
        if not isinstance(self.priority, int | None):
            raise TypeError(f"`priority` of {owner} must be an integer, but is {self.priority!r}")
        if not isinstance(self.untested, bool):
            raise TypeError(f"`untested` of {owner} must be a bool, but is {self.untested!r}")
        if self.guarantee is Guarantee.PORTABLE and self.order not in (None, PORTABLE_ORDER):
            raise ValueError(f"{owner} is portable, so its order must be {PORTABLE_ORDER!r}")
        if self.name is not None:
            check_name("a kernel", self.name)
        if self.function is not None:
            found, needed = inspect.signature(self.function).parameters, self.op.signature.names
            if tuple(found) != needed:
                raise TypeError(
                    f"{owner} takes ({', '.join(found)}), but the spec has ({', '.join(needed)})"
                )
            for name, parameter in found.items():
                if parameter.kind is parameter.KEYWORD_ONLY:
                    raise TypeError(f"`{name}` of {owner} is keyword-only, but comes by position")
        elif self.prepare is not None:
            try:
                inspect.signature(self.prepare).bind("call")
            except TypeError:
                raise TypeError(f"`prepare` of {owner} must take one argument, a Call") from None


@dataclass(frozen=True, eq=False)
class Backend:
    """A set of kernels for some device types.

    Attributes:
        name: What users write in `kitchen.use`. Give the entry point the same name.
        devices: The device types that it serves, or None for all.
        priority: The default for its kernels. `reference` has 0 and `torch` 50; hand-written
            kernels usually have 100.
        kernels: Returns its kernels. It runs after the probe has passed, so it may import the
            vendor's library, and again whenever an op is defined later.
        probe: Returns None if the backend can run here, or else why not and what to do. It runs
            once. If it raises, the backend is reported as broken.
        describe: Returns a few words on what it found, such as the instruction set.
        fingerprint: Returns text that identifies a device's model, the driver, the compiler and
            the kernels' code. When it changes, untested kernels are checked again.
        offline: `kernels` and their predicates need neither the device nor the vendor's library,
            so `explain` and `kitchen ops` may use them even if the probe fails.
    """

    name: str
    _: KW_ONLY
    devices: tuple[str, ...] | None
    priority: int
    kernels: Callable[[], Iterable[Kernel]]
    probe: Callable[[], str | None] = lambda: None
    describe: Callable[[], str] = lambda: ""
    fingerprint: Callable[[torch.device], str] = lambda device: ""
    offline: bool = False

    def __post_init__(self) -> None:
        check_name("a backend", self.name)
        _check_devices(self.devices)
        if not isinstance(self.priority, int):
            raise TypeError(f"`priority` must be an integer, but is {self.priority!r}")
        for field in ("kernels", "probe", "describe"):
            if not callable(given := getattr(self, field)):
                came = type(given).__name__
                raise TypeError(f"`{field}` must be a function without arguments, but is a {came}")
        if not callable(self.fingerprint):
            raise TypeError(
                f"`fingerprint` must be a function of a device, but is {self.fingerprint!r}"
            )


class Candidate:
    """A registered kernel, with its backend's defaults filled in. `select` hooks choose one."""

    def __init__(self, backend: Backend, kernel: Kernel) -> None:
        self.kernel = kernel
        self.backend = backend.name
        self.name = f"{backend.name}.{kernel.name}" if kernel.name else backend.name
        self.priority = backend.priority if kernel.priority is None else kernel.priority
        self.guarantee = kernel.guarantee
        portable = kernel.guarantee is Guarantee.PORTABLE
        self.order = PORTABLE_ORDER if portable else kernel.order or self.name
        self.devices = backend.devices if kernel.devices is None else kernel.devices

    def serves(self, device_type: str) -> bool:
        return self.devices is None or device_type in self.devices

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self.kernel.op.name}>"
