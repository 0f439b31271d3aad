"""`embedding` with a table whose rows the ranks share out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.autograd import describe
from kitchen.distributed.replicas import Summed
from kitchen.ops.tokens import embedding_op


def vocabulary_parallel_embedding(
    ids: Tensor, weight: Tensor, padding_idx: int | None, group: Any
) -> Tensor:
    """Every rank passes the same ids, and gets all their rows."""
    height = len(weight)
    first, whole = group.rank() * height, weight[:1].expand(height * group.size(), -1)
    embedding_op.check(describe(ids), describe(whole), padding_idx)
    if ids.is_cpu and embedding_op.check_values:
        embedding_op.check_values(ids, whole, padding_idx)
    else:
        torch._assert_async(((ids >= 0) & (ids < len(whole))).all(), "an id is out of range")
    if padding_idx is not None:
        padding_idx = padding_idx % len(whole) - first
        padding_idx = padding_idx if 0 <= padding_idx < height else None

    # Another rank's token may not stand in as a zero, which would move the edges of a row's sum.
    own = (ids >= first) & (ids < first + height)
    rows = weight.new_full((*ids.shape, weight.shape[1]), -0.0)  # Adding this changes no bit.
    rows[own] = embedding_op.call(ids[own] - first, weight, padding_idx)
    return Summed.apply(rows, group)
