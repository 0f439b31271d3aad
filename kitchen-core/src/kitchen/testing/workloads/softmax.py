"""The causal softmax over the scores of Qwen3-8B's heads."""

import torch
from torch import Tensor

import kitchen
from kitchen.testing.benchmark import Workload, targets
from kitchen.testing.benchmark.peers import COMPILE, EAGER
from kitchen.testing.workloads.models import QUERY_HEADS

# Spellings


def _selected(scores: Tensor) -> Tensor:
    index = torch.arange(scores.shape[-1], device=scores.device)
    return scores.where(index <= index[:, None], -torch.inf).softmax(-1)


def _added(scores: Tensor) -> Tensor:
    return (scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)).softmax(-1)


# Rows

WORKLOADS = [
    Workload(
        kitchen.causal_softmax,
        f"{QUERY_HEADS}x512x512",
        (QUERY_HEADS, 512),
        lambda make, shape: [make.normal(*shape, shape[-1])],
        {"selected": _selected, "added": _added},
        gradients=gradients,
        target=targets.OTHER_TOKENS,
        peers=(EAGER, COMPILE),
        with_peak=True,
    )
    for gradients in ((), (0,))
]
