"""The ops of attention, their backward passes and their public functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.autograd import Backward, Gradients, Saved, will_differentiate
from kitchen.dispatch.op import Op
from kitchen.dispatch.signature import Signature
from kitchen.ops.activation import summed_to
from kitchen.ops.attention import checks, reference
from kitchen.ops.precision import is_autocasting, lowered


def _define(name: str, *differentiable: str, check_values: Callable[..., None] | None = None) -> Op:
    """Define an op with its backward op, from the references and the checks of their names.

    A backward op takes the upstream gradients, the two results, the forward op's arguments up to
    `softcap`, and whether each gradient is wanted.
    """
    backward_op = Op(
        f"{name}_backward",
        family="attention",
        reference=getattr(reference, f"{name}_backward"),
        check=getattr(checks, f"{name}_backward"),
    )
    signature = Signature(name, getattr(reference, name), ())

    def formula(saved: Saved, grad: Tensor | None, grad_lse: Tensor | None) -> Gradients:
        arguments = [getattr(saved, argument) for argument in signature.names[:-2]]
        out, lse = saved.out, saved.lse
        if lse is None:  # The call was recorded when no gradient was in sight.
            with torch.no_grad():
                lse = op.call(*arguments, saved.out_dtype, True)[1]
        grad = torch.zeros_like(out) if grad is None else grad
        wanted = map(saved.wants, differentiable)
        results = backward_op.call(grad, grad_lse, out, lse, *arguments, *wanted)
        gradients = dict(zip(differentiable, results, strict=True))
        if saved.wants("attn_mask"):
            gradients["attn_mask"] = summed_to(gradients["attn_mask"], saved.meta("attn_mask"))
        return gradients

    op = Op(
        name,
        family="attention",
        reference=getattr(reference, name),
        check=getattr(checks, name),
        check_values=check_values,
        backward=Backward(
            formula,
            saves=(*signature.names[: signature.tensor_count], "out", "lse"),
            results=("out", "lse"),
            describes=("attn_mask",) * ("attn_mask" in differentiable),
        ),
        samples=f"kitchen.testing.samples.attention:{name}",
    )
    return op


attention_op = _define("attention", "q", "k", "v", "attn_mask")
attention_varlen_op = _define("attention_varlen", "q", "k", "v", check_values=checks.check_lengths)
prefix_shared_attention_op = _define(
    "prefix_shared_attention", "q", "k_prefix", "v_prefix", "k", "v"
)


@attention_op.function
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Return `softmax(q @ k.mT * scale) @ v` over the keys that each query sees.

    A query that sees no key gives 0, an LSE of minus infinity and no gradient.

    Args:
        q: `(B, Hq, Sq, D)`. Head h reads the keys of head `h // (Hq / Hkv)`.
        k, v: `(B, Hkv, Sk, D)`. The values may have a head size of their own.
        key_padding_mask: Bool `(B, Sk)`, with True to keep. Padding is not counted, so in
            deterministic mode it changes no bit.
        attn_mask: Broadcasts to `(B, Hq, Sq, Sk)`. It is bool with True to keep, or is added to
            the scores.
        causal: Query i sees key j when `j <= i + Sk - Sq`.
        scale: It defaults to `1 / sqrt(D)`.
        window: With `causal`, a query sees only the last this many of its keys.
        softcap: A score s becomes `softcap * tanh(s / softcap)`, before a mask is added.
        out_dtype: It defaults to that of q.
        return_lse: Return `(out, lse)`. The LSE is `log(sum(exp(score)))`, fp32 `(B, Hq, Sq)`,
            and is differentiable.
    """
    if is_autocasting():
        q, k, v = lowered(q, k, v)
    with_lse = return_lse or will_differentiate(q, k, v, attn_mask)
    results = attention_op.call(
        q, k, v, key_padding_mask, attn_mask, causal, scale, window, softcap, out_dtype, with_lse
    )
    return results if return_lse else results[0]


@attention_varlen_op.function
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q_lens: Tensor,
    cu_kv_lens: Tensor,
    *,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Return `attention` within each of some packed sequences. The tensors are `(T, H, D)`.

    Sequence b holds the queries from `cu_q_lens[b]` to `cu_q_lens[b + 1]`, and likewise its keys.
    `max_q_len` and `max_kv_len` bound the lengths, which lets a device launch less work. The LSE
    is `(T, Hq)`.
    """
    if is_autocasting():
        q, k, v = lowered(q, k, v)
    options = (causal, scale, window, softcap, out_dtype, return_lse or will_differentiate(q, k, v))
    results = attention_varlen_op.call(
        q, k, v, cu_q_lens, cu_kv_lens, max_q_len, max_kv_len, *options
    )
    return results if return_lse else results[0]


@prefix_shared_attention_op.function
def prefix_shared_attention(
    q: Tensor,
    k_prefix: Tensor,
    v_prefix: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Any:
    """Return `attention` of G responses over one prompt's keys, followed by their own.

    q is `(B, G, Hq, Sq, D)`, the prefix `(B, Hkv, Sp, D)`, and the own keys and values
    `(B, G, Hkv, Sk, D)`. The result is that on the joined keys, but the prefix is never copied.
    """
    if is_autocasting():
        q, k_prefix, v_prefix, k, v = lowered(q, k_prefix, v_prefix, k, v)
    with_lse = return_lse or will_differentiate(q, k_prefix, v_prefix, k, v)
    results = prefix_shared_attention_op.call(
        q, k_prefix, v_prefix, k, v, causal, scale, window, softcap, out_dtype, with_lse
    )
    return results if return_lse else results[0]
