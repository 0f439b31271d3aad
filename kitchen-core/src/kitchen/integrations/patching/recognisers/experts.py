"""The experts of a mixture, as transformers keeps them: all their weights in 3-D parameters.

Tokens are sorted by expert, and each expert runs `linear` on its own. A token's results are then
weighted and added in fp32, in the order in which the router chose them.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling
from torch.nn import functional

from kitchen.dispatch.autograd import will_differentiate
from kitchen.integrations.patching import composed
from kitchen.integrations.patching.mode import (
    is_deterministic,
    is_recording,
    refuse_if_deterministic,
)
from kitchen.integrations.patching.recogniser import Function, Replacement, Site, UnconfirmedError
from kitchen.integrations.patching.stand_in import Random, own_tensors, stand_in
from kitchen.integrations.patching.substitution import Substitution, suspended
from kitchen.integrations.patching.tensors import KERNEL_DTYPES, PLAIN_TENSORS, describe_weight
from kitchen.integrations.patching.verdicts import remembered
from kitchen.ops.precision import is_autocasting, widen
from kitchen.ops.product import linear
from kitchen.ops.tokens import embedding

#: The values of `experts_implementation` that all mean what the module's own code does.
_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")
# What transformers' experts interface sets on each module that it serves.
_LAYOUT = frozenset({"has_gate", "has_bias", "is_transposed"})
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Experts(Replacement):
    @property
    def description(self) -> str:
        return "linear, for each expert"

    @property
    def ops(self) -> tuple[str, ...]:
        return ("linear",)

    def build(self, stock: Function) -> Function:
        names = list(inspect.signature(stock).parameters)[1:]

        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            args = (*args, *[kwargs.pop(name) for name in names[len(args) :] if name in kwargs])
            if kwargs or len(args) != len(names):
                return stock(module, *args, **kwargs)  # It has the error for that.
            x, chosen, weights = args
            # Counting the tokens makes a device wait and breaks a graph, and autocast would lower
            # the weights on each call. Only a guarantee is worth that.
            if not is_deterministic() and (not x.is_cpu or is_compiling() or is_autocasting()):
                return stock(module, *args)
            return (_run_uncompiled if is_compiling() else _run)(stock, module, x, chosen, weights)

        return forward


def _run(stock: Function, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Any:
    if not (reason := _obstacle(module, x, chosen)):
        counts = torch.bincount(chosen.flatten()).tolist()
        if not counts:
            return torch.zeros_like(x)
        if len(counts) <= len(module.down_proj):
            with suspended():
                return _mix(module, x, chosen, weights, counts)
        reason = "a token is sent to an expert that it does not hold"
    refuse_if_deterministic(module, reason)
    return stock(module, x, chosen, weights)


# Dynamo would compile again for each new list of counts. Unlike `torch.compiler.disable`, this
# does not import it.
_run_uncompiled = _disable_dynamo(_run)


def _obstacle(module: Any, x: Tensor, chosen: Tensor) -> str | None:
    if is_recording():
        return "a trace would keep each expert's count of tokens: use `torch.compile`"
    implementation = module.config._experts_implementation
    if implementation not in _IMPLEMENTATIONS:
        return f"`experts_implementation` is {implementation!r}, but must be one of PyTorch's"
    if getattr(module, "_is_expert_parallel", False):
        return "its experts are spread over ranks"
    for weight in (getattr(module, _first(module)), module.down_proj):
        if type(weight) not in PLAIN_TENSORS or weight.dtype not in KERNEL_DTYPES:
            return describe_weight(weight)
    if type(x) not in PLAIN_TENSORS or x.ndim != 2 or chosen.ndim != 2:
        return f"its input is a {type(x).__name__} of {x.ndim} axes, and not a row for each token"
    return None


def _first(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _mix(module: Any, x: Tensor, chosen: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    owners, order = chosen.flatten().sort(stable=True)
    # Unlike that of indexing, the gradient of `embedding` is summed in a fixed order.
    rows = _through_experts(module, embedding(order // chosen.shape[1], x), owners, counts, linear)
    rows = widen(embedding(order.argsort().view(chosen.shape), rows))
    weights = widen(weights).unsqueeze(-1)
    if is_deterministic():
        weights = composed.spread(weights, rows.shape)
    terms = (rows * weights).unbind(1)
    return sum(terms[1:], terms[0]).to(x.dtype)


def _through_experts(
    module: Any, rows: Tensor, owners: Tensor, counts: list[int], product: Function
) -> Tensor:
    """`rows` are sorted by their `owners`, and each expert has its count of them."""
    rows = _project(module, _first(module), rows, counts, product)
    activate = module._apply_gate if module.has_gate else module.act_fn
    if product is linear and is_deterministic():
        with Substitution("elements"):
            rows = activate(rows)
    else:
        rows = activate(rows)
    rows = _project(module, "down_proj", rows, counts, product)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, owners)
    return rows


def _project(module: Any, name: str, rows: Tensor, counts: list[int], product: Function) -> Tensor:
    stacked = getattr(module, name)
    if not is_autocasting():  # As in transformers' grouped product.
        rows = rows.to(stacked.dtype)
    weights = _each(stacked.mT if module.is_transposed else stacked)
    biases = _each(getattr(module, f"{name}_bias")) if module.has_bias else [None] * len(counts)
    busy = [expert for expert, count in enumerate(counts) if count]
    parts = zip(busy, rows.split([counts[expert] for expert in busy]), strict=True)
    return torch.cat([product(part, weights[expert], biases[expert]) for expert, part in parts])


def _each(stacked: Tensor) -> Tensor | Sequence[Tensor | None]:
    """The gradient of each index into the stack would be as large as all of it."""
    return stacked.unbind() if will_differentiate(stacked) else stacked


def resembles(module: nn.Module) -> bool:
    return vars(module).keys() >= _LAYOUT


def recognise(site: Site) -> Experts | None:
    module = site.module
    if not resembles(module):
        return None
    for name in (_first(module), "down_proj"):
        weight = own_tensors(module).get(name)
        if weight is None or weight.ndim != 3:
            raise UnconfirmedError(f"it has no 3-D `{name}`")
        if type(weight) not in PLAIN_TENSORS or not weight.is_floating_point():
            raise UnconfirmedError(describe_weight(weight))
    return _confirm(module)


@remembered
def _confirm(module: Any) -> Experts:
    """The module's own loop says what it means. `Probe` takes no code that looks at values."""
    loop = inspect.unwrap(type(module).forward)
    names = list(inspect.signature(loop).parameters)[1:]
    if len(names) != 3:
        raise UnconfirmedError(f"its forward takes ({', '.join(names)}), and not three inputs")
    count, outer, inner = module.down_proj.shape
    if module.is_transposed:
        outer, inner = inner, outer
    sizes = {count: min(count, 5), outer: 16, inner: 12, 2 * inner: 24}
    count, random = sizes[count], Random()
    children = {name: stand_in(c, random, sizes=sizes) for name, c in module.named_children()}
    for label, scale, training in (
        ("on ordinary values", 0.25, False),
        ("on large values", 100.0, False),
        ("in training mode", 0.25, True),
    ):
        copy = stand_in(module, random, training=training, children=children, sizes=sizes)
        x, weights = random((3, sizes[outer])) * scale, random((3, count))
        owners = torch.arange(count).repeat_interleave(3)
        with torch.no_grad(), torch.random.fork_rng(devices=()):
            expected = loop(copy, x, owners.view(count, 3).T, weights)
            rows = _through_experts(
                copy, x.repeat(count, 1), owners, [3] * count, functional.linear
            )
        found = (rows.view(count, 3, -1) * weights.T[..., None]).sum(0)
        if found.shape != expected.shape or not (
            (found - expected).norm() <= _TOLERANCE * expected.norm()
        ):
            raise UnconfirmedError(f"it differs from a weighted sum of its experts {label}")
    return Experts()
