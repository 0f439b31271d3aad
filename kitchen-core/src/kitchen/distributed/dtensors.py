"""Runs an op on DTensors: on their shards where its axes allow that, and otherwise on the whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from kitchen.dispatch import modes
from kitchen.dispatch.autograd import describe
from kitchen.dispatch.op import Op
from kitchen.dispatch.selection import NoKernelError
from kitchen.distributed.axes import Axes, Label, axes_of, labels
from kitchen.distributed.embedding import vocabulary_parallel_embedding
from kitchen.distributed.linear import column_parallel_linear, row_parallel_linear
from kitchen.distributed.replicas import Shared
from kitchen.distributed.uncompiled import uncompiled
from kitchen.distributed.vocabulary import vocabulary_parallel_linear_logp, vocabulary_parallel_logp
from kitchen.ops.precision import compute_dtype


class Local(torch.autograd.Function):
    """`to_local`, but where there is no gradient it makes no zeros."""

    @staticmethod
    def forward(ctx: Any, x: DTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layout = x.device_mesh, x.placements
        ctx.shared_by = None  # `invariant_gradients` looks through a node that has this.
        ctx.whole = {"shape": x.shape, "stride": x.stride()}
        local = x._local_tensor
        return (local.wait() if hasattr(local, "wait") else local).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> DTensor | None:
        if grad is None:
            return None
        order = sorted(range(grad.ndim), key=lambda axis: -ctx.whole["stride"][axis])
        # A DTensor takes its shard to lie in memory as the whole does.
        grad = grad.permute(order).contiguous().movedim(tuple(range(grad.ndim)), tuple(order))
        return DTensor.from_local(grad, *ctx.layout, **ctx.whole)


@uncompiled
def call(op: Op, *arguments: Any) -> Any:
    given = dict(zip(op.signature.names, arguments, strict=True))
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    mesh = _common_mesh(tensors)
    count = op.signature.tensor_count
    op.check(*map(describe, arguments[:count]), *arguments[count:])  # Shards may fit by chance.
    axes = axes_of(op.name, tensors)
    named = {name: labels(axes.arguments.get(name, ""), x.ndim) for name, x in tensors.items()}
    cuts: list[Label] = []
    for dim in range(mesh.ndim):
        cuts.append(_cut(axes, tensors, named, dim, cuts) if mesh.size(dim) > 1 else None)

    for name, tensor in tensors.items():
        given[name] = _shard(op, name, tensor, named[name], cuts)
    joint = [(cut, mesh.get_group(dim)) for dim, cut in enumerate(cuts) if _is_joint(cut)]
    results = _together(op, given, *joint[0]) if joint else op.call(*given.values())
    torch.autograd.graph.increment_version([tensors[name] for name in op.writes if name in tensors])

    def wrapped(index: int, result: Tensor | None) -> DTensor | None:
        if result is None:
            return None
        own = labels(axes.results[index] if axes.results else "", result.ndim)
        placements = [Shard(own.index(cut)) if cut and cut in own else Replicate() for cut in cuts]
        return DTensor.from_local(result, mesh, placements)

    if op.signature.returns_tuple:
        return tuple(wrapped(*each) for each in enumerate(results))
    return wrapped(0, results)


def _common_mesh(tensors: Mapping[str, Any]) -> DeviceMesh:
    first = next(name for name, tensor in tensors.items() if isinstance(tensor, DTensor))
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            raise TypeError(
                f"`{name}` is a plain tensor, but must be a DTensor as `{first}` is:"
                " DTensor.from_local says how the ranks hold it"
            )
        if tensor.device_mesh != tensors[first].device_mesh:
            raise ValueError(
                f"`{name}` is on {tensor.device_mesh}, but must be on the mesh of `{first}`,"
                f" {tensors[first].device_mesh}"
            )
    return tensors[first].device_mesh


def _is_joint(label: Label) -> bool:
    return isinstance(label, str) and label.isupper()


def _cut(
    axes: Axes,
    tensors: Mapping[str, Any],
    named: Mapping[str, list[Label]],
    dim: int,
    earlier: list[Label],
) -> Label:
    """Choose the axis that stays sharded over one dimension of the mesh."""
    for name in filter(tensors.__contains__, axes.arguments):
        tensor = tensors[name]
        if type(placement := tensor.placements[dim]) is not Shard:
            continue
        label = named[name][placement.dim]
        if not label or label in earlier or (_is_joint(label) and any(map(_is_joint, earlier))):
            continue
        sizes = {
            other: tensors[other].shape[own.index(label)]
            for other, own in named.items()
            if label in own
        }
        # RoPE takes the start of a table that is too long, and so would of each shard.
        if sizes[name] == 1 or (sizes.get("freqs_cis", 1) > 1 and len({*sizes.values()}) > 1):
            continue
        if all(size == 1 or size % tensor.device_mesh.size(dim) == 0 for size in sizes.values()):
            return label
    return None


def _shard(op: Op, name: str, tensor: Any, own: list[Label], cuts: list[Label]) -> Tensor:
    """Return the part of an argument that this rank works on."""
    mesh = tensor.device_mesh
    placements: list[Placement] = []
    for dim, cut in enumerate(cuts):
        is_cut = cut and cut in own and tensor.shape[own.index(cut)] > 1
        wanted = Shard(own.index(cut)) if is_cut else Replicate()
        placements.append(wanted if mesh.size(dim) > 1 else tensor.placements[dim])
    if tuple(placements) != tensor.placements:
        if name in op.writes:
            raise ValueError(
                f"`{name}` is written in place as {tensor.placements}, but {op.name} needs it as"
                f" {tuple(placements)}"
            )
        is_partial = any(placement.is_partial() for placement in tensor.placements)
        if is_partial and modes.guarantee():
            raise NoKernelError(
                f"`{name}` is {tensor.placements}, which PyTorch would reduce in its own order, but"
                " deterministic mode needs it whole or sharded: use kitchen.distributed.all_reduce"
            )
        tensor = _redistributed(tensor, placements)
    local = Local.apply(tensor)
    for dim, cut in enumerate(cuts):
        if cut and not _is_joint(cut) and placements[dim].is_replicate() and local.requires_grad:
            # A vector may have another dtype than the rows, so its partial sums are not rounded.
            is_vector = name in ("weight", "bias") and local.ndim == 1
            dtype = compute_dtype(local.dtype) if is_vector else local.dtype
            local = Shared.apply(local, dtype, mesh.get_group(dim))
    return local


def _redistributed(tensor: DTensor, placements: list[Placement]) -> DTensor:
    if not tensor.is_floating_point() or tensor.dtype.itemsize > 1:
        return tensor.redistribute(placements=placements)

    def viewed(x: DTensor, dtype: torch.dtype) -> DTensor:
        local, whole = x.to_local().view(dtype), {"shape": x.shape, "stride": x.stride()}
        return DTensor.from_local(local, x.device_mesh, x.placements, **whole)  # type: ignore[arg-type]

    # gloo knows no fp8.
    return viewed(viewed(tensor, torch.uint8).redistribute(placements=placements), tensor.dtype)


def _together(op: Op, given: dict[str, Any], label: Label, group: Any) -> Any:
    if op.name == "embedding":
        return vocabulary_parallel_embedding(**given, group=group)
    if op.name == "linear":
        del given["parts"]
        linear = column_parallel_linear if label == "N" else row_parallel_linear
        return linear(**given, group=group)
    del given["return_statistics"]
    logp: Any = vocabulary_parallel_logp if op.name == "logp" else vocabulary_parallel_linear_logp
    results = logp(**given, group=group)
    return (*results, None) if given["return_entropy"] else (results, None, None)
