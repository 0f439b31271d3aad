"""Every op, with each argument sharded along each axis in turn, against the op on whole tensors."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_leaves

import kitchen
from kitchen.backend import ops
from kitchen.distributed.axes import AXES
from kitchen.testing.suite import samples_of


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def run(op, function, arguments):
    """Return the results, and then the gradients, as whole tensors."""
    leaves = [x for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]
    leaves = [x.requires_grad_() for x in leaves] if op.backward else []
    results = [x for x in tree_leaves(function(**arguments)) if x is not None]
    whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in results]
    if leaves:
        loss = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in whole)
        found = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
        whole += [x.full_tensor() if isinstance(x, DTensor) else x for x in found]
    return [x.detach().float() for x in whole], len(results)


def every_axis(group, name):
    op, mesh = ops[name], DeviceMesh.from_group(group, "cpu")
    valid = samples_of(op).valid
    for sample in ([each for each in valid if each.varied] or valid)[:2]:
        dtype = sample.dtypes[0]
        sizes = {axis.name: axis.size + axis.size % 2 for axis in sample.axes}
        expected, count = run(op, sample.function, sample.build(dtype, sizes=sizes))
        given = sample.build(dtype, sizes=sizes)
        tensors = {key: x for key, x in given.items() if torch.is_tensor(x)}
        choices = [(key, axis) for key, x in tensors.items() for axis in range(x.ndim)]
        for chosen, axis in choices if name in AXES else choices[:1]:
            placed = {
                key: spread(x, mesh, Shard(axis) if key == chosen else Replicate())
                for key, x in tensors.items()
            }
            try:
                found, _ = run(op, sample.function, given | placed)
            except ValueError as error:
                assert op.writes and "is written in place as" in str(error)
                continue
            torch.testing.assert_close(
                found[:count], expected[:count], rtol=0, atol=0, equal_nan=True
            )
            torch.testing.assert_close(found[count:], expected[count:], rtol=1e-4, atol=1e-4)


def in_portable_mode(group, name):
    with kitchen.deterministic("portable"):
        every_axis(group, name)


PUBLIC = {*kitchen.__all__, *kitchen.quant.__all__}
OWN = [op.name for op in ops if op.samples and PUBLIC.intersection(op.functions)]


@pytest.mark.parametrize("name", OWN)
def test_any_sharding_gives_the_whole_result_or_an_error(ranks, name):
    ranks.run(2, in_portable_mode, name)


def on_shards(group):
    mesh = DeviceMesh("cpu", torch.arange(8).view(4, 2))
    torch.manual_seed(0)
    q, k, x, weight = (torch.randn(s) for s in [(4, 4, 5, 8), (4, 2, 5, 8), (4, 3, 6), (10, 6)])
    heads = [spread(each, mesh, Shard(0), Shard(1)) for each in (q, k, k)]
    factors = spread(x, mesh, Shard(0), Replicate()), spread(weight, mesh, Replicate(), Shard(0))
    with kitchen.deterministic(), CommDebugMode() as traffic:
        attended, product = kitchen.attention(*heads, causal=True), kitchen.linear(*factors)
    assert traffic.get_total_counts() == 0
    assert (attended.placements, product.placements) == ((Shard(0), Shard(1)), (Shard(0), Shard(2)))
    with kitchen.deterministic():
        assert torch.equal(attended.full_tensor(), kitchen.attention(q, k, k, causal=True))
        assert torch.equal(product.full_tensor(), kitchen.linear(x, weight))


def test_free_axes_stay_sharded_on_a_mesh_of_two_dimensions(ranks):
    ranks.run(8, on_shards)


def special_cases(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    torch.manual_seed(0)
    x, table = torch.randn(1, 2, 4, 8), torch.randn(1, 1, 8, 4, 2, 2)
    rotated = kitchen.apply_rope1(spread(x, mesh, Shard(2)), spread(table, mesh, Shard(2)))
    assert torch.equal(rotated.full_tensor(), kitchen.apply_rope1(x, table))

    tables, scale = table[:, :, :1], torch.rand(4, 8)  # One norm spans the sharded heads.
    whole = [spread(each, mesh, Replicate()) for each in (tables, scale)]
    normed = kitchen.rms_rope1(spread(x, mesh, Shard(2)), *whole)
    assert torch.equal(normed.full_tensor(), kitchen.rms_rope1(x, tables, scale))

    partial = DTensor.from_local(x, mesh, [Partial()])
    assert torch.equal(kitchen.silu(partial).full_tensor(), kitchen.silu(x + x))
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="in its own order"):
        kitchen.silu(partial)
    with pytest.raises(TypeError, match="`weight` is a plain tensor, but must be a DTensor"):
        kitchen.rms_norm(spread(x, mesh, Shard(1)), torch.ones(8))
    with pytest.raises(ValueError, match=r"`weight` has shape \[4, 4\], but must be \[N, 8\]"):
        kitchen.linear(spread(x, mesh, Shard(3)), spread(torch.ones(4, 4), mesh, Replicate()))

    # PyTorch's product leaves the gradient of its replicated input as a partial sum.
    leaf, matrix = spread(x[0, 0], mesh, Replicate()).requires_grad_(), torch.randn(8, 6)
    (kitchen.silu(leaf) @ spread(matrix, mesh, Shard(1))).full_tensor().square().sum().backward()
    whole = x[0, 0].clone().requires_grad_()
    (torch.nn.functional.silu(whole) @ matrix).square().sum().backward()
    torch.testing.assert_close(leaf.grad.full_tensor(), whole.grad)


def test_long_tables_partial_sums_and_misfits(ranks):
    ranks.run(2, special_cases)


def rows_on_two_dimensions(group):
    mesh = DeviceMesh("cpu", torch.arange(8).view(4, 2))
    x, norm = (
        torch.randn(4, 2, 8, generator=torch.Generator().manual_seed(0)),
        kitchen.nn.RMSNorm(8),
    )
    with kitchen.invariant_gradients(norm):
        norm(x).sum().backward()
    expected = norm.weight.grad
    norm.weight = torch.nn.Parameter(spread(norm.weight.detach(), mesh, Replicate(), Replicate()))
    with kitchen.invariant_gradients(norm):
        norm(spread(x, mesh, Shard(0), Shard(1))).to_local().sum().backward()
    assert torch.equal(norm.weight.grad.to_local(), expected)


def test_an_invariant_gradient_sums_over_every_dimension_that_shards_the_rows(ranks):
    ranks.run(8, rows_on_two_dimensions)


def miscounted(group):
    mesh, x = DeviceMesh.from_group(group, "cpu"), torch.ones(2, 8)
    norm = kitchen.nn.RMSNorm(8)
    norm.weight = torch.nn.Parameter(spread(norm.weight.detach(), mesh, Replicate()))
    with (
        pytest.raises(RuntimeError, match="over the same ranks"),
        kitchen.invariant_gradients(norm),
    ):
        for placement in (Shard(0), Replicate()):
            norm(spread(x, mesh, placement)).to_local().sum().backward()
    with pytest.raises(RuntimeError, match="from autograd"), kitchen.invariant_gradients(norm):
        kitchen.rms_norm(x, norm.weight.to_local(grad_placements=[Partial()])).sum().backward()

    layer = torch.nn.Linear(8, 8)
    with pytest.raises(ValueError, match="the same call"), kitchen.invariant_gradients(layer):
        rows = x[group.rank() :]
        kitchen.distributed.column_parallel_linear(rows, layer.weight, group=group).sum().backward()

    rotated = spread(torch.ones(1, 2, 4, 8), mesh, Shard(1))
    product = rotated * spread(torch.ones(8), mesh, Replicate()).requires_grad_()
    kitchen.apply_rope1_(rotated, spread(torch.ones(1, 1, 4, 4, 2, 2), mesh, Replicate()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.to_local().sum().backward()


def test_gradients_that_would_be_wrong_are_refused(ranks):
    ranks.run(2, miscounted)
