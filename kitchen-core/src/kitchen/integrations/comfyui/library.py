"""comfy-kitchen's registry. All that we know of its versions and its private fields is here."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

#: Our name among its backends.
NAME = "kitchen"
EAGER = "eager"

#: The oldest and the newest release that the tests have passed with. Before the oldest, the
#: split-half rotations rounded in another way.
OLDEST, NEWEST = (0, 2, 34), (0, 2, 44)

_FIELDS = ("_backends", "_capabilities", "_priority", "_lock", "_thread_local")
_METHODS = (
    "register",
    "set_priority",
    "is_available",
    "list_backends",
    "get_constraints",
    "get_implementation",
    "validate_backend_for_call",
)


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


_TRIED = f"Kitchen has been tried with {_dotted(OLDEST)} to {_dotted(NEWEST)}"


def _version() -> str | None:
    try:
        return importlib.metadata.version("comfy-kitchen")
    except importlib.metadata.PackageNotFoundError:
        return None


class _Backends(dict[str, object]):
    """Their table of backends, for a thread that chose ours just before it was removed."""

    departed: object

    def __missing__(self, name: str) -> object:
        if name != NAME:
            raise KeyError(name)
        return self.departed


class Library:
    """The installed comfy-kitchen. Making one checks that we can work with it, and changes nothing.

    `warnings` has a line if the release is one that we have not tried.
    """

    def __init__(self) -> None:
        try:
            package = importlib.import_module("comfy_kitchen")
        except ModuleNotFoundError as error:
            if error.name != "comfy_kitchen":
                raise
            raise ModuleNotFoundError(
                "comfy-kitchen is not installed; install ComfyUI's requirements, or run"
                " `pip install comfy-kitchen`",
                name=error.name,
            ) from None
        self.version = _version()
        self.warnings = self._check_release()
        try:
            self._registry = package.registry
            self._result = package.constraints.ValidationResult
            self._validate = package.constraints.validate_function_call
            self._no_backend = package.NoCapableBackendError
            for name in (*_FIELDS, *_METHODS):
                getattr(self._registry, name)
            package.constraints.FunctionConstraints().call_rules  # noqa: B018
        except (AttributeError, TypeError) as error:
            raise RuntimeError(
                f"the registry of comfy-kitchen {self.version or '(no version)'} is not the one"
                f" that Kitchen knows ({error}); {_TRIED}"
            ) from None

    def _check_release(self) -> list[str]:
        """A later patch release is let in, since ComfyUI moves its pin every few days."""
        numbers = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", self.version or "")
        if numbers is None:
            return [f"The version of comfy-kitchen is not known. {_TRIED}."]
        release = tuple(map(int, numbers.groups("0")))
        if release < OLDEST or release[:2] > NEWEST[:2]:
            older = "ComfyUI and its requirements" if release < OLDEST else "Kitchen"
            raise RuntimeError(f"comfy-kitchen is {self.version}, but {_TRIED}; update {older}")
        return [f"comfy-kitchen {self.version} is newer. {_TRIED}."] if release > NEWEST else []

    def parameters(self, op: str) -> tuple[str, ...] | None:
        """Return the names of an op's parameters, or None if the release lacks the op."""
        if self._registry.get_constraints(EAGER, op) is None:
            return None
        # `get_implementation` would refuse while the user has the eager backend disabled.
        return tuple(inspect.signature(getattr(self._registry._backends[EAGER], op)).parameters)

    def objection(self, op: str, arguments: Mapping[str, Any]) -> str | None:
        """Return why the eager backend refuses the dtype, device or shape of an argument."""
        eager = self._registry.get_constraints(EAGER, op)
        verdict = self._validate(dataclasses.replace(eager, call_rules=()), arguments)
        return None if verdict.success else f"`{verdict.failed_param}`: {verdict.failure_reason}"

    def constraints(
        self, op: str, devices: set[str], refusal: Callable[[Mapping[str, Any]], str | None]
    ) -> object:
        """Return the eager backend's rules for a whole call, with `refusal` as one more.

        Its rules for each parameter take longer than a small kernel, and the registry would run
        them on every call. So they are left to `refusal`, which remembers each `objection`.
        """
        result = self._result
        accepted = result.ok()

        def rule(arguments: Mapping[str, Any]) -> object:
            reason = refusal(arguments)
            return accepted if reason is None else result.fail("__call__", reason)

        eager = self._registry.get_constraints(EAGER, op)
        rules = (*eager.call_rules, rule)
        return dataclasses.replace(
            eager, params={}, default_devices=frozenset(devices), call_rules=rules
        )

    def next_backend(
        self, op: str, arguments: Mapping[str, Any], before: str | None = None
    ) -> str | None:
        """Return the backend that would serve a call without us, of those ahead of `before`."""
        registry = self._registry
        for name in registry._priority:
            if name == before and registry.is_available(name):
                break
            has_op = name != NAME and op in registry._capabilities.get(name, ())
            if has_op and registry.validate_backend_for_call(name, op, arguments).success:
                return name
        return None

    def pass_on(self, op: str, arguments: Mapping[str, Any], reason: str) -> Any:
        """Run a call on the backend that would serve it without us."""
        backend = self.next_backend(op, arguments)
        if backend is None:
            raise self._no_backend(op, {NAME: reason})
        return self._registry.get_implementation(op, backend)(**arguments)

    @property
    def is_preferred(self) -> bool:
        """Is this thread inside `use_backend("kitchen")`?"""
        return getattr(self._registry._thread_local, "backend_override", None) == NAME

    @property
    def is_disabled(self) -> bool:
        return bool(self._registry.list_backends().get(NAME, {}).get("disabled"))

    def _others(self) -> list[str]:
        return [name for name in self._registry._priority if name != NAME]

    def add(self, functions: object, constraints: Mapping[str, object]) -> None:
        """Register our backend, or register it anew, and put it first."""
        self._registry.register(NAME, functions, constraints)
        self._registry.set_priority([NAME, *self._others()])

    def remove(self) -> None:
        """Undo `add`, which they have no function for. Other threads may be in the midst of calls.

        Our constraints stay, since a call that finds none takes that for a yes.
        """
        registry = self._registry
        registry.set_priority(self._others())
        with registry._lock:
            registry._capabilities.pop(NAME, None)
            if NAME in registry._backends:
                remaining = _Backends(registry._backends)
                remaining.departed = remaining.pop(NAME)
                registry._backends = remaining
