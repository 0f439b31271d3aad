"""Calls under PyTorch's transforms that need more than the torch.library op alone."""

import math

import pytest
import torch
import torch._inductor.config

import kitchen

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:dynamo_pgo")

TABLE = torch.randn(4, 2, 2, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True])
@torch._inductor.config.patch(force_disable_caches=True)
def test_inductor_writes_a_packed_view_at_its_own_offset(dynamic):
    def function(x):
        packed = x * 2
        _, k, v = packed.unbind(2)
        kitchen.apply_rope_(k, v, TABLE)
        return packed + 1

    x = torch.randn(2, 5, 3, 6, 8)
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=True)
    assert torch.equal(compiled(x), function(x))


def test_sizes_may_depend_on_data():
    def function(x, keep, bias, offsets):
        rows = kitchen.rms_adaln(kitchen.add(x[keep], bias), bias, bias)
        rows = kitchen.apply_rope1(kitchen.swiglu(rows, rows), TABLE)
        return rows, kitchen.varlen_positions(offsets, total=offsets[-1].item())

    arguments = (torch.randn(6, 8), torch.arange(6) > 1, torch.randn(8), torch.tensor([0, 2, 5]))
    settings = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(settings):
        results = torch.compile(function, fullgraph=True, backend="aot_eager")(*arguments)
    torch.testing.assert_close(results, function(*arguments), rtol=0, atol=0)


def test_vmap_maps_any_argument_and_has_gradients():
    x, tables = torch.randn(5, 3, 8, requires_grad=True), torch.randn(3, 4, 2, 2)
    mapped = torch.vmap(kitchen.apply_rope1, in_dims=(1, 0), out_dims=1)(x, tables)
    whole = kitchen.apply_rope1(x, tables)
    torch.testing.assert_close(mapped, whole)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (mapped, whole)))
    torch.testing.assert_close(torch.vmap(kitchen.silu)(x), kitchen.silu(x))


def test_vmap_writes_in_place_only_what_it_maps():
    x, tables = torch.randn(3, 8), torch.randn(3, 4, 2, 2)
    expected = kitchen.apply_rope1(x, tables)
    torch.vmap(kitchen.apply_rope1_)(x, tables)
    torch.testing.assert_close(x, expected)
    with pytest.raises(ValueError, match="`x` is written in place, so vmap must map it too"):
        torch.vmap(lambda table: kitchen.apply_rope1_(x, table))(tables)


def test_the_sign_of_a_zero_scalar_does_not_depend_on_earlier_calls():
    for width, alphas in ((101, (0.0, -0.0)), (102, (-0.0, 0.0))):
        for alpha in alphas:
            result = kitchen.add(torch.full((width,), -0.0), torch.ones(width), alpha=alpha)
            assert math.copysign(1, result[0]) == 1


def test_vmap_refuses_an_empty_batch_clearly():
    with pytest.raises(ValueError, match="over an axis of size 0"):
        torch.vmap(kitchen.silu)(torch.ones(0, 8))
