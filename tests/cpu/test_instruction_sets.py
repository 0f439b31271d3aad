"""Every instruction set gives the recorded bits, at any number of threads."""

import platform
import subprocess
import sys

import pytest
import torch

import kitchen
import kitchen.testing
from cpu import native


@pytest.mark.slow
def test_the_recorded_digests_are_reproduced(isa):
    """The conformance test does this for the best instruction set."""
    report = kitchen.testing.check(isa, checks=("memory", "portable"))
    report.assert_passed()
    assert all(summary.passed for summary in report.kernels.values())


def large_results():
    """Run every op forward and backward, on enough data for each of 7 threads to get some."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).bfloat16().requires_grad_()

    x, y = random(2, 9, 150, 136), random(2, 150, 9, 136).transpose(1, 2)
    weight, table = random(136), random(2, 1, 150, 68, 2, 2)
    rows, matrix, ids = random(130, 136), random(300, 136), torch.arange(2700) * 7 % 300
    q, k, v = random(2, 4, 70, 24), random(2, 2, 130, 24), random(2, 2, 130, 24)
    kept = torch.arange(130) >= torch.tensor([[0], [9]])
    offsets = torch.tensor([[0, 1, 70], [0, 60, 130]])
    calls = [
        (kitchen.add_rms_norm, x, y, weight),
        (kitchen.layer_norm, y, weight, random(136)),
        (kitchen.adaln, x, random(2, 1, 1, 136), random(9, 1, 136)),
        (kitchen.rms_adaln, x, y, y),
        (kitchen.add_layer_norm, x.mT, y.mT, random(150), random(150)),
        (kitchen.silu, y),
        (kitchen.gelu, x.mT),
        (kitchen.swiglu, x, y),
        (kitchen.geglu, x, y),
        (kitchen.add, x, weight),
        (kitchen.apply_rope, x, y, table),
        (kitchen.rms_rope_split_half, x, y, table, weight),
        (kitchen.rotary, x, y, random(150, 40), random(150, 40)),
        (lambda positions: kitchen.rotary_tables(positions, 72), random(3000)),
        (kitchen.linear, rows, matrix, random(300)),
        (kitchen.linear, random(1, 520), random(1100, 520)),
        (kitchen.gemm, random(3, 520), random(520, 1100)),
        (kitchen.gemm, x[0, :, :40], y[0, :, :50].mT, random(50)),
        (kitchen.det_gemm, rows, matrix.T),
        (lambda *qkv: kitchen.attention(*qkv, key_padding_mask=kept, causal=True), q, k, v),
        (kitchen.attention, random(1, 4, 1, 64), random(1, 2, 1500, 64), random(1, 2, 1500, 64)),
        (
            lambda *qkv: kitchen.attention_varlen(*qkv, *offsets, causal=True),
            *(tensor[0].transpose(0, 1) for tensor in (q, k, v)),
        ),
        (kitchen.prefix_shared_attention, q[None], k[:1], v[:1], k[None], v[None]),
        (kitchen.causal_softmax, x),
        (lambda table: kitchen.embedding(ids, table), matrix),
        (lambda logits: kitchen.logp(logits, ids.view(2, 9, 150) % 136, return_entropy=True), y),
        (lambda logits: kitchen.logp(logits, ids[:1]), random(1, 150_000)),
        (lambda *both: kitchen.linear_logp(*both, ids[:30]), random(30, 24), random(9001, 24)),
    ]
    for function, *inputs in calls:
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        yield from results
        yield from torch.autograd.grad(results, inputs, [result.detach() for result in results])


@pytest.fixture(scope="module")
def on_one_thread():
    with native.instruction_set("generic"), kitchen.use("generic"), native.threads(1):
        return list(large_results())


@pytest.mark.parametrize("count", [1, 2, 7])
def test_threads_change_no_bit(on_one_thread, isa, count):
    with native.threads(count), kitchen.trace() as calls:
        results = list(large_results())
    assert {call.backend for call in calls} == {isa}
    assert all(torch.equal(a, b) for a, b in zip(results, on_one_thread, strict=True))


def test_subnormals_are_kept_whatever_the_caller_has_set(isa):
    tiny = torch.full((200_000,), 2.0**-140)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        result = kitchen.add(tiny, tiny)
        still_flushing = (tiny[:1] + tiny[:1]).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)
    assert (result == 2.0**-139).all()
    assert still_flushing


def test_the_list_matches_the_cpu():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if platform.machine() in ("aarch64", "arm64"):
        capability = "neon"
    assert capability in [*native.INSTRUCTION_SETS, "default"]
    assert native.INSTRUCTION_SETS[-1] == "generic"


@pytest.mark.parametrize(
    ("forced", "expected"),
    [("generic", "available generic kernels"), ("mmx", "KITCHEN_CPU_ISA is 'mmx', but must be")],
)
def test_the_environment_forces_an_instruction_set(monkeypatch, forced, expected):
    monkeypatch.setenv("KITCHEN_CPU_ISA", forced)
    code = "import kitchen\nfor b in kitchen.backends(): print(b.status, b.reason or b.description)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert expected in output
