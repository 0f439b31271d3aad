"""`norm(x) * (1 + scale) + shift` as one call of `adaln` or `rms_adaln`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kitchen.dispatch.modes import state
from kitchen.integrations.patching.mode import is_deterministic, is_served
from kitchen.integrations.patching.rewriting.deferred import Deferred, settle
from kitchen.integrations.patching.tensors import KERNEL_DTYPES, is_plain
from kitchen.ops.norm import adaln_op, rms_adaln_op


def modulate(
    normed: Any, one: float | None, scale: Any, shifts: tuple[Any, ...], cast: torch.dtype | None
) -> Any:
    """Return `normed * (one + scale) + shift`.

    Without `one`, the scale is the whole factor. `shifts` is empty or holds the shift. `cast` is
    the dtype to which the caller converts the result, so that it can be rounded once.
    """
    if type(normed) is Deferred and _can_fuse(normed, one, scale, shifts):
        return _fused(normed, one, scale, shifts, cast)
    result = settle(normed) * (scale if one is None else one + scale)
    return result + shifts[0] if shifts else result


def _can_fuse(normed: Deferred, one: float | None, scale: Any, shifts: tuple[Any, ...]) -> bool:
    x, operands = normed.x, normed.operands
    if normed.heads is not None or not all(_fits(each, x) for each in (scale, *shifts)):
        return False
    # Preparing a scale for each token would cost more than fusing saves. That choice depends on
    # sizes, which a deterministic result may not.
    is_prepared = one is None or operands.weight is not None or operands.bias is not None
    if is_prepared and (is_deterministic() or scale.numel() >= x.numel()):
        return False
    ops = ("adaln",) if operands.centred else ("rms_adaln",)
    return bool(state.mode) or is_served(ops, x.device)


def _fits(value: Any, x: Tensor) -> bool:
    """Is this a tensor that broadcasts to x? One without axes would promote by other rules."""
    if not is_plain(value) or value.device != x.device or not 0 < value.ndim <= x.ndim:
        return False
    return all(value.shape[i] == x.shape[i] or value.shape[i] == 1 for i in range(-value.ndim, 0))


def _fused(
    normed: Deferred,
    one: float | None,
    scale: Tensor,
    shifts: tuple[Tensor, ...],
    cast: torch.dtype | None,
) -> Tensor:
    x = normed.x
    centred, weight, bias, offset, eps, dtype, contiguous = normed.operands
    for each in (scale, *shifts):
        dtype = torch.promote_types(dtype, each.dtype)
    if cast is not None and cast in KERNEL_DTYPES:
        dtype = cast
    shift = shifts[0] if shifts else x.new_zeros(x.shape[-1], dtype=torch.float32)
    # The op has no weight and no bias, and adds 1 itself.
    if one is None or weight is not None or bias is not None:
        factor = scale.float() if one is None else scale.float() + 1
        if bias is not None:
            shift = bias.float() * factor + shift
        scale = (factor if weight is None else (weight.float() + offset) * factor) - 1
    op = adaln_op if centred else rms_adaln_op
    result = op.call(x.to(torch.promote_types(x.dtype, dtype)), scale, shift, eps).to(dtype)
    return result.contiguous() if contiguous else result
