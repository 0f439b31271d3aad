"""All that has been added to the gradient of one parameter.

Sums for a whole matrix take much memory. So the factors of its products are held as they are until
they would take more, and are otherwise multiplied at the end, one tile at a time.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kitchen.dispatch import modes
from kitchen.gradients.sums import BYTES_OF_SUM, Sums
from kitchen.ops.product import linear_weight_backward_op

#: A sample's tokens are summed in runs of this many, in the order of a product.
RUN = 2048

# On a CPU the sums of a tile stay in the cache. A device wants few launches.
_TILE_ON_CPU = 1 << 20
_TILE_ON_DEVICE = 1 << 24

current_backward = torch._C._current_graph_task_id


class Factors(NamedTuple):
    """Some tokens of a sample, which add `left.T @ right`. Chunks join by their `order`."""

    order: int
    left: Tensor
    right: Tensor


class _Product(NamedTuple):
    mode: str
    open_in: int | None  # The backward pass that may bring further chunks.
    chunks: list[Factors]

    def runs(self) -> Iterable[tuple[Tensor, Tensor]]:
        _, lefts, rights = zip(*sorted(self.chunks, key=lambda chunk: chunk.order), strict=True)
        joined = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (lefts, rights))
        return zip(*(factor.split(RUN) for factor in joined), strict=True)


class Account:
    def __init__(self, name: str, parameter: nn.Parameter) -> None:
        self.name, self.parameter = name, parameter
        self.is_used = False
        self._shared_by: tuple[Any, ...] = ()
        self._local: Tensor = getattr(parameter, "_local_tensor", parameter)
        is_matrix = self._local.ndim == 2
        self._height = len(self._local) if is_matrix else 1
        self._width = self._local.shape[1] if is_matrix else self._local.numel()
        self._sums: Sums | None = None
        self._products: dict[Hashable, _Product] = {}
        self._rows: list[tuple[Tensor, Tensor]] = []
        self._held = 0

    def begin_use(self, shared_by: tuple[Any, ...]) -> None:
        """The ranks of each group in `shared_by` use the parameter on rows of their own."""
        if self.is_used and shared_by != self._shared_by:
            raise RuntimeError(
                f"`{self.name}` is used on rows that are sharded in one way and on rows that are"
                " not, but all its uses in a block must share their rows out over the same ranks"
            )
        self.is_used, self._shared_by = True, shared_by

    def clear(self) -> None:
        """Free the memory, since a graph that outlives the block still refers to its accounts."""
        self._sums, self._products, self._rows = None, {}, []

    def add(self, addends: Tensor) -> None:
        """Add any number of tensors of the parameter's shape."""
        self._whole().add(addends.float())

    def add_to_rows(self, places: Tensor, addends: Tensor) -> None:
        self._rows.append((places, addends))
        self._hold(addends)

    def add_product(self, factors: Factors, sample: Hashable | None) -> None:
        """Factors of one `sample` in one backward pass are chunks of one product."""
        backward = None if sample is None else current_backward()
        key = object() if sample is None else (backward, sample)
        product = self._products.setdefault(key, _Product(modes.state.mode, backward, []))
        product.chunks.append(factors)
        self._hold(factors.left, factors.right)

    def total(self, group: Any) -> Tensor:
        """Return the gradient of this rank's part of the parameter, summed over `group`."""
        dtype = getattr(self.parameter, "grad_dtype", None)  # An older torch has none.
        gradient = torch.empty_like(self._local, dtype=dtype)
        target = gradient if gradient.ndim == 2 else gradient.view(1, self._width)
        for rows, sums in self._tiles(list(self._products)):
            for ranks in filter(None, (*self._shared_by, group)):
                sums.join(ranks)
            target[rows] = sums.total(gradient.dtype)
        self._sums = None
        return gradient

    def _whole(self) -> Sums:
        self._sums = self._sums or Sums.zeros(self._height, self._width, self._local.device)
        return self._sums

    def _hold(self, *tensors: Tensor) -> None:
        self._held += sum(tensor.nbytes for tensor in tensors)
        # Once there are sums, holding a little still saves passes over their memory.
        if self._held > (BYTES_OF_SUM // 8 if self._sums else BYTES_OF_SUM) * self._local.numel():
            now = current_backward()
            ready = [key for key, product in self._products.items() if product.open_in != now]
            if ready or self._rows:
                self._whole()
                for _ in self._tiles(ready):
                    pass

    def _tiles(self, keys: list[Hashable]) -> Iterator[tuple[slice, Sums]]:
        """Add these products and all held rows to each tile of the sums in turn."""
        products = [self._products.pop(key) for key in keys]
        runs = [(product.mode, *run) for product in products for run in product.runs()]
        held, self._rows = self._rows, []
        waiting = (chunk for product in self._products.values() for chunk in product.chunks)
        self._held = sum(chunk.left.nbytes + chunk.right.nbytes for chunk in waiting)

        tile = _TILE_ON_CPU if self._local.is_cpu else _TILE_ON_DEVICE
        step, spare = max(1, tile // max(1, self._width)), None
        for first in range(0, self._height, step):
            count = min(step, self._height - first)
            rows = slice(first, first + count)
            if self._sums:
                sums = self._sums.rows(rows)
            elif spare:
                sums = Sums(*(part[:count].zero_() for part in spare))
            else:
                sums = spare = Sums.zeros(count, self._width, self._local.device)
            for mode, left, right in runs:
                with modes.Block(mode):
                    sums.add(linear_weight_backward_op.call(left[:, rows], right, torch.float32))
            for places, addends in held:
                (inside,) = ((places >= rows.start) & (places < rows.stop)).nonzero(as_tuple=True)
                for some in inside.split(step) if len(inside) else ():
                    sums.add_to_rows(places[some] - first, addends[some].float())
            yield rows, sums
