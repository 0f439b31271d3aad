"""The sums of `invariant_gradients`, on one tile of a weight's gradient."""

from typing import Any

import torch

from kitchen.ops.binned import binned_add_, binned_add_op, binned_total, binned_total_op
from kitchen.testing.benchmark import Shape, Tensors, Workload, targets
from kitchen.testing.benchmark.peers import COMPILE, EAGER

_TILE = (1, 1 << 20)


def _sums(make: Tensors, shape: Shape) -> list[Any]:
    highs, lows, bins = (make.indices(limit, shape[1]) for limit in (2**27, 2**27, 4))
    return [highs.long(), lows.long(), bins.to(torch.int8)]


def _add(addends: torch.Tensor, *sums: torch.Tensor) -> Any:
    binned_add_op.reference(addends, *sums)
    return sums


_OPTIONS: dict[str, Any] = {
    "target": targets.OTHER_TOKENS,
    "peers": (EAGER, COMPILE),
    "has_dtype": False,
}
WORKLOADS = [
    Workload(
        binned_add_,
        f"1x{_TILE[1]}",
        _TILE,
        lambda make, shape: [make.normal(*shape).float(), *_sums(make, shape)],
        {"reference": _add},
        **_OPTIONS,
    ),
    Workload(
        binned_total,
        str(_TILE[1]),
        _TILE,
        lambda make, shape: [*_sums(make, shape), torch.bfloat16],
        {"reference": binned_total_op.reference},
        **_OPTIONS,
    ),
]
