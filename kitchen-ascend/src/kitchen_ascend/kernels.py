"""The table of Ascend C kernels. Each op has a function that adds its launches to a `Program`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from kitchen.backend import BELOW_TORCH, DESCRIBABLE, INVARIANT, Call, Kernel, Predicate, ops
from kitchen_ascend.families import (
    activation,
    attention,
    embedding,
    linear_logp,
    logp,
    norm,
    positions,
    product,
    rope,
    softmax,
    sums,
)
from kitchen_ascend.runtime.program import Device, Program

_Plan = Callable[[Program], None]

# The vendor's fused operators come first where one launch of theirs serves a call.
_BELOW_VENDOR = 90


def _at_most(description: str, bits: int, size: Callable[[Call], int]) -> Predicate:
    def decline(call: Call) -> str | None:
        found = size(call)
        return None if found <= 2**bits else f"{description} is {found}, more than 2^{bits}"

    return DESCRIBABLE & Predicate(f"{description} at most 2^{bits}", decline)


def _tokens(call: Call) -> int:
    names = [name for name in ("k_prefix", "k") if name in call.op.signature.names and call[name]]
    axis = 0 if "varlen" in call.op.name else -2
    return max(call["q"].shape[axis], sum(call[name].shape[axis] for name in names))


# Attention holds the numbers of keys in floats, and each level of det_gemm's tree in a register.
_SHORT_SEQUENCE = _at_most("the number of queries or keys", 24, _tokens)
_SHALLOW_TREE = _at_most("K", 17, lambda call: call["a"].shape[-1])
_FEW_TOKENS = _at_most("total", 30, lambda call: call["total"])

_BOUND_BY_MEMORY: dict[str, _Plan] = {
    "silu gelu swiglu geglu": activation.activation,
    "silu_backward gelu_backward swiglu_backward geglu_backward": activation.activation,
    "add": activation.add,
    "broadcast_backward": sums.broadcast_backward,
    "rms_norm add_rms_norm rms_adaln": functools.partial(norm.forward, centred=False),
    "layer_norm add_layer_norm adaln": functools.partial(norm.forward, centred=True),
    "rms_norm_backward rms_adaln_backward": functools.partial(norm.backward, centred=False),
    "layer_norm_backward adaln_backward": functools.partial(norm.backward, centred=True),
    "rope rope_ rms_rope rms_rope_ rotary rotary_": rope.forward,
    "rms_rope_backward": rope.rms_rope_backward,
    "rope_table_backward": rope.table_backward,
    "rotary_tables": positions.rotary_tables,
    "causal_softmax causal_softmax_backward": softmax.causal_softmax,
    "embedding": embedding.embedding,
    "embedding_backward": embedding.embedding_backward,
    "logp": logp.logp,
    "logp_backward": logp.logp_backward,
}
_PRODUCTS: dict[str, _Plan] = {
    "linear": product.linear,
    "gemm": product.gemm,
    "linear_weight_backward": product.linear_weight_backward,
    "linear_logp": linear_logp.forward,
    "linear_logp_backward": linear_logp.backward,
}
_FORMS = ("attention", "attention_varlen", "prefix_shared_attention")


def _rows() -> Iterator[tuple[str, _Plan, Predicate, int]]:
    for names, plan in _BOUND_BY_MEMORY.items():
        yield from ((name, plan, DESCRIBABLE, _BELOW_VENDOR) for name in names.split())
    yield "varlen_positions", positions.varlen_positions, _FEW_TOKENS, _BELOW_VENDOR
    yield from ((name, plan, DESCRIBABLE, BELOW_TORCH) for name, plan in _PRODUCTS.items())
    yield "det_gemm", product.det_gemm, _SHALLOW_TREE, BELOW_TORCH
    for name in _FORMS:
        yield name, attention.forward, _SHORT_SEQUENCE, BELOW_TORCH
        yield f"{name}_backward", attention.backward, _SHORT_SEQUENCE, BELOW_TORCH


def _prepare(plan: _Plan, device_of: Callable[[torch.device], Device], call: Call) -> Program:
    program = Program(call, device_of(call.device))
    plan(program)
    return program


def table(device_of: Callable[[torch.device], Device], obstacle: str | None = None) -> list[Kernel]:
    """Return the kernels. With an obstacle, they decline every call with that reason."""
    return [
        Kernel(
            ops[name],
            prepare=functools.partial(_prepare, plan, device_of),
            accepts=Predicate(obstacle, lambda call: obstacle) if obstacle else accepts,
            guarantee=INVARIANT,
            priority=priority,
            name="c",
            untested=obstacle is None,
        )
        for name, plan, accepts, priority in _rows()
    ]
