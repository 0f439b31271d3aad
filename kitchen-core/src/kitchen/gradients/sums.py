"""A matrix of sums whose bits do not depend on the order of their addends."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch import distributed as dist

from kitchen.dispatch.op import Op
from kitchen.dispatch.selection import NoKernelError
from kitchen.ops.binned import binned_add_op, binned_total_op, bins_of, raise_bins_, slices

BYTES_OF_SUM = 17


def _run(op: Op, *arguments: Any) -> Any:
    """The references are exact, so they have the kernels' bits, and serve where no kernel does."""
    try:
        return op.call(*arguments)
    except NoKernelError:
        return op.reference(*arguments)


class Sums(NamedTuple):
    highs: Tensor
    lows: Tensor
    bins: Tensor

    @classmethod
    def zeros(cls, rows: int, width: int, device: torch.device) -> Self:
        dtypes = (torch.int64, torch.int64, torch.int8)
        return cls(*(torch.zeros(rows, width, dtype=dtype, device=device) for dtype in dtypes))

    def rows(self, chosen: slice | Tensor) -> Sums:
        return Sums(*(part[chosen] for part in self))

    def add(self, addends: Tensor) -> None:
        """Add any number of fp32 matrices, each of the shape of this one."""
        if count := self.bins.numel():
            addends, flat = addends.reshape(-1, count), [part.view(-1) for part in self]
            if len(addends) > count and not addends.is_cpu:  # A kernel has a thread for each sum.
                binned_add_op.reference(addends, *flat)
            else:
                _run(binned_add_op, addends, *flat)

    def add_to_rows(self, places: Tensor, addends: Tensor) -> None:
        """Add each row of the fp32 `addends` to the row that `places` names."""
        distinct, owners = places.unique(return_inverse=True)
        touched, spread = self.rows(distinct), owners[:, None].expand_as(addends)
        reached = touched.bins.int().scatter_reduce_(0, spread, bins_of(addends), "amax")
        raise_bins_(*touched, reached)
        for totals, bits in zip(touched, slices(addends, reached[owners]), strict=False):
            totals.index_add_(0, owners, bits)
        for part, new in zip(self, touched, strict=True):
            part[distinct] = new

    def join(self, group: dist.ProcessGroup) -> None:
        """Add the other ranks' sums. Integers add exactly, in any order of the transport's."""
        reached = self.bins.clone()
        dist.all_reduce(reached, dist.ReduceOp.MAX, group)
        raise_bins_(*self, reached)
        for work in [dist.all_reduce(totals, group=group, async_op=True) for totals in self[:2]]:
            work.wait()

    def total(self, dtype: torch.dtype) -> Tensor:
        flat = [part.view(-1) for part in self]
        return _run(binned_total_op, *flat, dtype).view(self.bins.shape)
