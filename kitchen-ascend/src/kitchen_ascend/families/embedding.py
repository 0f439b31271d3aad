"""Embeddings: csrc/embedding.h."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kitchen.backend import TensorMeta, View
from kitchen_ascend.families.tiling import divide_up
from kitchen_ascend.runtime.function import Function
from kitchen_ascend.runtime.program import Program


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
    out: View
    rows: int
    rows_in_task: int
    padding: int


_FORWARD = Function("embedding.h", "embedding", Embedding)
_BACKWARD = Function("embedding.h", "embedding_backward", EmbeddingBackward)
# Frequent tokens have low ids, so each core takes many short stretches.
_TASKS_IN_CORE = 16


def embedding(program: Program) -> None:
    ids, weight, (out,) = program.given["ids"], program.given["weight"], program.results
    call = Embedding(ids.as_column().flat_rows(), weight, out.flat_rows(), out.rows, weight.rows)
    program.launch(_FORWARD, call, out.rows)


def embedding_backward(program: Program) -> None:
    grad, ids, rows, padding = (program.given[n] for n in ("grad", "ids", "rows", "padding_idx"))
    metas = [TensorMeta.contiguous([grad.rows], dtype) for dtype in (ids.dtype, torch.int64)]
    uses = program.made(lambda tensors: tensors[ids.slot].reshape(-1).sort(stable=True), *metas)
    size = divide_up(rows, _TASKS_IN_CORE * program.device.vector_cores)
    padding = -1 if padding is None else padding % rows
    call = EmbeddingBackward._make((grad.flat_rows(), *uses, *program.results, rows, size, padding))
    program.launch(_BACKWARD, call, divide_up(rows, size))
