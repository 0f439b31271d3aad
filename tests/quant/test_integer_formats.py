"""int8 and ConvRot's 4 bits beside the released comfy-kitchen, and at their edges."""

import numpy as np
import pytest
import torch

import kitchen
from kitchen import quant

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def comfy():
    return pytest.importorskip("comfy_kitchen")


@pytest.fixture(autouse=True, params=["default", "reference"])
def either_backend(request):
    with (
        kitchen.use("reference", fallback=True) if request.param == "reference" else torch.no_grad()
    ):
        yield


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["quantize_int8_rowwise", "quantize_int8_tensorwise"])
def test_each_decodes_the_int8_of_the_other(comfy, name, dtype):
    x = random(3, 17, 200, dtype=dtype)
    ours, theirs = getattr(quant, name)(x), getattr(comfy, name)(x)
    # In 16 bits it divides in the input's dtype.
    assert (ours[0].int() - theirs[0].int()).abs().max() <= (dtype != torch.float32)
    assert torch.equal(ours[1], theirs[1])
    for stored in (ours, theirs):
        decoded = quant.dequantize_int8_simple(*stored)
        assert torch.equal(decoded, comfy.dequantize_int8_simple(*stored))
        assert distance(decoded, x) < 0.012


@pytest.mark.parametrize("scale", [0.01, torch.tensor(0.01), torch.tensor([0.01]).half()])
def test_a_given_scale_is_used_and_returned_as_the_peer_does(comfy, scale):
    ours = quant.quantize_int8_tensorwise(random(9, 200), scale)
    theirs = comfy.quantize_int8_tensorwise(random(9, 200), scale)
    assert {ours[0].min().item(), ours[0].max().item()} == {-128, 127}
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("group", [4, 16, 64, 256, 1024])
def test_each_decodes_the_4_bits_of_the_other(comfy, group, dtype):
    weight = random(19, 1024, dtype=dtype)
    ours = quant.quantize_convrot_w4a4_weight(weight, group)
    theirs = comfy.quantize_convrot_w4a4_weight(weight, group)
    assert [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in theirs]
    assert (ours[0] != theirs[0]).float().mean() < (1e-3 if dtype == torch.float32 else 0.05)
    for stored in (ours, theirs):
        decoded = quant.dequantize_convrot_w4a4_weight(*stored, group)
        assert distance(decoded, comfy.dequantize_convrot_w4a4_weight(*stored, group)) < 1e-6
        assert distance(decoded, weight) < 0.16


def test_the_4_bit_product_is_the_peers(comfy):
    x, bias = random(2, 5, 512), random(19)
    stored = comfy.quantize_convrot_w4a4_weight(random(19, 512, seed=1))
    expected = comfy.convrot_w4a4_linear(x, *stored, bias)
    assert distance(quant.convrot_w4a4_linear(x, *stored, bias), expected) < 1e-6
    exact = x @ comfy.dequantize_convrot_w4a4_weight(*stored).T + bias
    assert distance(quant.convrot_w4a4_linear(x, *stored, bias, linear_dtype="int8"), exact) < 0.01


@pytest.mark.parametrize("convrot", [False, True])
@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu", "situ", "rms_norm"])
def test_int8_linear_is_the_peers_with_positional_arguments(comfy, activation, convrot):
    x = random(2, 3, 512 if activation in ("swiglu", "situ") else 256) * 3
    norm = random(256, seed=1) if activation == "rms_norm" else None
    stored = comfy.quantize_int8_rowwise(random(24, 256, seed=2))
    arguments = (x, *stored, random(24), torch.float32, convrot, 64, activation, norm, 0.5)
    arguments += (random(2, 3, 24, seed=3), random(24, seed=4))
    assert distance(quant.int8_linear(*arguments), comfy.int8_linear(*arguments)) < 1e-6


def test_int8_linear_reads_the_peers_rotated_checkpoints(comfy):
    weight, x = random(24, 512, dtype=torch.bfloat16), random(5, 512, dtype=torch.bfloat16, seed=1)
    tensor = comfy.tensor.QuantizedTensor.from_float(
        weight, "TensorWiseINT8Layout", per_channel=True, convrot=True
    )
    stored = tensor.state_dict("weight")
    found = quant.int8_linear(x, stored["weight"], stored["weight_scale"], convrot=True)
    assert found.dtype == torch.bfloat16
    assert distance(found, x.double() @ weight.double().T) < 0.015


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("seed", [0, 5])
def test_zeros_come_back_as_zeros(dtype, seed):
    zeros = torch.zeros(3, 256, dtype=dtype)
    rows = quant.quantize_int8_rowwise(zeros, seed)
    whole = quant.quantize_int8_tensorwise(zeros, None, seed)
    packed = quant.quantize_convrot_w4a4_weight(zeros, stochastic_rounding=seed)
    for codes, scale in (rows, whole, packed):
        assert not codes.any()
        assert (scale > 0).all()
        assert scale.isfinite().all()
    results = [quant.dequantize_int8_simple(*rows), quant.dequantize_int8_simple(*whole)]
    results += [quant.dequantize_convrot_w4a4_weight(*packed), quant.int8_linear(zeros, *rows)]
    assert not any(result.any() for result in [*results, quant.convrot_w4a4_linear(zeros, *packed)])


def test_empty_inputs():
    codes, scale = quant.dynamic_quant(torch.empty(0, 4))
    assert (codes.shape, codes.dtype, scale.shape) == ((0, 4), torch.int8, (0, 1))
    assert quant.dynamic_quant(torch.empty(2, 0))[1].tolist() == [[pytest.approx(1e-30)]] * 2
    weight = quant.dynamic_quant(random(5, 4))
    assert quant.int8_linear(torch.empty(0, 4), *weight).shape == (0, 5)


def test_experts_without_tokens_in_a_batch():
    x, smooth, counts = random(2, 3, 40), random(5, 40, seed=1), torch.tensor([0, 4, 0, 2, 0])
    smooth[counts == 0] = torch.nan
    codes, scale = quant.dynamic_quant(x, smooth, token_counts=counts)
    values = x * smooth.repeat_interleave(counts, 0).view_as(x)
    assert torch.equal(scale, values.abs().amax(-1, keepdim=True) / 127)
    assert torch.equal(codes, (values / scale).round().to(torch.int8))


def test_seeded_rounding_is_unbiased_and_unrelated_across_rows_columns_and_seeds():
    x = torch.full((256, 256), 5.3)
    ups = [quant.quantize_int8_tensorwise(x, 1.0, seed)[0].double() - 5 for seed in (1, 2)]
    assert set(ups[0].unique().tolist()) == {0, 1}
    # Five standard deviations.
    assert abs(ups[0].mean() - 0.3) < 0.009
    assert all((ups[0].mean(axis) - 0.3).abs().max() < 0.145 for axis in (0, 1))
    for other in (ups[1], ups[1].roll(1, 0), ups[0].roll(1, 0), ups[0].roll(1, 1), ups[0].T):
        assert abs(((ups[0] - 0.3) * (other - 0.3)).mean() / 0.21) < 0.028
    whole = torch.arange(-128.0, 128).expand(256, -1)
    assert torch.equal(quant.quantize_int8_tensorwise(whole, 1.0, 3)[0], whole.to(torch.int8))


@pytest.mark.parametrize("kind", [np.uint8, np.int32, np.int64])
@pytest.mark.parametrize("name", ["int8_rowwise", "int8_tensorwise", "convrot_w4a4_weight"])
def test_a_seed_may_be_any_integer(name, kind):
    function, x = getattr(quant, f"quantize_{name}"), random(2, 256)
    found = function(x, stochastic_rounding=kind(5))[0]
    assert torch.equal(found, function(x, stochastic_rounding=5)[0])
    assert not torch.equal(found, function(x)[0])


def test_a_gradient_is_refused():
    weight = quant.dynamic_quant(random(5, 4))
    with torch.enable_grad():
        result = quant.int8_linear(random(2, 4).requires_grad_(), *weight)
        with pytest.raises(NotImplementedError, match="no backward pass for int8_linear"):
            result.sum().backward()


@pytest.mark.parametrize("either_backend", ["default"], indirect=True)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_code_refuses_a_gradient_only_when_its_backward_pass_runs(compiler):
    weight, bias = quant.dynamic_quant(random(5, 4)), random(5).requires_grad_()

    def layers(x):
        """The codes have no gradient, and that of a rounding is a constant."""
        return quant.dynamic_quant(x)[1] + quant.int8_linear(x, *weight, bias).round()

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (2, 3):
        x = random(rows, 4).requires_grad_()
        with torch.enable_grad():
            result = compiled(x)
            assert torch.equal(result, layers(x))
            with pytest.raises(NotImplementedError, match="Kitchen has no backward pass for"):
                result.sum().backward()


@pytest.mark.parametrize("either_backend", ["default"], indirect=True)
def test_they_compile_into_one_graph_with_any_number_of_tokens_and_any_seed():
    weight = quant.dynamic_quant(random(5, 64))

    def model(x, seed):
        codes, scale = quant.quantize_int8_rowwise(x, seed)
        hidden = quant.dequantize_int8_simple(*quant.quantize_int8_tensorwise(x, 0.5))
        return quant.quant_gemm(codes, weight[0], scale, weight[1]) + quant.int8_linear(
            hidden, *weight, convrot=True, convrot_groupsize=16, input_act="gelu_tanh"
        )

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, seed in [(3, 4), (9, 70)]:
        assert torch.equal(compiled(random(tokens, 64), seed), model(random(tokens, 64), seed))
