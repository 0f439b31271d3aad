"""What a user sees of the backend on a machine without a GPU."""

import json
import subprocess
import sys
import types

import pytest
import torch

import kitchen
from cuda_backend.served import SERVED
from kitchen.backend import PORTABLE, TensorMeta
from kitchen.dispatch.explain import describe_call
from kitchen_cuda import kernels, plugin
from kitchen_cuda.runtime import nvrtc

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True)


def on_the_gpu(*shape, dtype=torch.bfloat16):
    return TensorMeta.contiguous(shape, dtype, "cuda:0")


@without_a_gpu
def test_the_list_says_why_it_is_unavailable():
    (line,) = [info for info in kitchen.backends() if info.name == "cuda"]
    assert line.status == "unavailable" and "GPU" in line.reason
    assert line.reason in json.dumps(json.loads(python("-m", "kitchen", "list", "--json")))


def test_it_costs_an_import_nothing_and_a_cpu_call_only_its_entry_point():
    code = """
import sys, torch
before = set(sys.modules)
def loaded():
    print(*sorted(m for m in set(sys.modules) - before if m.startswith(("kitchen_cuda", "cuda"))))
import kitchen
loaded()
kitchen.silu(torch.ones(8))
loaded()
"""
    assert python("-c", code).splitlines() == ["", "kitchen_cuda kitchen_cuda.plugin"]


@without_a_gpu
def test_the_command_explains_a_call_on_a_gpu():
    text = python("-m", "kitchen", "explain", "rms_norm", "bf16[512,4096]", "--device", "cuda:0")
    assert ["cuda", "chosen"] in [line.split()[:2] for line in text.splitlines()]
    assert "unavailable" in text


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(kitchen.linear, [(512, 4096), (4096, 4096)]), (kitchen.attention, [(1, 8, 64, 128)] * 3)],
)
def test_products_and_attention_rank_below_torch_and_serve_portable_mode(function, shapes):
    inputs = [on_the_gpu(*shape) for shape in shapes]
    assert kitchen.explain(function, *inputs).backend == "torch"
    with kitchen.deterministic("portable"):
        assert kitchen.explain(function, *inputs).backend == "cuda"


@pytest.mark.parametrize(
    ("x", "reason"),
    [(on_the_gpu(8, dtype=torch.float64), "x is fp64"), (on_the_gpu(*[2] * 9), "x has 9 axes")],
)
def test_what_it_cannot_serve_is_declined(x, reason):
    (verdict,) = [v for v in kitchen.explain(kitchen.silu, x).candidates if v.backend == "cuda"]
    assert verdict.status == "declined" and reason in verdict.reason


def test_every_op_but_the_quantized_products_has_a_portable_kernel_marked_untested():
    table = plugin.kitchen_backend().kernels()
    assert {kernel.op.name for kernel in table} == SERVED
    assert all(kernel.untested and kernel.guarantee is PORTABLE for kernel in table)


@pytest.mark.parametrize(
    ("cuda", "hip", "has_gpu", "reason"),
    [
        (None, None, False, "install a CUDA or ROCm build"),
        ("13.0", None, False, "finds no GPU"),
        ("12.8", None, True, '-m pip install "cuda-bindings==12.*"'),
        ("13.1", None, True, None),
        (None, "6.3", True, None),
    ],
)
def test_the_probe_says_what_to_do(cuda, hip, has_gpu, reason, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(nvrtc, "version", lambda: "NVRTC 13.0")
    found = plugin.kitchen_backend().probe()
    assert reason in found if reason else found is None


def test_the_probe_says_that_nvrtc_is_missing(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(nvrtc, "version", nvrtc.version.__wrapped__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "NVRTC cannot be loaded" in plugin.kitchen_backend().probe()


@pytest.mark.parametrize("shape", [(86000, 50257), (2**27, 20)])
def test_rocm_declines_what_its_grid_cannot_hold(shape, monkeypatch):
    call = describe_call(kitchen.rms_norm, on_the_gpu(*shape))
    for hip in (None, "6.3"):
        monkeypatch.setattr(torch.version, "hip", hip)
        (kernel,) = [k for k in plugin.kitchen_backend().kernels() if k.op is call.op]
        assert (kernel.accepts.decline(call) is None) == (hip is None)


@pytest.mark.parametrize(
    "function", [kitchen.store_kv_, kitchen.paged_attention, kitchen.decode_attention]
)
def test_rocm_takes_a_cache_of_any_size(function, monkeypatch):
    def indices(*shape):
        return on_the_gpu(*shape, dtype=torch.int32)

    new = on_the_gpu(64, 8, 64)
    pages, rows = on_the_gpu(2**20, 16, 8, 64), on_the_gpu(64, 8, 2**18, 64)
    arguments = {
        kitchen.store_kv_: (new, new, pages, pages, indices(64)),
        kitchen.paged_attention: (new, pages, pages, indices(64, 2**14), indices(64)),
        kitchen.decode_attention: (on_the_gpu(64, 8, 1, 64), rows, rows, indices(64)),
    }
    call = describe_call(function, *arguments[function])
    monkeypatch.setattr(torch.version, "hip", "6.3")
    (kernel,) = [k for k in plugin.kitchen_backend().kernels() if k.op is call.op]
    assert kernel.accepts.decline(call) is None

    grids = []
    device = types.SimpleNamespace(multiprocessors=304)
    device.bind = lambda entry, blocks, threads, shared_bytes: grids.append(blocks * threads)
    (kernel,) = [k for k in kernels.table(lambda _: device, untested=False) if k.op is call.op]
    kernel.prepare(call)
    assert 0 < max(grids) < 2**20
