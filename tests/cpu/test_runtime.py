"""What the native library does round its kernels: limits, missing memory, threads and the GIL."""

import sys
import threading
from pathlib import Path

import pytest
import torch

import kitchen
from cpu import native


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.ones(3, dtype=torch.float64), "x is fp64, not fp32/fp16/bf16"),
        (torch.ones([2] * 9), "x has 9 axes, more than 8"),
    ],
)
def test_what_it_cannot_serve_is_declined(x, reason):
    verdict = kitchen.explain(kitchen.rms_norm, x).candidates[0]
    assert (verdict.backend, verdict.status, verdict.reason) == ("cpu", "declined", reason)


def test_a_tensor_whose_memory_was_freed_is_an_error():
    weight = torch.ones(8)
    weight.untyped_storage().resize_(0)
    with kitchen.use("cpu"), pytest.raises(RuntimeError, match="has no memory"):
        kitchen.rms_norm(torch.ones(2, 8), weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [128, 72])
def test_an_output_that_goes_round_the_caches_has_the_same_bits(isa, dtype, width):
    if isa == "generic":
        pytest.skip("it has no such stores")
    generator = torch.Generator().manual_seed(0)
    small = torch.randn(61, 2, 9, width, generator=generator).to(dtype)
    table = torch.randn(9, width // 2, 2, 2, generator=generator)
    repeats = (17 << 20) // small[:, 0].nbytes + 1
    large = small.repeat(repeats, 1, 1, 1)
    for function in (
        lambda x: kitchen.swiglu(x[:, 0], x[:, 1]),
        lambda x: kitchen.add(x[:, 0], x[0, 1, 0]),
        lambda x: kitchen.apply_rope_split_half1(x[:, 0], table),
        lambda x: kitchen.rms_rope1(x[:, 0], table, x[0, 1, 0]),
    ):
        assert torch.equal(function(large), function(small).repeat(repeats, 1, 1))


def test_the_gil_is_released():
    x = torch.ones(1 << 24)
    started, seen = threading.Event(), []

    def watch():
        started.wait()
        seen.append(state)

    interval = sys.getswitchinterval()
    watcher = threading.Thread(target=watch)
    with kitchen.use("cpu"), native.threads(1):
        kitchen.gelu(x)
        watcher.start()
        sys.setswitchinterval(100)  # Now only a call that gives the GIL up lets the watcher run.
        try:
            state = "inside"
            started.set()
            results = [kitchen.gelu(x) for _ in range(3)]  # Freeing one would give it up too.
            state = "after"
        finally:
            sys.setswitchinterval(interval)
    watcher.join()
    assert seen == ["inside"]
    assert len(results) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_second_openmp_runtime_is_loaded():
    kitchen.silu(torch.ones(1 << 20))
    files = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    runtimes = {f for f in files if Path(f).name.startswith(("libgomp", "libomp", "libiomp"))}
    assert len(runtimes) <= 1
