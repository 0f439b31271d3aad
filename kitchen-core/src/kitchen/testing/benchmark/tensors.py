"""The inputs of a workload."""

import torch
from torch import Tensor

Shape = tuple[int, ...]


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
