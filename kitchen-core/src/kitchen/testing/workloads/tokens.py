"""Embeddings and log-probabilities over Qwen3-8B's vocabulary."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kitchen
from kitchen.testing.benchmark import MemoryWorkload, Peer, Shape, Tensors, Workload, targets
from kitchen.testing.benchmark.case import Case
from kitchen.testing.benchmark.peers import COMPILE, COPY, EAGER, Entries
from kitchen.testing.workloads.models import HIDDEN, MEMORY_TOKENS, VOCABULARY

Function = Callable[..., Any]

_NARROW = 8

# Spellings


def _cross_entropy(logits: Tensor, ids: Tensor) -> Tensor:
    return -functional.cross_entropy(logits.float(), ids, reduction="none")


def _log_sum(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.gather(-1, ids[:, None])[:, 0].float() - logits.float().logsumexp(-1)


def _log_softmax(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, ids[:, None])[:, 0]


_LOGP: dict[str, Function] = {
    "cross_entropy": _cross_entropy,
    "logsumexp": _log_sum,
    "log_softmax": _log_softmax,
}

# Peers


def _product(case: Case) -> object:
    """A backward pass that has not kept the logits needs three products, and so has this."""
    hidden, weight, _ = case.arguments
    logits = kitchen.linear(hidden, weight, out_dtype=torch.float32)
    if case.is_backward:
        return torch.autograd.grad(logits, (hidden, weight), logits.detach())
    return logits


def _unfused(case: Case) -> object:
    """Both passes. They hold the logits and their gradient, which a few channels give sooner."""
    hidden, weight = (
        tensor.detach()[:, :_NARROW].requires_grad_() for tensor in case.arguments[:2]
    )
    logits = kitchen.linear(hidden, weight, out_dtype=torch.float32)
    return torch.autograd.grad(kitchen.logp(logits, case.arguments[2]).sum(), (hidden, weight))


def _yardstick(name: str, description: str, run: Callable[[Case], object]) -> Peer:
    def entries(case: Case) -> Entries:
        return {"": lambda: functools.partial(run, case)}

    return Peer(name, description, entries, yardstick=True)


def _copy_on_accelerator(case: Case) -> Entries:
    """On a CPU the exponentials bound `logp`, so a copy is no yardstick there."""
    return {} if case.make.device.type == "cpu" else COPY.entries(case)


DEVICE_COPY = dataclasses.replace(COPY, entries=_copy_on_accelerator)
PRODUCT = _yardstick("product", "Kitchen's linear, in a backward row with its gradients", _product)
UNFUSED = _yardstick("unfused", "Kitchen's linear and logp", _unfused)

# Rows


def _table(make: Tensors, shape: Shape) -> list[Tensor]:
    tokens, width, vocabulary = shape
    return [make.indices(vocabulary, tokens), make.matrix(vocabulary, width)]


def _logits(make: Tensors, shape: Shape) -> list[Tensor]:
    return [3 * make.normal(*shape), make.indices(shape[1], shape[0])]


def _head(make: Tensors, shape: Shape) -> list[Tensor]:
    ids, weight = _table(make, shape)
    return [make.normal(*shape[:2]), weight, ids]


def _row(
    function: Function, shape: Shape, *given: Any, kind: type[Workload] = Workload, **more: Any
) -> Workload:
    more = {"target": targets.OTHER_TOKENS, "peers": (EAGER, COMPILE), "with_peak": True, **more}
    return kind(function, f"{shape[0]}x{shape[-1]}", shape, *given, **more)


_HEAD = (MEMORY_TOKENS, HIDDEN, VOCABULARY)

WORKLOADS = [
    *(
        _row(
            kitchen.logp,
            (256, VOCABULARY),
            _logits,
            _LOGP,
            gradients=wanted,
            target=targets.LOGP,
            peers=(EAGER, COMPILE, DEVICE_COPY),
        )
        for wanted in ((), (0,))
    ),
    _row(kitchen.logp, (1, VOCABULARY), _logits, _LOGP),
    *(
        _row(
            kitchen.embedding,
            (512, HIDDEN, VOCABULARY),
            _table,
            {"embedding": functional.embedding},
            gradients=wanted,
            long=bool(wanted),
        )
        for wanted in ((), (1,))
    ),
    *(
        _row(
            kitchen.linear_logp,
            _HEAD,
            _head,
            gradients=wanted,
            target=targets.LINEAR_LOGP,
            peers=(PRODUCT,),
            long=True,
        )
        for wanted in ((), (0, 1))
    ),
    _row(
        kitchen.linear_logp,
        _HEAD,
        _head,
        kind=MemoryWorkload,
        gradients=(0, 1),
        target=targets.LINEAR_LOGP_MEMORY,
        peers=(UNFUSED,),
        allowed=None,
        both_passes=True,
    ),
]
