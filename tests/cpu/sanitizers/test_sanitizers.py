"""The kit passes on a build of the kernels with ASan and UBSan, for each instruction set."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"

# opcheck tests PyTorch's side of an op, and takes minutes with ASan's allocator.
RUN_THE_KIT = """
import kitchen.testing
from cpu import native, test_instruction_sets
from kitchen.testing.checks import CHECKS

for name in native.INSTRUCTION_SETS:
    with native.instruction_set(name):
        checks = [check for check in CHECKS if check != "opcheck"]
        report = kitchen.testing.check(name, checks=checks, require_samples=True)
        report.assert_passed()
        with kitchen.use(name), native.threads(7):
            list(test_instruction_sets.large_results())
        print(name, report)
"""

READ_PAST_THE_END = """
import torch
from kitchen.backend import TensorMeta
from kitchen_cpu import _native

meta = TensorMeta.contiguous([4096], torch.float32)
launch = _native.Launch(_native.find("generic", "silu"), (meta,), (meta,), ())
launch(torch.ones(4000), torch.ones(4096))
"""


@pytest.fixture(scope="module")
def run_sanitized(tmp_path_factory):
    target = tmp_path_factory.mktemp("sanitized")
    settings = ["cmake.build-type=None", f"cmake.define.CMAKE_CXX_FLAGS=-O1 -g1 {SANITIZE}"]
    if torch.backends.cpu.get_cpu_capability() == "AVX2":  # Spare a third of the build.
        settings.append("cmake.define.KITCHEN_OPTIONS_avx512=-fno-sanitize=all")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    install += [f"--config-settings={setting}" for setting in settings]
    subprocess.run([*install, "--target", target, ROOT / "kitchen-cpu"], check=True)

    def library(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    environment = os.environ | {
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and PyTorch keep memory until the end.
        "PYTHONPATH": os.pathsep.join([str(target), str(ROOT / "tests")]),
    }
    return lambda code: subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def test_the_build_catches_a_read_past_the_end(run_sanitized):
    result = run_sanitized(READ_PAST_THE_END)
    assert result.returncode != 0
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


def test_the_kit_passes(run_sanitized):
    result = run_sanitized(RUN_THE_KIT)
    assert result.returncode == 0, result.stdout + result.stderr[-6000:]
    assert "generic" in result.stdout
