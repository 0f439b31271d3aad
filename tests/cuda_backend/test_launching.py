"""The launch layer against a mock of each vendor's library: contexts, streams, limits, errors."""

import concurrent.futures
import ctypes
import importlib.metadata
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import kitchen
from kitchen.dispatch.explain import describe_call
from kitchen_cuda import kernels, plugin
from kitchen_cuda.runtime import driver, libraries
from kitchen_cuda.runtime import gpu as gpus
from kitchen_cuda.runtime.gpu import Gpu

STREAM = 2**45


class Last(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("stream", "device", "blocks", "threads")),
        *((name, ctypes.c_uint64) for name in ("shared_bytes", "loads")),
        ("words", ctypes.c_uint64 * 64),
        ("name", ctypes.c_char * 64),
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    runtime = importlib.metadata.distribution("nvidia-cuda-runtime")
    (header,) = [runtime.locate_file(file) for file in runtime.files if file.name == "cuda.h"]
    path = tmp_path_factory.mktemp("driver") / "libmock_driver.so.7"
    source = Path(__file__).with_name("mock_driver.cpp")
    subprocess.run(
        ["c++", "-shared", "-fPIC", f"-I{header.parent}", source, "-o", path], check=True
    )
    return ctypes.CDLL(path)


@pytest.fixture(params=[driver.Nvidia, driver.Amd])
def vendor(request, library):
    library.cuCtxSetCurrent(None)
    ctypes.c_int.in_dll(library, "next_error").value = 0
    return request.param(library)


@pytest.fixture
def last(library):
    return Last.in_dll(library, "last")


def gpu_of(vendor, index, streams=lambda index: STREAM + index):
    return Gpu(vendor, index, 132, lambda entry: b"code\0" + entry.name.encode(), streams)


def program(gpu, function, *inputs):
    call = describe_call(function, *inputs)
    table = {kernel.op: kernel for kernel in kernels.table(lambda _: gpu, untested=True)}
    return table[call.op].prepare(call)


def test_a_launch_has_the_tensors_the_grid_and_the_stream_of_the_moment(vendor, last):
    streams = [STREAM, 0, STREAM + 5]
    a, b, out = torch.ones(3, 8 * 300)
    loads, gpu = last.loads, gpu_of(vendor, 0, lambda index: streams[-1])
    for _ in range(3):
        a, b = b, a
        program(gpu, kitchen.add, a, b)(a, b, out)
        assert (last.name, last.blocks, last.threads) == (b"kitchen_add_float", 2, 256)
        assert last.words[17:54:18] == [a.data_ptr(), b.data_ptr(), out.data_ptr()]
        assert last.stream == streams.pop()
    assert last.loads == loads + 1


@pytest.mark.parametrize("before", [None, 0, 1])
@pytest.mark.parametrize("index", [0, 1])
def test_a_launch_goes_to_the_tensors_device_and_leaves_the_threads(index, before, vendor, last):
    x, gpu = torch.ones(8), gpu_of(vendor, index)

    def on_a_new_thread():
        if before is not None:
            vendor.make_current(vendor.context(before))
        context = vendor.current()
        program(gpu, kitchen.add, x, x)(x, x, x)
        assert vendor.current() == context

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(on_a_new_thread).result()
    assert (last.device, last.stream) == (index, STREAM + index)


def test_a_row_takes_as_much_shared_memory_as_the_device_has(vendor, last):
    gpu = gpu_of(vendor, 1)
    most = (gpu.shared_bytes - 16) // 32 * 8
    for width in (1024, most, 13000, most, most + 8):
        x = torch.ones(width)
        program(gpu, kitchen.rms_norm, x)(x, None, x)
        assert last.shared_bytes == (16 + 4 * width if width <= most else 0)


@pytest.mark.parametrize(
    ("status", "message"), [(710, "(?i)error_?assert: device-side assert"), (7777, "7777|Unknown")]
)
def test_an_error_names_the_kernel(status, message, vendor, library):
    x = torch.ones(8)
    launch = program(gpu_of(vendor, 1), kitchen.add, x, x)
    ctypes.c_int.in_dll(library, "next_error").value = status
    with pytest.raises(RuntimeError, match=message) as error:
        launch(x, x, x)
    assert "launching kitchen_add_float failed" in str(error.value)
    assert vendor.current() != vendor.context(1)


def test_a_failed_load_leaves_the_thread_as_it_was(vendor):
    x, broken = torch.ones(8), Gpu(vendor, 1, 132, lambda entry: b"other", lambda index: 0)
    with pytest.raises(RuntimeError, match="ModuleLoadData failed"):
        program(broken, kitchen.add, x, x)
    assert vendor.current() != vendor.context(1)
    program(gpu_of(vendor, 0), kitchen.add, x, x)(x, x, x)  # The mock checks the capture mode.


def test_a_library_that_is_loaded_is_used_wherever_it_lies(library):
    assert libraries.load("libmock_driver.so")._handle == library._handle
    with pytest.raises(OSError, match="libno_such_driver"):
        libraries.load("libno_such_driver.so")


@pytest.mark.parametrize(
    ("name", "hip", "expected"),
    [
        ("libcuda.so.1", None, "nvcuda.dll"),
        ("libamdhip64.so", "6.4.50101-9a6572ae7", "amdhip64_6.dll"),
        ("libhiprtc.so", "7.1.51803", "hiprtc0701.dll"),
    ],
)
def test_the_libraries_have_other_names_on_windows(monkeypatch, name, hip, expected):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(ctypes, "CDLL", str)
    assert libraries.load(name) == expected


def test_the_whole_way_from_torchs_device_through_nvrtc(library, last, monkeypatch, tmp_path):
    found = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setenv("KITCHEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A card")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: STREAM + i, raising=False)
    monkeypatch.setattr(libraries, "load", {"libcuda.so.1": library}.get)
    monkeypatch.setattr(gpus, "driver", gpus.driver.__wrapped__)
    ctypes.c_int.in_dll(library, "next_error").value = 0
    x, device = torch.ones(8), torch.device("cuda:1")
    program(gpus.of.__wrapped__(device), kitchen.add, x, x)(x, x, x)
    assert (last.name, last.device, last.stream) == (b"kitchen_add_float", 1, STREAM + 1)
    backend = plugin.kitchen_backend()
    assert backend.fingerprint(device).startswith("A card (sm_90), driver 13000")
    assert backend.describe().startswith("compiled by NVRTC 1")
