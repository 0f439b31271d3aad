"""The quantized ops on torch_npu: limits, costs, and data that the vendor mishandles."""

import math

import pytest
import torch

import kitchen
from ascend_backend.test_operators_limits import KERNELS, reasons
from kitchen import quant
from kitchen.backend import TensorMeta

DIRECT, STAGED = KERNELS
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
ROWS, DIVIDE, PRODUCT = "npu_dynamic_quant", "npu_quantize", "npu_quant_matmul"


def moved(npu, arguments):
    return {name: a.to(npu) if torch.is_tensor(a) else a for name, a in arguments.items()}


def run(npu, function, arguments):
    """Return the kernel that served a call, and its results on the CPU."""
    with kitchen.use(*KERNELS, "reference"), kitchen.trace() as calls:
        found = function(**moved(npu, arguments))
    return calls[0].kernel, [r.cpu() for r in (found if isinstance(found, tuple) else [found])]


def whole(*shape, dtype=FP16):
    """Rows whose largest is 127, so that they are their own codes."""
    x = torch.randint(-127, 128, shape, generator=torch.Generator().manual_seed(0))
    x[..., 0] = 127
    return x.to(dtype)


def gemm(depth=8, columns=8, **changes):
    operands = {"a": whole(2, depth, dtype=torch.int8), "weight": whole(columns, depth).char()}
    scales = {"a_scale": torch.ones(2, 1), "weight_scale": torch.full((columns,), 2.0**-8)}
    return quant.quant_gemm, {**operands, **scales, **changes}


def linear(dtype=FP16, depth=16, **changes):
    weight = {"weight": whole(8, depth).char(), "weight_scale": torch.full((8,), 2.0**-8)}
    return quant.int8_linear, {"x": whole(2, depth, dtype=dtype), **weight, **changes}


def w4a4(columns=8, dtype=BF16, **changes):
    weight = {"qweight": whole(columns, 32).char(), "wscales": torch.full((columns,), 2.0**-8)}
    arguments = {"x": whole(2, 64, dtype=dtype), **weight, "convrot_groupsize": 16, **changes}
    return quant.convrot_w4a4_linear, arguments


def experts(count, dtype=FP16):
    counts = torch.zeros(count, dtype=torch.int32).index_fill(0, torch.tensor([1, count - 1]), 1)
    smooth = 2.0 ** (torch.arange(count) % 3)[:, None].expand(count, 8)
    arguments = {"x": whole(2, 8, dtype=dtype), "smooth": smooth.to(dtype), "token_counts": counts}
    return quant.dynamic_quant, arguments


def rowwise(dtype=FP16, **changes):
    return quant.quantize_int8_rowwise, {"x": whole(2, 8, dtype=dtype), **changes}


# Each has a call at a limit, one just past it, what serves that, and a part of the reason.
LIMITS = [
    (rowwise(BF16), rowwise(FP32), STAGED, "x is fp32, not fp16/bf16"),
    (rowwise(), rowwise(stochastic_rounding=1), "reference", "only round to nearest"),
    (rowwise(), rowwise(x=torch.ones(2, 0).half()), "reference", "x is empty"),
    (experts(1024), experts(1025), STAGED, "at most 1024 experts, not 1025"),
    (experts(3), experts(3, BF16), STAGED, "smooths only fp16 by fp16"),
    (gemm(65535), gemm(65536), "reference", "a K from 1 to 65535, not 65536"),
    (gemm(out_dtype=FP16), gemm(out_dtype=FP32), STAGED, "result is fp16 or bf16"),
    (linear(), linear(convrot=True, convrot_groupsize=4), STAGED, "are staged in fp32"),
    (w4a4(8), w4a4(9), STAGED, "a multiple of 8 for N, not 9"),
    (w4a4(dtype=FP16), w4a4(linear_dtype="int8"), STAGED, "only with 4-bit activations"),
]


@pytest.mark.parametrize(("within", "past", "kernel", "reason"), LIMITS, ids=[x[3] for x in LIMITS])
def test_a_call_just_past_a_limit_is_declined_and_still_right(npu, within, past, kernel, reason):
    for (function, arguments), expected_kernel in ((within, DIRECT), (past, kernel)):
        with kitchen.use("reference"):
            expected = function(**arguments)
        served, found = run(npu, function, arguments)
        assert served == expected_kernel
        torch.testing.assert_close(found, list(expected) if len(found) > 1 else [expected])
    assert reason in reasons(function, **moved(npu, arguments))[0]


def test_packed_weights_must_start_at_a_whole_word(npu):
    function, arguments = w4a4()
    metas = moved(npu, arguments)
    metas["qweight"] = TensorMeta.of(metas["qweight"])._replace(alignment=2)
    assert "aligned to 2 bytes, not 4" in reasons(function, **metas)[0]


@pytest.mark.parametrize("transposed", [False, True])
def test_an_lm_head_may_have_more_columns_than_the_longest_row(npu, transposed):
    function, arguments = gemm(4, 65536, out_dtype=FP32)
    expected = arguments["a"].float() @ arguments["weight"].float().T / 256
    if transposed:
        arguments["weight"] = arguments["weight"].T.contiguous().T
    served, (found,) = run(npu, function, arguments)
    assert served == STAGED
    assert torch.equal(found, expected)


def test_a_rotation_larger_than_one_matrix_undoes_that_of_the_weight(npu):
    group, hadamard = 1024, torch.ones(1, 1, dtype=torch.float64)
    while len(hadamard) < group:
        hadamard = torch.kron(hadamard, 0.5 - torch.eye(4, dtype=torch.float64).flip(0))
    codes = whole(2, 2 * group, dtype=torch.float64)
    x = (codes.view(-1, group) @ hadamard).view(2, -1).float()
    function, arguments = linear(depth=2 * group, x=x, convrot=True, convrot_groupsize=group)
    _, (found,) = run(npu, function, {**arguments, "out_dtype": FP32})
    torch.testing.assert_close(found, (codes @ arguments["weight"].double().T / 256).float())


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
def test_rows_of_zeros_nan_and_infinity(npu, dtype):
    x = torch.tensor([[[0, 0], [math.nan, 1]], [[math.inf, 1], [-127, 3]]], dtype=dtype)
    served, (codes, scales) = run(npu, quant.dynamic_quant, {"x": x})
    assert served in KERNELS
    assert codes.tolist() == [[[0, 0], [0, 0]], [[0, 0], [-127, 3]]]
    expected = torch.tensor([1e-30, math.nan, math.inf, 1]).view(2, 2, 1)
    torch.testing.assert_close(scales, expected, rtol=2e-7, atol=0, equal_nan=True)


def test_a_row_below_the_floor_has_codes_for_the_floor(npu):
    x = torch.tensor([[2.0**-96, -(2.0**-98)]], dtype=BF16)
    served, (codes, scales) = run(npu, quant.dynamic_quant, {"x": x})
    assert (served, codes.tolist()) == (DIRECT, [[13, -3]])
    assert torch.equal(scales, torch.tensor([[1e-30]]))


@pytest.mark.stand_in
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize("counts", [(0, 1, 0), (0, 2, 1), (3, -1, 0), (2**63 - 1, 2**63 - 1, 4)])
def test_bad_token_counts_are_reported_and_reach_no_operator(npu, faults, counts, dtype):
    function, arguments = experts(3, dtype)
    with faults(ValueError, "add up to 2, the rows of `x`"):
        run(npu, function, {**arguments, "token_counts": torch.tensor(counts)})


SCALE = ["linalg_vector_norm", "div_", "clamp_"]
GROUPS = ["copy_", "clamp", "cumsum", "clamp_", "fill_", "cumsum", "ne", "copy_", "index", "copy_"]
COSTS = {
    "dynamic_quant, fp16": (rowwise(FP16), [ROWS, "clamp_"]),
    "dynamic_quant, bf16": (rowwise(BF16), [ROWS, "clamp_", DIVIDE]),
    "dynamic_quant, fp32": (rowwise(FP32), [*SCALE, DIVIDE]),
    "dynamic_quant, experts": (experts(3), [*GROUPS, ROWS, "clamp_"]),
    "tensorwise": (
        (quant.quantize_int8_tensorwise, {"x": whole(2, 8)}),
        [SCALE[0], "copy_", *SCALE[1:], DIVIDE],
    ),
    "quant_gemm": (gemm(bias=torch.ones(8)), [PRODUCT]),
    "quant_gemm, (K, N)": (gemm(weight=whole(8, 8).char().T), [PRODUCT]),
    "quant_gemm, fp32": (gemm(out_dtype=FP32), ["fill_", PRODUCT, "mul", "mul_"]),
    "int8_linear, fp16": (linear(FP16), [ROWS, "clamp_", PRODUCT]),
    "int8_linear, bf16": (linear(BF16, bias=torch.ones(8)), [ROWS, "clamp_", DIVIDE, PRODUCT]),
    "int8_linear, convrot": (
        linear(BF16, convrot=True, convrot_groupsize=16),
        ["mm.dtype", *SCALE, DIVIDE, PRODUCT],
    ),
    "w4a4": (
        w4a4(),
        ["mm.dtype", SCALE[0], "clamp_", "div_", DIVIDE, "bitwise_and", "add_", PRODUCT],
    ),
}


@pytest.mark.parametrize("name", COSTS)
def test_launches_are_few_and_none_waits(npu, record, name):
    (function, arguments), launches = COSTS[name]
    arguments = moved(npu, arguments)
    with kitchen.use(*KERNELS):
        function(**arguments)
        with record() as seen:
            function(**arguments)
    assert (seen.names, seen.synchronisations) == (launches, [])


@pytest.mark.parametrize(("dtype", "passes"), [(FP16, 1.5), (BF16, 3)])
def test_rows_are_quantized_as_they_lie(npu, record, dtype, passes):
    x = whole(3, 5, 512, dtype=dtype).to(npu).transpose(0, 1)
    with kitchen.use(*KERNELS), record() as seen:
        quant.dynamic_quant(x)
    assert passes <= seen.bytes_moved / x.nbytes < passes + 0.05
    assert not any(launch.strided for launch in seen.launches if launch.name.startswith("npu_"))
