"""The inputs of a workload."""

import torch
from torch import Tensor

Shape = tuple[int, ...]

_DISTINCT_ROWS = 1024


class Tensors:
    """Makes random tensors in a run's dtype and on its device, the same ones in every run."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return values from the standard normal distribution."""
        if self.device.type == "meta":
            return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return torch.randn(shape, generator=self._generator).to(self.device, dtype or self.dtype)

    def weight(self, *shape: int) -> Tensor:
        """Return values near 1, as a trained norm has."""
        return 1 + 0.1 * self.normal(*shape)

    def matrix(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return small values, as a trained projection has. Rows repeat, which is quick to make."""
        distinct = 0.02 * self.normal(min(rows, _DISTINCT_ROWS), columns, dtype=dtype)
        return distinct[torch.arange(rows, device=self.device) % _DISTINCT_ROWS]

    def codes(self, rows: int, columns: int, dtype: torch.dtype = torch.int8) -> Tensor:
        """Return a matrix of a one-byte dtype: any bytes, or for fp8 normal values. Rows repeat."""
        if self.device.type == "meta":
            return torch.empty(rows, columns, dtype=dtype, device=self.device)
        shape = (min(rows, _DISTINCT_ROWS), columns)
        if dtype.is_floating_point:
            distinct = torch.randn(shape, generator=self._generator).to(dtype).view(torch.uint8)
        else:
            distinct = torch.randint(256, shape, generator=self._generator, dtype=torch.uint8)
        return distinct[torch.arange(rows) % _DISTINCT_ROWS].view(dtype).to(self.device)

    def scales(self, *shape: int) -> Tensor:
        """Return small positive values in fp32, as a quantizer's scales are."""
        return 1e-3 * (0.2 * self.normal(*shape, dtype=torch.float32)).exp()

    def indices(self, count: int, *shape: int) -> Tensor:
        """Return integers from 0 and below `count`."""
        return torch.randint(count, shape, generator=self._generator).to(self.device)
