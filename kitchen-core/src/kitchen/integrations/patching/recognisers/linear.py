"""Linear layers: `torch.nn.Linear`, and modules that hold its tensors, like GPT-2's `Conv1D`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kitchen.integrations.patching.mode import is_deterministic, refuse_if_deterministic
from kitchen.integrations.patching.overlay import names_used
from kitchen.integrations.patching.probe import (
    FailedProbeError,
    Probe,
    Trial,
    check_forward,
    value_trials,
)
from kitchen.integrations.patching.recogniser import Function, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.stand_in import Random, own_tensors, stand_in
from kitchen.integrations.patching.tensors import (
    KERNEL_DTYPES,
    PLAIN_TENSORS,
    describe_weight,
    is_sharded,
)
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.precision import is_autocasting, lowered
from kitchen.ops.product import PARTS, linear_op

_PROBE_SIZES = (24, 16)


@dataclass(frozen=True)
class Linear(Replacement):
    """A `transposed` weight is stored as `(K, N)`. A `head` makes a language model's logits."""

    transposed: bool
    head: bool = False

    @property
    def description(self) -> str:
        return "linear" + ", transposed" * self.transposed + ", for the logits" * self.head

    @property
    def ops(self) -> tuple[str, ...]:
        return ("linear",)

    @property
    def operators(self) -> frozenset[str]:
        return frozenset({"mm", "addmm", "bmm", "mv"})

    def build(self, stock: Function) -> Function:
        linear, transposed, head = linear_op.call, self.transposed, self.head

        def forward(module: nn.Module, x: Tensor) -> Any:
            parameters: dict[str, Any] = module._parameters  # Far quicker than an attribute.
            if "weight" in parameters and "bias" in parameters:
                weight, bias = parameters["weight"], parameters["bias"]
            else:
                weight, bias = module.weight, getattr(module, "bias", None)
            is_ours = type(weight) in PLAIN_TENSORS or is_sharded(module)
            if not is_ours or weight.dtype not in KERNEL_DTYPES:
                refuse_if_deterministic(module, describe_weight(weight))
                return stock(module, x)
            if is_autocasting():
                # Autocast keeps the weights that it has lowered. Casting ours for each token of
                # a generated text would take longer than the product.
                decoding = x.ndim == 3 and x.shape[1] == 1 and not torch.is_grad_enabled()
                if decoding and weight.dtype == torch.float32 and not is_deterministic():
                    return stock(module, x)
                x, weight = lowered(x, weight)
            out_dtype = torch.float32 if head and is_deterministic() else None
            return linear(x, weight.T if transposed else weight, bias, out_dtype, PARTS)

        return forward


def recognise(site: Site) -> Linear | None:
    module = site.module
    if type(module).forward is nn.Linear.forward:
        linear = Linear(transposed=False)
    elif _resembles(module):
        linear = _confirm(module)
    else:
        return None
    weight = module._parameters.get("weight")
    if weight is not None and type(weight) not in PLAIN_TENSORS and not is_sharded(module):
        raise UnconfirmedError(describe_weight(weight))
    return replace(linear, head=is_head(site))


def is_head(site: Site) -> bool:
    return any(_head_of(owner) is site.module for owner in site.ancestors)


def _resembles(module: nn.Module) -> bool:
    tensors = own_tensors(module)
    if (
        module._modules
        or isinstance(module, nn.Embedding)
        or "topk" in names_used(type(module).forward)  # The router of a mixture of experts.
        or tensors.keys() - {"bias"} != {"weight"}
    ):
        return False
    return not nn.parameter.is_lazy(tensors["weight"]) and tensors["weight"].ndim == 2


def _head_of(model: nn.Module) -> object:
    find = getattr(type(model), "get_output_embeddings", None)
    try:
        return find and find(model)
    except (AttributeError, NotImplementedError):  # It has no such thing.
        return None


@remembered
def _confirm(module: nn.Module) -> Linear:
    check_forward(module)
    sizes = dict(zip(own_tensors(module)["weight"].shape, _PROBE_SIZES, strict=True))
    template = stand_in(module, Random(), sizes=sizes)
    rows, columns = own_tensors(template)["weight"].shape
    try:
        probe = Probe(type(module).forward, _trials(template, columns))
    except FailedProbeError:
        if rows == columns:
            raise
        probe = Probe(type(module).forward, _trials(template, rows))
    return probe.choose(map(Linear, (False, True)), "linear")


def _trials(module: nn.Module, width: int) -> Iterator[Trial]:
    random = Random()

    def make(label: str, x: Tensor, training: bool = False) -> Trial:
        return Trial(label, (stand_in(module, random, x.dtype, training=training), x))

    yield from value_trials(width, random, make)
    for dtype in KERNEL_DTYPES:
        yield make(f"in {dtype}", random((1, 2, width), dtype))
