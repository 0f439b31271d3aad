"""Embeddings: `torch.nn.Embedding`, and its subclasses that scale the rows or shift the ids."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kitchen.integrations.patching.mode import refuse_if_deterministic
from kitchen.integrations.patching.overlay import names_used
from kitchen.integrations.patching.recogniser import Function, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.tensors import (
    KERNEL_DTYPES,
    PLAIN_TENSORS,
    describe_weight,
    is_sharded,
)
from kitchen.ops.tokens import embedding_op

_OPTIONS = "it has `max_norm`, `scale_grad_by_freq` or `sparse`"


@dataclass(frozen=True)
class Embedding(Replacement):
    """With `inside`, the module's own code runs, and only its look-up is replaced."""

    inside: bool

    @property
    def description(self) -> str:
        return "embedding, inside its own forward" if self.inside else "embedding"

    @property
    def ops(self) -> tuple[str, ...]:
        return ("embedding",)

    def build(self, stock: Function) -> Function:
        inside = self.inside

        def forward(module: nn.Embedding, *args: Any, **kwargs: Any) -> Any:
            weight = module.weight
            if reason := _obstacle(module, weight):
                refuse_if_deterministic(module, reason)
                return stock(module, *args, **kwargs)
            if not inside:
                return embedding_op.call(args[0], weight, module.padding_idx)
            with _LookUps():
                return stock(module, *args, **kwargs)

        return forward


class _LookUps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `functional.embedding` hands every option on by keyword.
        if func is functional.embedding and len(args) == 2 and not _has_options(kwargs):
            return embedding_op.call(args[0], args[1], kwargs.get("padding_idx"))
        return func(*args, **kwargs)


def _has_options(options: dict[str, Any]) -> bool:
    rescales = options.get("max_norm") is not None or options.get("scale_grad_by_freq")
    return bool(rescales or options.get("sparse"))


def _obstacle(module: nn.Embedding, weight: Tensor) -> str | None:
    is_ours = type(weight) in PLAIN_TENSORS or is_sharded(module)
    if not is_ours or weight.dtype not in KERNEL_DTYPES:
        return describe_weight(weight)
    if module.max_norm is not None or module.scale_grad_by_freq or module.sparse:
        return _OPTIONS
    return None


def recognise(site: Site) -> Embedding | None:
    module = site.module
    if not isinstance(module, nn.Embedding):
        return None
    if _has_options(vars(module)):
        raise UnconfirmedError(_OPTIONS)
    forward = type(module).forward
    if not {"forward", "embedding"}.intersection(names_used(forward)):
        raise UnconfirmedError("its forward does not call that of torch.nn.Embedding")
    return Embedding(inside=forward is not nn.Embedding.forward)
