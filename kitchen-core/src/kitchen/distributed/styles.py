"""Styles for `parallelize_module`. Parameters become DTensors, and activations stay plain."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle
from torch.utils.weak import WeakIdKeyDictionary

from kitchen.distributed.dtensors import Local
from kitchen.distributed.replicas import Joined
from kitchen.distributed.uncompiled import uncompiled

# What each parameter has become, for another module that is tied to it.
_successors = WeakIdKeyDictionary()


class ColumnParallel(ParallelStyle):
    """Shares out the outputs of a linear layer. With `gather`, each rank gets all of them."""

    def __init__(self, *, gather: bool = False) -> None:
        super().__init__()
        self.gather = gather

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_kind(self, module, nn.Linear)
        _distribute(self, module, device_mesh, {"weight": Shard(0), "bias": Shard(0)})
        return _hooked(module, device_mesh, Replicate(), Shard(-1), self.gather)


class RowParallel(ParallelStyle):
    """Shares out the inputs of a linear layer. Each rank passes its own, and gets the sum."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_kind(self, module, nn.Linear)
        _distribute(self, module, device_mesh, {"weight": Shard(1)})
        return _hooked(module, device_mesh, Shard(-1), Replicate())


class VocabularyParallel(ParallelStyle):
    """Shares out the rows of an embedding. A head that is tied to it needs `ColumnParallel`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_kind(self, module, nn.Embedding)
        _distribute(self, module, device_mesh, {"weight": Shard(0)})
        return _hooked(module, device_mesh, Replicate(), Replicate())


class HeadNormParallel(ParallelStyle):
    """For a norm that each rank applies to its own heads. Its gradient is summed over the ranks."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, nn.Linear | nn.Embedding):
            raise TypeError(
                f"`module` is a {type(module).__name__}, but HeadNormParallel needs a norm over"
                " each attention head. A language model's head takes ColumnParallel"
            )
        _distribute(self, module, device_mesh, {})
        # A norm treats all rows alike, so any leading axis may stand for that of the heads.
        return _hooked(module, device_mesh, Shard(0), Shard(0))


class Replicated(ParallelStyle):
    """For a layer that every rank runs whole. An optimizer wants all parameters as DTensors."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _distribute(self, module, device_mesh, {})
        return _hooked(module, device_mesh, Replicate(), Replicate())


def _check_kind(style: ParallelStyle, module: nn.Module, kind: type) -> None:
    if not isinstance(module, kind):
        raise TypeError(
            f"`module` is a {type(module).__name__}, but {type(style).__name__} needs a"
            f" torch.nn.{kind.__name__}"
        )


def _distribute(
    style: ParallelStyle, module: nn.Module, mesh: DeviceMesh, sharded: Mapping[str, Shard]
) -> None:
    """The parameters that `sharded` does not name are replicated."""
    parameters = dict(module.named_parameters(recurse=False))
    placements = {name: sharded.get(name, Replicate()) for name in parameters}
    for name, parameter in parameters.items():
        which = f"`{name}` of {type(module).__name__}"
        if isinstance(parameter, DTensor):
            raise ValueError(f"{which} is a DTensor already, but must be a plain parameter")
        if name in sharded and parameter.shape[sharded[name].dim] % mesh.size():
            raise ValueError(
                f"{which} has shape {list(parameter.shape)}, but axis {sharded[name].dim} must be"
                f" a multiple of the {mesh.size()} ranks"
            )
        tied = _successors.get(parameter)
        if tied is not None and (tied.device_mesh, *tied.placements) != (mesh, placements[name]):
            raise ValueError(
                f"{which} is tied to a parameter that became {tied.placements}, but"
                f" {type(style).__name__} needs it as {placements[name]}"
            )
    for name, parameter in parameters.items():
        if parameter not in _successors:
            shards = distribute_tensor(
                parameter.detach(), mesh, [placements[name]], src_data_rank=style.src_data_rank
            )
            _successors[parameter] = nn.Parameter(shards, parameter.requires_grad)
        module.register_parameter(name, _successors[parameter])


def _hooked(
    module: nn.Module, mesh: DeviceMesh, takes: Placement, gives: Placement, gather: bool = False
) -> nn.Module:
    # Without this a patched module leaves a DTensor to PyTorch, whose own styles expect that.
    vars(module)["_kitchen_sharded"] = True
    module.register_forward_pre_hook(functools.partial(_enter, mesh, takes), with_kwargs=True)
    module.register_forward_hook(functools.partial(_leave, gives, gather), prepend=True)
    return module


def _for(x: Tensor, placement: Placement) -> tuple[Placement]:
    return (Shard(placement.dim % x.ndim) if isinstance(placement, Shard) else placement,)


@uncompiled
def _enter(
    mesh: DeviceMesh, placement: Placement, module: nn.Module, args: Any, kwargs: Any
) -> Any:
    def wrapped(x: Any) -> Any:
        if not isinstance(x, Tensor) or isinstance(x, DTensor):
            return x
        return DTensor.from_local(x, mesh, _for(x, placement))

    return tuple(map(wrapped, args)), {name: wrapped(value) for name, value in kwargs.items()}


@uncompiled
def _leave(placement: Placement, gather: bool, module: nn.Module, args: Any, y: DTensor) -> Tensor:
    mesh = y.device_mesh
    if y.placements != _for(y, placement) and mesh.size() > 1:
        y = y.redistribute(placements=_for(y, placement))
    local = Local.apply(y)
    return Joined.apply(local, mesh.get_group()) if gather else local
