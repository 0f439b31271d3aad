"""Sends PyTorch's `scaled_dot_product_attention` to Kitchen's op, and changes nothing round it.

diffusers' dispatcher still chooses the backend and prepares the mask. Only the call within its
default backend is ours, so a backend that the user has chosen runs as before.
"""

from __future__ import annotations

import ast
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

from kitchen.dispatch.modes import state
from kitchen.integrations.patching.mode import is_served
from kitchen.integrations.patching.recogniser import Function, UnconfirmedError
from kitchen.integrations.patching.rewriting.source import Source
from kitchen.integrations.patching.rewriting.syntax import last_name
from kitchen.integrations.patching.tensors import PLAIN_TENSORS, is_plain
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.attention.functions import attention
from kitchen.ops.precision import is_autocasting, lowered

_SDPA = torch._C._nn.scaled_dot_product_attention
_DISPATCHER, _DEFAULT_BACKEND = "dispatch_attention_fn", "_native_attention"


def redirect(source: Source) -> dict[str, Function]:
    """Change the function's calls of attention, and return the names that it then needs."""
    names = {}
    if _DISPATCHER in source.code.co_names and (dispatcher := source.globals.get(_DISPATCHER)):
        names["_kitchen_dispatch"] = _instead(dispatcher, _dispatcher(dispatcher))
        source.redirect(lambda callee: last_name(callee) == _DISPATCHER, "_kitchen_dispatch")
    if source.redirect(lambda callee: last_name(callee) == _SDPA.__name__, "_kitchen_attend"):
        names["_kitchen_attend"] = _instead(_SDPA, _attend)
    return names


def _instead(stock: Function, ours: Function) -> Function:
    """What a name means is known only at the call, since users put their own attention there."""

    def call(callee: Function, /, *args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs) if callee is stock else callee(*args, **kwargs)

    return call


@remembered
def _dispatcher(stock: Function) -> Function:
    source = Source(stock)
    default = source.globals.get(_DEFAULT_BACKEND)
    backend = Source(default) if inspect.isfunction(default) else None
    variables = source.code.co_varnames

    def is_variable(callee: ast.expr) -> bool:
        return isinstance(callee, ast.Name) and callee.id in variables

    if not (backend and (names := redirect(backend)) and source.redirect(is_variable, "_kitchen")):
        raise UnconfirmedError(f"{_DISPATCHER} has no default backend that calls PyTorch's")
    return source.function(
        {"_kitchen": _instead(source.globals[_DEFAULT_BACKEND], backend.function(names))}
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    is_usual = dropout_p == 0 and options.keys() <= {"scale", "enable_gqa"}
    # A subclass, such as that of `causal_lower_right`, may not hold the values that it stands for.
    is_usual = is_usual and (attn_mask is None or type(attn_mask) in PLAIN_TENSORS)
    if is_usual and not isinstance(options.get("scale"), Tensor) and not _is_intercepted():
        if is_autocasting():
            query, key, value, attn_mask = lowered(query, key, value, attn_mask)
        if _can_serve(query, key, value, attn_mask, is_causal, options.get("enable_gqa", False)):
            mask, padding = attn_mask, None
            if mask is not None and mask.dtype == torch.bool and mask.shape[1:-1] == (1, 1):
                padding = mask[:, 0, 0].expand(key.shape[0], key.shape[2])
                mask = None
            return attention(
                *(query, key, value),
                key_padding_mask=padding,
                attn_mask=mask,
                causal=is_causal,
                scale=options.get("scale"),
            )
    return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, **options)


def _is_intercepted() -> bool:
    """May a function mode be waiting for PyTorch's call, as that of skip-layer guidance does?"""
    modes = _get_current_function_mode_stack()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


def _can_serve(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, grouped: bool) -> bool:
    """PyTorch broadcasts more, and aligns a causal mask with the first key and not the last."""
    if not all(is_plain(each) and each.ndim == 4 and each.dtype == q.dtype for each in (q, k, v)):
        return False
    if q.shape[0] != k.shape[0] or k.shape[:3] != v.shape[:3]:
        return False
    if q.shape[1] != k.shape[1] and not grouped:
        return False
    if causal and (mask is not None or q.shape[2] != k.shape[2]):
        return False
    if mask is not None and (mask.ndim < 2 or mask.dtype not in (torch.bool, q.dtype)):
        return False
    return bool(state.mode) or is_served(("attention",), q.device)
