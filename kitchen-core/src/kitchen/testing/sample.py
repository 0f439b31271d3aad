"""Samples: calls of an op's public functions, written as data."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kitchen.dispatch.kernel import check_name
from kitchen.testing import generator
from kitchen.testing.layouts import Layout, Placement, strides_for
from kitchen.testing.memory import Memory, bits, extent, is_real

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Axis:
    """An axis that the kit may resize, in all the inputs that have it.

    Its size stays a multiple of `multiple`, and is 0 only if it `may_be_empty`. `axis // 2` is an
    axis that is always half as long.
    """

    name: str
    size: int
    multiple: int = 1
    divisor: int = 1
    may_be_empty: bool = True

    def __floordiv__(self, divisor: int) -> Self:
        return dataclasses.replace(self, divisor=self.divisor * divisor)


class Tokens(Axis):
    """An axis along which the work is independent: batch, sequence or heads.

    The invariance checks cut, shuffle and pad it.
    """


class Channels(Axis):
    """An axis along which results may depend on each other, such as the row of a norm."""


@dataclass(frozen=True)
class Input:
    """How to make one tensor.

    Attributes:
        shape: A number is a size that no variant changes.
        dtype: It defaults to the dtype in which the sample runs.
        mean, spread: The mean and the standard deviation of floats, which lie within 3 spreads.
        below: Makes whole numbers from 0 up to this, plus `mean`, instead: indices, or with 2 a
            mask. An axis stands for its size, so that indices stay in range when it is resized.
            For fp8, they are its bits.
        holes: `(n, value)` puts the value in the second element, and in each nth after it.
        values: Gives the very elements instead, in row-major order. No variant changes them.
        order: The axes as they lie in memory, outermost first. It defaults to row-major.
    """

    shape: tuple[int | Axis, ...]
    dtype: torch.dtype | None = None
    _: KW_ONLY
    mean: float = 0.0
    spread: float = 1.0
    below: int | Axis | None = None
    holes: tuple[int, float] | None = None
    values: Sequence[float] | None = None
    order: tuple[int, ...] | None = None

    def make(self, label: str, dtype: torch.dtype, sizes: Mapping[str, int]) -> Tensor:
        """:meta private:"""

        def size(of: int | Axis) -> int:
            return sizes.get(of.name, of.size) // of.divisor if isinstance(of, Axis) else of

        shape = [size(axis) for axis in self.shape]
        dtype, count = self.dtype or dtype, math.prod(shape)
        if self.values is not None:
            flat = torch.tensor(self.values, dtype=dtype, device="cpu")
        elif self.below is not None:
            flat = generator.integers(label, count, size(self.below)) + int(self.mean)
        else:
            flat = generator.bell(label, count) * self.spread + self.mean
            # Some machines go from fp64 to fp16 in one rounding, and others in two.
            flat = flat if dtype == torch.float64 else flat.float()
        if self.holes is not None:
            flat[1 :: self.holes[0]] = self.holes[1]
        if self.below is not None and dtype.is_floating_point and not is_real(dtype):
            flat = flat.to(torch.uint8).view(dtype)
        return flat.to(dtype).reshape(shape)

    def layout(self, shape: Sequence[int]) -> Placement:
        """:meta private:"""
        return strides_for(shape, self.order or range(len(shape))), 0


class Packed(NamedTuple):
    """Inputs that lie side by side on one axis of a buffer, with one more part that is not ours."""

    names: tuple[str, ...]
    axis: int


class Equivalent(NamedTuple):
    """Another way to a sample's results, for which invariant kernels must give the same bits.

    Attributes:
        name: The last part of the outcome's id.
        function: Takes the sample's arguments, and may call any ops on any parts of them.
        gradients: The inputs whose gradients must keep their bits too. None means all.
    """

    name: str
    function: Callable[..., Any]
    gradients: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """One call of a public function.

    Attributes:
        name: Unique among the op's samples. It seeds the data, and is part of each result's id.
        function: A public function of the op.
        arguments: By the function's own names. An `Input` stands for a tensor.
        dtypes: It runs once in each.
        required: A complete backend must serve it.
        varied: Derive every variant from it, and not only a few. Keep such a sample small.
        packed: Inputs that share a buffer, as q and k do after a fused projection.
        equivalents: Other ways to the same bits, such as decoding token by token.
    """

    name: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    _: KW_ONLY
    dtypes: tuple[torch.dtype, ...] = FLOATS
    required: bool = False
    varied: bool = False
    packed: Packed | None = None
    equivalents: Sequence[Equivalent] = ()

    def __post_init__(self) -> None:
        check_name("a sample", self.name)
        if not self.dtypes:
            raise ValueError(f"`dtypes` of the sample {self.name} is empty, but needs a dtype")
        if self.packed and not set(self.packed.names) <= set(self.inputs):
            raise ValueError(
                f"`packed` of the sample {self.name} names {self.packed.names}, but its inputs"
                f" are {tuple(self.inputs)}"
            )

    @property
    def inputs(self) -> dict[str, Input]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Input)}

    @property
    def axes(self) -> list[Axis]:
        axes = (a for made in self.inputs.values() for a in made.shape if isinstance(a, Axis))
        return list({axis.name: axis for axis in axes}.values())

    def values(
        self, dtype: torch.dtype, sizes: Mapping[str, int] | None = None
    ) -> dict[str, Tensor]:
        """Return the tensors, row-major and on the CPU. `sizes` resizes axes by name.

        :meta private:
        """
        return {
            name: made.make(f"{self.name}/{name}", dtype, sizes or {})
            for name, made in self.inputs.items()
        }

    def place(
        self, values: Mapping[str, Tensor], memory: Memory, layouts: Sequence[Layout] = ()
    ) -> dict[str, Tensor]:
        """Lay the tensors out as the sample says, or else with `layouts` in turn.

        :meta private:
        """
        tensors = {} if layouts else self._place_packed(values, memory)
        for index, (name, made) in enumerate(self.inputs.items()):
            if name not in tensors:
                layout = layouts[index % len(layouts)] if layouts else made.layout
                tensors[name] = memory.place(name, values[name], layout)
        return tensors

    def _place_packed(self, values: Mapping[str, Tensor], memory: Memory) -> dict[str, Tensor]:
        if self.packed is None:
            return {}
        names, axis = self.packed
        last = values[names[-1]]
        whole = list(last.shape)
        whole[axis] += sum(values[name].shape[axis] for name in names)
        strides, offset = self.inputs[names[0]].layout(whole)
        region = memory.region(names[0], extent(whole, strides) * last.element_size())
        tensors = {}
        for name in names:
            tensors[name] = region.view(values[name].shape, strides, offset, last.dtype)
            bits(tensors[name]).copy_(bits(values[name]))
            offset += values[name].shape[axis] * strides[axis]
        return tensors

    def build(
        self,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        sizes: Mapping[str, int] | None = None,
    ) -> dict[str, Any]:
        """Return fresh arguments, to be used as `sample.function(**arguments)`."""
        return {**self.arguments, **self.place(self.values(dtype, sizes), Memory(device))}


@dataclass(frozen=True, eq=False)
class Invalid:
    """A call that the op must refuse.

    Attributes:
        name, function, arguments: As in a `Sample`, which here runs in fp32.
        error: The type of the exception.
        message: A part of its text.
        reads_data: The fault is in the data, so the error is raised only on the CPU.
    """

    name: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    error: type[Exception]
    message: str
    _: KW_ONLY
    reads_data: bool = False
