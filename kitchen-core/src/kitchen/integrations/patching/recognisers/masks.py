"""The decoder stack of a transformers model: the module that makes the masks and the positions.

It gets a copy of its `forward` in which the mask builders call our function of the mask interface.
No config changes, so a model that shares one is untouched.

In deterministic mode the layers get a `Visibility`. Outside it they get the stock mask, with the
`Visibility` as a note, since nothing has shown that only Kitchen's attention will read it.
"""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from kitchen.dispatch.modes import state
from kitchen.integrations.patching import visibility
from kitchen.integrations.patching.mode import is_deterministic, is_served, refuse_if_deterministic
from kitchen.integrations.patching.overlay import globals_read, names_used, overlaid
from kitchen.integrations.patching.recogniser import Attribute, Function, Replacement, Site
from kitchen.integrations.patching.recognisers.attention import IMPLEMENTATIONS
from kitchen.integrations.patching.verdicts import remembered

_BUILDERS = ("create_causal_mask", "create_sliding_window_causal_mask")
_INTERFACE = "ALL_MASK_ATTENTION_FUNCTIONS"
_OTHER_PATTERNS = ("or_mask_function", "and_mask_function", "block_sequence_ids")
_FOR_GENERATE = "create_masks_for_generate"


@dataclass(frozen=True)
class Masks(Replacement):
    """`positions` says whether the module takes `position_ids`, and otherwise counts from 0."""

    positions: bool

    @property
    def description(self) -> str:
        return "masks as options of attention"

    def build(self, stock: Function) -> Function:
        builders = {name: _builder(function) for name, function in _builders(stock).items()}
        function, positions = overlaid(stock, builders), self.positions
        names = list(inspect.signature(stock).parameters)[1:]

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_deterministic():
                return function(module, *args, **kwargs)
            arguments = dict(zip(names, args, strict=False), **kwargs)
            if arguments.get("output_attentions", module.config.output_attentions):
                refuse_if_deterministic(module, "`output_attentions` needs the score matrix")
            if positions:
                _fill_in_positions(arguments)
            elif arguments.get("position_ids") is None and _pads_left(arguments):
                refuse_if_deterministic(module, "left padding, with no way to give it positions")
            return function(module, **arguments)

        return forward


@dataclass(frozen=True)
class Outer(Replacement):
    """A model round the stack, such as a multimodal one, that makes the masks or the positions."""

    masks: bool
    positions: bool

    @property
    def description(self) -> str:
        return ""

    def build(self, stock: Function) -> Function:
        names, function = list(inspect.signature(stock).parameters)[1:], stock
        if self.masks:
            builder = _left_to_the_stack(globals_read(stock)[_FOR_GENERATE])
            function = overlaid(stock, {_FOR_GENERATE: builder})
        if not self.positions:
            return function

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_deterministic():
                return function(module, *args, **kwargs)
            arguments = dict(zip(names, args, strict=False), **kwargs)
            _fill_in_positions(arguments)
            return function(module, **arguments)

        return forward


def _left_to_the_stack(stock: Function) -> Function:
    """The stock function too returns the 2-D mask, where it does not know a kind of layer."""
    names = list(inspect.signature(stock).parameters)

    def build(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if is_deterministic() and not _has_another_pattern(arguments):
            return arguments["attention_mask"]
        return stock(**arguments)

    return build


def _has_another_pattern(arguments: dict[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in _OTHER_PATTERNS)


def _cache(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def _pads_left(arguments: dict[str, Any]) -> bool:
    mask = arguments.get("attention_mask")
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool((mask[:, 1:] > mask[:, :-1]).any())


def _fill_in_positions(arguments: dict[str, Any]) -> None:
    """Count only real tokens. Give each row its own, or autograd would sum over the batch."""
    tokens, axes = arguments.get("input_ids"), 2
    if tokens is None:
        tokens, axes = arguments.get("inputs_embeds"), 3
    if tokens is None:
        return  # The stock code has the error for that.
    batch, length = math.prod(tokens.shape[: 1 - axes]), tokens.shape[1 - axes]
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if positions is None:
        cache = _cache(arguments)
        positions = torch.arange(length, device=tokens.device)
        if cache is not None:
            positions = positions + cache.get_seq_length()
        if isinstance(mask, Tensor) and mask.ndim == tokens.ndim + 2 - axes:
            counts = (mask != 0).reshape(-1, mask.shape[-1]).cumsum(1).to(tokens.device)
            if len(counts) not in (1, batch):
                raise _misfit(mask, batch, length)
            # A mask may be too short. Then the stock code takes the rest for padding.
            positions = (counts[:, positions.clamp(max=mask.shape[-1] - 1)] - 1).clamp(min=0)
        elif mask is None and cache is None and is_compiling():
            # A compiler cannot see that these positions are not packed, but this tells it.
            arguments["attention_mask"] = tokens.new_ones(batch, length, dtype=torch.bool)
    if positions.ndim <= 2:
        arguments["position_ids"] = positions.expand(batch, -1)


def _misfit(mask: Tensor, batch: int, length: int) -> ValueError:
    return ValueError(
        f"`attention_mask` has shape {list(mask.shape)}, but must be [{batch}, {length}], with a"
        " further column for each token in the cache"
    )


def _fits(request: dict[str, Any], cached: bool) -> bool:
    """With a cache, transformers cuts or extends a mask. Without one, its attention would fail."""
    mask = request["attention_mask"]
    if mask is None:
        return True
    rows_fit = mask.ndim == 2 and mask.shape[0] in (1, request["batch_size"])
    return rows_fit and (cached or mask.shape[1] == request["q_length"])


class _Requests:
    """Stands for the mask interface. Its function builds nothing, and returns its arguments."""

    def __getitem__(self, implementation: str) -> Function:
        return _request


def _request(**arguments: Any) -> dict[str, Any]:
    return arguments


def _builder(stock: Function) -> Function:
    request_of = overlaid(stock, {_INTERFACE: _Requests()})
    interface = globals_read(stock)[_INTERFACE]
    names = list(inspect.signature(stock).parameters)

    def build(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        implementation, exact = arguments["config"]._attn_implementation, is_deterministic()
        if (
            implementation not in IMPLEMENTATIONS
            or _has_another_pattern(arguments)
            or (not exact and is_compiling())
            or not (state.mode or is_served(("attention",), arguments["inputs_embeds"].device))
        ):
            return stock(**arguments)
        request = request_of(**arguments)
        if type(request) is not dict:  # The caller's own mask, or one that is not causal.
            return request
        if not _fits(request, _cache(arguments) is not None):
            if exact:
                raise _misfit(request["attention_mask"], request["batch_size"], request["q_length"])
            return stock(**arguments)
        may_be_packed = request["attention_mask"] is None and _cache(arguments) is None
        packed = arguments.get("position_ids") if may_be_packed else None
        if exact:
            return visibility.describe(request, packed, exact)
        with torch.inference_mode(False):  # So that the mask counts the writes to it.
            mask = interface[implementation](**request)
        if mask is not None and (described := visibility.describe(request, packed, exact)):
            visibility.annotate(mask, described)
        return mask

    return build


class _MasksForGenerate(Attribute):
    """For a static cache, `generate` builds 4-D masks before it calls the model."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.level or is_deterministic():
            return kwargs["attention_mask"]
        from transformers.masking_utils import create_masks_for_generate

        return create_masks_for_generate(*args, **kwargs)


@dataclass(frozen=True)
class Generation(Replacement):
    @property
    def description(self) -> str:
        return ""

    @property
    def attributes(self) -> dict[str, type[Attribute]]:
        return {_FOR_GENERATE: _MasksForGenerate}


def _builders(forward: Function, names: tuple[str, ...] = _BUILDERS) -> dict[str, Function]:
    return {
        name: function
        for name, function in globals_read(forward).items()
        if name in names and function.__module__ == "transformers.masking_utils"
    }


def _counts_positions(forward: Function) -> bool:
    counts = bool({"arange", "cumsum"}.intersection(names_used(forward)))
    return counts and "position_ids" in inspect.signature(forward).parameters


def _holds_a_stack(module: nn.Module) -> bool:
    return any(_confirm(type(child).forward) for child in module.modules())


def recognise(site: Site) -> Masks | Outer | None:
    module, forward = site.module, type(site.module).forward
    if masks := _confirm(forward):
        return masks
    if not hasattr(type(module), "main_input_name"):
        return None
    outer = Outer(bool(_builders(forward, (_FOR_GENERATE,))), _counts_positions(forward))
    if not (outer.masks or outer.positions) or not _holds_a_stack(module):
        return None
    outer.build(forward)
    return outer


@remembered
def _confirm(forward: Function) -> Masks | None:
    if not _builders(forward):
        return None
    masks = Masks(_counts_positions(forward))
    masks.build(forward)
    return masks


def recognise_generation(site: Site) -> Generation | None:
    module: nn.Module = site.module
    if not hasattr(type(module), "prepare_inputs_for_generation"):
        return None
    if not isinstance(getattr(module, _FOR_GENERATE, None), Attribute | None):
        return None
    return Generation() if _holds_a_stack(module) else None
