"""The `torch` backend calls PyTorch's own fused operator where one exists.

It keeps Kitchen as fast as PyTorch on a device that has no backend. It gives no guarantee, and
follows PyTorch's own settings for the precision of products, such as TF32.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kitchen.backend import (
    Backend,
    Call,
    Kernel,
    Predicate,
    dtypes,
    floats,
    hookimpl,
    ops,
    same_dtype,
    unit_stride,
)

KITCHEN_API = 1


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


# PyTorch's backward passes of gelu and layer_norm miss the specs' error bounds, so they are absent.
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(grad, x)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None, parts: int
) -> Tensor:
    if bias is None or x.ndim == 2:
        return functional.linear(x, weight, bias)
    # With other ranks, PyTorch may round the product before it adds the bias.
    return functional.linear(_rows(x), weight, bias).view(*x.shape[:-1], len(weight))


def linear_weight_backward(grad: Tensor, x: Tensor, out_dtype: torch.dtype) -> Tensor:
    return _rows(grad).T @ _rows(x)


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> Tensor:
    if c is None or beta == 0:
        if alpha == 1:
            return a @ b
        c, beta = a.new_zeros(()), 0.0
    if a.ndim == b.ndim == 2:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (a.shape[-2], b.shape[-1])

    def stacked(tensor: Tensor, *matrix: int) -> Tensor:
        return tensor.expand(*batch, *matrix).reshape(batch.numel(), *matrix)

    if b.ndim == 2:
        result = torch.addmm(_rows(stacked(c, *shape)), _rows(a), b, alpha=alpha, beta=beta)
    else:
        factors = stacked(a, *a.shape[-2:]), stacked(b, *b.shape[-2:])
        result = torch.baddbmm(stacked(c, *shape), *factors, alpha=alpha, beta=beta)
    return result.view(*batch, *shape)


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
    return torch.embedding(weight, ids)


def embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding_idx: int | None) -> Tensor:
    skipped = -1 if padding_idx is None else padding_idx % rows
    return torch.ops.aten.embedding_dense_backward(grad, ids, rows, skipped, False)


def _masking(
    q: Tensor, k: Tensor, padding: Tensor | None, mask: Tensor | None, causal: bool, window: Any
) -> tuple[bool, Tensor | None]:
    """Return SDPA's `is_causal` and its additive mask. The former is aligned top-left."""
    queries, keys = q.shape[2], k.shape[2]
    window = None if window is None or window >= keys else window
    causal = causal and (queries > 1 or window is not None)
    if padding is None and mask is None and window is None and (not causal or queries == keys):
        return causal, None
    visible = None if padding is None else padding[:, None, None]
    if causal:
        kept = q.new_ones(1, keys, dtype=torch.bool) if visible is None else visible
        visible = kept & q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        if window is not None:
            visible = visible & (kept.cumsum(-1) > visible.sum(-1, keepdim=True) - window)
    if mask is not None and mask.dtype == torch.bool:
        visible, mask = mask if visible is None else visible & mask, None
    added = q.new_zeros(()) if mask is None else mask
    added = added if visible is None else added.where(visible, -math.inf)
    return False, added[(None,) * (4 - added.ndim)]


def _without_padding(padding: Tensor | None, *tensors: Tensor) -> Sequence[Tensor]:
    """SDPA gives a padded key the weight 0, which would not hide a NaN or an overflow."""
    if padding is None:
        return tensors
    if padding.is_cpu:  # There a look at the data costs no synchronisation, and saves a copy.
        sequence, key = (~padding).nonzero(as_tuple=True)
        if all((tensor[sequence, :, key].abs() < 2**15).all() for tensor in tensors):
            return tensors
    return [tensor.where(padding[:, None, :, None], 0) for tensor in tensors]


def _has_flash_layout(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.shape[3] == v.shape[3] and q.stride(3) == k.stride(3) == v.stride(3) == 1


def _may_have_lost_nan(lse: Tensor, q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
    """The CPU's flash operator may give zeros for a row of NaN, with an LSE of 0 or infinity."""
    if lse.isposinf().any():
        return True
    if lse.all():
        return False
    return any(t is not None and (t.isnan() | t.isposinf()).any() for t in (q.abs(), k.abs(), mask))


def _restore_nan(
    out: Tensor, lse: Tensor, q: Tensor, k: Tensor, attn_mask: Any, is_causal: bool, scale: Any
) -> None:
    """Overwrite the rows whose largest score is not finite."""
    keys = k.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = q.float() @ keys.mT * (scale or q.shape[3] ** -0.5)
    if is_causal:
        scores = scores.where(scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf)
    peak = (scores if attn_mask is None else scores + attn_mask).amax(-1)
    for lost, value, logarithm in (
        (~peak.isfinite(), math.nan, math.nan),
        (peak.isneginf(), 0, -math.inf),
    ):
        out.masked_fill_(lost[..., None], value)
        lse.masked_fill_(lost, logarithm)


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
    is_causal, mask = _masking(q, k, key_padding_mask, attn_mask, causal, window)
    k, v = _without_padding(key_padding_mask, k, v)
    options: dict[str, Any] = {"attn_mask": mask, "is_causal": is_causal, "scale": scale}
    if return_lse or (q.is_cpu and _has_flash_layout(q, k, v)):
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, **options)
    else:
        grouped = q.shape[1] != k.shape[1]
        out = functional.scaled_dot_product_attention(q, k, v, enable_gqa=grouped, **options)
        lse = None
    blind = None if mask is None else mask.amax(-1) == -math.inf
    if lse is not None and _may_have_lost_nan(
        lse if blind is None else lse.where(~blind, 1), q, k, mask
    ):
        _restore_nan(out, lse, q, k, **options)
    if blind is not None:
        out.masked_fill_(blind[..., None], 0)
        lse = None if lse is None else lse.masked_fill_(blind, -math.inf)
    return out, lse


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
    causal, mask = _masking(q, k, key_padding_mask, attn_mask, causal, window)
    k, v = _without_padding(key_padding_mask, k, v)
    if not lse.isfinite().all():  # A query that takes no part may hold NaN.
        used = (grad != 0).any(-1) & ~lse.isneginf()
        grad, out, q = (tensor.where(used[..., None], 0) for tensor in (grad, out, q))
        lse = lse.where(used, math.inf)
    of_q, of_k, of_v = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scale
    )
    return of_q, *_without_padding(key_padding_mask, of_k, of_v), None


def _keeps_dtype(name: str) -> Predicate:
    def decline(call: Call) -> str | None:
        other = call["out_dtype"] not in (None, call[name].dtype)
        return f"out_dtype is not that of {name}" if other else None

    return Predicate(f"no other out_dtype than that of {name}", decline, (name,))


def _without(*names: str) -> Predicate:
    def decline(call: Call) -> str | None:
        return next((f"PyTorch's operator has no {name}" for name in names if call[name]), None)

    return Predicate(f"no {', '.join(names)}", decline)


def _decline_empty(call: Call) -> str | None:
    return "an input is empty" if any(meta and not meta.numel for meta in call.tensors) else None


_FILLED = Predicate("no empty input", _decline_empty)


def _decline_erf(call: Call) -> str | None:
    outside = call.device.type == torch._C._get_privateuse1_backend_name()
    if outside and call["approximate"] == "none":
        return "on an outside device, PyTorch's operator may take the tanh form instead"
    return None


_TRUE_FORM = Predicate("on an outside device, only the tanh form", _decline_erf)


def _decline_sdpa(call: Call) -> str | None:
    mask = call["attn_mask"]
    if mask is not None and mask.dtype not in (torch.bool, call["q"].dtype):
        return "attn_mask is neither bool nor of the dtype of q"
    if call["scale"] is not None and call["scale"] <= 0:
        return "scale is not above 0, so PyTorch's operator would scale its causal mask to NaN"
    return None


def _decline_flash(call: Call) -> str | None:
    if call.device.type != "cpu":
        return "PyTorch's operator gives the LSE, and so gradients, only on the CPU"
    if call["v"].shape[-1] != call["q"].shape[-1]:
        return "with the LSE, v must have the head size of q"
    return unit_stride("q", "k", "v").decline(call)


_SCALED = Predicate(
    "alpha not 0",
    lambda call: "with alpha 0, PyTorch drops a NaN" if abs(call["alpha"]) < 2**-126 else None,
)


def _attention_kernels() -> list[Kernel]:
    sdpa = floats("q") & _FILLED & _without("softcap")
    sdpa &= Predicate("attn_mask: bool or the dtype of q; scale above 0", _decline_sdpa)
    flash = Predicate("on the CPU, with one head size and stride 1 along it", _decline_flash)
    with_lse = Predicate(
        f"the LSE only {flash}", lambda call: flash.decline(call) if call["return_lse"] else None
    )
    backward = sdpa & flash & same_dtype("q", "grad", "out") & _without("grad_lse", "want_scores")
    return [
        Kernel(ops.attention, attention, accepts=sdpa & _keeps_dtype("q") & with_lse),
        Kernel(ops.attention_backward, attention_backward, accepts=backward),
    ]


def kernels() -> list[Kernel]:
    alike = floats() & same_dtype()
    # In 16 bits, PyTorch's gradient of an embedding rounds after each token.
    wide = dtypes("grad", among=[torch.float32])
    return [
        Kernel(ops.layer_norm, layer_norm, accepts=alike),
        Kernel(ops.silu, silu, accepts=floats()),
        Kernel(ops.gelu, gelu, accepts=floats() & _TRUE_FORM),
        Kernel(ops.silu_backward, silu_backward, accepts=floats()),
        Kernel(ops.linear, linear, accepts=alike & _keeps_dtype("x")),
        Kernel(
            ops.linear_weight_backward, linear_weight_backward, accepts=alike & _keeps_dtype("x")
        ),
        Kernel(ops.gemm, gemm, accepts=alike & _FILLED & _SCALED & _keeps_dtype("a")),
        Kernel(ops.embedding, embedding, accepts=floats("weight")),
        Kernel(ops.embedding_backward, embedding_backward, accepts=wide),
        *_attention_kernels(),
    ]


@hookimpl
def kitchen_backend() -> Backend:
    return Backend(
        "torch",
        devices=None,
        priority=50,
        kernels=kernels,
        describe=lambda: f"fused operators of PyTorch {torch.__version__}",
    )
