"""Runs a copy of a model, forward and backward, to see what a patch would leave uncovered.

The copy has no hooks, and each of its tensors is one zero, expanded. Work on large tensors only
yields zeros of the right shape. So a model of any size takes about a second, wherever it lives,
and code that looks at its ids or its mask still finds real ones.
"""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kitchen.dispatch.modes import Level, deterministic
from kitchen.dispatch.selection import NoKernelError
from kitchen.integrations.patching import forward
from kitchen.integrations.patching.coverage import entrance
from kitchen.integrations.patching.coverage.watch import Finding, Watch, tensors_in
from kitchen.integrations.patching.probe import summary
from kitchen.integrations.patching.recogniser import Attribute
from kitchen.integrations.patching.stand_in import own_tensors, settings
from kitchen.nn import Int8Linear

_LARGE = 1 << 18
_BATCH, _LENGTH = 2, 3


def rehearse(
    model: nn.Module, recipes: Mapping[str, forward.Recipe], level: Level
) -> list[Finding]:
    """Return what the model would still run in PyTorch. Call this on a thread of its own."""
    entrance.rehearsing()
    understudy = _understudy(model, {})
    for name, recipe in recipes.items():
        forward.install(understudy.get_submodule(name), recipe)
    for module in understudy.modules():  # Even global module hooks must not see this.
        vars(module)["_call_impl"] = module.forward
    takes_ids = getattr(model, "main_input_name", None) == "input_ids"
    args, kwargs = ((), _text(understudy)) if takes_ids else (_guessed_input(understudy), {})
    watch = _Rehearsal(understudy, level == "portable")
    try:
        with deterministic(level), watch:
            results = [t for t in tensors_in(understudy(*args, **kwargs)) if t.requires_grad]
            trains = not any(isinstance(module, Int8Linear) for module in understudy.modules())
            if results and trains and not watch.findings:
                leaves = [each for each in understudy.parameters() if each.requires_grad]
                upstream = [_zeros(result) for result in results]
                torch.autograd.grad(results, leaves, upstream, allow_unused=True)
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        culprit = watch.innermost(reversed(frames))
        if isinstance(error, NoKernelError):
            what = f"what Kitchen cannot serve: {str(error).partition(': ')[2] or error}"
            watch.findings[watch.blame(culprit, what)] = None
        elif takes_ids and not watch.findings:
            what = f"code that fails in this mode, with {summary(error)}"
            # Hooks collect what that loss reads, and the copy has none.
            if getattr(getattr(model, "config", None), "output_router_logits", False):
                what = "a loss that sums over the batch: set `output_router_logits` to False"
            return [watch.blame(culprit, what)]
        # Otherwise our guess at its input was wrong, and its first real call will tell.
    return list(watch.findings)


def _understudy(module: nn.Module, made: dict[int, Any]) -> nn.Module:
    def detached(value: Any) -> Any:
        if id(value) in made:
            return made[id(value)]
        if isinstance(value, nn.Module):
            return _understudy(value, made)
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return copy.copy(value) if isinstance(value, list | dict | set) else value
        zeros = _zeros(value)
        if zeros.dtype == torch.float64:  # Its dtype may yet change, and the first call will tell.
            zeros = _zeros(value, torch.float32)
        is_parameter = isinstance(value, nn.Parameter)
        made[id(value)] = nn.Parameter(zeros, value.requires_grad) if is_parameter else zeros
        return made[id(value)]

    result = made[id(module)] = object.__new__(type(module))
    own = vars(result)
    own.update(vars(nn.Module()), training=False)
    for name, value in settings(module).items():
        if not isinstance(value, Attribute):
            own[name] = detached(value)
    for table in ("_parameters", "_buffers", "_modules"):
        own[table].update({name: detached(value) for name, value in vars(module)[table].items()})
    return result


def _zeros(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.zeros((), dtype=dtype or like.dtype).expand(like.shape)


def _text(model: nn.Module) -> dict[str, Any]:
    ids = torch.ones(_BATCH, _LENGTH, dtype=torch.int64)
    mask = torch.ones_like(ids)
    mask[0, 0] = 0
    offered = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids}
    if isinstance(vars(model).get("_loss_function"), Attribute):
        offered["labels"] = ids
    names = inspect.signature(type(model).forward).parameters
    # A wrapper, as PEFT's, may hand on whatever it gets.
    return {name: value for name, value in offered.items() if name in names or name == "input_ids"}


def _guessed_input(model: nn.Module) -> tuple[Tensor]:
    """Return what the first module with a tensor would take."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            return (torch.zeros(_BATCH, _LENGTH, dtype=torch.int64),)
        if isinstance(module, Int8Linear):
            return (torch.zeros(_BATCH, _LENGTH, module.in_features),)
        for tensor in own_tensors(module).values():
            if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor) and tensor.ndim:
                return (torch.zeros(_BATCH, _LENGTH, tensor.shape[-1], dtype=tensor.dtype),)
    return (torch.zeros(_BATCH, _LENGTH, 8),)


class _Rehearsal(Watch):
    """Runs no kernel of Kitchen's and nothing large, and knows who made each autograd node."""

    def __init__(self, model: nn.Module, portable: bool) -> None:
        super().__init__(model, portable)
        self._makers: dict[int, nn.Module] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        node = torch._C._autograd._get_sequence_nr() - 1
        if node not in self._makers:
            self._makers[node] = self.running()
        return super().__torch_dispatch__(func, types, args, kwargs)

    def finding(self, what: str) -> Finding:
        node = torch._C._current_autograd_node()
        if node is None:
            return super().finding(what)
        maker = self._makers.get(node._sequence_nr(), self._model)
        return self.blame(maker, f"{what} for a gradient")

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if func.namespace != "kitchen" and all(t.numel() <= _LARGE for t in inputs):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return args[0] if func._schema.returns else None
        args, kwargs = tree_map_only(Tensor, _without_data, (args, kwargs))
        return tree_map_only(Tensor, _filled, func(*args, **kwargs))


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _filled(meta: Tensor) -> Tensor:
    return _zeros(meta) if meta.numel() > _LARGE else torch.zeros_like(meta, device="cpu")
