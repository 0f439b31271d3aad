"""The precision in which a reference computes: fp32, or fp64 for an fp64 input."""

import torch
from torch import Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))
