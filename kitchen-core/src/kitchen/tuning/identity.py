"""The machine and the software for which results hold. None of it names a host or a user."""

from __future__ import annotations

import hashlib
import os
import platform
from collections.abc import Mapping

import torch

from kitchen._version import __version__
from kitchen.dispatch import registry
from kitchen.dispatch.inputs import shown
from kitchen.dispatch.processor import cpu_capabilities

Identity = Mapping[str, str]

DEVICE = "device"
THREADS = "threads"


def of_host() -> dict[str, str]:
    """Return the part that all devices share."""
    capabilities = cpu_capabilities()
    features = " ".join(sorted(name for name, has in capabilities.items() if has is True))
    digest = hashlib.sha256(features.encode()).hexdigest()[:8]
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": str(capabilities.get("cpu_name", "unknown")),
        "cores": str(os.cpu_count()),
        "instructions": f"{torch.backends.cpu.get_cpu_capability()}, features {digest}",
        "kitchen": __version__,
        "torch": str(torch.__version__),
    }


def of_device(device: torch.device) -> dict[str, str]:
    """Return the host's part, the device's model, and the build of each backend that serves it."""
    identity = {**of_host(), DEVICE: device.type}
    if name_of := getattr(getattr(torch, device.type, None), "get_device_name", None):
        identity["device_name"] = name_of(device)
    for plugin in registry.plugins():
        if plugin.backend and plugin.serves(device.type) and plugin.kernels_on(device.type):
            parts = (plugin.version, plugin.description, plugin.backend.fingerprint(device))
            identity[f"backend {plugin.name}"] = "; ".join(filter(None, parts))
    return identity


def with_threads(identity: Identity) -> dict[str, str]:
    """Add what may change while a process runs."""
    if identity[DEVICE] != "cpu":
        return dict(identity)
    return {**identity, THREADS: str(torch.get_num_threads())}


def differences(stored: Identity, here: Identity) -> list[str]:
    """Say in what two identities differ."""
    found = []
    for name in {**here, **stored}:
        then, now = stored.get(name), here.get(name)
        if then is None or now is None:
            found.append(f"{shown(name)} {'was' if then is None else 'is now'} absent")
        elif then != now:
            parts = zip(then.split("; "), now.split("; "), strict=False)
            then, now = next(((a, b) for a, b in parts if a != b), (then, now))
            found.append(f"{name} was {then!r}, and is {now!r}")
    return found
