"""Results that must be equal bit for bit, on each backend."""

import pytest
import torch

import kitchen
from kitchen.backend import ops
from kitchen.testing import samples_of

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda dtype, *shape: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.fixture
def serve(backend):
    """Run a function on the backend alone, or skip if the backend lacks a kernel for it."""

    def run(function, *args, **kwargs):
        try:
            with kitchen.use(backend):
                return function(*args, **kwargs)
        except kitchen.NoKernelError:
            if backend in ("cpu", "reference"):
                raise
            pytest.skip(f"{backend} does not serve {function.__name__}")

    return run


def assert_same_bits(found, expected):
    if isinstance(found, torch.Tensor):
        found, expected = (found,), (expected,)
    for one, other in zip(found, expected, strict=True):
        assert one.dtype == other.dtype
        integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[one.element_size()]
        assert torch.equal(one.view(integers), other.view(integers))


@DTYPES
def test_silu_is_swiglu_with_ones(serve, randn, dtype):
    x = randn(dtype, 5, 1003) * 8
    assert_same_bits(serve(kitchen.swiglu, x, torch.ones_like(x)), serve(kitchen.silu, x))


@DTYPES
@pytest.mark.parametrize(("norm", "parameters"), [("rms_norm", 1), ("layer_norm", 2)])
def test_fused_sum_equals_unfused(serve, randn, dtype, norm, parameters):
    x, residual = randn(dtype, 2, 5, 1003)
    weights = randn(dtype, parameters, 1003)
    total = serve(kitchen.add, x, residual)
    assert_same_bits(total, x + residual)
    assert_same_bits(
        serve(getattr(kitchen, f"add_{norm}"), x, residual, *weights),
        (serve(getattr(kitchen, norm), total, *weights), total),
    )


@DTYPES
@pytest.mark.parametrize("suffix", ["", "_split_half"])
@pytest.mark.parametrize("width", [128, 74])
def test_fused_rope_equals_unfused(serve, randn, dtype, suffix, width):
    q, k = randn(dtype, 2, 5, 4, width), randn(dtype, 2, 5, 2, width)
    table, scales = randn(torch.float32, 2, 5, 1, width // 2, 2, 2), randn(dtype, 2, width)
    normed = serve(kitchen.rms_norm, q, scales[0]), serve(kitchen.rms_norm, k, scales[1])
    assert_same_bits(
        serve(getattr(kitchen, f"rms_rope{suffix}"), q, k, table, *scales),
        serve(getattr(kitchen, f"apply_rope{suffix}"), *normed, table),
    )


_NAMES = {op.name for op in ops}


@pytest.mark.parametrize("op", [op for op in ops if op.writes and op.name[:-1] in _NAMES], ids=repr)
def test_in_place_equals_out_of_place(serve, device, op):
    for sample in samples_of(op).valid:
        twin = getattr(kitchen, sample.function.__name__.removesuffix("_"))
        for dtype in sample.dtypes:
            expected = serve(twin, **sample.build(dtype, device))
            assert_same_bits(serve(sample.function, **sample.build(dtype, device)), expected)


@DTYPES
@pytest.mark.parametrize("suffix", ["", "_split_half"])
@pytest.mark.parametrize("table_axes", [(1, 1, 5), (2, 4, 1)], ids=["bnsd", "bsnd"])
def test_rope_equals_comfy_kitchen(serve, randn, device, dtype, suffix, table_axes):
    comfy_kitchen = pytest.importorskip("comfy_kitchen")
    q, k = randn(dtype, 2, 2, 4, 5, 128)
    table = randn(torch.float32, *table_axes, 64, 2, 2)
    for name, tensors in ((f"apply_rope{suffix}", (q, k)), (f"apply_rope{suffix}1", (q,))):
        expected = getattr(comfy_kitchen, name)(*(tensor.cpu() for tensor in (*tensors, table)))
        found = serve(getattr(kitchen, name), *tensors, table)
        assert_same_bits(found.cpu() if len(tensors) == 1 else [x.cpu() for x in found], expected)
