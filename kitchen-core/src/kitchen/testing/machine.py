"""What a report says of the machine and the software. It names no host and no user."""

import importlib.metadata
import os
import platform
from typing import Any

import torch

from kitchen._version import __version__
from kitchen.dispatch import registry
from kitchen.dispatch.processor import cpu_capabilities


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe(device: torch.device, *distributions: str) -> dict[str, Any]:
    """The versions are those of Kitchen, torch and Python, and of these distributions."""
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_capabilities().get("cpu_name") or platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device_name": name_of(device) if name_of else None,
        "versions": {
            "kitchen": __version__,
            "torch": str(torch.__version__),
            **{name: _installed(name) for name in distributions},
            "python": platform.python_version(),
        },
        "backends": {
            info.name: {"version": info.version, "description": info.description}
            for info in registry.backends()
            if info.available
        },
    }
