"""The copy of the model that the cells run. It shares the weights, and the user's is untouched."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from kitchen.dispatch import modes
from kitchen.dispatch.selection import NoKernelError
from kitchen.integrations.patching import forward, patch
from kitchen.integrations.verification.digests import cast
from kitchen.integrations.verification.settings import Settings


@dataclass
class Subject:
    """A model that is ready to run.

    Attributes:
        unhooked: The activations that an MLP has fused. A hook on one would undo that.
        refusal: Why deterministic mode does not cover the model.
    """

    model: nn.Module
    settings: Settings
    unhooked: set[str] = field(default_factory=set)
    refusal: str | None = None

    @contextlib.contextmanager
    def mode(self) -> Iterator[None]:
        if self.settings.stock:
            yield
            return
        backends = self.settings.backends
        chosen = modes.use(*backends) if backends else contextlib.nullcontext()
        with chosen, modes.deterministic(self.settings.deterministic):
            yield


def twin(source: nn.Module, device: torch.device, weight: Callable[[Tensor], Tensor]) -> nn.Module:
    """Return an unpatched copy with no dropout, whose parameters are `weight` of the source's."""
    frozen = not any(parameter.requires_grad for parameter in source.parameters())
    made: dict[int, object] = {id(b): b.detach().to(device, copy=True) for b in source.buffers()}
    for parameter in source.parameters():
        trains = parameter.is_floating_point() and (frozen or parameter.requires_grad)
        made[id(parameter)] = nn.Parameter(weight(parameter.detach()), trains)
    model = copy.deepcopy(source, made)
    for module in model.modules():
        forward.remove(module)
        for name in _dropouts(module):
            setattr(module, name, 0.0)
        if vars(module).get("gradient_checkpointing"):  # It would throw the cache of chunks away.
            vars(module)["gradient_checkpointing"] = False
    return model


def _dropouts(module: nn.Module) -> list[str]:
    if isinstance(module, _DropoutNd):
        return ["p"] if module.p else []
    rates = vars(module).items()
    return [name for name, rate in rates if "dropout" in name and isinstance(rate, float) and rate]


def has_dropout(model: nn.Module) -> bool:
    return any(map(_dropouts, model.modules()))


def on(source: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    return twin(source, device, lambda weight: cast(weight, dtype).to(device))


def prepared(model: nn.Module, settings: Settings) -> Subject:
    """Patch a twin, unless it is to stay stock."""
    if settings.stock:
        return Subject(model, settings)
    refusal = None
    try:
        report = patch(model, deterministic=settings.deterministic)
    except NoKernelError as error:  # The cells can still show whether and where it drifts.
        report, refusal = patch(model), str(error)
    named = {entry.name for entry in (*report.replaced, *report.left)}
    leaves = {name for name, module in model.named_modules() if not module._modules}
    return Subject(model, settings, leaves - named, refusal)
