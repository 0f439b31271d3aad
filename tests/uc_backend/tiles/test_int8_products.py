"""The int8 products where the kit's samples do not reach. The reference defines their bits."""

import pytest
import torch

import kitchen
from cpu.bits import same_bits
from kitchen import quant
from kitchen_uc.tiles import program
from uc_backend.tiles import stand_in
from uc_backend.tiles.interpreter import interpreted
from uc_backend.tiles.test_paths import randn


def codes(target, *shape):
    values = torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(target.device, torch.int8)


def assert_as_defined(target, function, *arguments, **options):
    with target.used():
        found = function(*arguments, **options)
    with kitchen.use("reference"):
        expected = function(*arguments, **options)
    assert same_bits(found.cpu(), expected.cpu())


def test_the_large_tile_gives_the_same_bits(target, monkeypatch):
    chip_of = program.chip_of
    monkeypatch.setattr(program, "chip_of", lambda *at: chip_of(*at)._replace(few_programs=0))
    x, scales = randn(target, 33, 192), randn(target, 131, dtype=torch.float32)
    assert_as_defined(target, quant.int8_linear, x, codes(target, 131, 192), scales, scales)
    assert_as_defined(
        target, quant.convrot_w4a4_linear, x, codes(target, 131, 96), scales, None, 64
    )


@pytest.mark.parametrize("group", [4, 1024])
def test_the_peak_of_a_long_row_may_lie_in_any_block(group, target):
    x = randn(target, 3, 9 * 1024, dtype=torch.float32)
    x[0, 5], x[1, 5000], x[2, -1] = 900, -900, 900
    weight = codes(target, 2, x.shape[1]), x.new_ones(1)
    options = {"out_dtype": torch.float32, "convrot": True, "convrot_groupsize": group}
    assert_as_defined(target, quant.int8_linear, x, *weight, **options)


def test_each_operand_may_have_rows_that_no_stride_steps_through(target):
    x, residual = randn(target, 3, 4, 24)[:, :3], randn(target, 3, 3, 5).transpose(0, 1)
    weight = codes(target, 5, 24), randn(target, 5)
    options = {"residual": residual, "residual_scale": weight[1]}
    assert_as_defined(target, quant.int8_linear, x, *weight, **options)
    a = codes(target, 3, 5, 24)[:, :3]
    assert_as_defined(target, quant.quant_gemm, a, weight[0], x[..., 0], weight[1])


def test_an_npu_gives_the_same_bits_where_elements_lie_apart():
    """It copies such an operand first, on each call."""
    draw = torch.Generator().manual_seed(0)
    weight, one = torch.randint(-128, 128, (5, 24), generator=draw).char(), torch.tensor(0.01)

    def results(x, gain):
        norm = {"input_act": "rms_norm", "input_act_weight": gain}
        return quant.int8_linear(x, weight, one, **norm), kitchen.int8_attention(x, x, x)

    with interpreted("910B"), kitchen.use(stand_in.NAME):
        for _ in range(2):
            x = torch.randn(1, 2, 3, 24, 2, generator=draw)[..., 1]
            gain = x[0, 0, 0]
            assert all(map(same_bits, results(x, gain), results(x.contiguous(), gain.contiguous())))
