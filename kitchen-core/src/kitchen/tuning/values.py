"""Data for a call's tensors. A trace has none, so valid data is made from the arguments' names.

Lengths and masks decide how much work a kernel has, and the real ones are not known. So there is a
`full` case, with even lengths that fill their room, and a sparse one.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.call import Call
from kitchen.dispatch.meta import TensorMeta

INDEX_DTYPES = (torch.int32, torch.int64)

# Random numbers repeat after this many. It is prime, so that no two rows are equal.
_PERIOD = 262_139
_SPARSE_SHARE = 8


class UnknownDataError(Exception):
    """No valid data can be made for a call."""


class Values:
    """Makes data on the CPU, the same in every run, and leaves PyTorch's own generator alone."""

    def __init__(self, call: Call, full: bool) -> None:
        self._call, self._full = call, full
        self._generator = torch.Generator().manual_seed(int(full))

    def _argument(self, *names: str) -> Any:
        """Return the first of these arguments that the op has."""
        known = self._call.op.signature.names
        return next((self._call[name] for name in names if name in known), None)

    def _below(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(max(bound, 1), shape, generator=self._generator, device="cpu")

    def noise(self, name: str, meta: TensorMeta, count: int) -> Tensor:
        """Return up to `count` elements, to be repeated over all of a tensor's memory."""
        count, dtype = min(count, _PERIOD), meta.dtype
        if dtype == torch.bool:
            return torch.ones(count, dtype=dtype, device="cpu")
        if dtype.itemsize == 1 and "scale" in name:  # As an exponent or as fp8, these are finite.
            return (self._below(6, count) + 120).to(torch.uint8).view(dtype)
        if not dtype.is_floating_point or "float4" in str(dtype):
            return self._below(256, count * dtype.itemsize).to(torch.uint8).view(dtype)
        normal = torch.randn(count, generator=self._generator, device="cpu", dtype=torch.float32)
        if "scale" in name or name in ("smooth", "inv_freq", "alpha"):
            normal = (normal / 8).exp() / 16
        elif name in ("summaries", "statistics"):  # They hold the largest logit, and sums.
            normal = (normal / 8).exp() * 8
        elif name == "weight" and meta.ndim == 2:  # Large logits would give slow subnormals.
            normal /= math.sqrt(max(meta.shape[1], 1))
        return normal.to(dtype)

    def exact(self, name: str, meta: TensorMeta) -> Tensor | None:
        """Return a tensor whose data has a meaning, or None if noise will do."""
        is_ours = getattr(self._call.op.reference, "__module__", "").startswith("kitchen.ops.")
        if is_ours and (values := self._known(name, meta)) is not None:
            return values.to(meta.dtype).expand(meta.shape)
        if meta.dtype in INDEX_DTYPES:
            raise UnknownDataError(f"the tuner does not know which values `{name}` may have")
        return None

    def _known(self, name: str, meta: TensorMeta) -> Tensor | None:
        shape, given = meta.shape, self._argument
        match name:
            case "ids":
                return self._below(given("rows") or given("weight").shape[0], *shape)
            case "targets":
                weight, logits = given("weight"), given("logits")
                count = given("vocabulary") or (weight.shape[0] if weight else logits.shape[-1])
                return self._below(count, *shape)
            case "positions":
                return torch.arange(meta.numel, device="cpu").view(shape)
            case "slots":
                room = math.prod(given("k_cache").shape[:2])
                return self._shuffled(max(room, shape[0]))[: shape[0]].sub(max(shape[0] - room, 0))
            case "block_table":
                blocks = max(given("k_cache").shape[0], 1)
                return (self._shuffled(max(blocks, meta.numel))[: meta.numel] % blocks).view(shape)
            case "kv_lengths":
                return torch.tensor(self._keys(), device="cpu")
            case "cu_q_lens" | "cu_kv_lens":
                side = name.split("_")[1]
                tokens = given(side[0])
                total = given("total") if tokens is None else tokens.shape[0]
                lengths = self._split(total, shape[0] - 1, given(f"max_{side}_len"))
                return torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
            case "total_seq_lens":
                return torch.tensor(given("total"), device="cpu")
            case "token_counts":
                rows = math.prod(given("x").shape[:-1])
                return torch.tensor(self._split(rows, shape[0], None), device="cpu")
            case "highs" | "lows" | "bins":
                return torch.tensor(4, device="cpu")
            case "key_padding_mask" | "attn_mask" if shape and not self._full:
                hidden = torch.arange(shape[-1], device="cpu") < shape[-1] // 2
                added = torch.where(hidden, -math.inf, 0.0)
                return ~hidden if meta.dtype == torch.bool else added
            case "cos" | "sin":  # True rotations, so that repeated work in place stays finite.
                return getattr(self._angles(shape), name)()
            case "freqs_cis":
                cos, sin = self._angles(shape[:-2]).cos(), self._angles(shape[:-2]).sin()
                return torch.stack([cos, -sin, sin, cos], -1).view(shape)
        return None

    def _angles(self, shape: tuple[int, ...]) -> Tensor:
        return torch.arange(math.prod(shape), dtype=torch.float32, device="cpu").view(shape)

    def _shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device="cpu")

    def _keys(self) -> int:
        if (table := self._argument("block_table")) is None:
            room: int = self._call["k"].shape[2]
        else:
            blocks, block_size = self._call["k_cache"].shape[:2]
            room = table.shape[1] * block_size if blocks else 0
        return room if self._full else -(-room // _SPARSE_SHARE)

    def _split(self, total: int, parts: int, longest: int | None) -> list[int]:
        """Return lengths that add up to `total`: even ones, or else each half of what is left."""
        lengths = []
        for left in range(parts, 0, -1):
            length = -(-total // left)
            if not self._full:
                length = max(length, min(total // 2, total if longest is None else longest))
            lengths.append(length)
            total -= length
        return lengths
