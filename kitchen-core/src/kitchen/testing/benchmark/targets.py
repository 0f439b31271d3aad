"""Targets: limits on the ratio of Kitchen's figure to a peer's in the same run."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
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
        """:meta private:"""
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
        deterministic: The guarantee under which Kitchen runs. "portable" becomes "invariant" on a
            device that is neither a CPU nor a CUDA GPU.
        cpu_only: Other devices report the figures, against no limit.
        cuda: The target that replaces it on CUDA, in every dtype. Targets that differ only in this
            share a table elsewhere.
        npu: Likewise on an Ascend NPU, in bf16.
        after: The target whose table this one's follows, for one that a family defines itself.
    """

    title: str
    limits: tuple[Limit, ...]
    _: KW_ONLY
    needs: Literal["all", "any"] = "all"
    only: tuple[str, torch.dtype] | None = None
    deterministic: Literal["invariant", "portable"] | None = None
    cpu_only: bool = False
    cuda: "Target | None" = field(default=None, compare=False)
    npu: "Target | None" = field(default=None, compare=False)
    after: "Target | None" = field(default=None, compare=False)

    @property
    def description(self) -> str:
        joint = ", and " if self.needs == "all" else ", or "
        limits = joint.join(limit.description for limit in self.limits) or "none here"
        return f"{limits}, in {self.deterministic} mode" if self.deterministic else limits

    def on(self, device: torch.device, dtype: torch.dtype) -> "Target":
        """Return the target that holds on this device in this dtype."""
        if device.type == "cuda" and self.cuda:
            return self.cuda
        if device.type == "npu" and dtype == torch.bfloat16 and self.npu:
            return self.npu
        if device.type not in ("cpu", "cuda") and self.deterministic == "portable":
            return replace(self, deterministic="invariant").on(device, dtype)
        if device.type != "cpu" and self.cpu_only:
            return replace(self, limits=())
        return self if self.only in (None, (device.type, dtype)) else NO_SLOWER

    def judge(self, kitchen: float, figures: Mapping[str, float]) -> Status:
        """Judge Kitchen's figure, given those of the peers that were measured.

        :meta private:
        """
        found = {limit.judge(kitchen, figures) for limit in self.limits}
        decisive: Status = "missed" if self.needs == "all" else "met"
        if decisive in found:
            return decisive
        return "not judged" if "not judged" in found or not found else found.pop()


_CPU_BF16 = ("cpu", torch.bfloat16)

_BANDWIDTH = (Limit(1 / 0.85, ("copy",), "85% of the bandwidth of copy"), faster(1, "compile"))
CUDA_BANDWIDTH = Target("RoPE, norms and activations", _BANDWIDTH)
CUDA_LOGP = Target("Log-probabilities", _BANDWIDTH, deterministic="portable")
CUDA_PRODUCT = Target(
    "Products of 512 rows or more",
    (Limit(1 / 0.7, ("fp32",), "70% of the speed of fp32 without TF32"),),
    deterministic="portable",
)
CUDA_INVARIANT = Target(
    "Products and attention on matrix units",
    (Limit(1 / 0.8, ("stock",), "80% of the speed of stock"),),
    deterministic="invariant",
)
CUDA_LAUNCH = Target("The host's time for a call on a tiny tensor", (at_most(2, "torch.add"),))

#: By model. These are what comfy-kitchen reports for its own kernels on a 910B3.
NPU_ROPE = {
    model: Target(f"RoPE of {model}", (faster(times, "eager"),))
    for model, times in (("Z-Image", 2.2), ("Wan", 6.6))
}


def bandwidth_bound(target: Target) -> Target:
    """Return the target for a row so large that a GPU's memory bounds it, and not its launch."""
    return replace(target, cuda=CUDA_BANDWIDTH)


ROPE = bandwidth_bound(Target("RoPE", (at_most(1.3, "copy"), faster(15, "comfy")), only=_CPU_BF16))
RMS_ROPE = bandwidth_bound(
    Target("RMS-RoPE", (faster(4, "compile"), faster(15, "comfy")), only=_CPU_BF16)
)
FUSED = Target(
    "RMS norms and gated activations",
    (faster(2, "eager", "compile"), at_most(1.3, "copy")),
    needs="any",
    only=_CPU_BF16,
)
NO_SLOWER = Target("Other ops and dtypes", (faster(1, "eager", "compile"),))
TINY = Target(
    "A whole call on a tiny tensor", (at_most(5, "torch.add"),), cpu_only=True, cuda=CUDA_LAUNCH
)
NEW_SHAPE = Target("A whole call with a new shape", (at_most(15, "torch.add"),), cpu_only=True)
MEMORY = Target(
    "Memory beyond the outputs", (Limit(1, ("allowed",), "per-thread scratch only"),), cpu_only=True
)
IMPORT = Target("Import after torch", (Limit(0.05, ("torch",), "at most 5% of torch's own"),))


def _portable(title: str, *limits: Limit) -> Target:
    return Target(title, limits, deterministic="portable")


def _set_for_cpu(title: str, *limits: Limit, cuda: Target | None = None) -> Target:
    return Target(title, limits, deterministic="portable", cpu_only=True, cuda=cuda)


PRODUCT = _set_for_cpu(
    CUDA_PRODUCT.title,
    Limit(1 / 0.9, ("fp32",), "0.9x the speed of fp32 or better"),
    cuda=CUDA_PRODUCT,
)
ONE_ROW = _set_for_cpu(
    "linear of one row",
    Limit(1 / 0.75, ("read",), "75% of the bandwidth of read"),
    faster(1, "stock"),
)
SMALL_PRODUCT = _set_for_cpu("Smaller products", faster(1, "stock"))
DET_GEMM = _set_for_cpu("det_gemm", at_most(2.2, "linear"))
ATTENTION = _set_for_cpu("Causal attention", faster(1.2, "fp32"))
ONE_QUERY = _set_for_cpu("Attention of one query", faster(1.5, "stock", "fp32"))
OTHER_ATTENTION = _set_for_cpu("Packed and prefix-shared attention", faster(1, "stock", "fp32"))
LOGP = Target(
    CUDA_LOGP.title,
    (faster(2, "compile"),),
    only=_CPU_BF16,
    deterministic="portable",
    cuda=CUDA_LOGP,
)
LINEAR_LOGP = _set_for_cpu("linear_logp", at_most(1.15, "product"))
OTHER_TOKENS = _portable("Other ops on tokens and scores", faster(1, "eager", "compile"))
MODEL = _set_for_cpu("A model's prefill and training", faster(1.1, "fp32"))
DECODING = _set_for_cpu("A model's decoding", faster(1.5, "stock", "fp32"))
DEFAULT_MODE = Target(
    "The default mode against matrix instructions", (faster(1, "matrix"),), cpu_only=True
)
ATTENTION_MEMORY = _portable(
    "Attention's memory beyond the outputs", Limit(1, ("allowed",), "at most q, k and v in fp32")
)
LINEAR_LOGP_MEMORY = _portable(
    "linear_logp's memory beyond the outputs", Limit(0.1, ("unfused",), "a tenth of unfused")
)

CONVERSION = Target(
    "Quantizing and dequantizing",
    (faster(5, "comfy"), at_most(1.3, "copy")),
    needs="any",
    cpu_only=True,
)
QUANTIZED_PRODUCT = Target("Other quantized products", (), cpu_only=True)
QUANTIZED_ONE_ROW = Target(
    "One row times fp8 or 4-bit weights", (faster(1, "bf16"),), cpu_only=True
)
QUANTIZED_MEMORY = Target(
    "A quantized product's memory beyond the outputs",
    (Limit(1, ("allowed",), "half of the stored weights"),),
    cpu_only=True,
)

_ORDER = (
    *(CUDA_BANDWIDTH, *NPU_ROPE.values(), ROPE, RMS_ROPE, FUSED, NO_SLOWER),
    *(PRODUCT, ONE_ROW, SMALL_PRODUCT, DET_GEMM, ATTENTION, ONE_QUERY, OTHER_ATTENTION),
    *(LOGP, LINEAR_LOGP, OTHER_TOKENS, CONVERSION, QUANTIZED_PRODUCT, QUANTIZED_ONE_ROW),
    *(MODEL, DECODING, DEFAULT_MODE, CUDA_INVARIANT),
    *(CUDA_LAUNCH, TINY, NEW_SHAPE, MEMORY, ATTENTION_MEMORY, LINEAR_LOGP_MEMORY),
    *(QUANTIZED_MEMORY, IMPORT),
)


def rank(target: Target) -> float:
    """Return a target's place in a report. One that has no place comes first."""
    if target.after:
        return rank(target.after) + 0.5
    titles = [known.title for known in _ORDER]
    return titles.index(target.title) if target.title in titles else -1
