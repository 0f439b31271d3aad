"""The loss that a causal language model of transformers computes when it is given `labels`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kitchen.dispatch.modes import deterministic, state
from kitchen.integrations.patching.mode import is_served
from kitchen.integrations.patching.overlay import names_used
from kitchen.integrations.patching.recogniser import Attribute, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.tensors import KERNEL_DTYPES
from kitchen.ops.product import PARTS, linear_op
from kitchen.ops.tokens import logp

# Where the setter of `model.loss_function` keeps it.
_SLOT = "_loss_function"


class _CausalLoss(Attribute):
    def __call__(self, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        served = logits.dtype in KERNEL_DTYPES and is_served(("logp",), logits.device)
        if served or self.level or state.mode:
            with deterministic(self.level):
                return _causal_loss(logits, *args, **kwargs)
        from transformers.loss.loss_utils import ForCausalLMLoss

        return ForCausalLMLoss(logits, *args, **kwargs)


def _causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = functional.pad(labels, (-1, 1), value=ignore_index)
    targets = shift_labels.reshape(1, -1).to(logits.device)
    chosen = logp(logits.reshape(1, -1, vocab_size), targets, ignore_index=ignore_index)
    # As a product, the sum has a fixed order and a backward pass.
    total = linear_op.call(chosen, torch.full_like(chosen, -1.0), None, None, PARTS).squeeze()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    # A device would multiply by the reciprocal of a Python number.
    return total / torch.as_tensor(count, device=total.device)


@dataclass(frozen=True)
class Loss(Replacement):
    @property
    def description(self) -> str:
        return "logp, for the loss"

    @property
    def attributes(self) -> dict[str, type[Attribute]]:
        return {_SLOT: _CausalLoss}


def recognise(site: Site) -> Loss | None:
    module, owner = site.module, type(site.module)
    getter = getattr(getattr(owner, "loss_function", None), "fget", None)
    if "loss_function" not in names_used(owner.forward) or getter is None:
        return None
    if getter.__module__ != "transformers.modeling_utils":
        return None
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    # Reading the property would log a warning for a model that names no loss.
    usual = LOSS_MAPPING.get(getattr(module, "loss_type", None), LOSS_MAPPING["ForCausalLM"])
    function = vars(module).get(_SLOT, usual)
    if function is not ForCausalLMLoss and not isinstance(function, _CausalLoss):
        raise UnconfirmedError("its loss is not that of a causal language model")
    return Loss()
