"""`torch.compile` and `torch.export`."""

import io

import pytest
import torch

import kitchen
from kitchen.backend import ops


class Layer(torch.nn.Module):
    """One op of each family."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        normed, total = kitchen.add_rms_norm(x, x, self.weight)
        cos, sin = kitchen.rotary_tables(torch.arange(x.shape[0]), 8)
        q, k = kitchen.rotary(normed, total, cos, sin)
        return kitchen.add(kitchen.swiglu(q, k), self.weight, alpha=2.0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_layer_has_the_bits_of_eager(compiled, dynamic):
    layer = Layer()
    x = torch.randn(8, 5).T.requires_grad_()

    def results(function):
        y = function(x)
        return y, *torch.autograd.grad(y, (x, layer.weight), y.detach())

    found = results(compiled(layer, dynamic=dynamic))
    torch.testing.assert_close(found, results(layer), rtol=0, atol=0)


def test_a_scalar_that_changes_is_not_baked_in(compiled, x):
    function = compiled(lambda x, eps: kitchen.rms_norm(x, eps=eps))
    for eps in (0.1, 0.2, 0.3):
        assert torch.equal(function(x, eps), kitchen.rms_norm(x, eps=eps))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_in_place_on_views_of_a_packed_buffer(compiled, compiler):
    def rotate(packed, table):
        kitchen.apply_rope_(packed[:, 0], packed[:, 1], table)

    packed, table = torch.randn(5, 3, 8), torch.randn(4, 2, 2)
    expected = packed.clone()
    rotate(expected, table)
    compiled(rotate, backend=compiler)(packed, table)
    assert torch.equal(packed, expected)


def test_the_backend_is_chosen_when_compiled_code_runs(compiled, add_backend, served, x):
    function = compiled(kitchen.silu)
    function(x)
    add_backend("vendor", ops.silu)
    assert served(function, x) == "vendor"


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_is_saved_loaded_and_run_at_another_size(x, strict):
    layer = Layer()
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(layer, (x,), dynamic_shapes=shapes, strict=strict)
    assert torch.ops.kitchen.rotary.default in [node.target for node in program.graph.nodes]
    stored = io.BytesIO()
    torch.export.save(program, stored)
    stored.seek(0)
    other = torch.randn(7, 8)
    assert torch.equal(torch.export.load(stored).module()(other), layer(other))


def test_compiled_autograd_takes_a_backward_pass_whole(x):
    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(kitchen.rms_norm(leaf).sum(), leaf)
    loss = kitchen.rms_norm(leaf).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert torch.equal(leaf.grad, expected)
