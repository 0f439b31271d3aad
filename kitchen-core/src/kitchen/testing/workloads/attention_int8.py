"""int8 attention with four heads of a diffusion model. A shape is (tokens, head size)."""

import dataclasses

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kitchen
from kitchen.testing.benchmark import Peer, Shape, Target, Tensors, Workload, faster, targets
from kitchen.testing.benchmark.peers import FP32

INT8_ATTENTION = Target(
    "int8 attention", (faster(1, "float"),), deterministic="portable", after=targets.OTHER_ATTENTION
)
FLOAT = Peer(
    "float",
    "its own attention in floats",
    lambda case: {"": lambda: case.bind(kitchen.attention)},
)
_SDPA = dataclasses.replace(FP32, entries=lambda case: {"": lambda: case.widened().bind(sdpa)})


def _projected(make: Tensors, shape: Shape) -> list[Tensor]:
    tokens, size = shape
    return [make.normal(1, tokens, 4, size).transpose(1, 2) for _ in "qkv"]


WORKLOADS = [
    Workload(
        kitchen.int8_attention,
        f"{tokens}x{size}",
        (tokens, size),
        _projected,
        target=INT8_ATTENTION,
        peers=(FLOAT, _SDPA),
        long=tokens > 1024,
        with_peak=True,
        small=(20, 16),
    )
    for tokens, size in ((1024, 64), (1024, 128), (4096, 128))
]
