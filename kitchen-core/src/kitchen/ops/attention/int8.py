"""Attention whose scores are int8 products, in SageAttention's scheme.

Keys often share a large offset, which would take up the range of their codes. To subtract their
mean moves all scores of a query alike, and so changes no weight.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kitchen.dispatch.meta import TensorMeta
from kitchen.dispatch.op import Op
from kitchen.ops.attention import checks, reference
from kitchen.ops.precision import is_autocasting, lowered, widen
from kitchen.ops.quant.checks import LONGEST_INT8_SUM
from kitchen.ops.quant.rounding import int8_rows


def used_keys(q: Tensor, k: Tensor, attn_mask: Tensor | None) -> Tensor:
    """Mark the keys that some query of some head sees, as `(B, Hkv, Sk, 1)`."""
    if attn_mask is None:
        return k.new_ones(*k.shape[:3], 1, dtype=torch.bool)
    seen = attn_mask if attn_mask.dtype == torch.bool else ~attn_mask.isneginf()
    seen = seen[(None,) * (4 - seen.ndim)].any(2).expand(*q.shape[:2], k.shape[2])
    return seen.unflatten(1, (k.shape[1], q.shape[1] // max(k.shape[1], 1))).any(2)[..., None]


def centred(k: Tensor, used: Tensor) -> Tensor:
    """Subtract from the keys that are used their mean. The others become 0."""
    mean = k.where(used, 0).sum(2, keepdim=True) / used.sum(2, keepdim=True)
    return (k - mean).where(used, 0)


def _int8_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, scale: float | None
) -> Tensor:
    q_codes, q_scales = int8_rows(widen(q))
    k_codes, k_scales = int8_rows(centred(widen(k), used_keys(q, k, attn_mask)))
    keys, k_scales, values = (
        reference.for_each_query_head(tensor, q)
        for tensor in (k_codes.to(k_scales.dtype), k_scales, v)
    )
    products = q_codes.to(keys.dtype) @ keys.mT
    scores = products * k_scales.mT * (q_scales * reference.score_scale(q, scale))
    scores, visible = reference.masked(scores, torch.ones_like(scores, dtype=torch.bool), attn_mask)
    return reference.weighted_values(scores, visible, values, False)[0].to(q.dtype)


def _check_int8_attention(
    q: TensorMeta, k: TensorMeta, v: TensorMeta, attn_mask: TensorMeta | None, scale: float | None
) -> TensorMeta:
    out, _ = checks.attention(q, k, v, None, attn_mask, False, scale, None, None, None, False)
    if q.shape[-1] > LONGEST_INT8_SUM:
        raise ValueError(
            f"`q` has the head size {q.shape[-1]}, but must have at most {LONGEST_INT8_SUM}, so"
            " that a score fits int32"
        )
    return out


int8_attention_op = Op(
    "int8_attention",
    family="int8_attention",
    reference=_int8_attention,
    check=_check_int8_attention,
    samples="kitchen.testing.samples.attention_int8:int8_attention",
)


@int8_attention_op.function
def int8_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, attn_mask: Tensor | None = None
) -> Tensor:
    """Return `attention` with `q @ k.mT` taken in int8. It has no backward pass.

    The arguments are those of `attention`. The keys lose their mean, and then each row of q and k
    is quantized as by `dynamic_quant`. The softmax and the product with v stay in floats. A key
    that the mask hides from all queries of all the heads that share it is no part of the mean, and
    may hold anything.
    """
    if is_autocasting():
        q, k, v = lowered(q, k, v)
    return int8_attention_op.call(q, k, v, attn_mask, scale)
