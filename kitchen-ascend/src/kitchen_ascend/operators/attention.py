"""Attention and its backward pass, through npu_fusion_attention.

The vendor's masks are True where a key is hidden. Its statistics are each row's largest score and
the sum of `exp(score - largest)`, eight times over. The LSE, which is all that the spec saves, is
the largest score of a row whose sum is 1.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kitchen.backend import Call, Kernel, Predicate, floats, ops, same_dtype
from kitchen_ascend.operators import vendor
from kitchen_ascend.operators.routes import direct

# The values of `sparse_mode`. The last two align at the bottom right, and skip hidden blocks.
_ANY_MASK, CAUSAL, BAND = 1, 3, 4
_TRIANGLE_SIDE = 2048
_STATISTIC_COPIES = 8


@functools.cache
def triangle(device: torch.device) -> Tensor:
    """Return the mask that stands for a causal one of any size."""
    with torch.inference_mode(False):
        # A copy from the host is complete when it returns, so any stream may read it.
        square = torch.ones(_TRIANGLE_SIDE, _TRIANGLE_SIDE, dtype=torch.bool, device="cpu")
        return square.triu(1).to(device)


class _Masking(NamedTuple):
    """The operator's arguments, and the queries that see no key, as `(..., Sq, 1)`."""

    options: dict[str, Any]
    blind: Tensor | None = None


def _visible(
    q: Tensor, k: Tensor, padding: Tensor | None, mask: Tensor | None, causal: bool, window: Any
) -> Tensor:
    """Mark the keys that each query sees. The result broadcasts to the scores."""
    queries, keys = q.shape[2], k.shape[2]
    kept = q.new_ones(keys, dtype=torch.bool) if padding is None else padding[:, None, None]
    visible = kept
    if causal:
        visible = kept & q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if window is not None:  # Padding does not count towards a window.
        visible = visible & (kept.cumsum(-1) > visible.sum(-1, keepdim=True) - window)
    return visible if mask is None else visible & mask


def _masking(
    q: Tensor, k: Tensor, padding: Tensor | None, mask: Tensor | None, causal: bool, window: Any
) -> _Masking:
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    window = None if window is None or window >= keys else window
    causal = causal and (queries > 1 or window is not None)
    if padding is None and mask is None and not (causal and queries > keys):
        if not causal:
            return _Masking({})
        band = {"sparse_mode": BAND, "pre_tockens": (window or 0) - 1, "next_tockens": 0}
        options = {"sparse_mode": CAUSAL} if window is None else band
        return _Masking({"atten_mask": triangle(q.device), **options})
    visible = _visible(q, k, padding, mask, causal, window)
    visible = visible[(None,) * (4 - visible.ndim)]
    seeing = visible.any(-1, keepdim=True)
    # The operator loses precision on a row that is all hidden. Such a row sees every key instead,
    # and is overwritten. A mask with heads must also have a batch.
    leading = visible.shape[:2] if visible.shape[1] == 1 else (batch, visible.shape[1])
    hidden = visible.expand(*leading, queries, keys) != seeing
    return _Masking({"atten_mask": hidden, "sparse_mode": _ANY_MASK}, ~seeing)


def _zeroed(kept: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Put zeros where `kept` is False. A number in place of `zero` would cost a launch each."""
    zero = tensors[0].new_zeros(())
    return [tensor.where(kept, zero) for tensor in tensors]


def _without_padding(layout: str, padding: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    """A padded key gets the weight 0, which would not hide a NaN. The tensors are in `layout`."""
    if padding is None:
        return list(tensors)
    return _zeroed(*in_layout(layout, padding[:, None, :, None]), *tensors)


def _layout(q: Tensor, k: Tensor) -> str:
    """Name the order in which q and k lie. If they differ, the vendor copies the smaller."""
    either_q, either_k = 1 in q.shape[1:3], 1 in k.shape[1:3]
    leader = k if either_q or (not either_k and k.numel() > q.numel()) else q
    return "BSND" if leader.stride(1) < leader.stride(2) else "BNSD"


def in_layout(layout: str, *tensors: Tensor) -> list[Tensor]:
    """View tensors in a layout, or back."""
    return [tensor.transpose(1, 2) if layout == "BSND" else tensor for tensor in tensors]


def score_scale(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out_dtype: torch.dtype | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    options, blind = _masking(q, k, key_padding_mask, attn_mask, causal, window)
    layout = _layout(q, k)
    inputs = in_layout(layout, q) + _without_padding(
        layout, key_padding_mask, *in_layout(layout, k, v)
    )
    results = vendor.ATTENTION(*inputs, q.shape[1], layout, scale=score_scale(q, scale), **options)
    out, largest, total = results[:3]
    lse = total[..., 0].log().add_(largest[..., 0]) if return_lse else None
    if blind is not None:
        out.masked_fill_(in_layout(layout, blind)[0], 0)
        if lse is not None:
            lse.masked_fill_(blind[..., 0], -math.inf)
    return in_layout(layout, out)[0], lse


def attention_backward(
    grad: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    want_q: bool,
    want_k: bool,
    want_v: bool,
    want_scores: bool,
) -> tuple[Tensor | None, ...]:
    options, _ = _masking(q, k, key_padding_mask, attn_mask, causal, window)
    layout = _layout(q, k)
    # A query that has no key or no upstream gradient may hold NaN. Zeros take its place.
    queries, upstream, result, logarithm = in_layout(layout, q, grad, out, lse[..., None])
    used = (upstream != 0).any(-1, keepdim=True) & (logarithm != -math.inf)
    queries, upstream, result, logarithm = _zeroed(used, queries, upstream, result, logarithm)
    largest = in_layout(layout, logarithm)[0].repeat(1, 1, 1, _STATISTIC_COPIES)
    gradients = vendor.ATTENTION_BACKWARD(
        queries,
        *_without_padding(layout, key_padding_mask, *in_layout(layout, k, v)),
        upstream,
        q.shape[1],
        layout,
        softmax_max=largest,
        softmax_sum=torch.ones_like(largest),
        attention_in=result,
        scale_value=score_scale(q, scale),
        **options,
    )
    of_keys = _without_padding(layout, key_padding_mask, *gradients[1:3])
    return *in_layout(layout, gradients[0], *of_keys), None


def _decline_sizes(call: Call) -> str | None:
    (batch, heads, queries, width), (_, _, keys, value_width) = call["q"].shape, call["v"].shape
    for what, size, most in (
        ("a batch", batch, 2 << 20),
        ("a number of heads", heads, 256),
        ("a number of queries", queries, 1 << 20),
        ("a number of keys", keys, 1 << 20),
        ("a head size", width, 768),
        ("a head size of v", value_width, width),
    ):
        if not 1 <= size <= most:
            return f"npu_fusion_attention takes {what} from 1 to {most}, not {size}"
    return None


def _decline_scores(call: Call) -> str | None:
    if call["softcap"] is not None:
        return "npu_fusion_attention has no softcap"
    if call["attn_mask"] is not None and call["attn_mask"].dtype != torch.bool:
        return "npu_fusion_attention adds a mask before it scales, so attn_mask must be bool"
    return None


def _decline_result(call: Call) -> str | None:
    other = call["out_dtype"] not in (None, call["q"].dtype)
    return "npu_fusion_attention gives its result in the dtype of q" if other else None


def _decline_gradients(call: Call) -> str | None:
    if call["grad_lse"] is not None:
        return "npu_fusion_attention_grad takes no gradient of the LSE"
    if call["out"].dtype != call["q"].dtype:
        return "npu_fusion_attention_grad takes the result in the dtype of q"
    return "npu_fusion_attention_grad gives no gradient of a mask" if call["want_scores"] else None


def kernels() -> list[Kernel]:
    sizes = "at most 256 heads, 2^20 tokens and a head size of 768; v no wider than q"
    limits = floats("q") & Predicate(sizes, _decline_sizes)
    limits &= Predicate("no softcap; attn_mask: bool", _decline_scores)
    forward = limits & Predicate("no other out_dtype", _decline_result)
    backward = limits & Predicate("no gradient of the LSE or of a mask", _decline_gradients)
    backward &= same_dtype("q", "grad") & vendor.has(vendor.ATTENTION_BACKWARD)
    return [
        direct(ops.attention, attention, forward & vendor.has(vendor.ATTENTION)),
        direct(ops.attention_backward, attention_backward, backward),
    ]
