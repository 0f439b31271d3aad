"""Calls that kernel libraries are known to get wrong, on whichever backend is the default."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import kitchen
from kitchen.backend import ops


@pytest.fixture
def on_default_backend(default_backend):
    """Check that the test made calls, and that `cpu` served them all if it is installed."""
    with kitchen.trace() as calls:
        yield
    assert {call.backend for call in calls} == {default_backend}


def exact_rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], weight.double(), 1e-6)


def exact_rotation(a, b, table):
    """Multiply each pair by its matrix. The last axis of the result holds the new pair."""
    return (table.double() @ torch.stack((a, b), -1).double()[..., None])[..., 0]


def assert_close(found, exact):
    torch.testing.assert_close(found, exact.to(found.dtype))


def test_backward_leaves_a_shared_gradient_unchanged(on_default_backend):
    a, b = (torch.randn(5, 64, requires_grad=True) for _ in "ab")
    weight, g = torch.randn(64, requires_grad=True), torch.randn(5, 64)
    before = g.clone()
    (kitchen.rms_norm(a, weight) + b).backward(g)
    assert torch.equal(g, before)
    assert torch.equal(b.grad, before)
    expected = torch.autograd.grad(exact_rms_norm(a, weight), (a, weight), before.double())
    torch.testing.assert_close((a.grad, weight.grad), expected)


def test_rope_with_a_table_for_each_batch_row(on_default_backend):
    q, k = torch.randn(3, 4, 5, 16), torch.randn(3, 2, 5, 16)
    table = torch.randn(3, 1, 5, 8, 2, 2)
    for x, found in zip((q, k), kitchen.apply_rope(q, k, table), strict=True):
        assert_close(found, exact_rotation(x[..., 0::2], x[..., 1::2], table).flatten(-2))


def test_in_place_partial_rms_rope_with_fewer_key_heads(on_default_backend):
    q, k = torch.randn(1, 2, 4, 64), torch.randn(1, 2, 2, 64)
    table, q_scale, k_scale = torch.randn(1, 2, 1, 16, 2, 2), torch.randn(64), torch.randn(64)
    normed = exact_rms_norm(q, q_scale), exact_rms_norm(k, k_scale)
    results = kitchen.rms_rope_split_half_(q, k, table, q_scale, k_scale, rot_dim=32)
    for target, result, x in zip((q, k), results, normed, strict=True):
        assert result is target
        rotated = exact_rotation(x[..., :16], x[..., 16:32], table)
        assert_close(target, torch.cat((*rotated.unbind(-1), x[..., 32:]), -1))


def test_a_view_whose_offsets_pass_32_bits(on_default_backend):
    # Of these 4 GiB, only the three pages that are touched ever exist.
    memory = torch.frombuffer(mmap.mmap(-1, 2 * (2**31 + 8)), dtype=torch.bfloat16)
    view = memory.as_strided((3, 8), (2**30, 1))
    x, weight, table = torch.randn(3, 8).bfloat16(), torch.randn(8), torch.randn(4, 2, 2)
    view.copy_(x)
    assert_close(kitchen.rms_norm(view, weight), exact_rms_norm(x, weight))
    kitchen.apply_rope1_(view, table)
    assert_close(view.clone(), exact_rotation(x[:, 0::2], x[:, 1::2], table).flatten(-2))


def test_fullgraph_forward_and_backward_with_a_changing_batch_size(on_default_backend, compiled):
    counter = CompileCounterWithBackend("inductor")
    function = compiled(kitchen.rms_norm, backend=counter)
    weight = torch.randn(16, requires_grad=True)
    for batch in (2, 3, 5, 17):
        x, grad = torch.randn(batch, 16, requires_grad=True), torch.randn(batch, 16)
        found, exact = function(x, weight), exact_rms_norm(x, weight)
        assert_close(found, exact)
        torch.testing.assert_close(
            torch.autograd.grad(found, (x, weight), grad),
            torch.autograd.grad(exact, (x, weight), grad.double()),
        )
    assert counter.frame_count == 2  # One graph for the first size, and one for all others.


def test_eight_threads_under_different_use_blocks(add_backend, default_backend):
    names = [default_backend, *(f"thread_{number}" for number in range(7))]
    for name in names[1:]:
        add_backend(name, ops.rms_norm, priority=-10)
    x, weight = torch.randn(40, 64), torch.randn(64)
    exact = exact_rms_norm(x, weight)
    together = threading.Barrier(len(names), timeout=60)

    def work(name):
        results = []
        with kitchen.use(name), kitchen.trace() as calls:
            for rows in range(1, 41):
                together.wait()
                results.append(kitchen.rms_norm(x[:rows], weight))
        return [call.backend for call in calls], results

    with ThreadPoolExecutor(len(names)) as pool:
        for name, (chosen, results) in zip(names, pool.map(work, names), strict=True):
            assert chosen == [name] * 40
            for result in results:
                assert_close(result, exact[: len(result)])


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_make_fx_records_the_call(on_default_backend, x, tracing_mode):
    weight, other = torch.randn(8), torch.randn(3, 8)
    graph = make_fx(lambda x, w: kitchen.rms_norm(x, w), tracing_mode=tracing_mode)(x, weight)
    targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    assert targets == [torch.ops.kitchen.rms_norm.default]
    assert_close(graph(other, weight), exact_rms_norm(other, weight))


@pytest.mark.parametrize("mode", ["use", "deterministic"])
@pytest.mark.parametrize(
    "way", ["eager", "compiled", "checkpointed", "reentrant", "compiled checkpoint"]
)
def test_a_mode_holds_when_backward_runs_outside_its_block(
    add_backend, understudy, default_backend, compiled, x, mode, way
):
    def layer(x):
        return kitchen.rms_norm(kitchen.rms_norm(x))

    def checkpointed(x):
        return checkpoint(layer, x, use_reentrant=way == "reentrant")

    add_backend("eager_to_serve", *ops, priority=500)  # It gets any call that has lost the mode.
    function = layer if way in ("eager", "compiled") else checkpointed
    function = compiled(function) if "compiled" in way else function
    expected = "cpu" if default_backend == "cpu" else understudy
    with kitchen.use(expected) if mode == "use" else kitchen.deterministic():
        loss = function(x.requires_grad_()).sum()
    with kitchen.trace() as calls:
        loss.backward()
    assert {call.backend for call in calls} == {expected}
    recomputed = set() if way in ("eager", "compiled") else {"rms_norm"}
    assert {call.op for call in calls} == {"rms_norm_backward", *recomputed}
