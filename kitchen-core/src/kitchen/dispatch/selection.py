"""Selection: which kernel serves a call, and why the others do not."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kitchen.dispatch import modes, registry
from kitchen.dispatch.call import Call
from kitchen.dispatch.kernel import Candidate, Guarantee
from kitchen.dispatch.predicates import ANYTHING

if TYPE_CHECKING:
    import torch

    from kitchen.dispatch.first_use import Ledger
    from kitchen.dispatch.hooks import Tuner
    from kitchen.dispatch.op import Op

_MAX_ROUTES = 256

_Status = Literal["chosen", "able", "declined", "withdrawn", "excluded", "unavailable"]


class NoKernelError(RuntimeError):
    """No kernel can serve a call in the current mode. The message has each one's reason."""


@dataclass(frozen=True)
class Verdict:
    """What became of one kernel, or of a backend that offers none."""

    backend: str
    kernel: str
    status: _Status
    reason: str


@dataclass(frozen=True)
class Explanation:
    """The choice for one call. `backend` and `kernel` are None if nothing can serve it.

    `tuned` says that `kitchen tune` has put that kernel in the place of the default.
    """

    op: str
    call: str
    backend: str | None
    kernel: str | None
    candidates: tuple[Verdict, ...]
    remarks: tuple[str, ...] = ()
    tuned: bool = False

    def __str__(self) -> str:
        name_width = max((len(verdict.kernel) for verdict in self.candidates), default=0)
        status_width = max((len(verdict.status) for verdict in self.candidates), default=0)
        rows = [
            f"  {v.kernel:{name_width}}  {v.status:{status_width}}  {v.reason}".rstrip()
            for v in self.candidates
        ]
        return "\n".join([self.call, *rows, *self.remarks])


class Route:
    """The kernels that a mode allows for one op on one device type, best first.

    Nothing here depends on shapes, so a call with a new shape only runs predicates. An `offline`
    route is for `explain` alone: it also has the kernels of offline backends, which cannot run.
    """

    def __init__(
        self, op: Op, device_type: str, mode: str, prefer_invariant: bool, offline: bool = False
    ) -> None:
        self._mode = modes.parse(mode)
        self._op = op
        self._plugins = [plugin for plugin in registry.plugins() if plugin.serves(device_type)]
        self.rejected: list[Verdict] = []
        self.guarantee = self._mode.guarantee
        self._named, self._strict = self._read_overrides()

        self._kernels = [c for p in self._plugins for c in p.kernels_on(device_type, offline)]
        self._offline = [plugin for plugin in self._plugins if offline and plugin.is_offline]
        offered = [candidate for candidate in self._kernels if candidate.kernel.op is op]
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
        #: The kernels that may run with no further question. `admit` sees to the others.
        self.cleared = {c for c in self.candidates if not self._needs_check(c)}
        self._unasked = {
            c
            for c in self.candidates
            if c.kernel.volunteers is not ANYTHING and self._rank(c) == len(self._named)
        }

        manager, tuner = registry.manager(), registry.tuner()
        self.hook = self._other_hooks = manager.subset_hook_caller("kitchen_select", [tuner])
        self.has_hooks = bool(self.hook.get_hookimpls())
        # The tuner has no say once the user has asked for a kernel or for the same bits.
        self._is_tunable = not (self._named or self.guarantee or prefer_invariant)
        self._tuner: Tuner | None = None

    def follow_tuning(self, device: torch.device) -> None:
        """Let the tuner choose too, if it knows of a winner for this op on this device."""
        tuner = registry.tuner() if self._is_tunable else None
        if tuner is not None and tuner.has_winners(self._op, device):
            self._tuner, self.has_hooks = tuner, True
            self.hook = registry.manager().hook.kitchen_select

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
        unavailable = [
            p for p in self._plugins if p.status != "available" and p not in self._offline
        ]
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
            for candidate in self._kernels
            if candidate.kernel.op.family == self._op.family
            and candidate.guarantee >= max(self.guarantee, Guarantee.INVARIANT)
            and self._allows(candidate)
        ]

    def _best_order(self, family: list[Candidate]) -> str:
        """Pick an order of arithmetic, with no regard to the op, so that all of a family agree.

        After the user's wishes, the order with the most ops wins, so that a backend with one fast
        kernel does not leave the rest of the family unserved. Then its op of lowest priority
        decides, since that is where a slow order loses its time.
        """

        def merit(order: str) -> tuple[int, int, list[int], str]:
            members = [candidate for candidate in family if candidate.order == order]
            ops = {member.kernel.op for member in members}
            best = [max(m.priority for m in members if m.kernel.op is op) for op in ops]
            return min(map(self._rank, members)), -len(ops), [-p for p in sorted(best)], order

        return min({candidate.order for candidate in family}, key=merit)

    def _keep(self, test: Callable[[Candidate], bool], otherwise: str) -> None:
        excluded = [candidate for candidate in self.candidates if not test(candidate)]
        self.rejected += [Verdict(c.backend, c.name, "excluded", otherwise) for c in excluded]
        self.candidates = [candidate for candidate in self.candidates if test(candidate)]

    def choose(self, call: Call) -> Candidate | None:
        """Return the kernel for a call, or None if all decline."""
        if not self.has_hooks:
            for candidate in self.candidates:
                if self._decline(candidate, call) is None:
                    return candidate
            return None
        if not (able := self.able(call)):
            return None
        if able[0] in self.preferred:
            able = [candidate for candidate in able if candidate in self.preferred]
        chosen: Candidate | None = self.hook(call=call, candidates=tuple(able))
        if chosen is not None and chosen not in able:
            raise TypeError(f"a kitchen_select hook must return one of {able}, not {chosen!r}")
        return chosen or able[0]

    def able(self, call: Call) -> list[Candidate]:
        """Return all the kernels that accept a call, best first."""
        return [c for c in self.candidates if self._decline(c, call) is None]

    def clears(self, candidate: Candidate, call: Call) -> bool:
        """May a kernel run? If it is untested, this sees to its first-use check."""
        if candidate not in self.cleared:
            ledger = self._ledger(candidate, call)
            if (standing := ledger.settle(candidate)).status != "passed":
                ledger.warn_once(candidate, standing)
                return False
        return True

    def _decline(self, candidate: Candidate, call: Call) -> str | None:
        reason = None
        try:
            if candidate in self._unasked:
                reason = candidate.kernel.volunteers.decline(call)
            if reason is None:
                reason = candidate.kernel.accepts.decline(call)
            if reason is not None and type(reason) is not str:
                raise TypeError(f"a predicate must return None or a reason, but gave {reason!r}")
        except Exception as error:
            error.add_note(f"Raised by the predicate of {candidate.name!r} for {call}")
            raise
        return reason

    def _needs_check(self, candidate: Candidate) -> bool:
        return candidate.kernel.untested and not self._mode.waives_first_use

    def _ledger(self, candidate: Candidate, call: Call) -> Ledger:
        from kitchen.dispatch.first_use import Ledger  # Tested kernels never pay for it.

        return Ledger.of(next(p for p in self._plugins if p.name == candidate.backend), call.device)

    def _without(self, candidate: Candidate) -> Route:
        narrowed = copy.copy(self)
        narrowed.candidates = [other for other in self.candidates if other is not candidate]
        return narrowed

    def declined_by(self, candidate: Candidate, reason: str) -> Route:
        """Return the route for a call that a kernel has declined while it prepared."""
        narrowed = self._without(candidate)
        verdict = Verdict(candidate.backend, candidate.name, "declined", reason)
        narrowed.rejected = [verdict, *self.rejected]
        return narrowed

    def admit(self, call: Call, candidate: Candidate | None) -> tuple[Candidate, bool]:
        """Go on from a choice that is not `cleared`: check that kernel, or else take the next.

        Return the kernel that serves, and whether that choice may be cached.
        """
        route, lasting = self, True
        while candidate is not None:
            if candidate in self.cleared:
                return candidate, lasting
            ledger = self._ledger(candidate, call)
            standing = ledger.settle(candidate)
            if standing.status == "passed":
                self.cleared.add(candidate)
                continue
            postponed = standing.status == "untested"
            if self.guarantee or (postponed and self._strict):
                raise NoKernelError(ledger.report(candidate, standing))
            ledger.warn_once(candidate, standing)
            route, lasting = route._without(candidate), lasting and not postponed
            candidate = route.choose(call)
        raise self.failure(call)

    def _judge(self, candidate: Candidate, call: Call) -> tuple[_Status, str]:
        if (reason := self._decline(candidate, call)) is not None:
            return "declined", reason
        reason = f"priority {candidate.priority}"
        reason += f", {candidate.guarantee}" if candidate.guarantee else ""
        if not self._needs_check(candidate):
            return "able", reason
        standing = self._ledger(candidate, call).standing(candidate)
        if standing.status == "untested":
            return "able", f"{reason}, untested until its first use"
        if standing.status == "passed":
            return "able", f"{reason}, passed its first-use check"
        if standing.status == "withdrawn":
            return "withdrawn", f"it failed its first-use check: {standing.detail}"
        return "unavailable", f"it lacks its first-use check: {standing.detail}"

    def explain(self, call: Call) -> Explanation:
        judged = {candidate: self._judge(candidate, call) for candidate in self.candidates}
        route, chosen = self, self.choose(call)
        while chosen is not None and judged[chosen][0] != "able":  # As in `admit`.
            route = route._without(chosen)
            chosen = None if self.guarantee else route.choose(call)
        tuning = chosen and route._reasons_of_tuning(call)
        if chosen and tuning:
            judged[chosen] = "able", f"{judged[chosen][1]}, {tuning[0]}"
        verdicts = [
            Verdict(c.backend, c.name, "chosen" if c is chosen else status, reason)
            for c, (status, reason) in judged.items()
        ]
        remarks = tuple(
            f"{plugin.name} is unavailable on this machine, so this is the choice on one where it"
            f" is available. Here: {plugin.reason}"
            for plugin in self._offline
        )
        backend, kernel = (chosen.backend, chosen.name) if chosen else (None, None)
        candidates = (*verdicts, *self.rejected)
        remarks += tuning[1:] if tuning else ()
        return Explanation(
            call.op.name, str(call), backend, kernel, candidates, remarks, tuning is not None
        )

    def _reasons_of_tuning(self, call: Call) -> tuple[str, str] | None:
        if self._tuner is None:
            return None
        able = tuple(self.able(call))
        if self._other_hooks(call=call, candidates=able) is not None:
            return None
        return self._tuner.reasons(call, able)

    def failure(self, call: Call) -> NoKernelError:
        message = f"no kernel can serve {self.explain(call)}"
        if self.guarantee is not Guarantee.NONE and not self._named and not self._family():
            kind = call.device.type
            if any(candidate.guarantee >= self.guarantee for candidate in self._kernels):
                wanted = f"{call.op.name} on {kind} tensors, which the installed ones lack"
            else:
                wanted = f"{kind} tensors (one named like kitchen-{kind})"
            message += (
                f"\nInstall a backend with {self.guarantee} kernels for {wanted}, or leave"
                " deterministic mode."
            )
        return NoKernelError(message)


def route(call: Call, mode: str, prefer_invariant: bool) -> Route:
    """Return the route for a call, from its op's cache if possible."""
    routes = call.op.routes
    key = (call.device, mode, prefer_invariant)
    found = routes.get(key)
    if found is None:
        found = Route(call.op, call.device.type, mode, prefer_invariant)
        found.follow_tuning(call.device)
        if len(routes) >= _MAX_ROUTES:
            routes.clear()
        routes[key] = found
    return found
