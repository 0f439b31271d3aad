"""Peers for work that a CPU's matrix instructions speed up, such as AMX and Arm's BF16.

A portable kernel may not use them. So it is judged against PyTorch without them, and the default
mode gets rows of its own against PyTorch with them.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch

from kitchen.dispatch.processor import cpu_capabilities
from kitchen.testing.benchmark import targets
from kitchen.testing.benchmark.case import Case
from kitchen.testing.benchmark.peers import EAGER, Entries, Peer
from kitchen.testing.benchmark.timing import Run

#: The names that `cpu_capabilities` gives to the matrix instructions for each dtype.
_INSTRUCTIONS = {torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"), torch.float16: ("amx_fp16",)}


def _dtypes() -> set[torch.dtype]:
    capabilities = cpu_capabilities()
    return {dtype for dtype, names in _INSTRUCTIONS.items() if any(map(capabilities.get, names))}


def present() -> bool:
    """Does this CPU have matrix instructions for any dtype?"""
    return bool(_dtypes())


def apply_to(dtype: torch.dtype, device: torch.device) -> bool:
    """May PyTorch use them on such tensors?"""
    return device.type == "cpu" and dtype in _dtypes()


def without(run: Run) -> Run:
    """Return the call with oneDNN turned off, through which PyTorch reaches those instructions."""

    def call() -> object:
        before = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            return run()
        finally:
            torch._C._set_mkldnn_enabled(before)

    return call


def _stock(case: Case) -> Entries:
    entries = EAGER.entries(case)
    if not apply_to(case.make.dtype, case.make.device):
        return entries
    return {name: functools.partial(lambda s: without(s()), s) for name, s in entries.items()}


def _matrix(case: Case) -> Entries:
    return EAGER.entries(case) if apply_to(case.make.dtype, case.make.device) else {}


STOCK = Peer("stock", "eager PyTorch in the same dtype, without matrix instructions", _stock)
MATRIX = Peer("matrix", "eager PyTorch in the same dtype, with matrix instructions", _matrix)


def described_on(device: torch.device, peer: Peer) -> Peer:
    """Return the peer for a report's legend. Nothing turns an accelerator's matrix units off."""
    if peer is STOCK and device.type != "cpu":
        return dataclasses.replace(peer, description="eager PyTorch in the same dtype")
    return peer


def default_mode_rows(rows: Iterable[Any]) -> list[Any]:
    """On a CPU that has them, return a row in the default mode for each with the peer MATRIX."""
    changes = {"target": targets.DEFAULT_MODE, "peers": (MATRIX,), "headline": False}
    return [
        dataclasses.replace(row, label=f"{row.label} default", **changes)
        for row in rows
        if MATRIX in row.peers and present()
    ]


def invariant_rows(rows: Iterable[Any]) -> list[Any]:
    """For a GPU, return each large product and attention again, with matrix units allowed."""
    changes = {"target": targets.CUDA_INVARIANT, "peers": (STOCK,), "headline": False}
    return [
        dataclasses.replace(row, label=f"{row.label} invariant", **changes)
        for row in rows
        if MATRIX in row.peers and row.target in (targets.PRODUCT, targets.ATTENTION)
    ]
