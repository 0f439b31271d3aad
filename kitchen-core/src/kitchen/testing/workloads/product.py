"""Matrix products at the sizes of Qwen3-8B's projections. A label is rows x inputs x outputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kitchen
from kitchen.testing.benchmark import Peer, Shape, Tensors, Workload, targets
from kitchen.testing.benchmark.case import Case
from kitchen.testing.benchmark.matrix_units import MATRIX, STOCK
from kitchen.testing.benchmark.peers import FP32, Entries
from kitchen.testing.workloads.models import HEAD_SIZE, HIDDEN, MLP, QUERY_HEADS

Function = Callable[..., Any]

# Spellings

_LINEAR: dict[str, Function] = {"linear": functional.linear}
_FEW_ROWS: dict[str, Function] = {**_LINEAR, "transposed": lambda x, weight: (weight @ x.T).T}
_ONE_ROW: dict[str, Function] = {**_FEW_ROWS, "mv": lambda x, weight: (weight @ x[0])[None]}
_MATMUL: dict[str, Function] = {"matmul": torch.matmul}

# Peers

# Sums of words whose arithmetic keeps up with the memory. Which is fastest depends on the machine.
_READS: dict[str, Function] = {
    "floats": lambda x, weight: weight.view(torch.float32).sum(),
    "rows": lambda x, weight: weight.view(torch.float32).sum(1),
    "integers": lambda x, weight: weight.view(torch.int64).sum(),
}


def _reads(case: Case) -> Entries:
    return {name: functools.partial(case.in_turn, read) for name, read in _READS.items()}


def _as_linear(case: Case) -> Entries:
    return {"": functools.partial(case.bind, lambda a, b: kitchen.linear(a, b.T))}


READ = Peer("read", "a plain read of the weights from memory", _reads, yardstick=True)
LINEAR = Peer("linear", "Kitchen's linear on the same operands", _as_linear, yardstick=True)

# Rows


def _projection(make: Tensors, shape: Shape, dtype: torch.dtype | None = None) -> list[Tensor]:
    rows, inputs, outputs = shape
    return [make.normal(rows, inputs, dtype=dtype), make.matrix(outputs, inputs, dtype)]


def _factors(make: Tensors, shape: Shape) -> list[Tensor]:
    *batch, rows, inputs, outputs = shape
    b = make.normal(*batch, inputs, outputs) if batch else make.matrix(inputs, outputs)
    return [make.normal(*batch, rows, inputs), b]


def _tree_factors(make: Tensors, shape: Shape) -> list[Tensor]:
    x, weight = _projection(make, shape, torch.bfloat16)
    return [x, weight.T]


def _row(function: Function, shape: Shape, *given: Any, suffix: str = "", **more: Any) -> Workload:
    label = "x".join(map(str, shape)) + suffix
    return Workload(function, label, shape, *given, with_peak=True, **more)


def _large(function: Function, shape: Shape, *given: Any, **more: Any) -> list[Workload]:
    """Without matrix instructions PyTorch's 16-bit products are many times slower than fp32."""
    more = {"target": targets.PRODUCT, "peers": (FP32, MATRIX), "long": True, **more}
    return [_row(function, shape, *given, gradients=wanted, **more) for wanted in ((), (0, 1))]


def _few_rows(rows: int) -> Workload:
    """A model's weights come from memory in decoding, so these do too."""
    return _row(
        kitchen.linear,
        (rows, HIDDEN, MLP if rows <= 4 else HIDDEN),
        _projection,
        _FEW_ROWS,
        target=targets.SMALL_PRODUCT,
        peers=(STOCK, FP32, MATRIX),
        streamed=1,
        long=rows >= 128,
    )


_UP, _DOWN, _SQUARE = (512, HIDDEN, MLP), (512, MLP, HIDDEN), (2048, HIDDEN, HIDDEN)
_TREE: dict[str, Any] = {"target": targets.DET_GEMM, "has_dtype": False}

WORKLOADS = [
    *(
        row
        for shape in (_UP, _DOWN, _SQUARE)
        for row in _large(kitchen.linear, shape, _projection, _LINEAR)
    ),
    *_large(
        kitchen.linear,
        _UP,
        functools.partial(_projection, dtype=torch.float32),
        _LINEAR,
        suffix=" fp32",
        peers=(FP32,),
        has_dtype=False,
    ),
    *_large(kitchen.gemm, (512, HIDDEN, HIDDEN), _factors, _MATMUL),
    *(
        _row(
            kitchen.linear,
            shape,
            _projection,
            _ONE_ROW,
            target=targets.ONE_ROW,
            peers=(STOCK, MATRIX, READ),
            streamed=1,
            headline=shape[-1] == MLP,
        )
        for shape in ((1, HIDDEN, MLP), (1, MLP, HIDDEN))
    ),
    *map(_few_rows, (2, 3, 4, 5, 8, 16, 64, 256)),
    *(
        _row(
            kitchen.gemm,
            shape,
            _factors,
            _MATMUL,
            target=targets.SMALL_PRODUCT,
            peers=(STOCK, FP32, MATRIX),
            streamed=streamed,
        )
        for shape, streamed in (((1, HIDDEN, HIDDEN), 1), ((QUERY_HEADS, 64, HEAD_SIZE, 256), None))
    ),
    *_large(kitchen.det_gemm, _UP, _tree_factors, _MATMUL, peers=(FP32, LINEAR), **_TREE),
    _row(kitchen.det_gemm, (1, HIDDEN, MLP), _tree_factors, peers=(LINEAR,), streamed=1, **_TREE),
]
