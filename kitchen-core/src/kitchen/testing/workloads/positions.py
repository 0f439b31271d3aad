"""Positions and rotary tables for Qwen3-8B's heads."""

import math

import torch
from torch import Tensor

import kitchen
from kitchen.testing.benchmark import Shape, Tensors, Workload
from kitchen.testing.workloads.models import HEAD_SIZE, TOKENS

# Spellings


def _tables(positions: Tensor, dim: int, inv_freq: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[..., None].float() * inv_freq
    return angles.cos(), angles.sin()


def _by_repeating(offsets: Tensor, total: int) -> Tensor:
    starts = offsets[:-1].repeat_interleave(offsets.diff(), output_size=total)
    return torch.arange(total, dtype=offsets.dtype, device=offsets.device) - starts


def _by_searching(offsets: Tensor, total: int) -> Tensor:
    tokens = torch.arange(total, dtype=offsets.dtype, device=offsets.device)
    return tokens - offsets[torch.searchsorted(offsets[1:], tokens, right=True)]


# Rows


def _positions(make: Tensors, shape: Shape) -> tuple[Tensor, int]:
    return torch.arange(1000, 1000 + shape[0], device=make.device), HEAD_SIZE


def _frequencies(make: Tensors, shape: Shape) -> dict[str, Tensor]:
    """A model keeps its frequencies in a buffer, so no contender pays for them."""
    return {"inv_freq": 1e6 ** -(torch.arange(0, HEAD_SIZE, 2, device=make.device) / HEAD_SIZE)}


def _offsets(make: Tensors, shape: Shape) -> tuple[Tensor]:
    sequences, length = shape
    return (length * torch.arange(sequences + 1, dtype=torch.int32, device=make.device),)


WORKLOADS = [
    *(
        Workload(
            kitchen.rotary_tables,
            f"{tokens}x{HEAD_SIZE}",
            (tokens,),
            _positions,
            {"plain": _tables},
            options=_frequencies,
            has_dtype=False,
        )
        for tokens in TOKENS
    ),
    *(
        Workload(
            kitchen.varlen_positions,
            f"{sequences}x{length}",
            (sequences, length),
            _offsets,
            {"repeating": _by_repeating, "searching": _by_searching},
            options=lambda make, shape: {"total": math.prod(shape)},
            has_dtype=False,
        )
        for sequences, length in ((64, 1), (16, 512))
    ),
]
