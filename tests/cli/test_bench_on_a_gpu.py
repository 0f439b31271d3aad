"""The benchmark on a stand-in for CUDA: tensors on the CPU, and a simulated stream with events."""

import contextlib
import dataclasses
import functools
import types

import pytest
import torch
import torch._dynamo  # On import it inspects much of what the stand-in replaces.
from torch.overrides import TorchFunctionMode

from kitchen.testing import benchmark
from kitchen.testing.benchmark import Peer, clocks, gauge, machine, matrix_units, tables, targets

CUDA = torch.device("cuda:1")
BRIEF = benchmark.Settings(device=CUDA, without=frozenset({"compile"}), rounds=3, seconds=0)
ROWS = {row.name: row for row in benchmark.rows(device=CUDA)}
HOST, KERNEL = 50e-6, 3e-6


class Gpu(TorchFunctionMode):
    """As a mode, it takes each call of PyTorch for one launch, and keeps the tensors on the CPU."""

    def __init__(self):
        super().__init__()
        self.now = self.idle_at = 0.0
        self.current = 0
        self.calls = []

    def launch(self, host=HOST, kernel=KERNEL):
        self.now += host
        self.idle_at = max(self.idle_at, self.now) + kernel

    def spin(self, cycles):
        assert self.current == CUDA.index
        self.launch(5e-6, cycles / 2e9)

    def synchronize(self, device):
        assert device == CUDA
        self.now = max(self.now, self.idle_at)

    @contextlib.contextmanager
    def device_index(self, index):
        before, self.current = self.current, index
        yield
        self.current = before

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def on_cpu(value):
            return "cpu" if isinstance(value, torch.device) and value == CUDA else value

        self.launch()
        self.calls.append(function)
        return function(*map(on_cpu, args), **{k: on_cpu(v) for k, v in (kwargs or {}).items()})


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()

    class Event:
        def __init__(self, device, *, enable_timing):
            assert (device, enable_timing) == (CUDA, True)

        def record(self, stream):
            assert stream == ("current stream", CUDA)
            gpu.launch(5e-6, 0)
            self.time = gpu.idle_at

        def synchronize(self):
            gpu.now = max(gpu.now, self.time)

        def elapsed_time(self, end):
            assert end.time <= gpu.now
            return 1e3 * (end.time - self.time)

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(clocks, "time", types.SimpleNamespace(perf_counter=lambda: gpu.now))
    monkeypatch.setattr(torch.cuda, "_sleep", gpu.spin)
    monkeypatch.setattr(torch.cuda, "get_device_name", {CUDA: "Stand-in GPU"}.get)
    for name, stand_in in {
        "synchronize": gpu.synchronize,
        "device_index": gpu.device_index,
        "current_stream": lambda device: ("current stream", device),
    }.items():
        monkeypatch.setattr(torch.accelerator, name, stand_in)
    for name, stand_in in {
        "reset_peak_memory_stats": lambda device: None,
        "memory_allocated": lambda device: 0,
        "max_memory_allocated": lambda device: 8 << 20,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(gauge, "_resident_peak", None)
    return gpu


def report_of(gpu, name, **changes):
    row = ROWS[name]
    small = row.shrunk((2, 6, 4, 16))
    with gpu:
        return benchmark.run([dataclasses.replace(row, shape=small, **changes)], BRIEF)


def measure(gpu, name, **changes):
    (result,) = report_of(gpu, name, **changes).results
    assert not result.failed, result.notes
    return result


@pytest.mark.parametrize("count", [1, 32, 1000])
@pytest.mark.parametrize("kernel", [KERNEL, 20 * HOST])
def test_events_time_the_kernels_and_not_their_launches(gpu, kernel, count):
    with gpu.device_index(CUDA.index):
        seconds = clocks.event_clock(CUDA)(lambda: gpu.launch(HOST, kernel), count)
    assert seconds == pytest.approx(count * kernel)


def test_without_a_kernel_that_spins_the_launches_count(gpu, monkeypatch):
    monkeypatch.delattr(torch.cuda, "_sleep")
    assert clocks.event_clock(CUDA)(gpu.launch, 32) == pytest.approx(32 * HOST, rel=0.01)


def test_a_call_that_launches_nothing_takes_some_time(gpu):
    with gpu.device_index(CUDA.index):
        assert clocks.event_clock(CUDA)(lambda: None, 1) > 0


def test_the_hosts_time_leaves_out_the_kernels_and_their_loading(gpu):
    costs = iter([1.0, *[HOST] * 10])
    seconds = clocks.host_clock(CUDA)(lambda: gpu.launch(next(costs), 20 * HOST), 10)
    assert seconds == pytest.approx(10 * HOST)


def test_a_tiny_row_times_the_host(gpu):
    assert measure(gpu, "swiglu tiny").peers["torch.add"].value == pytest.approx(HOST)


@pytest.mark.parametrize(
    "name", ["rms_norm 512x4096 backward", "apply_rope_ Z-Image packed", "logp 256x151936"]
)
def test_a_bandwidth_row_has_the_device_time_of_one_copy(gpu, monkeypatch, name):
    monkeypatch.setattr(benchmark.peers, "_SPLIT_BYTES", 8)
    result = measure(gpu, name)
    assert result.peers["copy"].value == pytest.approx(KERNEL)
    assert "warm" not in result.peers


def test_a_long_row_is_timed_like_any_other(gpu):
    result = measure(gpu, "linear 512x4096x12288")
    assert result.peers["fp32"].value == pytest.approx(KERNEL)
    assert gpu.calls.count(torch.nn.functional.linear) > 32 * BRIEF.rounds


def test_tf32_is_off_during_a_run_and_comes_back(gpu, request):
    matmul, seen = torch.backends.cuda.matmul, []
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = "tf32"
    spy = Peer("spy", "", lambda case: seen.append(matmul.fp32_precision) or {})
    measure(gpu, "linear 512x4096x12288", peers=(spy,))
    assert (seen, matmul.fp32_precision) == (["ieee"], "tf32")


def test_scratch_memory_has_no_allowance_by_threads(gpu):
    result = measure(gpu, "rms_norm 4096x4096 memory")
    assert result.kitchen.value == pytest.approx(8 << 20, abs=1024)
    assert (list(result.peers), result.status) == (["eager"], "not judged")


def test_the_report_names_the_gpu_and_ignores_the_hosts_matrix_units(gpu, monkeypatch):
    monkeypatch.setattr(matrix_units, "_dtypes", lambda: {torch.bfloat16})
    monkeypatch.setattr(machine, "Path", None)  # Its caches do not count either.
    report = report_of(gpu, "linear 4x4096x12288")
    assert tables.heading(report)[0].startswith("Stand-in GPU with ")
    assert not report.machine["matrix_instructions"]
    assert list(report.results[0].peers) == ["stock", "fp32"]
    assert "Target: none here" in tables.markdown(report)
    assert "matrix instructions" not in tables.markdown(report)
    assert [row.name for row in benchmark.rows(device=CUDA)] == list(ROWS)


def test_large_products_and_attention_also_run_on_matrix_units():
    twins = {name for name, row in ROWS.items() if row.target is targets.CUDA_INVARIANT}
    assert {"linear 512x4096x12288 invariant", "attention causal 4096 invariant backward"} <= twins
    assert {ROWS[name].target.on(CUDA, torch.bfloat16).deterministic for name in twins} == {
        "invariant"
    }


@pytest.mark.parametrize(
    ("target", "names"),
    [
        (
            targets.CUDA_BANDWIDTH,
            [
                *("apply_rope1 Wan BSND", "rms_rope1 Z-Image BSND backward"),
                *("rotary Qwen3 512x32+8 backward", "rms_norm 512x4096", "adaln 512x4096 backward"),
                *("swiglu 512x12288", "silu 512x12288 backward"),
            ],
        ),
        (targets.CUDA_LOGP, ["logp 256x151936", "logp 256x151936 backward"]),
        (targets.CUDA_PRODUCT, ["linear 512x4096x12288", "linear 2048x4096x4096 backward"]),
        (targets.CUDA_LAUNCH, ["rms_norm tiny"]),
        (targets.NO_SLOWER, ["rms_norm 1x4096", "swiglu 1x12288", "rotary Qwen3 1x32+8"]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_row_has_the_target_that_fits_it(target, names, dtype):
    assert {ROWS[name].target.on(CUDA, dtype) for name in names} == {target}


def test_every_target_has_its_peers_and_no_portable_one_is_against_tensor_cores():
    for row in ROWS.values():
        limits = row.target.on(CUDA, torch.bfloat16).limits
        needed = {peer for limit in limits for peer in limit.peers} - {"allowed", "torch"}
        assert needed <= {peer.name for peer in row.peers}, row.name
        assert "stock" not in needed or row.target is targets.CUDA_INVARIANT, row.name


def test_strict_passes_over_a_row_without_a_target(gpu, command, monkeypatch):
    report = report_of(gpu, "attention decode 4096")
    assert report.counts == {"met": 0, "missed": 0, "not judged": 1, "failed": 0}
    monkeypatch.setattr(benchmark, "run", lambda *arguments, progress: report)
    assert command("bench", "--strict").code == 0
