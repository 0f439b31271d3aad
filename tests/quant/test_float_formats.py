"""fp8, NVFP4 and MXFP8 beside the released comfy-kitchen, and at their edges."""

import contextlib
import math

import pytest
import torch

import kitchen
from kitchen import quant
from kitchen.testing.memory import bits

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
E4M3, E5M2 = FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
ONE = torch.tensor(1.0)


@pytest.fixture
def comfy():
    pytest.importorskip("comfy_kitchen.tensor")
    return pytest.importorskip("comfy_kitchen")


@pytest.fixture(autouse=True, params=["default", "reference"])
def either_backend(request):
    with kitchen.use("reference") if request.param == "reference" else contextlib.nullcontext():
        yield


def random(*shape, dtype=torch.float32, seed=0):
    """Return rows whose sizes differ widely, so that their blocks' scales do."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randn(shape[0], 1, generator=generator).exp()
    return (torch.randn(shape, generator=generator) * sizes).to(dtype)


def scale_for(x, most):
    return x.abs().max().float() / most


def same_bytes(ours, theirs):
    return ours.dtype == theirs.dtype and torch.equal(bits(ours), bits(theirs))


def numbers_of(dtype):
    """Return the finite numbers of an fp8 format from 0 up, so that each is at its code."""
    values = torch.arange(128, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()]


def every_finite(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values[values.isfinite()]


# Beside comfy-kitchen


@pytest.mark.parametrize("fp8", FP8, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_decodes_the_fp8_of_the_other(comfy, dtype, fp8):
    x = random(37, 200, dtype=dtype)
    scale = scale_for(x, torch.finfo(fp8).max)
    ours, theirs = (side.quantize_per_tensor_fp8(x, scale, fp8) for side in (quant, comfy))
    # It multiplies by the inverse, in the input's dtype.
    assert (bits(ours).int() - bits(theirs).int()).abs().max() <= 1
    exact = (side.quantize_per_tensor_fp8(x, ONE / 8, fp8) for side in (quant, comfy))
    assert same_bytes(*exact)
    for codes in (ours, theirs):
        decoded = (s.dequantize_per_tensor_fp8(codes, scale, torch.float32) for s in (quant, comfy))
        assert same_bytes(*decoded)


@pytest.mark.parametrize("fp8", FP8, ids=str)
def test_stochastic_rounding_is_within_a_step_of_comfy_kitchens(comfy, fp8):
    x = random(64, 200, dtype=torch.bfloat16)
    rng = torch.randint(256, x.shape, generator=torch.Generator().manual_seed(1)).byte()
    ours, theirs = (side.stochastic_rounding_fp8(x, rng, fp8) for side in (quant, comfy))
    steps = (bits(ours).int() - bits(theirs).int()).abs()
    # It adds the noise in fp16, which now and then rounds up to the next step.
    assert steps.max() <= 1
    assert steps.float().mean() < 0.01


@pytest.mark.parametrize("hi_first", [True, False])
@pytest.mark.parametrize("shape", [(48, 64), (130, 200), (1, 17)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_decodes_the_nvfp4_of_the_other(comfy, dtype, shape, hi_first):
    x = random(*shape, dtype=dtype)
    scale = scale_for(x, 448 * 6)
    ours, theirs = (side.quantize_nvfp4(x, scale, 0.0, True, hi_first) for side in (quant, comfy))
    assert all(map(same_bytes, ours, theirs))
    found = quant.dequantize_nvfp4(theirs[0], scale, theirs[1], torch.float32, hi_first)
    assert same_bytes(found, comfy.dequantize_nvfp4(ours[0], scale, ours[1], found.dtype, hi_first))


@pytest.mark.parametrize("shape", [(64, 96), (130, 200), (1, 17)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_decodes_the_mxfp8_of_the_other(comfy, dtype, shape):
    x = random(*shape, dtype=dtype)
    ours, theirs = (side.quantize_mxfp8(x, True) for side in (quant, comfy))
    assert all(map(same_bytes, ours, theirs))
    assert same_bytes(quant.dequantize_mxfp8(*theirs, dtype), comfy.dequantize_mxfp8(*ours, dtype))


def our_state(layout, x):
    if layout == "FP8":
        scale = scale_for(x, 448)
        return {"w": quant.quantize_per_tensor_fp8(x, scale), "w_scale": scale}
    if layout == "MXFP8":
        return dict(zip(["w", "w_scale"], quant.quantize_mxfp8(x, pad_32x=True), strict=True))
    scale = scale_for(x, 448 * 6)
    codes, block_scales = quant.quantize_nvfp4(x, scale, pad_16x=True)
    return {"w": codes, "w_scale": block_scales, "w_scale_2": scale}


def decoded(layout, state):
    if layout == "FP8":
        return quant.dequantize_per_tensor_fp8(state["w"], state["w_scale"], torch.float32)
    if layout == "MXFP8":
        return quant.dequantize_mxfp8(state["w"], state["w_scale"], torch.float32)
    return quant.dequantize_nvfp4(state["w"], state["w_scale_2"], state["w_scale"], torch.float32)


def their_tensor(comfy, layout, state, like):
    name = f"TensorCore{layout}Layout"
    scales = {"scale": state["w_scale"]}
    if layout == "NVFP4":
        scales = {"scale": state["w_scale_2"], "block_scale": state["w_scale"]}
    described = {"orig_dtype": like.dtype, "orig_shape": tuple(like.shape)}
    parameters = comfy.tensor.get_layout_class(name).Params(**scales, **described)
    return comfy.tensor.QuantizedTensor(state["w"], name, parameters)


LAYOUTS = {"FP8": 0.04, "NVFP4": 0.12, "MXFP8": 0.04}


@pytest.mark.parametrize(("layout", "error"), LAYOUTS.items())
def test_state_dicts_pass_both_ways(comfy, layout, error):
    x = random(130, 200)
    theirs = comfy.tensor.QuantizedTensor.from_float(x, f"TensorCore{layout}Layout")
    stored, ours = theirs.state_dict("w"), our_state(layout, x)
    assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {
        k: (v.dtype, v.shape) for k, v in stored.items()
    }
    assert torch.equal(decoded(layout, stored)[:130, :200], theirs.dequantize())
    found = their_tensor(comfy, layout, ours, x).dequantize()
    assert torch.equal(found, decoded(layout, ours)[:130, :200])
    assert (found - x).norm() < error * x.norm()


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize("layout", ["NVFP4", "MXFP8"])
def test_products_of_its_tensors_are_those_of_what_it_decodes(comfy, layout, rows):
    a, b = (
        comfy.tensor.QuantizedTensor.from_float(x, f"TensorCore{layout}Layout")
        for x in (random(rows, 600), random(160, 600, seed=1))
    )
    left, right, bias = a.state_dict(), b.state_dict(), random(1, 160)[0]
    keys = ["", "_scale_2", "_scale"] if layout == "NVFP4" else ["", "_scale"]
    product = quant.scaled_mm_nvfp4 if layout == "NVFP4" else quant.scaled_mm_mxfp8
    found = product(*(side[key] for key in keys for side in (left, right)), bias, torch.float32)
    a, b = a.dequantize().double(), b.dequantize().double()
    assert ((found[:rows] - (a @ b.T + bias)).abs() < 1e-6 * (a.abs() @ b.abs().T + 1)).all()
    assert torch.equal(found[rows:], bias.expand_as(found[rows:]))


# Where comfy-kitchen gives NaN


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zeros_come_back_as_zeros(layout):
    """Their largest magnitude makes the tensor's scale 0."""
    zeros = torch.zeros(32, 64)
    assert same_bytes(decoded(layout, our_state(layout, zeros)), zeros)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_comfy_kitchen_decodes_our_zeros(comfy, layout):
    zeros = torch.zeros(32, 64)
    found = their_tensor(comfy, layout, our_state(layout, zeros), zeros).dequantize()
    assert same_bytes(found, zeros)


def test_a_scale_whose_inverse_overflows_fp16():
    x = torch.tensor([0, 1e-3], dtype=torch.float16)
    assert quant.quantize_per_tensor_fp8(x, scale_for(x, 448)).tolist() == [0, 448]


# By the definitions alone


@pytest.mark.parametrize("fp8", FP8, ids=str)
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_every_number_goes_to_its_nearest_code(dtype, fp8):
    x, numbers = every_finite(dtype), numbers_of(fp8)
    middles = (numbers[1:] + numbers[:-1]) / 2
    down, up = (torch.bucketize(x.double().abs(), middles, right=side) for side in (False, True))
    codes = down.where(down % 2 == 0, up) + 128 * x.signbit()
    assert torch.equal(quant.quantize_per_tensor_fp8(x, ONE, fp8).view(torch.uint8), codes.byte())


@pytest.mark.parametrize("fp8", FP8, ids=str)
def test_the_mean_over_all_noise_is_the_number(fp8):
    x, limits = every_finite(torch.bfloat16), torch.finfo(fp8)
    x = x[(x.abs() <= limits.max) & (x.abs() >= limits.smallest_normal * limits.eps / 2)]
    rng = torch.arange(256, dtype=torch.uint8).expand(len(x), 256)
    rounded = quant.stochastic_rounding_fp8(x[:, None].expand_as(rng), rng, fp8)
    assert torch.equal(rounded.double().mean(1), x.double())


def test_nvfp4_breaks_ties_to_the_even_code():
    x = [[0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.1, -0.5, -1, -2, -3, -4, -6]]
    codes, scales = quant.quantize_nvfp4(torch.tensor(x), ONE)
    assert codes.tolist() == [[0x00, 0x22, 0x44, 0x66, 0x78, 0x9A, 0xCD, 0xEF]]
    assert scales.float().flatten().tolist() == [1.0] + [0.0] * 511


def test_an_mxfp8_scale_is_the_least_that_avoids_saturation():
    sizes = every_finite(torch.bfloat16)
    sizes = sizes[sizes > 1e-35]
    _, stored = quant.quantize_mxfp8(sizes.repeat_interleave(32)[None])
    scales = stored.view(-1, 512)[:, :4].double().flatten()[: len(sizes)]
    assert ((sizes > 224 * scales) & (sizes <= 448 * scales)).all()


@pytest.mark.parametrize("number", [math.nan, math.inf])
def test_what_is_not_finite_stays_in_its_block(number):
    x = torch.ones(1, 64)
    x[0, 3] = number
    back = quant.dequantize_mxfp8(*quant.quantize_mxfp8(x))[0]
    assert back[:32].isnan().all()
    assert (back[32:] == 1).all()
    codes, scales = quant.quantize_nvfp4(x * 6, ONE)
    back = quant.dequantize_nvfp4(codes, ONE, scales)[0]
    assert back[:16].isnan().all() if math.isnan(number) else back[3] == 448 * 6
    assert (back[16:] == 6).all()
