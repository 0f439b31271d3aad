"""The stand-in is a device that tests can trust: it shares memory, counts, and holds the limits."""

import copy
import ctypes
import gc
import subprocess
import sys
import weakref

import pytest
import torch

import kitchen
import kitchen.testing

pytestmark = pytest.mark.stand_in


def test_tensors_are_plain_and_lie_in_host_memory(npu):
    x = torch.arange(6.0, device=npu).view(2, 3)
    assert type(x) is torch.Tensor
    assert x.device == torch.device("npu:0")
    column = x[:, 1]
    ctypes.c_float.from_address(column.data_ptr()).value = 9
    assert x.tolist() == [[0, 9, 2], [3, 4, 5]]
    assert column.untyped_storage().nbytes() == 24


def test_memory_lives_as_long_as_its_last_view(npu):
    x = torch.ones(8, device=npu)
    host = weakref.ref(x.untyped_storage().host)
    view = x[4:]
    del x
    gc.collect()
    assert host() is not None
    del view
    gc.collect()
    assert host() is None


def test_copies_have_memory_of_their_own(npu):
    original = torch.zeros(3)
    x = original.to(npu)
    copies = [x.cpu(), copy.deepcopy(x), x.clone()]
    x += 1
    assert [tensor.tolist() for tensor in (original, *copies)] == [[0, 0, 0]] * 4


def test_devices_do_not_mix(npu):
    with pytest.raises(RuntimeError, match="expected all tensors to be on npu:0"):
        torch.ones(2, device=npu) + torch.ones(2)


def test_a_stream_is_current_within_its_block(npu):
    default, other = torch.npu.current_stream(npu), torch.npu.Stream()
    with torch.npu.stream(other):
        assert torch.npu.current_stream(npu).npu_stream == other.npu_stream != default.npu_stream
    assert torch.npu.current_stream(npu) is default


def test_autocast_lowers_products(npu):
    x = torch.ones(2, 2, device=npu)
    with torch.autocast("npu", torch.bfloat16):
        assert ((x @ x.T).dtype, (x + x).dtype) == (torch.bfloat16, torch.float32)


def test_a_child_process_has_the_device_once_it_imports_torch():
    code = f"import sys; sys.path[:] = {sys.path}; import torch; torch.ones(1, device='npu')"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_launches_and_bytes_are_counted(npu, record):
    x, row = torch.ones(4, 8, device=npu), torch.ones(8, device=npu)
    with record() as seen:
        total = x + row.expand(4, 8)
        torch.empty_like(total.T[1:])
        total[:, :2].half()
    assert seen.launches == [("add", 160, 128, 32), ("copy_", 32, 16, 32)]
    assert not seen.synchronisations


def test_the_backward_thread_is_counted(npu, record):
    loss = torch.ones(4, device=npu, requires_grad=True).sin().sum()
    with record() as seen:
        loss.backward()
    assert "cos" in seen.names


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        torch.nonzero,
        lambda x: torch._assert_async(x[0]),
    ],
)
def test_synchronisations_are_counted(npu, record, wait):
    x = torch.ones(4, device=npu)
    with record() as seen:
        wait(x)
    assert len(seen.synchronisations) == 1


def rotary(x, table, mode="half"):
    return "npu_rotary_mul", (x, table, table, mode)


def attention(q, k, v=None, *more):
    return "npu_fusion_attention", (q, k, v or k, q[1], "BNSD", *more)


@pytest.mark.parametrize(
    ("limit", "within", "past"),
    [
        (
            "below 896",
            rotary([1, 1, 1, 894], [1, 1, 1, 894]),
            rotary([1, 1, 1, 896], [1, 1, 1, 896]),
        ),
        ("D even", rotary([1, 1, 1, 4], [1, 1, 1, 4]), rotary([1, 1, 1, 3], [1, 1, 1, 3])),
        ("4 axes", rotary([1, 1, 1, 4], [1, 1, 1, 4]), rotary([1, 4], [1, 4])),
        ("B and N", rotary([2, 2, 999, 2], [1, 2, 1, 2]), rotary([2, 2, 1000, 2], [1, 2, 1, 2])),
        ("few heads", rotary([2, 8, 2, 16], [1, 1, 2, 16]), rotary([2, 9, 2, 16], [1, 1, 2, 16])),
        ("few heads", rotary([2, 3, 2, 82], [1, 1, 2, 82]), rotary([2, 3, 2, 78], [1, 1, 2, 78])),
        (
            r"B \* N",
            rotary([3, 333, 2, 2], [1, 1, 2, 2], "interleave"),
            rotary([2, 500, 2, 2], [1, 1, 2, 2], "interleave"),
        ),
        (
            "no table",
            rotary([2, 3, 4, 16], [2, 1, 4, 16]),
            rotary([2, 3, 4, 16], [2, 1, 4, 16], "interleave"),
        ),
        ("no table", rotary([2, 3, 4, 2], [2, 3, 1, 2]), rotary([2, 3, 4, 2], [1, 3, 4, 2])),
        ("2 to 8", ("npu_rms_norm", ([1, 4], [4])), ("npu_rms_norm", ([4], [4]))),
        ("last axes", ("npu_rms_norm", ([2, 4], [4])), ("npu_rms_norm", ([2, 4], [2]))),
        ("even size", ("npu_swiglu", ([4],)), ("npu_swiglu", ([3],))),
        ("0 to 8", ("npu_gelu", ([1] * 8,)), ("npu_gelu", ([1] * 9,))),
        ("64 bytes", ("npu_swiglu_backward", ([8], [16])), ("npu_swiglu_backward", ([9], [18]))),
        (
            "768",
            attention([1, 1, 1, 768], [1, 1, 1, 768]),
            attention([1, 1, 1, 769], [1, 1, 1, 769]),
        ),
        ("256", attention([1, 256, 1, 2], [1, 1, 1, 2]), attention([1, 257, 1, 2], [1, 1, 1, 2])),
        ("multiple", attention([1, 4, 1, 2], [1, 2, 1, 2]), attention([1, 3, 1, 2], [1, 2, 1, 2])),
        (
            "Dv",
            attention([1, 1, 1, 2], [1, 1, 1, 2], [1, 1, 1, 1]),
            attention([1, 1, 1, 2], [1, 1, 1, 2], [1, 1, 1, 3]),
        ),
    ],
)
def test_an_operator_raises_just_past_its_limit(npu, limit, within, past):
    def call(name, arguments):
        tensors = [torch.ones(a, device=npu) if isinstance(a, list) else a for a in arguments]
        getattr(torch.ops.npu, name)(*tensors)

    call(*within)
    with pytest.raises(RuntimeError, match=f"outside the vendor's limits.*{limit}"):
        call(*past)


def of(dtype, *shape, value=1):
    return torch.full(shape, value, dtype=dtype)


def halves(*shape):
    return of(torch.bfloat16, *shape)


def smoothing(*ends):
    options = {"smooth_scales": halves(len(ends), 4), "group_index": torch.tensor(ends).int()}
    return "npu_dynamic_quant", [halves(2, 4)], options


def product(depth=4, columns=2, dtype=torch.float16):
    x1, x2 = of(torch.int8, 2, depth), of(torch.int8, depth, columns)
    options = {"pertoken_scale": torch.ones(2), "output_dtype": dtype}
    return "npu_quant_matmul", [x1, x2, torch.ones(1)], options


def scatter(*slots):
    new, cache = halves(len(slots), 1, 4), halves(1, 2, 1, 4)
    tensors = [new, new, cache, cache, torch.tensor(slots)]
    return "npu_scatter_pa_kv_cache", tensors, {"cache_mode": "Norm"}


def pages(block_size=16, lengths=(1,), block=0, queries=None):
    cache, table = halves(1, block_size, 16), of(torch.int32, len(lengths), 1, value=block)
    options = {"block_table": table, "block_size": block_size, "actual_seq_lengths_kv": lengths}
    if queries is None:
        q, options = halves(len(lengths), 1, 1, 16), {**options, "input_layout": "BNSD"}
    else:
        q, mask = halves(queries, 1, 16), torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        options |= {"input_layout": "TND", "actual_seq_lengths": [queries]}
        options |= {"atten_mask": mask, "sparse_mode": 3}
    return "npu_fused_infer_attention_score", [q, cache, cache], options


@pytest.mark.parametrize(
    ("limit", "make", "within", "past"),
    [
        ("1024 experts", smoothing, [2] * 1024, [2] * 1025),
        ("rises to the rows", smoothing, [0, 2], [0, 1]),
        ("rises to the rows", smoothing, [2, 2], [3, 2]),
        ("65535", product, [65535], [65536]),
        ("65535", product, [2, 65535], [2, 65536]),
        ("a result in", product, [4, 2, torch.bfloat16], [4, 2, torch.float32]),
        ("slots below", scatter, [1, -1], [2, -1]),
        ("no more tokens", scatter, [-1] * 2, [-1] * 3),
        ("multiple of 16", pages, [32], [24]),
        ("up to 512", pages, [512], [528]),
        ("valid block", pages, [16, [1, 0], 0], [16, [1, 0], 1]),
        ("as many blocks", pages, [16, [1, 0]], [16, [1, 1]]),
        ("multiple of 128", pages, [128, [1], 0, 1], [16, [1], 0, 1]),
        ("no more queries", pages, [128, [2], 0, 2], [128, [2], 0, 3]),
    ],
)
def test_an_operator_for_inference_raises_just_past_its_limit(npu, limit, make, within, past):
    def call(name, tensors, options):
        options = {key: o.to(npu) if torch.is_tensor(o) else o for key, o in options.items()}
        getattr(torch.ops.npu, name)(*(tensor.to(npu) for tensor in tensors), **options)

    call(*make(*within))
    with pytest.raises(RuntimeError, match=f"outside the vendor's limits.*{limit}"):
        call(*make(*past))


def test_attention_has_the_vendors_conventions(npu):
    """The scale defaults to 1, True hides a key, and a mode without a mask does nothing."""
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
    expected = torch.nn.functional.scaled_dot_product_attention

    def found(**options):
        inputs = (tensor.to(npu) for tensor in (q, k, v))
        return torch.ops.npu.npu_fusion_attention(*inputs, 2, "BNSD", **options)[0].cpu()

    torch.testing.assert_close(found(sparse_mode=3), expected(q, k, v, scale=1))
    torch.testing.assert_close(
        found(atten_mask=hidden.to(npu)), expected(q, k, v, ~hidden, scale=1)
    )
    with pytest.raises(RuntimeError, match="2048 by 2048"):
        found(atten_mask=hidden.to(npu), sparse_mode=3)


def test_the_cores_backends_do_not_rely_on_the_devices_gelu(npu):
    x = torch.linspace(-4, 4, 65)
    expected = torch.nn.functional.gelu(x)
    assert not torch.allclose(torch.nn.functional.gelu(x.to(npu)).cpu(), expected, atol=1e-5)
    with kitchen.use("torch", "reference"):
        torch.testing.assert_close(kitchen.gelu(x.to(npu)).cpu(), expected)
        torch.testing.assert_close(kitchen.geglu(x.to(npu), x.to(npu)).cpu(), expected * x)


def test_the_kit_passes_for_pytorchs_own_operators(npu):
    """This includes `opcheck`, a part of which PyTorch refuses on such a device."""
    checks = ["memory", "gradients", "opcheck"]
    kitchen.testing.check("torch", device=npu, ops=["silu"], checks=checks).assert_passed()
