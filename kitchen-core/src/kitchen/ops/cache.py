"""The paged cache of keys and values: `(blocks, block_size, heads, head size)`."""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.checks import check_axes, check_float, check_index, check_same_dtype, check_shape


def _store_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    blocks, block_size = k_cache.shape[:2]
    slots = slots.long()
    inside = slots < blocks * block_size
    torch._assert_async(inside.all(), "store_kv_: a slot is out of range")
    if slots.shape[0] == 0 or blocks == 0:
        return
    # To leave the skipped tokens out would give a shape that depends on data. So each repeats a
    # token that is stored, or if there is none, what slot 0 holds.
    stored = inside & (slots >= 0)
    tokens = torch.arange(slots.shape[0], device=slots.device).where(stored, stored.int().argmax())
    slots = slots.where(stored, 0)[tokens]
    places = slots // block_size, slots % block_size
    for new, cache in ((k, k_cache), (v, v_cache)):
        cache[places] = new[tokens].where(stored.any(), cache[places])


def check_pages(k_cache: TensorMeta) -> None:
    check_axes("k_cache", k_cache, "blocks", "block size", "heads", "head size")
    if k_cache.shape[1] == 0:
        raise ValueError(
            f"`k_cache` has shape {list(k_cache.shape)}, but its block size must be at least 1"
        )


def _check_store_kv(
    k: TensorMeta, v: TensorMeta, k_cache: TensorMeta, v_cache: TensorMeta, slots: TensorMeta
) -> None:
    check_float("k", k)
    check_axes("k", k, "tokens", "heads", "head size")
    check_pages(k_cache)
    for name, meta in (("v", v), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_same_dtype(name, meta, "k", k)
    check_shape("v", v, (*k.shape[:2], *v.shape[-1:]), "like `k` but for the head size")
    pages = k_cache.shape[:2]
    check_shape("k_cache", k_cache, (*pages, *k.shape[1:]), "to hold `k`")
    check_shape(
        "v_cache", v_cache, (*pages, *v.shape[1:]), "to hold `v` in the blocks of `k_cache`"
    )
    check_index("slots", slots)
    check_shape("slots", slots, k.shape[:1], "one for each token")


def _check_slots(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    values = slots.tolist()
    blocks, block_size, _, _ = k_cache.shape
    if not values or (max(values) < blocks * block_size and len({*values}) == len(values)):
        return
    tokens: dict[int, int] = {}
    for token, slot in enumerate(values):
        if slot >= blocks * block_size:
            raise IndexError(
                f"`slots` is {slot} at [{token}], but must be below {blocks * block_size}, the"
                f" slots of {blocks} blocks of {block_size}"
            )
        if slot >= 0 and tokens.setdefault(slot, token) != token:
            raise ValueError(
                f"`slots` is {slot} at both [{tokens[slot]}] and [{token}], but each token needs"
                " its own slot, or a negative one to be skipped"
            )


store_kv_op = Op(
    "store_kv_",
    family="cache",
    reference=_store_kv,
    check=_check_store_kv,
    check_values=_check_slots,
    writes=("k_cache", "v_cache"),
    samples="kitchen.testing.samples.cache:store_kv_",
)


@store_kv_op.function
def store_kv_(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    """Copy the bits of each token's key and value to its slot, and return the two caches.

    Args:
        k, v: `(T, Hkv, D)`. The values may have a head size of their own.
        k_cache, v_cache: `(blocks, block_size, Hkv, D)` in the dtype of k, with any strides.
        slots: `(T,)`, each `block * block_size + offset`. A token with a negative slot is skipped.
            No two tokens may have the same slot: the CPU refuses that, and a device leaves a mix
            of them there.
    """
    store_kv_op.call(k, v, k_cache, v_cache, slots)
    return k_cache, v_cache
