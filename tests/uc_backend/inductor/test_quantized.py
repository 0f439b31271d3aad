"""The quantized and serving ops: their codes, what is compiled again, and their rank."""

import pytest
import torch
from torch import Tensor

import kitchen
from devices.bad_indices import paged, run, store
from kitchen import quant
from kitchen.backend import ops
from kitchen.testing.suite import samples_of
from kitchen_uc.inductor import casts, kernels

SCALE = torch.tensor(0.013)


def awkward(rows, width):
    """Rows of zeros and of subnormals, a NaN, an infinity, and bf16's many ties."""
    x = 3 * torch.randn(rows, width, generator=torch.Generator().manual_seed(rows))
    x[0], x[1, :9], x[2, 5], x[3, -1] = 0.0, -0.0, torch.nan, torch.inf
    x[4] *= 1e-39
    return x.bfloat16()


def as_bytes(result):
    """The bits of a float NaN are not defined."""
    result = result.nan_to_num(7.0, torch.inf, -torch.inf) if result.itemsize > 1 else result
    return result.flatten().view(torch.uint8)


def assert_as_defined(function, *arguments, **options):
    found = []
    for backend in ("uc.inductor", "reference"):
        with kitchen.use(backend):
            results = function(*arguments, **options)
        found.append(results if isinstance(results, tuple) else (results,))
    assert all(torch.equal(*map(as_bytes, pair)) for pair in zip(*found, strict=True))
    return found[0]


def test_other_seeds_and_sizes_need_no_other_code(compilations):
    for rows, seed in [(130, 5), (9, 2**31 + 5), (77, 2**32 - 1)]:
        assert_as_defined(quant.quantize_int8_rowwise, awkward(rows, rows + 3), seed)
    assert compilations() == 1


def test_e8m0_passes_as_bytes(compilations, define):
    def doubled(x: Tensor) -> Tensor:
        return (x.view(torch.uint8) + 1).view(x.dtype)

    powers = torch.tensor([[0.25, 1.0], [8.0, 2.0]])
    with kitchen.use("uc.inductor"):
        found = define(doubled).call(powers.to(torch.float8_e8m0fnu).T)
    assert torch.equal(found.float(), 2 * powers.T)


@pytest.mark.slow
def test_mxfp8_has_the_references_bits_for_any_number_of_rows(compilations):
    for shape in [(130, 1024), (300, 1024)]:
        assert_as_defined(
            quant.dequantize_mxfp8, *assert_as_defined(quant.quantize_mxfp8, awkward(*shape))
        )
    assert compilations() == 2


def _int8(x):
    counts = torch.tensor([100, 0, 30])
    assert_as_defined(quant.dynamic_quant, x, x[-3:].float(), token_counts=counts)
    assert_as_defined(
        quant.dequantize_int8_simple, *assert_as_defined(quant.quantize_int8_tensorwise, x[5:])
    )


def _fp8(x):
    (codes,) = assert_as_defined(quant.quantize_per_tensor_fp8, x, SCALE)
    assert_as_defined(quant.dequantize_per_tensor_fp8, codes, SCALE)
    assert_as_defined(
        quant.stochastic_rounding_fp8, x, as_bytes(codes).view(x.shape), torch.float8_e5m2
    )


def _nvfp4(x):
    codes, scales = assert_as_defined(quant.quantize_nvfp4, x, SCALE)
    assert_as_defined(quant.dequantize_nvfp4, codes, SCALE, scales)


def _convrot(x):
    stored = assert_as_defined(quant.quantize_convrot_w4a4_weight, x)
    assert_as_defined(quant.dequantize_convrot_w4a4_weight, *stored)


@pytest.mark.slow
@pytest.mark.parametrize("round_trip", [_int8, _fp8, _nvfp4, _convrot])
def test_the_other_formats_have_the_references_bits(round_trip):
    round_trip(awkward(130, 256))


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_a_store_allocates_nothing_like_a_cache(packed, compilations):
    """Packed caches are head-major views of one buffer."""
    caches = [torch.zeros(500, 16, 2, 8) for _ in "kv"]
    if packed:
        caches = torch.zeros(500, 2, 2, 16, 8).transpose(2, 3).unbind(1)
    with kitchen.use("uc.inductor"):
        for slots in ([3, -1, 7999], [-1, 5, 9, 20]):
            new = torch.ones(len(slots), 2, 8)
            with torch.profiler.profile(profile_memory=True) as profile:
                kitchen.store_kv_(new, new, *caches, torch.tensor(slots))
    assert compilations() == 1
    assert max(abs(event.cpu_memory_usage) for event in profile.events()) < caches[0].nbytes / 100
    assert caches[1].flatten(0, 1)[:, 1, 7].nonzero().flatten().tolist() == [3, 5, 9, 20, 7999]


@pytest.mark.slow
def test_compiled_code_keeps_the_checks_that_a_device_relies_on(compilations):
    stores = [store(torch.tensor([0, bad])) for bad in (12, 2**40)]
    reads = [paged(torch.tensor([[0, 1], [2, bad]])) for bad in (4, -1)]
    for call in (*stores, *reads, paged(lengths=torch.tensor([4, 7]))):
        with pytest.raises(RuntimeError, match="is out of range"):
            run(kernels.table(("cpu",)), *call)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_rounding_ahead_leaves_a_cast_to_fp8_nothing_to_round(dtype):
    halves = torch.arange(2**16, dtype=torch.int32) << 16
    values = torch.cat([halves, halves + 1, halves + 0xFFFF]).view(torch.float32)
    values = values[values.abs() <= torch.finfo(dtype).max]
    found = casts.on_grid(values, dtype)
    assert torch.equal(found.view(torch.int32), values.to(dtype).float().view(torch.int32))


def test_matrix_products_rank_below_the_reference_unless_they_decode_blocks():
    below = {kernel.op for kernel in kernels.table(("cpu",)) if kernel.priority is not None}
    products = {ops.det_gemm}  # Its reference spells its tree out.
    for op in filter(lambda op: op.samples, ops):
        sample = samples_of(op).valid[0]
        with kitchen.use("reference"), torch.no_grad(), torch.profiler.profile() as profile:
            sample.function(**sample.build(sample.dtypes[0]))
        multiplies = {"aten::mm", "aten::bmm", "aten::addmm"} & {e.name for e in profile.events()}
        if multiplies and op.family != "block_product":
            products.add(op)
    assert {op for op in below if op.samples} == products
