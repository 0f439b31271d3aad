"""Tensors with the very layout of a call, and runs of kernels on them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch import registry
from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import MAX_ALIGNMENT, TensorMeta
from kitchen.dispatch.plan import Runner
from kitchen.testing.benchmark.machine import beyond_the_caches
from kitchen.testing.benchmark.timing import Run
from kitchen.testing.memory import bits, extent
from kitchen.tuning.values import UnknownDataError, Values

Tensors = list[Tensor | None]

_WEIGHTS = ("weight", "qweight", "b")
# A model with smaller matrices may well fit the caches.
_LEAST_STREAMED_BYTES = 128 << 10
# A larger target is a cache, or takes too long for many calls in a row.
_MOST_RESTORED_BYTES = 64 << 20


def _span(meta: TensorMeta) -> int:
    """Return the elements from an aligned address to the next one after the tensor."""
    step = max(MAX_ALIGNMENT // meta.dtype.itemsize, 1)
    return (extent(meta.shape, meta.strides) // step + 2) * step


def _view(flat: Tensor, meta: TensorMeta) -> Tensor:
    offset = meta.alignment % MAX_ALIGNMENT // meta.dtype.itemsize
    return flat.as_strided(meta.shape, meta.strides, flat.storage_offset() + offset)


def _repeat(target: Tensor, pattern: Tensor) -> None:
    target, pattern = target.view(torch.uint8), pattern.view(torch.uint8).to(target.device)
    times, rest = divmod(len(target), len(pattern))
    target[: len(target) - rest].view(times, len(pattern)).copy_(pattern)
    target[len(target) - rest :].copy_(pattern[:rest])


def _assign(target: Tensor, values: Tensor) -> None:
    """Copy bits to a tensor that may be expanded."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    bits(target)[once].copy_(bits(values)[once])


class Pool:
    """Memory for copies of a weight. Mapping it afresh would take longer than a race."""

    def __init__(self) -> None:
        self._bytes: dict[torch.device, Tensor] = {}

    def copies(self, flat: Tensor) -> Sequence[Tensor]:
        """Return so many copies that none is in a cache when its turn comes again."""
        size = beyond_the_caches(flat.device)
        if (count := size // flat.nbytes) < 2:
            return [flat]
        if flat.device not in self._bytes:
            self._bytes[flat.device] = flat.new_empty(size, dtype=torch.uint8)
        rows = self._bytes[flat.device][: count * flat.nbytes].view(count, -1)
        return rows.copy_(flat.view(torch.uint8)).view(flat.dtype).unbind()


class Inputs:
    """The tensors of one call, which all its kernels share."""

    def __init__(self, call: Call, pool: Pool, *, full: bool) -> None:
        self._call, self._pool = call, pool
        self._flats: dict[int, Tensor] = {}
        self._tensors: Tensors = []
        values = Values(call, full)
        for index, (name, meta) in enumerate(zip(self._names, call.tensors, strict=False)):
            tensor = None
            if meta is not None:
                flat = torch.empty(_span(meta), dtype=meta.dtype, device=meta.device)
                _repeat(flat, values.noise(name, meta, len(flat)))
                self._flats[index], tensor = flat, _view(flat, meta)
                if (exact := values.exact(name, meta)) is not None:
                    _assign(tensor, exact)
            self._tensors.append(tensor)
        if call.op.check_values is not None:  # On a device, bad data would poison the process.
            try:
                call.op.check_values(*self._tensors, *call.scalars)
            except (ValueError, IndexError) as error:
                raise UnknownDataError(f"the op refuses the tuner's data: {error}") from None
        self._keep_forward_results()
        written = [index for index in call.op.signature.written if index in self._flats]
        self._originals = {index: self._flats[index].clone() for index in written}

    @property
    def _names(self) -> tuple[str, ...]:
        return self._call.op.signature.names

    def _keep_forward_results(self) -> None:
        """Give a backward op what its forward op would have saved, such as the LSE."""
        call = self._call
        forward = registry.ops.get(call.op.name.removesuffix("_backward"))
        if forward is None or forward is call.op or forward.backward is None:
            return
        given: dict[str, Any] = dict(zip(self._names, (*self._tensors, *call.scalars), strict=True))
        if not any(name in given for name in forward.backward.results):
            return
        arguments = []
        for parameter in forward.signature.parameters:
            is_flag = parameter.name.startswith("return_")
            if not (parameter.name in given or is_flag or parameter.optional):
                return
            arguments.append(given.get(parameter.name, True if is_flag else None))
        for name, result in zip(
            forward.backward.results, _listed(forward.call(*arguments)), strict=True
        ):
            if (target := given.get(name)) is not None and result is not None:
                _assign(target, result.to(target.dtype))

    def results(self, runner: Runner) -> Tensors:
        """Run a kernel once, and return what it gives or writes."""
        for index, original in self._originals.items():
            self._flats[index].copy_(original)
        returned = runner(*self._tensors)
        if not self._originals:
            return _listed(returned)
        return [
            _view(self._flats[index].clone(), self._call[self._names[index]])
            for index in self._originals
        ]

    def restore(self) -> None:
        """Undo the work of an in-place op, whose values would drift over many calls."""
        for index, original in self._originals.items():
            if original.nbytes <= _MOST_RESTORED_BYTES:
                self._flats[index].copy_(original)

    def run(self, runner: Runner) -> Run:
        turns = self._turns
        return lambda: runner(*next(turns))

    @functools.cached_property
    def _turns(self) -> Iterator[Tensors]:
        """With few rows a product waits for its weight, which in a model comes from memory."""
        index = max(self._flats, key=lambda index: self._flats[index].nbytes)
        flat, name = self._flats[index], self._names[index]
        is_weight = self._call.op.family.endswith(("product", "gemm")) and name in _WEIGHTS
        if not is_weight or flat.nbytes < _LEAST_STREAMED_BYTES:
            return itertools.repeat(self._tensors)
        before, after = self._tensors[:index], self._tensors[index + 1 :]
        copies = self._pool.copies(flat)
        return itertools.cycle([[*before, _view(c, self._call[name]), *after] for c in copies])


def _listed(results: Any) -> Tensors:
    return list(results) if isinstance(results, tuple) else [results]
