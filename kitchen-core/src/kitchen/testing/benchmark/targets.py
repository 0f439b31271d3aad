"""Targets: limits on the ratio of Kitchen's figure to a peer's in the same run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

Status = Literal["met", "missed", "not judged", "failed"]


@dataclass(frozen=True)
class Limit:
    """Kitchen's figure is at most `ratio` times the best of these peers'."""

    ratio: float
    peers: tuple[str, ...]
    description: str

    def judge(self, kitchen: float, figures: Mapping[str, float]) -> Status:
        # A missing peer could only tighten the limit, so a miss stands without it.
        if any(kitchen > self.ratio * figures[peer] for peer in self.peers if peer in figures):
            return "missed"
        return "met" if all(peer in figures for peer in self.peers) else "not judged"


def _best_of(peers: tuple[str, ...]) -> str:
    return peers[0] if len(peers) == 1 else f"the better of {' and '.join(peers)}"


def at_most(times: float, *peers: str) -> Limit:
    """Kitchen takes at most this many times what the best of the peers takes."""
    return Limit(times, peers, f"at most {times:g}x {_best_of(peers)}")


def faster(times: float, *peers: str) -> Limit:
    """Kitchen is at least this many times faster than the best of the peers."""
    speed = "no slower" if times == 1 else f"{times:g}x faster"
    return Limit(1 / times, peers, f"{speed} than {_best_of(peers)}")


@dataclass(frozen=True)
class Target:
    """What a kind of work must reach. The report has one table for each.

    Attributes:
        title: The kind of work.
        limits: It must meet all of these, or one if `needs` is "any".
        only: The device type and dtype that it is set for. Elsewhere `NO_SLOWER` holds.
        portable: Kitchen runs in `deterministic("portable")`.
    """

    title: str
    limits: tuple[Limit, ...]
    needs: Literal["all", "any"] = "all"
    only: tuple[str, torch.dtype] | None = None
    portable: bool = False

    @property
    def description(self) -> str:
        joint = ", and " if self.needs == "all" else ", or "
        limits = joint.join(limit.description for limit in self.limits)
        return f"{limits}, in portable mode" if self.portable else limits

    def on(self, device: torch.device, dtype: torch.dtype) -> "Target":
        """Return the target that holds on this device in this dtype."""
        return self if self.only in (None, (device.type, dtype)) else NO_SLOWER

    def judge(self, kitchen: float, figures: Mapping[str, float]) -> Status:
        """Judge Kitchen's figure, given those of the peers that were measured."""
        found = {limit.judge(kitchen, figures) for limit in self.limits}
        decisive: Status = "missed" if self.needs == "all" else "met"
        if decisive in found:
            return decisive
        return "not judged" if "not judged" in found else found.pop()


_CPU_BF16 = ("cpu", torch.bfloat16)

ROPE = Target("RoPE", (at_most(1.3, "copy"), faster(15, "comfy")), only=_CPU_BF16)
RMS_ROPE = Target("RMS-RoPE", (faster(4, "compile"), faster(15, "comfy")), only=_CPU_BF16)
FUSED = Target(
    "RMS norms and gated activations",
    (faster(2, "eager", "compile"), at_most(1.3, "copy")),
    needs="any",
    only=_CPU_BF16,
)
NO_SLOWER = Target("Other ops and dtypes", (faster(1, "eager", "compile"),))
TINY = Target("A whole call on a tiny tensor", (at_most(5, "torch.add"),))
NEW_SHAPE = Target("A whole call with a new shape", (at_most(15, "torch.add"),))
MEMORY = Target("Memory beyond the outputs", (Limit(1, ("allowed",), "per-thread scratch only"),))
IMPORT = Target("Import after torch", (Limit(0.05, ("torch",), "at most 5% of torch's own"),))


def _portable(title: str, *limits: Limit) -> Target:
    return Target(title, limits, portable=True)


PRODUCT = _portable(
    "Products of 512 rows or more", Limit(1 / 0.9, ("fp32",), "0.9x the speed of fp32 or better")
)
ONE_ROW = _portable(
    "linear of one row",
    Limit(1 / 0.75, ("read",), "75% of the bandwidth of read"),
    faster(1, "stock"),
)
SMALL_PRODUCT = _portable("Smaller products", faster(1, "stock"))
DET_GEMM = _portable("det_gemm", at_most(2.2, "linear"))
ATTENTION = _portable("Causal attention", faster(1.2, "fp32"))
ONE_QUERY = _portable("Attention of one query", faster(1.5, "stock", "fp32"))
OTHER_ATTENTION = _portable("Packed and prefix-shared attention", faster(1, "stock", "fp32"))
LOGP = Target("Log-probabilities", (faster(2, "compile"),), only=_CPU_BF16, portable=True)
LINEAR_LOGP = _portable("linear_logp", at_most(1.15, "product"))
OTHER_TOKENS = _portable("Other ops on tokens and scores", faster(1, "eager", "compile"))
MODEL = _portable("A model's prefill and training", faster(1.1, "fp32"))
DECODING = _portable("A model's decoding", faster(1.5, "stock", "fp32"))
DEFAULT_MODE = Target("The default mode against matrix instructions", (faster(1, "matrix"),))
ATTENTION_MEMORY = _portable(
    "Attention's memory beyond the outputs", Limit(1, ("allowed",), "at most q, k and v in fp32")
)
LINEAR_LOGP_MEMORY = _portable(
    "linear_logp's memory beyond the outputs", Limit(0.1, ("unfused",), "a tenth of unfused")
)

_ORDER = (
    *(ROPE, RMS_ROPE, FUSED, NO_SLOWER),
    *(PRODUCT, ONE_ROW, SMALL_PRODUCT, DET_GEMM, ATTENTION, ONE_QUERY, OTHER_ATTENTION),
    *(LOGP, LINEAR_LOGP, OTHER_TOKENS, MODEL, DECODING, DEFAULT_MODE),
    *(TINY, NEW_SHAPE, MEMORY, ATTENTION_MEMORY, LINEAR_LOGP_MEMORY, IMPORT),
)


def rank(target: Target) -> int:
    """Return a target's place in a report. One that a family defines for itself comes first."""
    return _ORDER.index(target) if target in _ORDER else -1
