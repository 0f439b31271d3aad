"""What the host's processor is, and what it can do."""

from __future__ import annotations

import contextlib
import functools
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


def cpu_capabilities() -> Mapping[str, Any]:
    """Return `torch.cpu.get_capabilities()`, or its main entries for a torch that lacks it.

    Those are `cpu_name`, and whether there is `avx2`, `avx512_f`, `avx512_vnni`, `avx512_bf16`,
    `amx_bf16`, `amx_fp16` or Arm's `bf16`. Read them with `get`: an absent one may have no entry.
    """
    ask = getattr(torch.cpu, "get_capabilities", _pieced_together)
    return ask()


@functools.cache
def _pieced_together() -> Mapping[str, Any]:
    tests = {
        "avx2": "avx2",
        "avx512_f": "avx512",
        "avx512_vnni": "avx512_vnni",
        "avx512_bf16": "avx512_bf16",
        "amx_bf16": "amx_tile",
        "amx_fp16": "amx_fp16",
    }
    found = {key: getattr(torch._C._cpu, f"_is_{test}_supported")() for key, test in tests.items()}
    if platform.machine().lower() in ("aarch64", "arm64") and torch.backends.mkldnn.is_available():
        found["bf16"] = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return {**found, "cpu_name": _name() or platform.processor() or platform.machine()}


def _name() -> str | None:
    """Only on Windows does `platform.processor` tell one model from another."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "linux":
            first = Path("/proc/cpuinfo").read_text("utf-8", "replace").partition("\n\n")[0]
            fields = r"^(?:model name|CPU implementer|CPU part)\s*: (.*)"
            return " ".join(re.findall(fields, first, re.MULTILINE))
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, encoding="utf-8").strip()
    return None
