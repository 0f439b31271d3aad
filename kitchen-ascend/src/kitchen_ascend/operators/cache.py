"""The store into a paged cache, through npu_scatter_pa_kv_cache.

It skips a negative slot, but does not check for one that is too large. It takes only dense caches.
Any other is handed over as the stretch of memory that it spans, with a slot for each head.
"""

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, TensorMeta, floats, ops
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.faults import refuse_any
from kitchen_ascend.operators.routes import direct, staged

_CACHES = ("k_cache", "v_cache")


def lies_in_order(meta: TensorMeta, *axes: int) -> bool:
    """Is this tensor dense, with these axes from the outermost in memory?"""
    step = 1
    for axis in reversed(axes):
        if meta.shape[axis] != 1 and meta.strides[axis] != step:
            return False
        step *= meta.shape[axis]
    return True


def steps(cache: TensorMeta) -> tuple[int, ...] | None:
    """Count the strides of blocks, tokens and heads in whole heads, if that can be done."""
    *sizes, width = cache.shape
    strides = [step * (size > 1) for size, step in zip(sizes, cache.strides, strict=False)]
    if not width or not lies_in_order(cache, 3) or any(stride % width for stride in strides):
        return None
    return tuple(stride // width for stride in strides)


def heads_of(cache: Tensor) -> Tensor:
    """View the memory that a cache spans as a dense matrix, with a head in each row."""
    spans = zip(cache.shape, steps(TensorMeta.of(cache)) or (), strict=False)
    rows, width = 1 + sum((size - 1) * step for size, step in spans), cache.shape[3]
    return cache.as_strided((rows, width), (width, 1))


def rows_of(cache: Tensor, blocks: Tensor, offsets: Tensor) -> Tensor:
    """Return the rows of `heads_of(cache)` that hold some tokens, along a new last axis."""
    of_block, of_token, of_head = steps(TensorMeta.of(cache)) or ()
    heads = torch.arange(cache.shape[2], device=blocks.device)
    return (blocks * of_block).add_(offsets, alpha=of_token)[..., None].add(heads, alpha=of_head)


def _checked(slots: Tensor, cache: Tensor) -> Tensor:
    """A slot that is too large becomes one that is skipped."""
    room = cache.shape[0] * cache.shape[1]
    outside = slots > min(room - 1, torch.iinfo(slots.dtype).max)
    refuse_any(outside, IndexError, f"`slots` must be below {room}, the slots of the cache")
    return slots.masked_fill(outside, -1)


def _in_16_bits(tensor: Tensor) -> Tensor:
    """The operator takes no fp32, but it only copies."""
    if tensor.dtype != torch.float32:
        return tensor
    return tensor.as_strided([tensor.numel()], [1]).view(torch.float16).view(*tensor.shape[:-1], -1)


def _scatter(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    tensors = map(_in_16_bits, (k.contiguous(), v.contiguous(), k_cache, v_cache))
    vendor.STORE(*tensors, slots, cache_mode="Norm")


def store_kv_(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    if len(slots):
        _scatter(k, v, k_cache, v_cache, _checked(slots, k_cache))


def store_each_head_(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    if not len(slots):
        return
    slots, block_size = _checked(slots, k_cache).long(), k_cache.shape[1]
    rows = rows_of(k_cache, slots // block_size, slots % block_size)
    rows = rows.masked_fill_((slots < 0)[:, None], -1).flatten()
    k, v = (tensor.reshape(len(rows), 1, -1) for tensor in (k, v))
    _scatter(k, v, heads_of(k_cache)[:, None, None], heads_of(v_cache)[:, None, None], rows)


def _decline_sizes(call: Call) -> str | None:
    tokens, (blocks, block_size, _, _) = call["k"].shape[0], call["k_cache"].shape
    if tokens > blocks * block_size:
        room = blocks * block_size
        return f"npu_scatter_pa_kv_cache takes no more tokens than the {room} slots, not {tokens}"
    return next((f"{name} is empty" for name in _CACHES if not call[name].numel), None)


def _decline_gaps(call: Call) -> str | None:
    for name in _CACHES:
        if not lies_in_order(call[name], 0, 1, 2, 3):
            return f"npu_scatter_pa_kv_cache takes a row-major {name}"
    return None


def _decline_steps(call: Call) -> str | None:
    for name in _CACHES:
        if steps(call[name]) is None:
            return f"{name} has the strides {list(call[name].strides)}, which are not whole heads"
    if steps(call["k_cache"]) != steps(call["v_cache"]):
        return "k_cache and v_cache lie differently, but must share their slots"
    return None


#: `heads_of` and `rows_of` work on both caches, and the rows are the same.
WHOLE_HEADS = Predicate("caches that lie alike, in whole heads", _decline_steps, _CACHES)


def kernels() -> list[Kernel]:
    limits = floats("k") & Predicate("no more tokens than slots", _decline_sizes)
    limits &= vendor.has(vendor.STORE)
    return [
        direct(ops.store_kv_, store_kv_, limits & Predicate("row-major caches", _decline_gaps)),
        staged(ops.store_kv_, store_each_head_, limits & WHOLE_HEADS),
    ]
