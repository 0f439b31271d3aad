"""The machine and the software behind a run's figures."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from kitchen.dispatch import modes
from kitchen.testing import machine
from kitchen.testing.benchmark import matrix_units
from kitchen.testing.benchmark.settings import Settings

# Four times a large GPU's last cache.
_LEAST_STREAMED_BYTES = 512 << 20


def beyond_the_caches(device: torch.device) -> int:
    """Return a number of bytes so large that reading them in a cycle always comes from memory."""
    if device.type != "cpu":
        return _LEAST_STREAMED_BYTES
    sizes = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu*/cache/index3"):
        with contextlib.suppress(OSError, ValueError):
            kibibytes = int((cache / "size").read_text("ascii").strip().removesuffix("K"))
            sizes[(cache / "shared_cpu_list").read_text("ascii")] = kibibytes << 10
    return max(_LEAST_STREAMED_BYTES, 4 * sum(sizes.values()))


def describe(settings: Settings) -> dict[str, Any]:
    """Return what a reader needs to repeat the run."""
    device = settings.device
    return machine.describe(device, "comfy-kitchen", "transformers") | {
        "device": str(device),
        "matrix_instructions": device.type == "cpu" and matrix_units.present(),
        "load": round(os.getloadavg()[0], 2) if hasattr(os, "getloadavg") else None,
        "guarantee": str(modes.guarantee()),
    }
