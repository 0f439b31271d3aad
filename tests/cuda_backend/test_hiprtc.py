"""The real hipRTC builds every kernel for an AMD GPU. libhiprtc.so must be on the loader's path."""

import concurrent.futures
import os

import pytest

import kitchen_cuda.kernels  # noqa: F401 (it declares the functions)
from kitchen_cuda.runtime import hiprtc
from kitchen_cuda.runtime.function import FUNCTIONS

pytestmark = pytest.mark.slow


def log_of(entry):
    code, log = hiprtc.build(entry.source, hiprtc.options("gfx942:sramecc+:xnack-"))
    assert code.startswith(b"\x7fELF") and f"{entry.name}.kd".encode() in code
    return log


def test_every_kernel_builds_without_a_warning():
    entries = [entry for function in FUNCTIONS for entry in function.entries.values()]
    with concurrent.futures.ProcessPoolExecutor(os.cpu_count()) as pool:
        assert [log for log in pool.map(log_of, entries) if log] == []


def test_an_error_comes_with_the_log():
    with pytest.raises(RuntimeError, match=r"(?s)HIPRTC_ERROR_COMPILATION.*no_such_name"):
        hiprtc.build("int x = no_such_name;", hiprtc.options("gfx942"))
