"""Embeddings: csrc/embedding.cuh."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kitchen.backend import View
from kitchen_cuda.runtime.access import all_wide
from kitchen_cuda.runtime.function import TYPES, Function, typed
from kitchen_cuda.runtime.program import Program, lanes


class Embedding(NamedTuple):
    ids: View
    weight: View
    out: View
    tokens: int
    rows: int


class EmbeddingBackward(NamedTuple):
    grad: View
    ids: View
    tokens: View
    starts: View
    out: View
    rows: int
    padding: int


_FORWARD = Function("embedding.cuh", "embedding", Embedding, TYPES)
_STARTS = Function("embedding.cuh", "embedding_starts", EmbeddingBackward)
_BACKWARD = Function("embedding.cuh", "embedding_backward", EmbeddingBackward, TYPES, blocks=2)


def embedding(
    program: Program, ids: View, weight: View, out: View, padding_idx: int | None
) -> None:
    kind = typed([out], all_wide(weight, out))
    call = Embedding(ids.as_column().flat_rows(), weight, out.flat_rows(), out.rows, weight.rows)
    program.launch(_FORWARD, (kind,), call, out.rows * out.width // lanes(kind))


def embedding_backward(
    program: Program, grad: View, ids: View, out: View, rows: int, padding_idx: int | None
) -> None:
    padding = -1 if padding_idx is None else padding_idx % rows
    starts, kind = program.scratch(rows + 1, dtype=torch.int64), typed([out], all_wide(grad, out))
    ordered, tokens = program.sorted(ids)
    call = EmbeddingBackward(grad.flat_rows(), ordered, tokens, starts, out, rows, padding)
    program.launch(_STARTS, (), call, rows + 1)
    program.launch(_BACKWARD, (kind,), call, rows * out.width // lanes(kind))
