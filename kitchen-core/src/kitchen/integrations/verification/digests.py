"""Small stand-ins for tensors that are too large to keep: a hash, and a sketch of the values."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

#: How many elements are in hand at a time.
PIECE = 1 << 22
# A gradient has a low rank, so a single sum of its rows may come out near 0 by chance.
_SUMS = 8


class Summary(NamedTuple):
    """`sketch` has sums of the rows with random signs. Two differ about as their tensors do."""

    digest: str
    sketch: Tensor

    @property
    def finite(self) -> bool:
        return bool(self.sketch.isfinite().all())


def bytes_of(tensor: Tensor) -> Any:
    """Return a NumPy array of the bytes, with the tensor's leading axes."""
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy()


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(0, -2) if tensor.ndim > 1 else tensor.detach().reshape(1, -1)


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor as matrices of some of its rows."""
    rows = as_matrix(tensor)
    yield from rows.split(max(1, PIECE // max(1, rows.shape[1])))


def digest(parts: Iterable[Tensor]) -> str:
    """Return the SHA-256 of the elements' bytes, in row-major order."""
    total = hashlib.sha256()
    for part in parts:
        total.update(bytes_of(part))
    return total.hexdigest()


def summary(parts: Iterable[Tensor]) -> Summary:
    """The result does not depend on where the rows were cut, but for the sketch's rounding."""
    total, sums, row = hashlib.sha256(), torch.zeros((), dtype=torch.float32), 0
    for part in parts:
        part = part.cpu()
        total.update(bytes_of(part))
        sums = sums + sketch(part, torch.arange(row, row + len(part)))
        row += len(part)
    return Summary(total.hexdigest(), sums)


def sketch(matrix: Tensor, rows: Tensor) -> Tensor:
    """Sum the rows, which have these indices, each with signs that its index decides."""
    prime = 2**31 - 1
    mixed = (rows * _SUMS + torch.arange(1, _SUMS + 1)[:, None]) * 1_103_515_245 % prime
    return (mixed * mixed % prime % 2 * 2 - 1).float() @ matrix.cpu().float()


def of_named(digests: Iterable[tuple[str, str]]) -> str:
    lines = "".join(f"{name} {value}\n" for name, value in sorted(digests))
    return hashlib.sha256(lines.encode()).hexdigest()


def of_weights(model: nn.Module, dtype: torch.dtype | None) -> str:
    """Return one digest of all parameters, as they are after a cast to `dtype`."""
    return of_named(
        (name, digest(cast(part, dtype) for part in pieces(parameter)))
        for name, parameter in model.named_parameters()
    )


def cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor
