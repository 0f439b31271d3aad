"""A workload with its tensors: one piece of work that every contender does the same way."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch import modes, registry
from kitchen.dispatch.meta import TensorMeta, dtype_name
from kitchen.dispatch.op import Op
from kitchen.dispatch.tracing import Record, trace
from kitchen.testing.benchmark.tensors import Shape, Tensors
from kitchen.testing.benchmark.timing import Run

Function = Callable[..., Any]

# Peers round more often than Kitchen. This only catches one that computes something else.
AGREEMENT = 0.05
# A code differs wherever such a rounding crosses a step: for int8 from bf16, about one in ten.
_MOST_DIFFERENT_CODES = 0.25
_MOST_TWINS = 256


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors of a result or of a list of arguments."""
    items = value if isinstance(value, tuple | list) else (value,)
    return [item for item in items if isinstance(item, Tensor)]


def kernels_in(records: Iterable[Record]) -> tuple[str, ...]:
    """Return the kernels of a trace, each once."""
    return tuple(dict.fromkeys(record.kernel for record in records))


def describe(arguments: Sequence[Any], options: Mapping[str, Any]) -> str:
    """Return a call's arguments as `kitchen explain` takes them."""

    def word(value: object) -> str:
        if not isinstance(value, Tensor):
            return dtype_name(value) if isinstance(value, torch.dtype) else str(value)
        strides = "" if value.is_contiguous() else f":{','.join(map(str, value.stride()))}"
        return f"{TensorMeta.of(value.detach())}{strides}"

    return " ".join([*map(word, arguments), *(f"{k}={word(v)}" for k, v in options.items())])


def _sizes(tensors: Iterable[Tensor], known: Iterable[Tensor] = ()) -> list[int]:
    """Return the bytes of each distinct tensor that is not among `known`."""
    skipped = {tensor.data_ptr() for tensor in known}
    distinct = {t.data_ptr(): t for t in tensors if t.data_ptr() not in skipped}
    return [
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step)
        for t in distinct.values()
    ]


class Case:
    """One call, or its backward pass.

    Attributes:
        function: Kitchen's public function.
        shape: The shape that the arguments were made from.
        spellings: The same function in plain PyTorch, by name.
        translations: See `Workload`.
        twins: The arguments, and after `stream` the sets of equal ones that calls take in turn.
    """

    def __init__(
        self,
        function: Function | Op,
        make: Tensors,
        shape: Shape,
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        gradients: Sequence[int | str],
        spellings: Mapping[str, Function],
        translations: Mapping[str, Function],
    ) -> None:
        self.op = registry.ops[modes.op_name(function)]
        self.function: Function = function.call if isinstance(function, Op) else function
        self.make = make
        self.shape = shape
        self.arguments = arguments
        self.options = options
        self.spellings = spellings
        self.translations = translations
        self.twins = [arguments]
        self._turns = itertools.count()
        self._gradients = gradients
        self._leaves = self._marked_leaves()
        self._grads: list[Tensor] = []
        self._inputs = tensors_in([*arguments, *options.values()])
        self._originals = [tensor.clone() for tensor in self._inputs] if self.op.writes else []
        self._saved: list[Tensor] = []

    def _marked_leaves(self) -> list[Tensor]:
        return [
            (self.options[key] if isinstance(key, str) else self.arguments[key]).requires_grad_()
            for key in self._gradients
        ]

    def _note_saved(self, tensor: Tensor) -> Tensor:
        self._saved.append(tensor.detach())
        return self._saved[-1]

    @property
    def is_backward(self) -> bool:
        return bool(self._leaves)

    @functools.cached_property
    def run(self) -> Run:
        """Does the work through Kitchen."""
        return self.bind(self.function)

    def noting_saved(self) -> Run:
        """Return a run through Kitchen that notes what its forward pass saves, for `survey`.

        The hooks slow a backward pass by microseconds.

        :meta private:
        """
        with torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda tensor: tensor):
            return self.bind(self.function)

    def stream(self, positions: Sequence[int], total: int) -> None:
        """Copy some arguments until they have `total` bytes, so that no cache holds them.

        :meta private:
        """
        size = sum(self.arguments[position].nbytes for position in positions)
        for _ in range(min(_MOST_TWINS, math.ceil(total / size)) - 1):
            self.twins.append(
                [a.clone() if index in positions else a for index, a in enumerate(self.arguments)]
            )

    def widened(self) -> "Case":
        """Return the same work on fp32 copies of the tensors.

        :meta private:
        """

        def wide(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.detach().float() if is_float else value

        case = copy.copy(self)
        case.twins = [list(map(wide, arguments)) for arguments in self.twins]
        case.arguments = case.twins[0]
        case.options = {name: wide(value) for name, value in self.options.items()}
        case._leaves, case._grads = case._marked_leaves(), list(map(wide, self._grads))
        return case

    def in_turn(self, function: Function) -> Run:
        """Return a forward call that takes the next of the twins.

        :meta private:
        """
        calls = [functools.partial(function, *twin, **self.options) for twin in self.twins]
        if len(calls) == 1:
            return calls[0]
        # All contenders share the count, so none reads what another has just read.
        return lambda: calls[next(self._turns) % len(calls)]()

    def bind(self, function: Function) -> Run:
        """Return the call that is timed. For a backward pass, the forward pass runs here, once."""
        if not self.is_backward:
            return self.in_turn(function)
        outputs = tensors_in(function(*self.arguments, **self.options))
        self._grads = self._grads or [
            torch.empty_like(output).copy_(self.make.normal(*output.shape)) for output in outputs
        ]
        return functools.partial(
            torch.autograd.grad, outputs, self._leaves, self._grads, retain_graph=True
        )

    def fresh_sizes(self, returned: object) -> list[int]:
        """Return the bytes of each output that a run had to allocate.

        :meta private:
        """
        return _sizes(tensors_in(returned), known=[*self._inputs, *self._grads])

    def survey(self, run: Run | None = None) -> None:
        """Run Kitchen once, to learn its results, its kernels and the least traffic they need.

        `run` stands for one from `noting_saved`.

        :meta private:
        """
        run = run or self.noting_saved()
        versions = [tensor._version for tensor in self._inputs]
        with trace() as records:
            returned = run()
        self.kernels = kernels_in(records)
        self.outputs = self.fresh_sizes(returned)
        read = [*self._grads, *self._saved] if self.is_backward else self._inputs
        written = [t for t, old in zip(self._inputs, versions, strict=True) if t._version != old]
        self.bytes_moved = sum(_sizes(read)) + sum(_sizes(written)) + sum(self.outputs)
        self._expected = [t.clone() for t in self._inputs] if self.op.writes else returned

    def disagreement(self, run: Run, any_dtype: bool = False) -> str | None:
        """Run a peer once, and say how its results differ from Kitchen's, if they do.

        :meta private:
        """
        for tensor, original in zip(self._inputs, self._originals, strict=False):
            if not torch.equal(tensor, original):
                tensor.copy_(original)
        returned = run()
        found = self._inputs if self.op.writes else tensors_in(returned)
        expected = tensors_in(self._expected)
        if any_dtype and len(found) == len(expected):
            found = [theirs.to(ours.dtype) for theirs, ours in zip(found, expected, strict=True)]
        if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
            return f"it gives {describe(found, {})}, but Kitchen {describe(expected, {})}"
        for theirs, ours in zip(found, expected, strict=True):
            if not close(theirs, ours):
                return "its results differ from Kitchen's"
        return None


def close(theirs: Tensor, ours: Tensor, within: float | None = None) -> bool:
    """Is a peer's result that of Kitchen, but for roundings?"""
    if ours.element_size() == 1 and ours.dtype != torch.bool:
        # Packed codes have no distance, so these are counted.
        different = torch.count_nonzero(theirs.view(torch.uint8) != ours.view(torch.uint8))
        return bool(different <= _MOST_DIFFERENT_CODES * ours.numel())
    if (equal := torch.equal(theirs, ours)) or not ours.is_floating_point():
        return equal
    difference = torch.linalg.vector_norm(theirs - ours, dtype=torch.float32)
    size = torch.linalg.vector_norm(ours, dtype=torch.float32)
    return bool(difference <= (within or AGREEMENT) * size)
