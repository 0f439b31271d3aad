"""A model that transformers has handed to the `kernels` package.

Where that is installed, `from_pretrained` does so by default. Each change between `train()` and
`eval()` then resets the `forward` of the norms and activations, which would undo the patch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from kitchen.integrations.patching.recogniser import Attribute, Replacement, Site

_SWITCH = "_use_kernels"


class _Suspended(Attribute):
    def __bool__(self) -> bool:
        return False

    def undo(self, attributes: dict[str, Any], name: str) -> None:
        attributes[name] = True


@dataclass(frozen=True)
class HubKernels(Replacement):
    @property
    def description(self) -> str:
        return ""

    @property
    def attributes(self) -> dict[str, type[Attribute]]:
        return {_SWITCH: _Suspended}


def recognise(site: Site) -> HubKernels | None:
    switch = vars(site.module).get(_SWITCH)
    return HubKernels() if switch is True or isinstance(switch, _Suspended) else None
