"""The hooks that a plugin may implement."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import pluggy

if TYPE_CHECKING:
    import torch

    from kitchen.dispatch.call import Call
    from kitchen.dispatch.kernel import Backend, Candidate
    from kitchen.dispatch.op import Op

hookspec = pluggy.HookspecMarker("kitchen")
hookimpl = pluggy.HookimplMarker("kitchen")


@hookspec
def kitchen_backend() -> Backend:  # type: ignore[empty-body]
    """Return the plugin's backend. Keep this cheap, and import no vendor library."""


@hookspec
def kitchen_ops() -> Iterable[Op] | None:
    """Define the plugin's own ops, and return them."""


@hookspec(firstresult=True)
def kitchen_select(call: Call, candidates: Sequence[Candidate]) -> Candidate | None:
    """Choose among the kernels that can serve a call, or return None to pass.

    The candidates already meet the user's modes, and come best first. If every plugin passes,
    the first one wins. The answer is cached by the call's metadata.
    """


class Tuner(Protocol):
    """What selection asks of the core's own `kitchen_select` plugin, besides that hook."""

    def has_winners(self, op: Op, device: torch.device) -> bool:
        """May it choose another kernel than the default? If not, no call need ask it."""

    def reasons(self, call: Call, candidates: Sequence[Candidate]) -> tuple[str, str] | None:
        """If it makes a choice, say why: in a few words, and in a sentence."""
