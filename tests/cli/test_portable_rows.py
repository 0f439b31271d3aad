"""The rows of products, attention and tokens, at small shapes."""

import dataclasses

import pytest
import torch

import kitchen
from kitchen.backend import PORTABLE, Kernel, ops
from kitchen.testing import benchmark
from kitchen.testing.benchmark import MemoryWorkload, Peer, machine, matrix_units, targets

BRIEF = benchmark.Settings(without=frozenset({"compile"}), threads=1, rounds=2, seconds=0)
ROWS = {row.name: row for row in benchmark.rows() if row.target.deterministic}


def measure(name, settings=BRIEF, **changes):
    row = ROWS[name]
    small = row.shrunk((2, 6, 4, 16))
    (result,) = benchmark.run(
        [dataclasses.replace(row, **{"shape": small, **changes})], settings
    ).results
    return result


@pytest.mark.parametrize("name", [n for n, r in ROWS.items() if not isinstance(r, MemoryWorkload)])
def test_each_row_runs_with_all_the_peers_that_its_target_needs(name):
    result = measure(name)
    assert result.notes == {}
    assert {name.partition(".")[0] for name in result.kernels} == {"cpu"}
    needed = {peer for limit in result.target.limits for peer in limit.peers}
    assert needed <= {peer.name for peer in ROWS[name].peers}
    assert needed - {"compile"} <= set(result.peers)


def test_a_kernel_without_the_guarantee_does_not_serve(add_backend):
    add_backend("quick", Kernel(ops.causal_softmax, ops.causal_softmax.reference))
    assert measure("causal_softmax 32x512x512").kernels == ("cpu",)
    assert measure("causal_softmax 32x512x512", target=targets.NO_SLOWER).kernels == ("quick",)


def spy(calls, note):
    def linear(x, weight):
        calls.append(note(x, weight))
        return torch.nn.functional.linear(x, weight)

    return {"spy": linear}


def test_the_fp32_peer_gets_copies_that_were_made_beforehand():
    calls = []
    spellings = spy(calls, lambda x, weight: (x.dtype, weight.dtype, weight.data_ptr()))
    result = measure("linear 512x4096x12288", spellings=spellings, peers=(benchmark.peers.FP32,))
    assert result.peers["fp32"].samples == result.kitchen.samples == len(calls) == 2
    assert [call[:2] for call in set(calls)] == [(torch.float32, torch.float32)]


def test_streamed_weights_come_round_only_after_more_bytes_than_the_caches_hold(monkeypatch):
    assert machine.beyond_the_caches(BRIEF.device) >= 512 << 20
    monkeypatch.setattr(machine, "beyond_the_caches", lambda device: 7 * 16 * 4 * 2)
    calls = []
    spellings = spy(calls, lambda x, weight: weight.data_ptr())

    def entries(case):
        for _ in range(7):
            case.bind(spellings["spy"])()
            case.in_turn(spellings["spy"])()
        return {}

    measure("linear 1x4096x12288", peers=(Peer("spy", "", entries),))
    assert len(set(calls)) == 7
    assert calls[:7] == calls[7:]


def test_the_peak_counts_what_the_first_call_held(add_backend):
    def wasteful(scores):
        return ops.causal_softmax.reference(scores + 0 * len(b"x" * (40 << 20)))

    kernel = Kernel(ops.causal_softmax, wasteful, guarantee=PORTABLE)
    add_backend("wasteful", kernel)
    peak = measure("causal_softmax 32x512x512").peak_bytes
    if peak is None:
        pytest.skip("the gauge does not work here")
    assert peak == pytest.approx(40 << 20, abs=4 << 20)


def test_the_unfused_ops_hold_the_logits_and_their_gradient():
    result = measure("linear_logp 4096x151936 backward memory", shape=(256, 16, 32768))
    if result.status == "not judged":
        pytest.skip(result.notes["Kitchen"])
    assert list(result.peers) == ["unfused"]
    assert result.peers["unfused"].value == pytest.approx(2 * 256 * 32768 * 4, rel=0.15)


def test_attention_that_holds_the_scores_misses_its_memory_target():
    name, shape = "attention causal 8192 memory", (512, 16)
    portable = measure(name, shape=(2048, 16))
    if portable.status == "not judged":
        pytest.skip(portable.notes["Kitchen"])
    assert portable.status == "met"
    target = dataclasses.replace(targets.ATTENTION_MEMORY, deterministic=None)
    with kitchen.use("reference"):
        assert measure(name, shape=shape, target=target).status == "missed"


@pytest.mark.parametrize(
    ("capability", "dtypes"),
    [
        ("amx_bf16", [torch.bfloat16]),
        ("avx512_bf16", [torch.bfloat16]),
        ("bf16", [torch.bfloat16]),
        ("amx_fp16", [torch.float16]),
        ("avx512_f", []),
    ],
)
def test_matrix_instructions_apply_to_their_own_dtype(monkeypatch, capability, dtypes):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {capability: True})
    floats = (torch.bfloat16, torch.float16, torch.float32)
    assert [dtype for dtype in floats if matrix_units.apply_to(dtype, BRIEF.device)] == dtypes
    assert matrix_units.present() == bool(dtypes)


@pytest.mark.parametrize("present", [False, True])
def test_matrix_instructions_are_off_for_the_judged_peer_and_on_for_another(monkeypatch, present):
    monkeypatch.setattr(matrix_units, "_dtypes", lambda: {torch.bfloat16} if present else set())
    for peer, expected in ((matrix_units.STOCK, {not present}), (matrix_units.MATRIX, {True})):
        calls = []
        spellings = spy(calls, lambda x, weight: torch.backends.mkldnn.enabled)
        measure("linear 4x4096x12288", spellings=spellings, peers=(peer,))
        assert set(calls) == (expected if present or peer is matrix_units.STOCK else set())
        assert torch.backends.mkldnn.enabled

    extra = {row.name: row for row in benchmark.rows() if row.target == targets.DEFAULT_MODE}
    assert ("linear 512x4096x12288 default backward" in extra) == present
    assert all(row.peers == (matrix_units.MATRIX,) for row in extra.values())
