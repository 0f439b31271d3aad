"""The argument checks of attention. Each takes the arguments of the reference of its name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta, dtype_name
from kitchen.ops.checks import (
    FLOATS,
    check_above_zero,
    check_axes,
    check_broadcasts,
    check_factor,
    check_float,
    check_index,
    check_int64,
    check_offsets,
    check_same_dtype,
    check_shape,
    result_dtype,
    sequence_lengths,
)
from kitchen.ops.precision import compute_dtype

_Meta = TensorMeta | None
Results = tuple[TensorMeta, _Meta]


def check_keys(
    q: TensorMeta, heads: int, names: tuple[str, str], k: TensorMeta, v: TensorMeta, axis: int
) -> None:
    """Check keys and values, with their heads on `axis`, against `heads` heads of queries."""
    for name, meta in zip(names, (k, v), strict=True):
        check_same_dtype(name, meta, "q", q)
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"`{names[0]}` has the head size {k.shape[-1]}, but must have {q.shape[-1]} like `q`"
        )
    if heads != k.shape[axis] and (k.shape[axis] == 0 or heads % k.shape[axis] != 0):
        raise ValueError(
            f"`{names[0]}` has {k.shape[axis]} heads, but their number must divide {heads}, that"
            " of `q`"
        )
    needed = (*k.shape[:-1], *v.shape[-1:])
    check_shape(names[1], v, needed, f"like `{names[0]}` but for the head size")


def check_batch(name: str, meta: TensorMeta, q: TensorMeta) -> None:
    if meta.shape[0] != q.shape[0]:
        raise ValueError(
            f"`{name}` has shape {list(meta.shape)}, but must be [{q.shape[0]}, ...] like `q`"
        )


def check_bound(name: str, longest: int | None) -> None:
    if type(longest) is int and longest < 0:
        raise ValueError(f"`{name}` is {longest}, but must be at least 0")


def check_options(
    q: TensorMeta,
    v: TensorMeta,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    return_lse: bool,
) -> Results:
    """Check the options that every form takes, and describe the results."""
    if scale is not None:
        check_factor("scale", scale)
    if softcap is not None:
        check_above_zero("softcap", softcap)
    check_int64("window", window)
    if window is not None and not causal:
        raise ValueError(f"`window` is {window}, but must be None unless `causal` is True")
    if window is not None and window < 1:
        raise ValueError(f"`window` is {window}, but must be at least 1")
    shape, dtype = (*q.shape[:-1], v.shape[-1]), result_dtype(out_dtype, q.dtype)
    out = TensorMeta(shape, q.strides, dtype, q.device).dense()
    if not return_lse:
        return out, None
    return out, TensorMeta.contiguous(q.shape[:-1], compute_dtype(q.dtype), q.device)


def attention(
    q: TensorMeta,
    k: TensorMeta,
    v: TensorMeta,
    key_padding_mask: _Meta,
    attn_mask: _Meta,
    *options: Any,
) -> Results:
    check_float("q", q)
    check_axes("q", q, "batch", "heads", "queries", "head size")
    check_axes("k", k, "batch", "heads", "keys", "head size")
    check_batch("k", k, q)
    check_keys(q, q.shape[1], ("k", "v"), k, v, axis=1)
    if key_padding_mask is not None:
        if key_padding_mask.dtype != torch.bool:
            came = dtype_name(key_padding_mask.dtype)
            raise TypeError(f"`key_padding_mask` is {came}, but must be bool, with True to keep")
        needed = (k.shape[0], k.shape[2])
        check_shape("key_padding_mask", key_padding_mask, needed, "one for each key")
    if attn_mask is not None:
        if attn_mask.dtype != torch.bool and attn_mask.dtype not in FLOATS:
            came = dtype_name(attn_mask.dtype)
            raise TypeError(f"`attn_mask` is {came}, but must be bool or a float")
        check_broadcasts("attn_mask", attn_mask.shape, "q @ k.mT", (*q.shape[:3], k.shape[2]))
    return check_options(q, v, *options)


def attention_varlen(
    q: TensorMeta,
    k: TensorMeta,
    v: TensorMeta,
    cu_q_lens: TensorMeta,
    cu_kv_lens: TensorMeta,
    max_q_len: int | None,
    max_kv_len: int | None,
    *options: Any,
) -> Results:
    check_float("q", q)
    check_axes("q", q, "tokens", "heads", "head size")
    check_axes("k", k, "tokens", "heads", "head size")
    check_keys(q, q.shape[1], ("k", "v"), k, v, axis=1)
    check_offsets("cu_q_lens", cu_q_lens)
    check_index("cu_kv_lens", cu_kv_lens)
    check_shape("cu_kv_lens", cu_kv_lens, cu_q_lens.shape, "like `cu_q_lens`")
    check_bound("max_q_len", max_q_len)
    check_bound("max_kv_len", max_kv_len)
    return check_options(q, v, *options)


def check_lengths(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q_lens: Tensor,
    cu_kv_lens: Tensor,
    max_q_len: int | None,
    max_kv_len: int | None,
    *options: Any,
) -> None:
    """Check the data of the offsets of `attention_varlen`."""
    check_packing("q", "q", q, cu_q_lens, max_q_len)
    check_packing("kv", "k", k, cu_kv_lens, max_kv_len)


def check_packing(
    side: str, name: str, tokens: Tensor, offsets: Tensor, longest: int | None
) -> None:
    """Check the data of `cu_{side}_lens` against the tensor `name` and `max_{side}_len`."""
    lengths = sequence_lengths(f"cu_{side}_lens", offsets, len(tokens), f"the tokens of `{name}`")
    for index, length in enumerate(lengths):
        if longest is not None and length > longest:
            raise ValueError(
                f"`max_{side}_len` is {longest}, but must be at least {length}, the length"
                f" of sequence {index}"
            )


def prefix_shared_attention(
    q: TensorMeta, k_prefix: TensorMeta, v_prefix: TensorMeta, k: _Meta, v: _Meta, *options: Any
) -> Results:
    check_float("q", q)
    check_axes("q", q, "batch", "responses", "heads", "queries", "head size")
    check_axes("k_prefix", k_prefix, "batch", "heads", "keys", "head size")
    check_batch("k_prefix", k_prefix, q)
    check_keys(q, q.shape[2], ("k_prefix", "v_prefix"), k_prefix, v_prefix, axis=1)
    if (k is None) != (v is None):
        absent, given = ("k", "v") if k is None else ("v", "k")
        raise ValueError(f"`{absent}` is None, but is needed with `{given}`")
    if k is not None and v is not None:
        check_axes("k", k, "batch", "responses", "heads", "keys", "head size")
        for name, meta, prefix in (("k", k, k_prefix), ("v", v, v_prefix)):
            check_same_dtype(name, meta, "q", q)
            needed = (*q.shape[:2], prefix.shape[1], k.shape[3], prefix.shape[3])
            check_shape(name, meta, needed, f"to fit `q` and `{name}_prefix`")
    return check_options(q, v_prefix, *options)


def _check_kept(results: Results, *tensors: _Meta) -> None:
    """Check `grad`, `grad_lse`, `out` and `lse` against the results of the forward op."""
    for name, meta, like in zip(
        ("grad", "grad_lse", "out", "lse"), tensors, results * 2, strict=True
    ):
        if meta is not None and like is not None:
            check_float(name, meta)
            check_shape(name, meta, like.shape, "as the forward pass gives it")
            if name.endswith("lse"):
                check_same_dtype(name, meta, "lse", like)


def _gradients(tensors: tuple[_Meta, ...], wanted: tuple[bool, ...]) -> tuple[_Meta, ...]:
    pairs = zip(tensors, wanted, strict=True)
    return tuple(meta.dense() if want and meta is not None else None for meta, want in pairs)


def attention_backward(*arguments: Any) -> tuple[_Meta, ...]:
    kept, forward, wanted = arguments[:4], arguments[4:-4], arguments[-4:]
    _check_kept(attention(*forward, None, True), *kept)
    q, k, lse = forward[0], forward[1], kept[3]
    scores = TensorMeta.contiguous((*q.shape[:3], k.shape[2]), lse.dtype, q.device)
    return _gradients((*forward[:3], scores), wanted)


def attention_varlen_backward(*arguments: Any) -> tuple[_Meta, ...]:
    kept, forward, wanted = arguments[:4], arguments[4:-3], arguments[-3:]
    _check_kept(attention_varlen(*forward, None, True), *kept)
    return _gradients(forward[:3], wanted)


def prefix_shared_attention_backward(*arguments: Any) -> tuple[_Meta, ...]:
    kept, forward, wanted = arguments[:4], arguments[4:-5], arguments[-5:]
    _check_kept(prefix_shared_attention(*forward, None, True), *kept)
    return _gradients(forward[:5], wanted)
