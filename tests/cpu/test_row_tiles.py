"""Norms turn transposed and channels-first rows in tiles. That changes no bit."""

import pytest
import torch

import kitchen
from cpu import native
from cpu.bits import same_bits

# In memory order: batch, channels, positions. They lie on both sides of a block and of a tile.
SHAPES = [(1, 70, 131), (3, 33, 49), (2, 5, 40), (2, 64, 3), (1, 128, 64), (1, 16400, 9)]


def channels_first(generator, dtype, shape, skipped):
    batch, channels, positions = shape
    memory = torch.randn(batch, channels, positions + skipped, generator=generator).to(dtype)
    return memory[..., skipped:].mT


def results(function, inputs, upstream):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return *outputs, *torch.autograd.grad(outputs, inputs, upstream[: len(outputs)])


def pairs(dtype):
    """Yield the results of strided inputs, each with those of contiguous copies."""
    generator = torch.Generator().manual_seed(0)
    for index, shape in enumerate(SHAPES):
        x, y, *upstream = (channels_first(generator, dtype, shape, index * n) for n in range(4))
        weight, scale = y[0, 0].contiguous(), y[:, :1].contiguous()
        for function, *inputs in [
            (kitchen.rms_norm, x),
            (kitchen.layer_norm, y, weight, weight),
            (kitchen.add_rms_norm, x, y, weight),
            (kitchen.add_layer_norm, x.contiguous(), y, weight, weight),
            (kitchen.adaln, x, scale, scale),
            (kitchen.rms_adaln, y, x, x),
        ]:
            copies = ([tensor.contiguous() for tensor in group] for group in (inputs, upstream))
            found, expected = results(function, inputs, upstream), results(function, *copies)
            yield from zip(found, expected, strict=True)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_turned_rows_have_the_bits_of_contiguous_ones(isa, dtype, threads):
    with native.threads(threads):
        for found, expected in pairs(dtype):
            assert same_bits(found, expected)
