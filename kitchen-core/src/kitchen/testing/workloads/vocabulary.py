"""The steps of `logp` on one of eight shards of Qwen3-8B's vocabulary."""

from collections.abc import Callable
from typing import Any

import torch

from kitchen.dispatch.op import Op
from kitchen.ops.vocabulary import logp_join_op, logp_shard_gradient_op, logp_shard_op
from kitchen.testing.benchmark import Shape, Tensors, Workload, targets
from kitchen.testing.benchmark.peers import COMPILE, EAGER
from kitchen.testing.workloads.models import VOCABULARY

_RANKS = 8
_OPTIONS = (1.0, -100)


def _shard(make: Tensors, shape: Shape) -> list[Any]:
    tokens, width = shape
    return [3 * make.normal(*shape), make.indices(width, tokens), 0, _RANKS * width, *_OPTIONS]


def _positive(make: Tensors, *shape: int) -> torch.Tensor:
    return 1 + make.normal(*shape).float().abs()


def _summaries(make: Tensors, shape: Shape) -> list[Any]:
    return [_positive(make, *shape, 4), make.indices(VOCABULARY, shape[0]), VOCABULARY, *_OPTIONS]


def _upstream(make: Tensors, shape: Shape) -> list[Any]:
    logits, ids, *scalars = _shard(make, shape)
    statistics = logits.float().amax(-1, keepdim=True).abs() + _positive(make, shape[0], 2)
    return [_positive(make, shape[0]), None, logits, ids, None, statistics, *scalars]


def _row(op: Op, shape: Shape, arguments: Callable[..., list[Any]], **more: Any) -> Workload:
    return Workload(
        op.functions[op.name],
        f"{shape[0]}x{shape[1]}",
        shape,
        arguments,
        {"reference": op.reference},
        target=targets.OTHER_TOKENS,
        peers=(EAGER, COMPILE),
        **more,
    )


WORKLOADS = [
    _row(logp_shard_op, (256, VOCABULARY // _RANKS), _shard),
    _row(logp_join_op, (4096, _RANKS), _summaries, has_dtype=False),
    _row(logp_shard_gradient_op, (256, VOCABULARY // _RANKS), _upstream),
]
