"""The quantizers of the float formats give their references' bits, for every input there is."""

import math

import pytest
import torch

import kitchen
from cpu import native
from cpu.bits import FLOATS
from cpu.test_large_offsets import far_apart
from kitchen import quant
from kitchen.ops.quant.blocks import swizzled
from kitchen.testing.memory import bits, is_real

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SCALES = [1.0, 0.0123, -3.0, 0.0, 1e-41, 3e37, math.inf, math.nan]
CODES = torch.arange(256, dtype=torch.uint8)


def every(dtype):
    """Return all 16-bit numbers, or in fp32 those of bf16 and their two neighbours."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype == torch.float32:
        return torch.cat([(patterns << 16) + step for step in (-1, 0, 1)]).view(dtype)
    return patterns.to(torch.int16).view(dtype)


def in_blocks(dtype):
    """Give each number a block of its neighbours, and one of numbers up to 2^14 times its size."""
    numbers = every(dtype)
    stride = 56 * (8 if dtype == torch.float16 else 1)
    return torch.cat([numbers, numbers[torch.arange(len(numbers)) * (stride + 1) % len(numbers)]])


def assert_reference_bits(function, *arguments, **options):
    def canonical(result):
        return result.masked_fill(result.isnan(), math.nan) if is_real(result.dtype) else result

    found = function(*arguments, **options)
    with kitchen.use("reference"):
        needed = function(*arguments, **options)
    pairs = zip(found, needed, strict=True) if isinstance(found, tuple) else [(found, needed)]
    for result, reference in pairs:
        assert result.dtype == reference.dtype
        assert torch.equal(bits(result), bits(canonical(reference)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fp8", FP8)
def test_every_number_to_fp8(isa, dtype, fp8):
    x = every(dtype)
    for scale in SCALES:
        assert_reference_bits(quant.quantize_per_tensor_fp8, x, torch.tensor(scale), fp8)
    for noise in (0, 1, 128, 255):
        rng = torch.full(x.shape, noise, dtype=torch.uint8)
        assert_reference_bits(quant.stochastic_rounding_fp8, x, rng, fp8)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_number_in_a_block(isa, dtype):
    x = in_blocks(dtype).view(-1, 512)
    assert_reference_bits(quant.quantize_mxfp8, x)
    for index, scale in enumerate(SCALES):
        assert_reference_bits(quant.quantize_nvfp4, x, torch.tensor(scale), hi_first=index % 2 > 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_code_with_every_scale(isa, dtype):
    rows = CODES.expand(256, 256).contiguous()

    exponents = swizzled(rows.T[:, :8])
    assert_reference_bits(quant.dequantize_mxfp8, rows.view(FP8[0]), exponents, dtype)
    for index, scale in enumerate(map(torch.tensor, SCALES)):
        stored = swizzled(rows.T[:, :32])
        assert_reference_bits(quant.dequantize_nvfp4, rows, scale, stored, dtype, index % 2 > 0)
        for fp8 in FP8:
            assert_reference_bits(quant.dequantize_per_tensor_fp8, CODES.view(fp8), scale, dtype)


@pytest.mark.parametrize("count", [1, 7])
def test_rows_are_shared_among_threads(isa, count):
    x = torch.randn(259, 1101, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale = torch.tensor(0.002)
    with native.threads(count):
        assert_reference_bits(quant.quantize_nvfp4, x, scale, pad_16x=True)
        assert_reference_bits(quant.quantize_mxfp8, x, pad_32x=True)
        codes, stored = quant.quantize_nvfp4(x, scale, pad_16x=True)
        assert_reference_bits(quant.dequantize_nvfp4, codes, scale, stored)
        assert_reference_bits(quant.dequantize_mxfp8, *quant.quantize_mxfp8(x, pad_32x=True))


@pytest.mark.parametrize("axis", [0, 1])
def test_an_input_may_reach_past_two_to_the_31(isa, axis):
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale, far = torch.tensor(0.01), far_apart(x, axis)
    assert_reference_bits(quant.quantize_per_tensor_fp8, far, scale)
    assert_reference_bits(quant.quantize_nvfp4, far, scale)
    assert_reference_bits(quant.quantize_mxfp8, far)
    codes, stored = quant.quantize_mxfp8(x)
    assert_reference_bits(quant.dequantize_mxfp8, far_apart(codes, axis), stored)
    assert_reference_bits(quant.dequantize_per_tensor_fp8, far_apart(codes, axis), scale)


ROUND_TRIPS = {
    "fp8": lambda x, s: quant.dequantize_per_tensor_fp8(quant.quantize_per_tensor_fp8(x, s), s),
    "nvfp4": lambda x, s: quant.dequantize_nvfp4((q := quant.quantize_nvfp4(x, s))[0], s, q[1]),
    "mxfp8": lambda x, s: quant.dequantize_mxfp8(*quant.quantize_mxfp8(x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_result_may_reach_past_two_to_the_31(name):
    """Each writes up to 6 GiB. The rows of x overlap, so that it takes no memory."""
    rows, width = 2**16 + 9, 2**15
    values = torch.randn(rows + width, generator=torch.Generator().manual_seed(0)).bfloat16()
    x, scale = values.as_strided((rows, width), (1, 1)), torch.tensor(0.01)
    with kitchen.use("cpu"):
        assert torch.equal(ROUND_TRIPS[name](x, scale)[-9:], ROUND_TRIPS[name](x[-9:], scale))
