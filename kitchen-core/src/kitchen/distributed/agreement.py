"""Checks that all ranks are in the same collective, with the same shape, before any data moves.

A transport that is handed other sizes on other ranks hangs, misreads or aborts the process.
"""

from __future__ import annotations

import functools
import hashlib

import torch
from torch import Tensor
from torch import distributed as dist

from kitchen.dispatch.meta import dtype_name

_BYTES = 128


@functools.lru_cache(maxsize=1024)
def _encoded(text: str, device: torch.device) -> Tensor:
    if len(text) > _BYTES:
        text = f"{text[: _BYTES - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    with torch.inference_mode(False):
        return torch.tensor(list(text.encode().ljust(_BYTES)), dtype=torch.uint8, device=device)


def all_gather(out: Tensor, own: Tensor, group: dist.ProcessGroup) -> None:
    """An older torch has only the second name, and a newer one warns of it."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(out, own, group)


def describe(x: Tensor) -> str:
    return f"{dtype_name(x.dtype)}{list(x.shape)}"


def check_agreement(call: str, device: torch.device, group: dist.ProcessGroup) -> None:
    """Raise on every rank unless all pass the same `call`. A device asserts, and does not wait."""
    own = _encoded(call, device)
    calls = own.new_empty(group.size(), _BYTES)
    all_gather(calls.view(-1), own, group)
    if device.type != "cpu":
        torch._assert_async((calls == own).all(), f"the ranks differ in a collective: {call}")
    elif not torch.equal(calls, own.expand_as(calls)):
        texts = [bytes(row).decode(errors="replace").strip() for row in calls.tolist()]
        other = next(rank for rank, text in enumerate(texts) if text != texts[0])
        raise ValueError(
            f"all ranks must make the same call, but rank 0 has {texts[0]}, and rank {other} has"
            f" {texts[other]}"
        )
