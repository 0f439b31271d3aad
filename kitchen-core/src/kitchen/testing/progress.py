"""How a long run shows how far it has come."""

import contextlib
from collections.abc import Callable

#: Takes the number of steps, and gives a context whose value is called with each step's name.
Progress = Callable[[int], contextlib.AbstractContextManager[Callable[[str], None]]]


def silent(steps: int) -> contextlib.AbstractContextManager[Callable[[str], None]]:
    return contextlib.nullcontext(lambda step: None)
