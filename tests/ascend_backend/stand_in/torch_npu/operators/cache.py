"""The store into a paged cache, in the layout that the vendor calls Norm."""

import torch

from torch_npu.operators.definition import (
    HALVES,
    operator,
    refuse_unmodelled,
    require,
    require_dense,
)


@operator(
    "(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slot_mapping,"
    " *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None,"
    ' str? cache_mode="PA_NZ") -> ()'
)
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slots, *, cache_mode="PA_NZ", **others
):
    """The docs ask for slots in range. The published kernel skips a negative one."""
    refuse_unmodelled(others)
    if cache_mode != "Norm":
        raise NotImplementedError(f"the stand-in has no cache_mode {cache_mode}")
    tensors = (key, value, key_cache, value_cache)
    require_dense(*tensors, slots)
    require({t.dtype for t in tensors} in [{d} for d in (*HALVES, torch.int8)], "16 bits or int8")
    require([t.ndim for t in (*tensors, slots)] == [3, 3, 4, 4, 1], "3, 4 and 1 axes")
    require(slots.dtype in (torch.int32, torch.int64), "slot_mapping in int32 or int64")
    require(key.shape[:2] == value.shape[:2], "key and value of one shape but for D")
    require(len(slots) == len(key) > 0, "a slot for each token")
    room = key_cache.shape[:2].numel()
    require(len(slots) <= room, "no more tokens than slots")
    # The real one does not look, and writes outside the cache.
    require(int(slots.max()) < room, "slots below num_blocks * block_size")
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(cache.shape == (*key_cache.shape[:2], *new.shape[1:]), "caches that fit the tokens")
        for token, slot in zip(new, slots.tolist(), strict=True):
            if slot >= 0:
                cache.flatten(0, 1)[slot] = token
