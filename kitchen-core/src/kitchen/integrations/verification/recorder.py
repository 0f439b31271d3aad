"""Notes a checksum of what each module takes and gives for each token, during the run itself.

A second run, to find where a red cell drifts, might not drift again.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from kitchen.integrations.verification.digests import bytes_of
from kitchen.integrations.verification.tokens import PADDING

#: In place of a checksum, for a token that could not be told apart in a module's tensor.
UNSEEN = -1
# The layers' outputs are kept for every token if they have at most this many elements in all.
_KEPT_ELEMENTS = 1 << 25


class Point(NamedTuple):
    module: str
    side: Literal["input", "output"]


@dataclass
class Recording:
    """What the modules of one run saw.

    Attributes:
        checksums: For each slot. The points are in the order in which they were first reached.
        widths: How many elements a token has at each point.
        layers: Each layer's output, for evenly spaced slots.
        not_finite: The first module whose output had a NaN or an infinity.
    """

    checksums: dict[Point, array[int]] = field(default_factory=dict)
    widths: dict[Point, int] = field(default_factory=dict)
    layers: dict[str, Tensor] = field(default_factory=dict)
    not_finite: str | None = None


def layer_names(model: nn.Module) -> list[str]:
    """Return the names of the members of the list that holds the most parameters."""
    lists = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList)]
    if not lists:
        return []
    name, stack = max(lists, key=lambda each: sum(p.numel() for p in each[1].parameters()))
    return [f"{name}.{child}" for child, _ in stack.named_children()]


class Recorder:
    """Hooks all modules but the `unhooked` ones while it is entered. `call` says what they see.

    With no `slots` to keep, it looks only for the first output that is not finite.
    """

    def __init__(self, model: nn.Module, unhooked: Collection[str], slots: int) -> None:
        self.recording = Recording()
        self._modules = {n: m for n, m in model.named_modules() if n not in unhooked}
        self._layers = set(layer_names(model))
        self._count = slots
        self._hooks = contextlib.ExitStack()
        self._shape = (0, 0)
        self._rows: list[int] = []
        self._slots: list[int] = []
        self._reached: set[Point] = set()

    def __enter__(self) -> Recorder:
        for name, module in self._modules.items():
            before = functools.partial(self._before, Point(name, "input"))
            after = functools.partial(self._after, Point(name, "output"))
            self._hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            self._hooks.enter_context(module.register_forward_hook(after))
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    @contextlib.contextmanager
    def call(self, slots: Tensor) -> Iterator[None]:
        flat = slots.flatten().tolist()
        self._shape, self._reached = (slots.shape[0], slots.shape[1]), set()
        self._rows = [row for row, slot in enumerate(flat) if slot != PADDING]
        self._slots = [flat[row] for row in self._rows]
        try:
            yield
        finally:
            self._rows = []

    def _before(self, point: Point, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._note(point, args[0] if args else kwargs.get("hidden_states"))

    def _after(self, point: Point, module: nn.Module, args: Any, output: Any) -> None:
        output = getattr(output, "logits", output)
        self._note(point, output[0] if isinstance(output, tuple | list) and output else output)

    def _note(self, point: Point, value: object) -> None:
        if not self._rows or point in self._reached:  # A shared module counts where it first runs.
            return
        self._reached.add(point)
        if (rows := self._by_token(value)) is None:
            return
        recording = self.recording
        if point.side == "output" and recording.not_finite is None and not self._is_finite(rows):
            recording.not_finite = point.module
        if not self._count:
            return
        if point not in recording.checksums:
            recording.checksums[point] = array("q", [UNSEEN]) * self._count
            recording.widths[point] = rows.shape[1]
        checksums, data = recording.checksums[point], bytes_of(rows)
        for row, slot in zip(self._rows, self._slots, strict=True):
            checksums[slot] = zlib.crc32(data[row])
        if point.side == "output" and point.module in self._layers:
            self._keep(point.module, rows)

    def _is_finite(self, rows: Tensor) -> bool:
        # The sum is quick, but it also sees padding, and it may overflow.
        return bool(rows.sum().isfinite() or rows[self._rows].isfinite().all())

    def _by_token(self, value: object) -> Tensor | None:
        """Return a row for each token of the call, on the host."""
        if wait := getattr(value, "trigger_wait", None):  # The result of PyTorch's own all-reduce.
            value = wait()
        if type(value) is not Tensor or not value.is_floating_point() or value.ndim not in (3, 4):
            return None
        (batch, length), value = self._shape, value.detach()
        if value.ndim == 4 and value.shape[2] == length:  # The heads may come before the tokens.
            if value.shape[1] == length:
                return None
            value = value.transpose(1, 2)
        if value.shape[:2] not in ((batch, length), (1, length)) or not value.numel():
            return None
        return value.cpu().expand(batch, *value.shape[1:]).reshape(batch * length, -1)

    def _keep(self, layer: str, rows: Tensor) -> None:
        width, layers = rows.shape[1], self.recording.layers
        stride = -(-self._count * width * len(self._layers) // _KEPT_ELEMENTS)
        if layer not in layers:
            layers[layer] = rows.new_zeros(-(-self._count // stride), width)
        pairs = zip(self._rows, self._slots, strict=True)
        if kept := [(row, slot // stride) for row, slot in pairs if slot % stride == 0]:
            sources, targets = torch.tensor(kept).unbind(1)
            layers[layer][targets] = rows[sources]
