"""Collectives and tensor parallelism on `torch.distributed`, with the bits of one rank."""

from kitchen.distributed.collectives import all_gather, all_reduce, reduce_scatter
from kitchen.distributed.linear import column_parallel_linear, row_parallel_linear
from kitchen.distributed.plans import plan
from kitchen.distributed.styles import (
    ColumnParallel,
    HeadNormParallel,
    Replicated,
    RowParallel,
    VocabularyParallel,
)
from kitchen.distributed.vocabulary import vocabulary_parallel_linear_logp, vocabulary_parallel_logp

__all__ = [
    "ColumnParallel",
    "HeadNormParallel",
    "Replicated",
    "RowParallel",
    "VocabularyParallel",
    "all_gather",
    "all_reduce",
    "column_parallel_linear",
    "plan",
    "reduce_scatter",
    "row_parallel_linear",
    "vocabulary_parallel_linear_logp",
    "vocabulary_parallel_logp",
]
