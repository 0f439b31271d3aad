"""Seeded tensors, and comparisons that see every bit."""

import numpy as np
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def tensors(dtype, *shapes, mean=0.0, spread=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(shape, generator=generator) * spread + mean for shape in shapes]
    return [value.to(dtype).requires_grad_() for value in values]


def indices(count, *shape):
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(0))


def transposed(tensor):
    """Return the same values, with the last two axes swapped in memory."""
    return tensor.detach().mT.contiguous().mT.requires_grad_()


def wide(tensor):
    return None if tensor is None else tensor.detach().float().numpy()


def rounded(array, dtype):
    return wide(torch.from_numpy(array).to(dtype))


def assert_same(result, expected):
    """The result is a model's fp32 array, rounded once."""
    found, expected = wide(result), rounded(np.array(expected, order="C"), result.dtype)
    np.testing.assert_array_equal(found, expected.reshape(found.shape))
    numbers = ~np.isnan(found)
    assert (np.signbit(found) == np.signbit(expected.reshape(found.shape)))[numbers].all()


def same_bits(a, b):
    """Unlike `torch.equal`, this tells the zeros apart, and a NaN equals itself."""
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.detach().view(integer), b.detach().view(integer))


def with_gradients(results, inputs, grads):
    """Return the results of a call, followed by the gradients of its inputs."""
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *torch.autograd.grad(results, inputs, grads)]
