"""The machine and the software behind a run's figures."""

import contextlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import torch

from kitchen._version import __version__
from kitchen.dispatch import modes, registry
from kitchen.dispatch.processor import cpu_capabilities
from kitchen.testing.benchmark import matrix_units
from kitchen.testing.benchmark.settings import Settings

# Four times a large GPU's last cache.
_LEAST_STREAMED_BYTES = 512 << 20


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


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
    """Return what a reader needs to repeat the run. It names no host and no user."""
    device = settings.device
    module = torch.get_device_module(device)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_capabilities().get("cpu_name") or platform.processor(),
        "cores": os.cpu_count(),
        "matrix_instructions": device.type == "cpu" and matrix_units.present(),
        "load": round(os.getloadavg()[0], 2) if hasattr(os, "getloadavg") else None,
        "threads": torch.get_num_threads(),
        "device": str(device),
        "device_name": module.get_device_name(device) if device.type != "cpu" else None,
        "guarantee": str(modes.guarantee()),
        "versions": {
            "kitchen": __version__,
            "torch": str(torch.__version__),
            "comfy-kitchen": _installed("comfy-kitchen"),
            "transformers": _installed("transformers"),
            "python": platform.python_version(),
        },
        "backends": {
            info.name: {"version": info.version, "description": info.description}
            for info in registry.backends()
            if info.available
        },
    }
