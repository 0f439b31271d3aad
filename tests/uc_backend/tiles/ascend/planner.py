"""Ascend's compiler, up to its last step. That one needs CANN, and makes the binary."""

import contextlib
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton.backends


def _plan(linalg, metadata, options):
    """Stand in for Triton's last stage, and return the module with its memory planned."""
    linalg, _ = _stages()["_parse_linalg_metadata"](linalg, metadata)
    tools = Path(importlib.util.find_spec("ascendnpuir").origin).parent / "bin"
    with tempfile.TemporaryDirectory() as folder:
        source, planned = Path(folder, "kernel.mlir"), Path(folder, "module.hivm.opt.mlir")
        source.write_text(linalg)
        # These are the flags that Triton gives it.
        command = [
            *(tools / "bishengir-compile", source, f"--target={metadata['target'].arch}"),
            f"--enable-auto-multi-buffer={options.multibuffer}",
            f"--enable-auto-bind-sub-block={options.enable_auto_bind_sub_block}",
            *("--enable-hfusion-compile=true", "--enable-hivm-compile=true"),
            *("--enable-triton-kernel-compile=true", f"--save-temps={folder}", "-o", "kernel"),
        ]
        environment = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if not planned.exists():
            raise RuntimeError(f"memory planning failed ({done.returncode}): {done.stderr}")
        return planned.read_bytes()


def _masked_accesses(ttir, *passes):
    tool = _stages()["_get_triton_adapter_opt_path"]()
    done = subprocess.run([tool, *passes], input=ttir, capture_output=True, text=True, check=True)
    return len(re.findall(r"tt\.load %\S+, %|tt\.store %\S+, %\S+, %", done.stdout))


def _keeping_masks(lower):
    """Two passes drop the masks that they cannot honour, and so read out of bounds."""

    def checked(module, *arguments, **options):
        ttir = str(module)
        passes = ("--discrete-mask-access-conversion", "--triton-to-unstructure")
        if lost := _masked_accesses(ttir) - _masked_accesses(ttir, *passes):
            raise RuntimeError(f"{lost} loads or stores have lost their masks")
        return lower(module, *arguments, **options)

    return checked


def _stages():
    """Triton loads this module twice, and uses the copy that `sys.modules` does not hold."""
    return triton.backends.backends["ascend"].compiler.add_stages.__globals__


@contextlib.contextmanager
def planning():
    """What is compiled here is no binary, so it must stay out of the user's cache."""
    stages = {
        "ttir_to_linalg": _keeping_masks(_stages()["ttir_to_linalg"]),
        "linalg_to_bin_enable_npu_compile_A2_A3": _plan,
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder, TRITON_DUMP_DIR=folder),
        mock.patch.dict(_stages(), stages),
    ):
        yield
