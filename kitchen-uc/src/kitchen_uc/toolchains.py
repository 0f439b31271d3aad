"""The compilers of this machine, for each type of device."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

#: Each device type, and the backends of Triton that compile for it. ROCm's devices are "cuda".
_TRITON_BACKENDS = {"cuda": ("nvidia", "amd"), "xpu": ("intel",), "npu": ("ascend",)}

DEVICES = ("cpu", *_TRITON_BACKENDS)


def cpp_compiler() -> str:
    """Return the command that Inductor runs."""
    return os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))


def _triton() -> Path | None:
    """Find the package without importing it, which is slow."""
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin).parent if spec and spec.origin else None


def triton_devices() -> tuple[str, ...]:
    if (package := _triton()) is None:
        return ()
    return tuple(
        device_type
        for device_type, backends in _TRITON_BACKENDS.items()
        if any((package / "backends" / name).is_dir() for name in backends)
    )


def is_present(device_type: str) -> bool:
    return hasattr(torch, device_type) and getattr(torch, device_type).is_available()


def missing(device_type: str) -> str | None:
    """Say what is not installed, and how to get it. This starts no process."""
    if device_type != "cpu" and device_type not in triton_devices():
        package = "triton-ascend" if device_type == "npu" else "the Triton that fits your torch"
        return f"no Triton for {device_type} is installed; install {package}"
    if device_type == "cpu" and shutil.which(cpp_compiler()) is None:
        return f"the C++ compiler {cpp_compiler()!r} is not installed; install it, or set CXX"
    if device_type == "cuda" and sys.platform == "linux":  # Triton builds its launcher from C.
        names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, names)):
            return f"the C compiler {names[0]!r} is not installed; install it, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers are not installed; install them, as in the package python3-dev"
    return None


@functools.cache
def fault(device_type: str) -> str | None:
    """Say why no kernel can be compiled for a type of device, if that is so."""
    if (reason := missing(device_type)) or device_type != "cpu" or sys.platform == "win32":
        return reason
    command = [cpp_compiler(), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    try:
        trial = subprocess.run(
            command, input="#include <cstddef>\n", capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return f"the C++ compiler {command[0]!r} cannot be run ({error}); set CXX to another"
    if trial.returncode:
        complaint = trial.stderr.strip().partition("\n")[0] or f"exit code {trial.returncode}"
        return f"{command[0]!r} cannot compile C++20 ({complaint}); set CXX to a compiler that can"
    return None


@functools.cache
def target(device: torch.device) -> str:
    """Name all of a device that its compiled code depends on."""
    if device.type == "cpu":  # Inductor compiles for this very processor.
        features = [name for name, value in torch.cpu.get_capabilities().items() if value is True]
        name = torch.cpu.get_capabilities().get("cpu_name")
        return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {' '.join(sorted(features))}"
    module = getattr(torch, device.type, None)
    if module is None or (device.index or 0) >= module.device_count():
        return "absent"  # `explain` may ask about it.
    from importlib import metadata

    packages = metadata.packages_distributions()
    names = sorted({*packages.get("triton", ()), *packages.get("torch_npu", ())})
    versions = [f"{name} {metadata.version(name)}" for name in names]
    model = module.get_device_name(device)
    return ", ".join([model, *versions])
