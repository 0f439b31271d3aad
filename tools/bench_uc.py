"""Time uc.inductor against torch.compile of the same reference, and against the reference itself.

Usage: python bench_uc.py [FILTER ...]

The rows and the method are those of `kitchen bench`, whose own `compile` takes other spellings.
"""

import dataclasses
import functools
import sys
from typing import Any

import torch

from kitchen.backend import TensorMeta
from kitchen.dispatch.explain import describe_call
from kitchen.testing import benchmark
from kitchen.testing.benchmark import peers, tables
from kitchen.testing.benchmark.case import Case

ROWS = (
    *("apply_rope1 Z-Image BSND", "apply_rope_split_half1 Z-Image BSND", "rms_rope1 Z-Image BSND"),
    *("rotary Qwen3 512x32+8", "rotary Qwen3 512x32+8 backward"),
    *(
        f"{function} 512x{width}{direction}"
        for function, width in [
            *[("rms_norm", 4096), ("add_rms_norm", 4096), ("layer_norm", 4096), ("adaln", 4096)],
            *[("swiglu", 12288), ("geglu", 12288)],
        ]
        for direction in ("", " backward")
    ),
    *(f"{function} tiny" for function in ("swiglu", "rms_norm", "layer_norm", "rotary")),
)
LARGE = benchmark.Target("Large inputs", (benchmark.at_most(1.1, "compile"),))
TINY = benchmark.Target("Tiny inputs", (benchmark.faster(3, "compile"),))


def _on_the_reference(peer: benchmark.Peer, case: Case) -> peers.Entries:
    """Give the peer one spelling: the op's reference, with the public function's parameters."""

    def described(value: Any) -> Any:
        return TensorMeta.of(value) if isinstance(value, torch.Tensor) else value

    arguments = list(map(described, case.arguments))
    options = {name: described(value) for name, value in case.options.items()}
    call = describe_call(case.function, *arguments, **options)
    place_of = {id(meta): place for place, meta in enumerate([*arguments, *options.values()])}
    places = [None if meta is None else place_of[id(meta)] for meta in call.tensors]
    reference, scalars = call.op.reference, call.scalars

    def spelling(*arguments: Any, **options: Any) -> Any:
        given = [*arguments, *options.values()]
        results = reference(*[None if at is None else given[at] for at in places], *scalars)
        return tuple(r for r in results if r is not None) if type(results) is tuple else results

    case.spellings = {"reference": spelling}
    return peer.entries(case)


def main(filters: list[str]) -> None:
    against = tuple(
        dataclasses.replace(
            peer, description=description, entries=functools.partial(_on_the_reference, peer)
        )
        for peer, description in [
            (peers.EAGER, "the reference"),
            (peers.COMPILE, "torch.compile of the reference"),
        ]
    )
    rows = [
        dataclasses.replace(row, peers=against, target=TINY if row.host_time else LARGE)
        for row in benchmark.select(filters or ROWS)
        if isinstance(row, benchmark.Workload)
    ]
    print(tables.markdown(benchmark.run(rows, benchmark.Settings(backends=("uc",)))))


if __name__ == "__main__":
    main(sys.argv[1:])
