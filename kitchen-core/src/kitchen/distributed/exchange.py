"""Moves tensors between ranks, and sums them in a fixed tree. Nothing here is differentiable.

The transport only moves bits. Each rank gets one shard from every other, sums those itself, and
hands the sum round. That is the traffic of a ring, in an order that no offset can change.

Each function is a torch.library op, so that tracers see one step from its input to its result.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from kitchen.dispatch import modes
from kitchen.dispatch.selection import NoKernelError
from kitchen.distributed.agreement import all_gather, check_agreement, describe
from kitchen.ops.product import PARTS

Group = dist.ProcessGroup | None

# Up to here the time is latency, so every rank gets all the addends, in one step.
_SMALL_BYTES = 1 << 15
# On a CPU, partial sums of so many elements stay in the cache.
_BLOCK = 1 << 16
# With the default of 0, a message of the user's own that is under way would be taken for ours.
_TAG = 0x4B495443


def resolved(group: Group) -> dist.ProcessGroup:
    """Return the group, or for None the default one."""
    if group is None:
        if not dist.is_initialized():
            raise RuntimeError(
                "`group` is None, but there is no default group: call"
                " torch.distributed.init_process_group first"
            )
        return dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"`group` is {group!r}, but must be None or a process group that this rank is in"
        )
    return group


def parts_of(group: Group) -> int:
    """Return how many of the parts of a sharded axis each rank holds."""
    size = resolved(group).size()
    if PARTS % size == 0:
        return PARTS // size
    if modes.guarantee():
        raise NoKernelError(
            f"`group` has {size} ranks, but deterministic mode shards a sum over 1, 2, 4 or 8"
        )
    return 1


def tree_sum(x: Tensor, group: Group, dtype: torch.dtype | None = None) -> Tensor:
    """Return the sum of the ranks' `x`. It is taken in at least fp32, and rounded once."""
    name = resolved(group).group_name
    return torch.ops.kitchen.ranks_sum(x.detach(), name, dtype or x.dtype)


def scattered_sum(x: Tensor, group: Group) -> Tensor:
    """Return entry `rank` of `tree_sum(x)`."""
    return torch.ops.kitchen.ranks_scattered_sum(x.detach(), resolved(group).group_name)


def gathered(x: Tensor, group: Group) -> Tensor:
    """Return the ranks' `x`, stacked."""
    return torch.ops.kitchen.ranks_gather(x.detach(), resolved(group).group_name)


def _group(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type, attr-defined]


def _agreed(call: str, x: Tensor, name: str) -> dist.ProcessGroup:
    group = _group(name)
    check_agreement(f"{call} of {describe(x)}", x.device, group)
    return group


def _bytes(x: Tensor) -> Tensor:
    """View a contiguous tensor as what every transport takes, whatever dtypes it knows."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _sends_singly(x: Tensor) -> bool:
    """gloo's collectives would copy the tensors. Those of a device's transport are its quickest."""
    return x.is_cpu


def _send_round(
    outgoing: Sequence[Tensor], incoming: Sequence[Tensor], group: dist.ProcessGroup
) -> None:
    """Swap a contiguous tensor with each other rank."""
    rank, size = group.rank(), group.size()
    others = [(rank + step) % size for step in range(1, size)] if outgoing[0].numel() else []
    works = [group.recv([_bytes(incoming[other])], other, _TAG) for other in others]
    works += [group.send([_bytes(outgoing[other])], other, _TAG) for other in others]
    for work in works:
        work.wait()


def _gather_in_place(stacked: Tensor, group: dist.ProcessGroup) -> Tensor:
    own = stacked[group.rank()]
    if _sends_singly(stacked):
        _send_round([own] * group.size(), stacked.unbind(), group)
    elif stacked.numel():
        all_gather(_bytes(stacked), _bytes(own), group)
    return stacked


def _gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    stacked = x.new_empty(group.size(), *x.shape)
    stacked[group.rank()] = x
    return _gather_in_place(stacked, group)


def _exchange(x: Tensor, group: dist.ProcessGroup, room: Tensor | None = None) -> list[Tensor]:
    """The others' entries arrive in `room`, if that is like `x`."""
    x = x.contiguous()
    received = room if room is not None and room.dtype == x.dtype else torch.empty_like(x)
    shards = list(received.unbind())
    if _sends_singly(x):
        _send_round(x.unbind(), shards, group)
        shards[group.rank()] = x[group.rank()]
    elif x.numel():
        dist.all_to_all_single(_bytes(received), _bytes(x), group=group)
    return shards


def _add_up(addends: Sequence[Tensor], out: Tensor) -> Tensor:
    """Neighbours add in pairs, then those sums, and so on. An odd one waits for the next round."""
    if out.is_cpu and out.numel() > _BLOCK:
        for block, *own in zip(*(t.view(-1).split(_BLOCK) for t in (out, *addends)), strict=True):
            _add_up(own, block)
        return out
    # PyTorch adds two 16-bit numbers in fp32 anyway.
    if out.is_floating_point() and (len(addends) > 2 or addends[0].dtype != out.dtype):
        wide = torch.promote_types(addends[0].dtype, torch.float32)
        addends = [addend.to(wide) for addend in addends]
    while len(addends) > 2:
        pairs = (addends[first : first + 2] for first in range(0, len(addends), 2))
        addends = [pair[0] + pair[1] if len(pair) == 2 else pair[0] for pair in pairs]
    if len(addends) == 1:
        return out.copy_(addends[0])
    return torch.add(addends[0], addends[1], out=out)


@torch.library.custom_op("kitchen::ranks_sum", mutates_args=())
def _ranks_sum(x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    group = _agreed(f"a sum to {dtype}" if dtype != x.dtype else "a sum", x, name)
    if x.nbytes <= _SMALL_BYTES:
        return _add_up(_gather(x, group).unbind(), x.new_empty(x.shape, dtype=dtype))
    size, flat = group.size(), x.reshape(-1)
    if spare := -len(flat) % size:
        flat = torch.cat([flat, flat.new_zeros(spare)])
    sums = flat.new_empty(flat.shape, dtype=dtype)
    shards = sums.view(size, -1)
    _add_up(_exchange(flat.view(size, -1), group, shards), shards[group.rank()])
    _gather_in_place(shards, group)
    return sums.resize_(x.shape)


@torch.library.custom_op("kitchen::ranks_scattered_sum", mutates_args=())
def _ranks_scattered_sum(x: Tensor, name: str) -> Tensor:
    return _add_up(_exchange(x, _agreed("a scattered sum", x, name)), x.new_empty(x.shape[1:]))


@torch.library.custom_op("kitchen::ranks_gather", mutates_args=())
def _ranks_gather(x: Tensor, name: str) -> Tensor:
    return _gather(x, _agreed("a gather", x, name))


_ranks_sum.register_fake(lambda x, name, dtype: x.new_empty(x.shape, dtype=dtype))
_ranks_scattered_sum.register_fake(lambda x, name: x.new_empty(x.shape[1:]))
_ranks_gather.register_fake(lambda x, name: x.new_empty(_group(name).size(), *x.shape))
