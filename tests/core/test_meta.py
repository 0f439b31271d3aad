"""`TensorMeta` against the tensors that PyTorch makes."""

import random

import pytest
import torch

from kitchen.backend import TensorMeta


def random_view(generator):
    """Permute and slice a contiguous tensor."""
    rank = generator.randint(0, 5)
    tensor = torch.empty([generator.randint(1, 5) for _ in range(rank)])
    tensor = tensor.permute(generator.sample(range(rank), rank))
    cuts = [slice(generator.randrange(n), None, generator.randint(1, 2)) for n in tensor.shape]
    return tensor[tuple(cut if generator.random() < 0.4 else slice(None) for cut in cuts)]


def strides_that_matter(shape, strides):
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1]


def test_dense_has_the_layout_of_empty_like():
    generator = random.Random(0)
    for _ in range(2000):
        view = random_view(generator)
        dense, expected = TensorMeta.of(view).dense(), torch.empty_like(view)
        assert (dense.shape, dense.dtype, dense.alignment) == (view.shape, view.dtype, 64)
        assert strides_that_matter(*dense[:2]) == strides_that_matter(
            expected.shape, expected.stride()
        ), (view.shape, view.stride())


def test_dense_gives_an_expanded_axis_memory_and_keeps_the_order_of_the_others():
    generator = random.Random(1)
    for _ in range(500):
        view = random_view(generator)
        axis = generator.randint(0, view.ndim)
        expanded = view.unsqueeze(axis).expand(*view.shape[:axis], 3, *view.shape[axis:])
        dense = TensorMeta.of(expanded).dense()
        offsets = torch.arange(expanded.numel()).as_strided(dense.shape, dense.strides)
        assert offsets.unique().numel() == expanded.numel()
        kept = strides_that_matter(view.shape, offsets.select(axis, 0).stride())
        original = strides_that_matter(view.shape, view.stride())
        assert torch.equal(torch.tensor(kept).argsort(), torch.tensor(original).argsort())


@pytest.mark.parametrize("shape", [(), (5,), (2, 1, 3), (2, 0, 3), (0,)])
def test_contiguous_describes_a_fresh_tensor(shape):
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    meta = TensorMeta.contiguous(shape, torch.bfloat16)
    assert meta == TensorMeta.of(tensor) == meta.dense()
    assert (meta.ndim, meta.numel) == (tensor.ndim, tensor.numel())


def test_alignment_is_the_largest_power_of_two_that_divides_the_address():
    memory = torch.empty(256, dtype=torch.uint8)
    for start in range(130):
        address = memory[start:].data_ptr()
        expected = max(2**power for power in range(7) if address % 2**power == 0)
        assert TensorMeta.of(memory[start:]).alignment == expected
