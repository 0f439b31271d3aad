"""Attention modules that ask transformers' attention interface for their function.

The module gets a copy of its own `forward` in which the interface answers with Kitchen's op.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from kitchen.dispatch.modes import state
from kitchen.integrations.patching import composed
from kitchen.integrations.patching.mode import is_deterministic, is_served, refuse_if_deterministic
from kitchen.integrations.patching.overlay import globals_read, names_used, overlaid
from kitchen.integrations.patching.probe import Probe, Trial
from kitchen.integrations.patching.recogniser import Function, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.stand_in import Random, own_tensors, stand_in
from kitchen.integrations.patching.tensors import KERNEL_DTYPES, PLAIN_TENSORS
from kitchen.integrations.patching.verdicts import remembered
from kitchen.integrations.patching.visibility import Visibility, annotation
from kitchen.ops.attention.functions import attention, attention_op, attention_varlen
from kitchen.ops.precision import is_autocasting, lowered, widen

#: The values of `attn_implementation` whose meaning, masks included, we know.
IMPLEMENTATIONS = ("sdpa", "eager")

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_EAGER = "eager_attention_forward"
_OPS = ("attention",)
# The parameter that holds a sink for each head, and the option under which it is handed on.
_SINKS, _SINKS_OPTION = "sinks", "s_aux"
# A model hands all its keyword arguments down. Neither implementation computes with these.
_IGNORED = frozenset(
    """
    position_ids cache_position use_cache sliding_window return_dict logits_to_keep
    output_attentions output_hidden_states output_router_logits
    labels shift_labels ignore_index num_items_in_batch
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx
    """.split()  # noqa: SIM905
)
_KNOWN = _IGNORED | {"dropout", "scaling", "softcap", "is_causal"}


@dataclass(frozen=True)
class Attention(Replacement):
    """These say whether the model's eager function applies a `softcap`, and the module's sinks."""

    capped: bool
    sinks: bool

    @property
    def description(self) -> str:
        return "attention, with sinks" if self.sinks else "attention"

    @property
    def ops(self) -> tuple[str, ...]:
        return _OPS

    def build(self, stock: Function) -> Function:
        names = globals_read(stock)
        interface = _Interface(names[_INTERFACE], names[_EAGER], self.capped, self.sinks)
        return overlaid(stock, {_INTERFACE: interface})


class _Interface:
    def __init__(self, stock: Any, eager: Function, capped: bool, sinks: bool) -> None:
        self.stock, self.eager = stock, eager
        self.functions = {
            "sdpa": _function(stock, "sdpa", eager, True, False),
            "eager": _function(stock, "eager", eager, capped, sinks),
        }

    def get_interface(self, implementation: str, default: Function) -> Function:
        if default is self.eager and implementation in self.functions:
            return self.functions[implementation]
        function = self.stock.get_interface(implementation, default)

        def attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            reason = f"`attn_implementation` is {implementation!r}, but must be 'sdpa' or 'eager'"
            refuse_if_deterministic(module, reason)
            return function(module, *args, **kwargs)

        return attend


def _function(
    interface: Any, implementation: str, default: Function, capped: bool, has_sinks: bool
) -> Function:
    """Return what stands for one implementation. It leaves what it cannot serve to that."""
    eager, call = implementation == "eager", attention_op.call

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        mask = attention_mask
        if isinstance(mask, Tensor):
            mask = annotation(mask) or mask
        sinks = getattr(module, _SINKS) if has_sinks else None
        reason = _obstacle(module, query, key, mask, options, eager, sinks)
        if reason or not (state.mode or is_served(_OPS, query.device)):
            refuse_if_deterministic(module, reason or "")
            stock = interface.get_interface(implementation, default)
            return stock(module, query, key, value, attention_mask, **options)

        scale, softcap = options.get("scaling"), options.get("softcap") if capped else None
        padding = window = None
        if type(mask) is Visibility:
            keys, padding, window, spare, offsets, _ = mask
            mask, causal = None, True
            if offsets is not None:
                return _packed(query, key, value, offsets, scale, window, softcap, sinks), None
        else:
            # Without a mask SDPA aligns the queries with the first keys, and eager sees all keys.
            causal = mask is None and not eager and query.shape[2] > 1 and _causal(module, options)
            keys, spare = query.shape[2] if causal else key.shape[2], 0
        if keys != key.shape[2]:
            key, value = key.narrow(2, 0, keys), value.narrow(2, 0, keys)
        if spare:
            key, value = (functional.pad(each, (0, 0, spare, 0)) for each in (key, value))
        if padding is not None:
            padding = padding.to(key.device)
        if is_autocasting():
            query, key, value = lowered(query, key, value)
        wide = None if sinks is None else torch.float32
        wanted = sinks is not None or torch.is_grad_enabled()
        out, lse = call(
            query, key, value, padding, mask, causal, scale, window, softcap, wide, wanted
        )
        if sinks is not None:
            out = _drained(out, lse, sinks[:, None]).to(value.dtype)
        return out.transpose(1, 2).contiguous(), None

    return attend


def _drained(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score in the softmax, which has no value. The keys keep the rest."""
    share = composed.sigmoid(lse - composed.spread(widen(sinks), lse.shape))
    return out * composed.spread(share.unsqueeze(-1), out.shape)


def _causal(module: nn.Module, options: dict[str, Any]) -> bool:
    causal = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if causal is None else causal)


def _obstacle(
    module: Any,
    query: Tensor,
    key: Tensor,
    mask: Any,
    options: dict[str, Any],
    eager: bool,
    sinks: Tensor | None,
) -> str | None:
    """Say why Kitchen's op cannot serve a call."""
    if options.get("dropout"):
        return f"its attention dropout is {options['dropout']} in training, but must be 0"
    for name in options:
        if name not in _KNOWN and options[name] is not None:
            if name == _SINKS_OPTION and options[name] is sinks:
                continue
            return f"its attention takes `{name}`, which Kitchen's does not"
    if sinks is not None and (type(sinks) not in PLAIN_TENSORS or len(sinks) != query.shape[1]):
        return "its sinks are sharded"
    if query.dtype not in KERNEL_DTYPES or query.ndim != 4:
        return f"its queries are {query.dtype} with {query.ndim} axes"
    if type(mask) is Visibility:
        if not eager and is_deterministic() and not _causal(module, options):
            # SDPA gets no mask where nothing is padded, and then follows the module.
            return "its attention is not causal, but its model's mask is"
        if not mask.is_whole:
            return (
                "its cache drops keys which the model's mask shows. Pass a `DynamicCache()` that"
                " was made without the config"
            )
        if mask.keys > key.shape[2]:
            return f"its mask is for {mask.keys} keys, but its cache gave {key.shape[2]}"
    elif mask is None:
        if 1 < query.shape[2] > key.shape[2] and not eager and _causal(module, options):
            return "it has more queries than keys"
    elif is_deterministic() or not isinstance(mask, Tensor) or mask.shape[-1] != key.shape[2]:
        return (
            "it got a 4-D mask, in which padding cannot be told from a pattern. Give the model"
            " a 2-D `attention_mask`, or `position_ids` that start again for packed sequences"
        )
    if eager:
        wanted = options.get("output_attentions") or module.config.output_attentions
        if wanted or (module._forward_hooks and not is_deterministic() and _is_watched(module)):
            return "`output_attentions` needs the score matrix"
    return None


def _is_watched(module: nn.Module) -> bool:
    """May a hook read the weights? transformers leaves its own in place, idle until asked."""
    if is_compiling():
        return True
    for hook in module._forward_hooks.values():
        collector = getattr(hook, "__globals__", {}).get("_active_collector")
        if collector is None or any("attentions" in key for key in collector.get() or ()):
            return True
    return False


def _packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    q, k, v = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    offsets = offsets.to(q.device)
    options: Any = {"causal": True, "scale": scale, "window": window, "softcap": softcap}
    if sinks is None:
        out = attention_varlen(q, k, v, offsets, offsets, **options)
    else:
        q, k, v = lowered(q, k, v)
        out, lse = attention_varlen(
            q, k, v, offsets, offsets, out_dtype=torch.float32, return_lse=True, **options
        )
        out = _drained(out, lse, sinks).to(v.dtype)
    return out.unflatten(0, (query.shape[0], query.shape[2])).contiguous()


def recognise(site: Site) -> Attention | None:
    forward = type(site.module).forward
    if _INTERFACE not in names_used(forward):
        return None
    eager = _eager_function(forward)
    children = dict.fromkeys(site.module._modules, nn.Identity())
    template = stand_in(site.module, Random(), children=children)
    if "layer_idx" not in names_used(eager):  # Then one probe serves all layers.
        vars(template).pop("layer_idx", None)
    return _confirm(eager, template)


@remembered
def _eager_function(forward: Function) -> Function:
    names = globals_read(forward)
    if "get_interface" not in names_used(forward) or not {_INTERFACE, _EAGER} <= names.keys():
        raise UnconfirmedError(f"it does not ask for its attention with `{_EAGER}` as the default")
    overlaid(forward, {})
    return names[_EAGER]


@dataclass(frozen=True)
class _Formula(Replacement):
    """Kitchen's op with the arguments of a trial."""

    sinks: bool

    @property
    def description(self) -> str:
        return ""

    @property
    def operators(self) -> frozenset[str]:
        return frozenset({"bmm", "_softmax", "max", "logsumexp"})

    def build(self, stock: Function) -> Function:
        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Any:
            scale, softcap = options.get("scaling"), options.get("softcap")
            out, lse = attention(
                q, k, v, attn_mask=mask, scale=scale, softcap=softcap, return_lse=True
            )
            if self.sinks:
                out = _drained(out, lse, getattr(module, _SINKS)[:, None])
            return out.transpose(1, 2)

        return attend


@remembered
def _confirm(eager: Function, module: nn.Module) -> Attention:
    """The model's eager function says what its attention means."""
    capped = "softcap" in inspect.signature(eager).parameters
    sinks = _SINKS in names_used(eager) and _SINKS in own_tensors(module)

    def stock(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Any:
        return eager(module, q, k, v, mask, dropout=0.0, **options)[0]

    try:
        Probe(stock, _trials(module, capped, sinks)).choose([_Formula(sinks)], "attention")
    except UnconfirmedError as error:
        raise UnconfirmedError(f"{_EAGER}: {error}") from error
    return Attention(capped, sinks)


def _trials(module: nn.Module, capped: bool, sinks: bool) -> Iterator[Trial]:
    random = Random()
    groups, width = getattr(module, "num_key_value_groups", 1), getattr(module, "head_dim", 8)
    heads = len(getattr(module, _SINKS)) // groups if sinks else 2

    def make(label: str, masked: bool = True, training: bool = False, **options: float) -> Trial:
        q, (k, v) = random((2, heads * groups, 3, width)), random((2, 2, heads, 5, width))
        mask = random((2, 1, 3, 5)) if masked else None
        copy = stand_in(module, random, training=training)
        return Trial(label, (copy, q, k, v, mask, options), not options, gradients=(q, k, v))

    scaling = 2 / width**0.5
    yield make("on ordinary values", scaling=scaling)
    yield make("without a mask", masked=False, scaling=scaling)
    yield make("in training mode", training=True, scaling=scaling)
    yield make("without a scale")
    if capped:
        yield make("with a soft cap", scaling=scaling, softcap=1.5)
