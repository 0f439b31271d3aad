"""The hooks that a plugin may implement."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from kitchen.dispatch.call import Call
    from kitchen.dispatch.kernel import Backend, Candidate
    from kitchen.dispatch.op import Op

hookspec = pluggy.HookspecMarker("kitchen")
hookimpl = pluggy.HookimplMarker("kitchen")


@hookspec
def kitchen_backend() -> Backend | None:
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
