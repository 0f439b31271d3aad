"""What one tensor-parallel rank does: it takes its shards of the model, and runs two layouts."""

from __future__ import annotations

import dataclasses
import datetime
import fnmatch
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from kitchen import distributed
from kitchen.integrations.verification import digests, layouts, ranks, running, subject
from kitchen.integrations.verification.ranks import Folder, Job

# How long a rank waits for one that hangs. One that dies is noticed at once.
_TIMEOUT = datetime.timedelta(minutes=10)
_STOCK_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
_STOCK_PARTIAL = "replicated_with_grad_allreduce"


def run(folder: Folder, rank: int, degree: int, threads: int) -> None:
    torch.set_num_threads(threads)
    job: Job = folder.load("job")
    device, tokens = job.settings.device, job.tokens
    if device.type != "cpu":
        device = torch.device(device.type, device.index + rank)
        torch.get_device_module(device).set_device(device)
    model = _load(folder)
    ready = subject.prepared(model, dataclasses.replace(job.settings, device=device))
    plan, partial = _stock_plan(model) if job.settings.stock else (None, [])
    plan = distributed.plan(model, degree) if plan is None else plan

    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=dist.FileStore(str(folder.path / f"store-{degree}"), degree),  # type: ignore[attr-defined]
        rank=rank,
        world_size=degree,
        timeout=_TIMEOUT,
    )
    # Each rank cuts its own shards out of the mapped file, whose pages they all share.
    mesh = init_device_mesh(device.type, (degree,))
    parallelize_module(model, mesh, plan, src_data_rank=None)
    model.to(device)

    gather = functools.partial(_whole, partial)
    runs = [
        running.run(ready, tokens, layout(tokens, job.batch_size), trains, lambda _: None, gather)
        for layout, trains in ((layouts.canonical, True), (layouts.decode, False))
    ]
    if rank:  # One copy of these is enough for the plot.
        for each in runs:
            each.recording.layers.clear()
    folder.save(ranks.runs_file(degree, rank), runs)
    dist.barrier()
    dist.destroy_process_group()


def _load(folder: Folder) -> nn.Module:
    try:
        return folder.load("model", mapped=True)
    except AttributeError as error:
        if not ranks.has_cloudpickle():
            error.add_note(ranks.NEEDS_CLOUDPICKLE)
        raise


def _stock_plan(model: nn.Module) -> tuple[dict[str, Any], list[str]]:
    """Return PyTorch's styles for the model's own plan, and the modules with partial gradients."""
    config: Any = model.config
    styles = {
        name: style
        for pattern, style in (getattr(config, "base_model_tp_plan", None) or {}).items()
        for name, _ in model.named_modules()
        if fnmatch.fnmatchcase(name, f"*.{pattern}")
    }
    if not styles or set(styles.values()) - {*_STOCK_STYLES, _STOCK_PARTIAL}:
        raise ValueError(f"{type(model).__name__} has no plan that PyTorch's own styles can follow")
    partial = [name for name, style in styles.items() if style == _STOCK_PARTIAL]
    return {n: _STOCK_STYLES[style]() for n, style in styles.items() if n not in partial}, partial


def _whole(partial: Collection[str], name: str, gradient: Tensor) -> Iterator[Tensor]:
    """Yield the rows of a whole gradient, piece by piece, so that no rank holds all of it."""
    if not isinstance(gradient, DTensor):
        if name.rpartition(".")[0] in partial:
            dist.all_reduce(gradient)
        yield from digests.pieces(gradient)
        return
    (placement,), local, size = gradient.placements, gradient.to_local(), dist.get_world_size()
    if (
        not isinstance(placement, Shard)
        or gradient.ndim != 2
        or gradient.shape[placement.dim] % size
    ):
        yield from digests.pieces(gradient.full_tensor())
    elif placement.dim == 0:
        for owner in range(size):
            for rows in digests.pieces(local):
                rows = rows.clone(memory_format=torch.contiguous_format)
                dist.broadcast(rows, owner)
                yield rows
    else:
        for rows in local.split(max(1, digests.PIECE // gradient.shape[1])):
            parts = [rows.new_empty(rows.shape) for _ in range(size)]
            dist.all_gather(parts, rows.contiguous())
            yield torch.cat(parts, 1)
