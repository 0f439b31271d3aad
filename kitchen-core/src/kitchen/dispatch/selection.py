"""Selection: which kernel serves a call, and why the others do not."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kitchen.dispatch import modes, registry
from kitchen.dispatch.call import Call
from kitchen.dispatch.kernel import Candidate, Guarantee

if TYPE_CHECKING:
    from kitchen.dispatch.op import Op

_MAX_ROUTES = 256


class NoKernelError(RuntimeError):
    """No kernel can serve a call in the current mode. The message has each one's reason."""


@dataclass(frozen=True)
class Verdict:
    """What became of one kernel, or of a backend that offers none."""

    backend: str
    kernel: str
    status: Literal["chosen", "able", "declined", "excluded", "unavailable"]
    reason: str


@dataclass(frozen=True)
class Explanation:
    """The choice for one call. `backend` and `kernel` are None if nothing can serve it."""

    op: str
    call: str
    backend: str | None
    kernel: str | None
    candidates: tuple[Verdict, ...]

    def __str__(self) -> str:
        name_width = max((len(verdict.kernel) for verdict in self.candidates), default=0)
        status_width = max((len(verdict.status) for verdict in self.candidates), default=0)
        rows = [
            f"  {v.kernel:{name_width}}  {v.status:{status_width}}  {v.reason}".rstrip()
            for v in self.candidates
        ]
        return "\n".join([self.call, *rows])


class Route:
    """The kernels that a mode allows for one op on one device type, best first.

    Nothing here depends on shapes, so a call with a new shape only runs predicates.
    """

    def __init__(self, op: Op, device_type: str, mode: str, prefer_invariant: bool) -> None:
        self._mode = modes.parse(mode)
        self._op = op
        self._plugins = [plugin for plugin in registry.plugins() if plugin.serves(device_type)]
        self.rejected: list[Verdict] = []
        self.guarantee = self._mode.guarantee
        self._named, self._strict = self._read_overrides()

        offered = [c for plugin in self._plugins for c in plugin.table().get(op, ())]
        offered.sort(key=lambda candidate: (self._rank(candidate), -candidate.priority))
        self.candidates = offered
        self._note_missing(offered)
        self._keep(self._allows, f"only {', '.join(self._named)} may be used")
        self._keep(lambda c: c.guarantee >= self.guarantee, f"it is not {self.guarantee}")

        self.preferred: list[Candidate] = []
        if self.guarantee and self.candidates:
            order = self._best_order(self._family())
            self._keep(
                lambda c: c.order == order, f"the order {order} serves the {op.family} family"
            )
        elif prefer_invariant and (orders := {c.order for c in self.candidates if c.guarantee}):
            order = self._best_order([c for c in self._family() if c.order in orders])
            self.preferred = [c for c in self.candidates if c.guarantee and c.order == order]
            # What the user asked for by name still comes first.
            self.candidates.sort(key=lambda c: (self._rank(c), c not in self.preferred))
        self.hook = registry.manager().hook.kitchen_select
        self.has_hooks = bool(self.hook.get_hookimpls())

    def _read_overrides(self) -> tuple[list[str], bool]:
        """Return the names that `use` blocks give, innermost first, and if only they serve."""
        named: list[str] = []
        for override in reversed(self._mode.overrides):
            if self._binds(override):
                named += override.backends
                if not override.fallback:
                    return named, True
        return named, False

    def _rank(self, candidate: Candidate) -> int:
        """Return a kernel's place among the named ones. Those not named share the last."""
        names = (candidate.backend, candidate.name)
        return next((i for i, name in enumerate(self._named) if name in names), len(self._named))

    def _allows(self, candidate: Candidate) -> bool:
        return not self._strict or self._rank(candidate) < len(self._named)

    def _binds(self, override: modes.Override) -> bool:
        if override.ops and not {self._op.name, self._mode.backward_of} & set(override.ops):
            return False
        # A carried mode may name a backend that this process lacks. That must not pass quietly.
        elsewhere = {p.name for p in registry.plugins() if p not in self._plugins and p.backend}
        return any(name.partition(".")[0] not in elsewhere for name in override.backends)

    def _note_missing(self, offered: list[Candidate]) -> None:
        unavailable = [plugin for plugin in self._plugins if plugin.status != "available"]
        for plugin in unavailable:
            self.rejected.append(
                Verdict(plugin.name, plugin.name, "unavailable", plugin.reason or "")
            )
        installed = {plugin.name for plugin in registry.plugins()}
        for name in dict.fromkeys(self._named):
            backend = name.partition(".")[0]
            present = any(name in (c.backend, c.name) for c in offered)
            if not present and all(plugin.name != backend for plugin in unavailable):
                lacking = f"it has no kernel for {self._op.name} on this device"
                reason = lacking if backend in installed else "it is not installed"
                self.rejected.append(Verdict(backend, name, "unavailable", reason))

    def _family(self) -> list[Candidate]:
        """Return the deterministic kernels that the mode allows, for every op of the family."""
        return [
            candidate
            for plugin in self._plugins
            for op, row in plugin.table().items()
            if op.family == self._op.family
            for candidate in row
            if candidate.guarantee >= max(self.guarantee, Guarantee.INVARIANT)
            and self._allows(candidate)
        ]

    def _best_order(self, family: list[Candidate]) -> str:
        """Pick an order of arithmetic, with no regard to the op, so that all of a family agree.

        After the user's wishes, the order with the most ops wins, so that a backend with one fast
        kernel does not leave the rest of the family unserved. Then priority decides.
        """

        def merit(order: str) -> tuple[int, int, int, str]:
            members = [candidate for candidate in family if candidate.order == order]
            ops = {member.kernel.op for member in members}
            priority = max(member.priority for member in members)
            return min(map(self._rank, members)), -len(ops), -priority, order

        return min({candidate.order for candidate in family}, key=merit)

    def _keep(self, test: Callable[[Candidate], bool], otherwise: str) -> None:
        excluded = [candidate for candidate in self.candidates if not test(candidate)]
        self.rejected += [Verdict(c.backend, c.name, "excluded", otherwise) for c in excluded]
        self.candidates = [candidate for candidate in self.candidates if test(candidate)]

    def choose(self, call: Call) -> Candidate | None:
        """Return the kernel for a call, or None if all decline."""
        able = []
        for candidate in self.candidates:
            if _decline(candidate, call) is None:
                if not self.has_hooks:
                    return candidate
                able.append(candidate)
        if not able:
            return None
        if able[0] in self.preferred:
            able = [candidate for candidate in able if candidate in self.preferred]
        chosen: Candidate | None = self.hook(call=call, candidates=tuple(able))
        if chosen is not None and chosen not in able:
            raise TypeError(f"a kitchen_select hook must return one of {able}, not {chosen!r}")
        return chosen or able[0]

    def explain(self, call: Call) -> Explanation:
        chosen = self.choose(call)
        verdicts = []
        for candidate in self.candidates:
            reason = _decline(candidate, call)
            status: Literal["chosen", "able", "declined"] = "declined"
            if reason is None:
                status = "chosen" if candidate is chosen else "able"
                reason = f"priority {candidate.priority}"
                reason += f", {candidate.guarantee}" if candidate.guarantee else ""
            verdicts.append(Verdict(candidate.backend, candidate.name, status, reason))
        backend, kernel = (chosen.backend, chosen.name) if chosen else (None, None)
        return Explanation(call.op.name, str(call), backend, kernel, (*verdicts, *self.rejected))

    def failure(self, call: Call) -> NoKernelError:
        message = f"no kernel can serve {self.explain(call)}"
        if self.guarantee is not Guarantee.NONE and not self._named and not self._family():
            message += (
                f"\nInstall a backend with {self.guarantee} kernels for {call.device.type} tensors"
                f" (one named like kitchen-{call.device.type}), or leave deterministic mode."
            )
        return NoKernelError(message)


def _decline(candidate: Candidate, call: Call) -> str | None:
    try:
        reason = candidate.kernel.accepts.decline(call)
        if reason is not None and type(reason) is not str:
            raise TypeError(f"a predicate must return None or a reason, but gave {reason!r}")
    except Exception as error:
        error.add_note(f"Raised by the predicate of {candidate.name!r} for {call}")
        raise
    return reason


def route(call: Call, mode: str, prefer_invariant: bool) -> Route:
    """Return the route for a call, from its op's cache if possible."""
    routes = call.op.routes
    key = (call.device, mode, prefer_invariant)
    found = routes.get(key)
    if found is None:
        found = Route(call.op, call.device.type, mode, prefer_invariant)
        if len(routes) >= _MAX_ROUTES:
            routes.clear()
        routes[key] = found
    return found
