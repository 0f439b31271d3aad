"""What only a GPU can show: streams, graphs and device asserts. These need `--device cuda`."""

import subprocess
import sys

import pytest
import torch

import kitchen


@pytest.fixture
def gpu(device):
    if not device.startswith("cuda"):
        pytest.skip("it needs --device cuda")
    with kitchen.use("cuda"), torch.cuda.device(torch.empty(1, device=device).device):
        yield device


def layer(x, weight):
    hidden = kitchen.linear(kitchen.rms_norm(x), weight).view(1, 2, -1, 64)
    return kitchen.attention(hidden, hidden, hidden, causal=True)


def test_kernels_queue_on_the_current_stream_without_waiting(gpu):
    x, weight = torch.randn(2, 256, 256, device=gpu)
    expected, late, stream = layer(x, weight), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layer(late, weight)  # The allocator now has blocks for this stream.
        torch.cuda._sleep(2_000_000_000)
        found = layer(late.copy_(x), weight)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(found, expected)


def test_a_graph_replays_a_shape_that_was_new_when_it_was_captured(gpu):
    x, weight = torch.randn(2, 256, 256, device=gpu)
    layer(x, weight)  # The first-use check cannot run during a capture.
    x, weight, graph = x[:72].half(), weight.half(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = layer(x, weight)
    x.normal_()
    graph.replay()
    assert torch.equal(found, layer(x, weight))


def test_a_graph_of_a_decoding_step_follows_the_lengths(gpu):
    q, new = torch.randn(2, 8, 64, device=gpu), torch.randn(2, 2, 64, device=gpu)
    k, v = torch.randn(2, 100, 16, 2, 64, device=gpu)
    table, slots = torch.arange(100, device=gpu).view(2, 50), torch.tensor([0, 800], device=gpu)
    lengths, graph = torch.ones_like(slots), torch.cuda.CUDAGraph()

    def step():
        kitchen.store_kv_(new, new, k, v, slots + lengths - 1)
        return kitchen.paged_attention(q, k, v, table, lengths)

    step()
    with torch.cuda.graph(graph):
        found = step()
    lengths.copy_(torch.tensor([800, 70]))
    graph.replay()
    assert torch.equal(found, step())


def test_a_bad_id_trips_a_device_assert(gpu):
    code = f"""
import torch, kitchen
with kitchen.use("cuda"):
    for row in (4, 5):
        ids, table = torch.tensor([row], device="{gpu}"), torch.ones(5, 8, device="{gpu}")
        print(kitchen.embedding(ids, table).sum().item(), flush=True)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0 and result.stdout.startswith("8.0\n"), result.stderr
    assert torch.version.hip or "`ids` must name rows" in result.stdout + result.stderr
