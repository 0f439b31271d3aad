"""What Kitchen takes over, through comfy-kitchen's functions, beside its eager backend."""

import inspect
import itertools

import pytest
import torch
from torch.nn import functional

import kitchen
from kitchen.integrations import comfyui

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
SUFFIXES = [f"{a}{b}{c}" for a in ("", "_split_half") for b in ("", "1") for c in ("", "_")]


def tensors(result):
    return result if isinstance(result, tuple) else (result,)


def assert_same_bits(ours, theirs):
    for a, b in zip(tensors(ours), tensors(theirs), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def error(result, exact):
    return ((result.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_near(ours, theirs, roundings=2):
    """Allow what a few roundings to the result's dtype explain."""
    for a, b in zip(tensors(ours), tensors(theirs), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert error(a, b) < roundings * torch.finfo(b.dtype).eps


def rope_call(ck, name, dtype, layout, table_dtype=torch.float32, pairs=16, **options):
    """Return a call on q and k that are cut from one buffer, as ComfyUI's are."""
    buffer = torch.randn(2, 7, 3, 5, 32).to(dtype)
    buffer[0, 0], buffer[0, 1] = 0.0, -0.0
    table = torch.randn(2, 7, 1, pairs, 2, 2).to(table_dtype)
    scales = (torch.rand(2, 32) + 0.5).to(dtype).unbind() if name.startswith("rms") else ()
    count = 1 if "1" in name else 2

    def call():
        qkv = buffer.clone()
        inputs, freqs = qkv.unbind(2)[:count], table
        if layout == "transposed" and name.endswith("_"):  # They would take it for an overlap.
            inputs = [x.clone() for x in inputs]
        if layout != "BSND":
            inputs, freqs = [x.transpose(1, 2) for x in inputs], table.transpose(1, 2)
        if layout == "BNSD":
            inputs = [x.contiguous() for x in inputs]
        results = tensors(getattr(ck, name)(*inputs, freqs, *scales[:count], **options))
        for x, result in zip(inputs, results, strict=True):
            assert (result is x) == name.endswith("_")
        return *results, qkv

    return call


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_apply_rope_keeps_every_bit_with_an_fp32_table(ck, served, suffix, dtype):
    for layout in ("BSND", "BNSD", "transposed"):
        assert_same_bits(*served(rope_call(ck, f"apply_rope{suffix}", dtype, layout)))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rms_rope(ck, served, suffix):
    for dtype, layout in zip(FLOATS, ("transposed", "BSND", "BNSD"), strict=True):
        assert_near(*served(rope_call(ck, f"rms_rope{suffix}", dtype, layout, epsilon=0.1)))


def test_a_partial_rotation_by_a_table_in_the_dtype_of_the_model(ck, served):
    bf16 = torch.bfloat16
    assert_near(*served(rope_call(ck, "rms_rope_split_half_", bf16, "BSND", bf16, 6, rot_dim=12)))


def test_fewer_key_heads_a_long_table_and_a_part_of_the_channels(ck, served):
    q, k = torch.randn(1, 4, 5, 24)[..., :16], torch.randn(1, 2, 5, 16)
    table = torch.randn(1, 1, 9, 8, 2, 2)
    assert_same_bits(*served(lambda: ck.apply_rope(q, k, table)))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_permuted_gapped_and_expanded_views_in_mixed_dtypes(ck, served, order):
    order = (*order, 3)
    q = torch.randn(2, 7, 5, 43).bfloat16()[:, 1::2, :, 3:].permute(order)
    k = torch.randn(2, 1, 5, 40).half().expand(2, 3, 5, 40).permute(order)
    table = torch.randn(2, 3, 1, 2, 2, 20).permute(*order[:3], 5, 4, 3)
    scale = torch.randn(80)[::2]
    ours, theirs = served(lambda: ck.apply_rope(q, k, table))
    assert_same_bits(ours, theirs)
    normed, theirs = served(lambda: ck.rms_rope_split_half(q, k, table, scale))
    assert_near(normed, theirs)

    # Compiled code counts on these strides, which their fake kernels promise.
    promised = [torch.empty_like(x).stride() for x in (q, k)]
    assert [x.stride() for x in ours] == [x.stride() for x in normed] == promised


@pytest.mark.parametrize("name", ["adaln", "rms_adaln"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_adaln(ck, served, name, dtype):
    x = (torch.randn(2, 9, 48) + 1).to(dtype)[:, 2:]
    scale, shift = torch.randn(2, 1, 48).to(dtype), torch.randn(1, 1, 48).to(dtype)
    ours, theirs = served(lambda: getattr(ck, name)(x, scale, shift, 0.1))
    assert_near(ours, theirs)
    assert ours.stride() == theirs.stride()


def test_conversions_keep_every_bit_where_comfy_kitchen_rounds_once(ck, served):
    x, scale = torch.randn(20, 64), torch.tensor(2.0**-6)
    rng = torch.randint(256, x.shape, dtype=torch.uint8)
    fp8, int8 = ck.quantize_per_tensor_fp8(x, scale), ck.quantize_int8_rowwise(x)
    nvfp4, mxfp8 = ck.quantize_nvfp4(x, scale, hi_first=False), ck.quantize_mxfp8(x)
    for call in (
        lambda: ck.quantize_per_tensor_fp8(x, scale, torch.float8_e5m2),
        lambda: ck.dequantize_per_tensor_fp8(fp8.T, scale, torch.float16),
        lambda: ck.stochastic_rounding_fp8((x * 16).round() / 16 + 0.0, rng),
        lambda: ck.quantize_nvfp4(x[:, :40], scale, pad_16x=True, hi_first=False),
        lambda: ck.dequantize_nvfp4(nvfp4[0], scale, nvfp4[1], hi_first=False),
        lambda: ck.quantize_mxfp8(x[:, :40], pad_32x=True),
        lambda: ck.dequantize_mxfp8(*mxfp8),
        lambda: ck.quantize_int8_rowwise(x),
        lambda: ck.quantize_int8_tensorwise(x),
        lambda: ck.quantize_int8_tensorwise(x, "recalculate"),
        lambda: ck.quantize_int8_tensorwise(x, 0.02),
        lambda: ck.quantize_int8_tensorwise(x, scale),
        lambda: ck.dequantize_int8_simple(*int8),
        *(
            lambda code=code: torch.ops.comfy_kitchen.dequantize_int8_simple_dtype(*int8, code)
            for code in range(3)
        ),
    ):
        assert_same_bits(*served(call))


def test_convrot_weights_and_their_product(ck, served):
    x, weight, bias = torch.randn(2, 3, 128), torch.randn(24, 128), torch.randn(24)
    (codes, scales), stored = served(lambda: ck.quantize_convrot_w4a4_weight(weight, 64))
    assert torch.equal(codes, stored[0])
    assert_near(scales, stored[1], 4)
    ours, restored = served(lambda: ck.dequantize_convrot_w4a4_weight(*stored, 64))
    assert_near(ours, restored, 4)
    assert_near(*served(lambda: ck.convrot_w4a4_linear(x, *stored, bias, 64)), 4)

    # Their eager backend gives x 4 bits all the same.
    ours, theirs = served(lambda: ck.convrot_w4a4_linear(x, *stored, None, 64, linear_dtype="int8"))
    assert error(ours, x @ restored.T) < error(theirs, x @ restored.T) / 10


@pytest.mark.parametrize("activation", [None, "gelu_tanh", "swiglu", "situ", "rms_norm"])
def test_int8_linear(ck, served, activation):
    if activation == "situ" and "situ" not in inspect.getsource(ck.backends._activations):
        pytest.skip("this release lacks it")
    weight = ck.quantize_int8_rowwise(torch.randn(24, 64))
    x = torch.randn(2, 3, 128 if activation in ("swiglu", "situ") else 64)
    options = {"input_act": activation, "convrot": True, "convrot_groupsize": 16}
    options |= {"residual": torch.randn(2, 3, 24), "residual_scale": torch.randn(24)}
    if activation == "rms_norm":
        options |= {"input_act_weight": torch.randn(64), "input_act_eps": 0.1}
    bias = torch.randn(24)
    assert_near(*served(lambda: ck.int8_linear(x, *weight, bias, torch.float32, **options)), 4)
    assert_same_bits(*served(lambda: ck.int8_linear(x[..., :64], *weight)))


def test_modulated_int8_products(ck, served):
    if not hasattr(ck, "int8_linear_modulated"):
        pytest.skip("this release lacks them")
    x, modulation, norm = torch.randn(2, 3, 64), torch.randn(1, 1, 64), torch.randn(64)
    rest = (
        *ck.quantize_int8_rowwise(torch.randn(24, 64)),
        torch.randn(24),
        torch.float32,
        True,
        16,
    )
    assert_near(*served(lambda: ck.int8_linear_modulated(x, modulation, *rest)), 4)
    assert_near(*served(lambda: ck.int8_linear_rms_modulated(x, norm, 0.1, modulation, *rest)), 4)


def test_fp16_linear(ck, served, declined):
    # It asks its registry only for a result of this size.
    x, weight = torch.randn(1536, 4).half(), torch.randn(2048, 4).half()
    bias, residual, scale = torch.randn(3, 2048).half()
    declined(lambda: ck.fp16_linear(x.float(), weight.float()))

    def call():
        return ck.fp16_linear(x, weight, bias, residual, scale)

    if kitchen.explain(kitchen.linear, x, weight).backend == "torch":  # On matrix instructions.
        declined(call)
    else:
        assert_near(*served(call))


# QuantizedTensor

LAYOUTS = {
    "TensorCoreFP8Layout": {},
    "TensorCoreNVFP4Layout": {},
    "TensorCoreMXFP8Layout": {},
    "TensorWiseINT8Layout": {"per_channel": True},
    "TensorCoreConvRotW4A4Layout": {},
}


def quantized(ck, tensor, layout):
    return ck.tensor.QuantizedTensor.from_float(tensor, layout, **LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_quantized_tensor_is_stored_as_before_and_is_no_less_accurate(ck, served, layout, dtype):
    weight, x = torch.randn(40, 256).to(dtype), torch.randn(2, 20, 256).to(dtype)
    bias = torch.randn(40).to(dtype)
    ours, theirs = served(lambda: quantized(ck, weight, layout))

    def described(tensor):
        return {key: (t.dtype, t.shape) for key, t in tensor.state_dict("weight").items()}

    assert described(ours) == described(theirs)
    for stored in (ours, theirs):  # Each side reads what either stored.
        assert_near(*served(stored.dequantize), 4)
    assert error(ours.dequantize(), weight) < 1.02 * error(theirs.dequantize(), weight)

    exact = functional.linear(x.double(), theirs.dequantize().double(), bias.double())
    parameter = torch.nn.Parameter(theirs, requires_grad=False)
    for call in (
        lambda: functional.linear(x, parameter, bias),
        lambda: torch.addmm(bias, x.flatten(0, 1), theirs.t()).view(exact.shape),
    ):
        with_us, without = served(call)
        assert with_us.dtype == without.dtype
        assert error(with_us, exact) < 1.05 * error(without, exact) + torch.finfo(dtype).eps


def test_a_rotated_int8_weight_as_comfyui_uses_it(ck, served):
    options = {"per_channel": True, "convrot": True, "convrot_groupsize": 64}
    x, weight = torch.randn(2, 5, 128), torch.randn(24, 128)
    stored = ck.tensor.QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", **options)
    with torch.inference_mode():
        assert_near(*served(lambda: functional.linear(x, stored)), 4)

    # The layout asks the registry about a fused op with only some of that op's arguments.
    if hasattr(stored.layout_cls, "fused_rms_modulated"):
        fused = stored.layout_cls.fused_rms_modulated(x, stored, None, x[0, 0], 1e-6, x[0, 1])
        assert fused is NotImplemented


@pytest.mark.parametrize("layout", ["TensorCoreNVFP4Layout", "TensorCoreMXFP8Layout"])
def test_two_block_scaled_tensors_multiply_on_the_cpu(ck, layout):
    """Their eager product raises on the CPU, so the oracle is their decoding and float64."""
    x, weight = (quantized(ck, torch.randn(rows, 72), layout) for rows in (5, 32))
    exact = functional.linear(x.dequantize().double(), weight.dequantize().double())
    comfyui.install()
    with kitchen.trace() as calls:
        result = functional.linear(x, weight)
    assert [record.op[:9] for record in calls] == ["scaled_mm"]
    assert_near(result, exact.float(), 4)
