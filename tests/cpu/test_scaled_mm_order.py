"""The products of NVFP4 and MXFP8 have the bits of a model written from docs/float-formats.md."""

import numpy as np
import pytest
import torch

import kitchen
from cpu import native
from cpu.bits import assert_same, same_bits
from cpu.order_model import F, column_sum, fma
from cpu.test_large_offsets import far_apart
from kitchen import quant

E4M3 = torch.float8_e4m3fn
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(E4M3).float().numpy()
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
POWERS = np.array([0, *(2.0**exponent for exponent in range(-126, 128)), np.nan], F)
TENSOR_SCALES = (F(0.013), F(-0.7))


def swizzled(scales):
    height, tiles = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4)
    r, c = np.indices(scales.shape)
    stored = np.zeros(height * tiles * 4, np.uint8)
    stored[(r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return torch.from_numpy(stored)


class Nvfp4:
    nan_scale = 0x7F

    @staticmethod
    def random(rows, depth, seed):
        draw = np.random.default_rng(seed).integers
        scales = draw(127, size=(rows, depth // 16)) + 128 * draw(2, size=(rows, depth // 16))
        return draw(256, size=(rows, depth // 2), dtype=np.uint8), scales.astype(np.uint8)

    @staticmethod
    def product(a, b, bias, dtype, place=lambda tensor: tensor):
        codes = [place(torch.from_numpy(side[0])) for side in (a, b)]
        scales = [*map(torch.tensor, TENSOR_SCALES), swizzled(a[1]), swizzled(b[1])]
        return quant.scaled_mm_nvfp4(*codes, *scales, bias, dtype)

    @staticmethod
    def model(a, b, bias):
        def blocks(codes, scales):
            values = FP4_VALUES[np.stack([codes >> 4, codes & 15], -1)].reshape(*scales.shape, 16)
            return values * FP8_VALUES[scales][..., None]

        exact = np.einsum("mbi,nbi->bmn", blocks(*a), blocks(*b))
        terms = exact.astype(F)
        np.testing.assert_array_equal(terms, exact)
        total = zeros = np.zeros(terms.shape[1:], F)
        for first in range(0, len(terms), 32):
            total = total + sum(terms[first : first + 32], zeros)
        factor = TENSOR_SCALES[0] * TENSOR_SCALES[1]
        return total * factor if bias is None else fma(total, factor, bias.numpy())


class Mxfp8:
    nan_scale = 255

    @staticmethod
    def random(rows, depth, seed):
        """Return codes of which few are zero or subnormal, so that both ways to decode are used."""
        draw = np.random.default_rng(seed).integers
        codes = draw(8, 127, size=(rows, depth))
        codes = np.where(draw(600, size=codes.shape) == 0, codes % 8, codes)
        codes += 128 * draw(2, size=codes.shape)
        return codes.astype(np.uint8), draw(112, 124, size=(rows, depth // 32), dtype=np.uint8)

    @staticmethod
    def product(a, b, bias, dtype, place=lambda tensor: tensor):
        codes = [place(torch.from_numpy(side[0])).view(E4M3) for side in (a, b)]
        return quant.scaled_mm_mxfp8(*codes, swizzled(a[1]), swizzled(b[1]), bias, dtype)

    @staticmethod
    def model(a, b, bias):
        left, right = (FP8_VALUES[codes] * POWERS[scales].repeat(32, 1) for codes, scales in (a, b))
        total = column_sum(left.T[:, :, None], right.T[:, None, :], 1)
        return total if bias is None else total + bias.numpy()


FORMATS = pytest.mark.parametrize("form", [Nvfp4, Mxfp8])


def check(form, a, b, bias=None, dtype=torch.float32):
    with np.errstate(all="ignore"):
        assert_same(form.product(a, b, bias, dtype), form.model(a, b, bias))


@FORMATS
@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 290, 1376), (2, 33, 544), (3, 1, 32), (4, 17, 1024), (5, 9, 96), (29, 270, 608)],
)
def test_the_order_of_the_sum(isa, form, rows, columns, depth):
    a, b = form.random(rows, depth, 0), form.random(columns, depth, 1)
    check(form, a, b)
    check(form, a, b, torch.linspace(-900, 900, columns), torch.bfloat16)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("depth", [16, 48, 528])
def test_nvfp4_with_an_odd_number_of_blocks(isa, rows, depth):
    check(Nvfp4, Nvfp4.random(rows, depth, 0), Nvfp4.random(19, depth, 1))


@pytest.mark.parametrize("rows", [1, 5])
def test_mxfp8_with_every_code_and_every_scale(isa, rows):
    """Each 16 rows of b share a scale or a code, so that no lane hides behind an unusual one."""
    every = np.arange(256, dtype=np.uint8).repeat(16)[:, None]
    ones = np.zeros((rows, 32), np.uint8), np.full((rows, 1), 127, np.uint8)
    ones[0][:, 5] = 0x38
    for code in (0x08, 0xFE):
        check(Mxfp8, ones, (np.full((len(every), 32), code, np.uint8), every))
    check(Mxfp8, ones, (every.repeat(32, 1), np.full_like(every, 120)))


@FORMATS
@pytest.mark.parametrize("live", [0, 1, 4, 5])
def test_rows_of_padding_are_rows_like_any_other(isa, form, live):
    a, b = form.random(16, 96, 0), form.random(300, 96, 1)
    a[0][live:] = a[1][live:] = 0
    b[1][280, 1] = form.nan_scale
    check(form, a, b, torch.linspace(-1, 1, 300))
    a[1][9, 2] = form.nan_scale
    check(form, a, b)


@FORMATS
@pytest.mark.parametrize(("rows", "columns"), [(1, 2000), (1100, 40), (70, 600)])
def test_threads_and_blocks_change_no_bit(isa, form, rows, columns):
    a, b = form.random(rows, 288, 0), form.random(columns, 288, 1)
    with native.threads(1):
        alone = form.product(a, b, None, torch.float32)
        last = form.product([part[-1:] for part in a], b, None, torch.float32)
    with native.threads(7):
        assert same_bits(form.product(a, b, None, torch.float32), alone)
    assert same_bits(last, alone[-1:])


@FORMATS
@pytest.mark.parametrize("rows", [3, 9])
@pytest.mark.parametrize("axis", [0, 1])
def test_codes_may_reach_past_two_to_the_31(isa, form, rows, axis):
    operands = form.random(rows, 64, 0), form.random(17, 64, 1), None, torch.float32
    assert same_bits(
        form.product(*operands, lambda codes: far_apart(codes, axis)), form.product(*operands)
    )


@pytest.mark.slow
@FORMATS
def test_a_result_may_reach_past_two_to_the_31(form):
    a, b = form.random(2**16 + 9, 32, 0), form.random(2**15, 32, 1)
    with kitchen.use("cpu"):
        last = form.product([part[-9:] for part in a], b, None, torch.bfloat16)
        assert same_bits(form.product(a, b, None, torch.bfloat16)[-9:], last)
