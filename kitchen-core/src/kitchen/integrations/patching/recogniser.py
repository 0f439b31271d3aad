"""The interface between `patch` and the code that knows one kind of module."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from kitchen.dispatch.modes import Level

Function = Callable[..., Any]


class UnconfirmedError(Exception):
    """A module looks like a known kind, but must be left alone. The message is the reason."""


class Replacement(abc.ABC):
    """What a recogniser found out about a module.

    It is plain, immutable data and holds no module or tensor, so like modules share one, and it
    can be pickled.
    """

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """The op and its options, for the report. Empty for what only serves other modules."""

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why parts of the module's own code are left, for the report."""
        return ()

    @property
    def ops(self) -> tuple[str, ...]:
        """The ops that it calls. On a device with no kernel for any, the stock code runs."""
        return ()

    @property
    def is_stock(self) -> bool:
        """Does the module call the op as it is? Then only a bound mode needs another `forward`."""
        return False

    @property
    def absorbed(self) -> tuple[str, ...]:
        """The children whose work is now part of this module's op."""
        return ()

    @property
    def operators(self) -> frozenset[str]:
        """The PyTorch operators, beyond smooth arithmetic, that this one accounts for."""
        return frozenset()

    @property
    def attributes(self) -> dict[str, type[Attribute]]:
        """What the instance gets besides its `forward`."""
        return {}

    def build(self, stock: Function) -> Function:
        """Return the function to call in place of `stock`.

        It must look parameters and children up on each call, since users swap them.
        """
        return stock


class Attribute:
    """What transformers looks up on an instance, and may use outside `forward`."""

    def __init__(self, level: Level) -> None:
        self.level = level

    def undo(self, attributes: dict[str, Any], name: str) -> None:
        del attributes[name]


class Site(NamedTuple):
    """A module, and the modules that contain it, innermost first."""

    module: nn.Module
    ancestors: tuple[nn.Module, ...]


#: Returns None for a module of another kind, and raises `UnconfirmedError` for a look-alike. It
#: must not change the module or run it: that is what stand-ins are for.
Recogniser = Callable[[Site], Replacement | None]
