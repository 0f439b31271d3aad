"""What can be counted of speed: launches, bytes moved, and no wait for the device."""

import pytest
import torch

import kitchen
from kitchen_ascend import operators

KERNELS = ("ascend.torch_npu", "ascend.torch_npu_staged")
BF16, FP32 = torch.bfloat16, torch.float32
TOKENS, HEADS, WIDTH = 16, 30, 128
ROTATE, NORM = "npu_rotary_mul", "npu_rms_norm"


@pytest.fixture
def ones(npu):
    return lambda *shape, dtype=BF16: torch.ones(shape, dtype=dtype, device=npu)


@pytest.fixture
def cost(record):
    """Return the recording of a function's second call. Every test forbids a synchronisation."""

    def measure(function, *arguments, **options):
        with kitchen.use(*KERNELS):
            function(*arguments, **options)
            with record() as seen:
                function(*arguments, **options)
        assert seen.synchronisations == []
        return seen

    return measure


def passes(seen, tensor):
    """Count the bytes moved in units of one tensor. Reading and writing it is 2."""
    return seen.bytes_moved / tensor.nbytes


def strided(seen):
    """Count the bytes that the vendor's operators would have to copy before they start."""
    return sum(launch.strided for launch in seen.launches if launch.name.startswith("npu_"))


def heads(ones, layout, count=HEADS):
    """Return q or k, and the leading axes of its table."""
    if layout == "BSND":
        return ones(1, TOKENS, count, WIDTH), (1, TOKENS, 1)
    if layout == "BNSD":
        return ones(1, count, TOKENS, WIDTH), (1, 1, TOKENS)
    return ones(1, TOKENS, count, WIDTH).transpose(1, 2), (1, 1, TOKENS)


LAYOUTS = ["BSND", "BNSD", "BNSD, transposed"]
TABLES = ["cat", "neg", "cat"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", [kitchen.apply_rope, kitchen.apply_rope_split_half])
def test_rope_passes_over_q_and_k_once(ones, cost, layout, function):
    (q, rows), (k, _) = heads(ones, layout), heads(ones, layout, 6)
    table = ones(*rows, WIDTH // 2, 2, 2)
    seen = cost(function, q, k, table)
    assert seen.names == [*TABLES, ROTATE, ROTATE]
    assert seen.bytes_moved == 2 * (q.nbytes + k.nbytes) + 4.5 * table.nbytes
    assert strided(seen) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_passes_over_q_and_k_once(ones, cost, layout, interleaved):
    (q, rows), (k, _) = heads(ones, layout), heads(ones, layout, 6)
    cos = ones(*rows, WIDTH // 2)
    seen = cost(kitchen.rotary, q, k, cos, cos, interleaved=interleaved)
    assert seen.names == ["cat", "cat", ROTATE, ROTATE]
    assert seen.bytes_moved == 2 * (q.nbytes + k.nbytes) + 16 * cos.nbytes
    assert strided(seen) == 0


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
def test_packed_views_reach_the_operator_as_they_lie(ones, cost, layout):
    axis = layout.index("N")
    shape, rows = [2, TOKENS, TOKENS, WIDTH], [1, TOKENS, TOKENS]
    shape[axis], rows[axis] = 12, 1
    q, k, _ = ones(*shape).split([8, 2, 2], axis)
    seen = cost(kitchen.apply_rope, q, k, ones(*rows, WIDTH // 2, 2, 2))
    assert seen.names == [*TABLES, ROTATE, ROTATE]
    assert strided(seen) == q.nbytes + k.nbytes
    # So such a call ranks below the Ascend C kernel, which copies nothing.
    with kitchen.use(*KERNELS):
        chosen = kitchen.explain(kitchen.apply_rope, q, k, ones(*rows, WIDTH // 2, 2, 2))
    assert chosen.kernel == "ascend.torch_npu_staged"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("function", "table_dtype", "launches", "expected"),
    [
        (kitchen.apply_rope1, FP32, ["copy_", ROTATE, "copy_"], 10),
        (kitchen.apply_rope1_, BF16, [ROTATE, "copy_"], 4),
        (kitchen.apply_rope1_, FP32, ["copy_", ROTATE, "copy_"], 10),
        (kitchen.rms_rope1, BF16, [NORM, ROTATE], 4),
        (kitchen.rms_rope1, FP32, [NORM, "copy_", ROTATE, "copy_"], 12),
        (kitchen.rms_rope1_, BF16, [NORM, ROTATE, "copy_"], 6),
        (kitchen.rms_rope1_, FP32, [NORM, "copy_", ROTATE, "copy_"], 12),
    ],
)
def test_the_other_forms_of_rope(ones, cost, layout, function, table_dtype, launches, expected):
    x, rows = heads(ones, layout)
    scale = [ones(WIDTH)] * (NORM in launches)
    seen = cost(function, x, ones(*rows, WIDTH // 2, 2, 2, dtype=table_dtype), *scale)
    assert seen.names == [*TABLES, *launches]
    assert expected < passes(seen, x) < expected + 0.5
    assert strided(seen) == 0


def test_a_partial_rotation_in_place_touches_only_its_channels(ones, cost):
    (q, rows), (k, _) = heads(ones, "BSND"), heads(ones, "BSND")
    cos = ones(*rows, WIDTH // 8)
    seen = cost(kitchen.rotary_, q, k, cos, cos, offset=32)
    assert seen.names == ["cat", "cat", ROTATE, "copy_", ROTATE, "copy_"]
    assert seen.bytes_moved == 4 * (q.nbytes + k.nbytes) / 4 + 16 * cos.nbytes


def test_only_the_used_part_of_a_long_table_is_read(ones, cost):
    x, _ = heads(ones, "BNSD")
    short, long = (ones(1, 1, length, WIDTH // 2, 2, 2) for length in (TOKENS, 64 * TOKENS))
    found = [cost(kitchen.apply_rope1, x, table).bytes_moved for table in (short, long)]
    assert found[0] == found[1]


FORWARD = {
    "rms_norm": (lambda x, y, w: kitchen.rms_norm(x, w), [NORM], 2),
    "add_rms_norm": (kitchen.add_rms_norm, ["add", NORM], 5),
    "gelu": (lambda x, y, w: kitchen.gelu(x), ["npu_gelu"], 2),
    "geglu": (lambda x, y, w: kitchen.geglu(x, y), ["copy_", "npu_gelu", "mul_", "copy_"], 15),
    "swiglu": (lambda x, y, w: kitchen.swiglu(x, y), ["cat", "npu_swiglu"], 7),
}


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("name", FORWARD)
def test_norms_and_activations(ones, cost, layout, name):
    function, launches, expected = FORWARD[name]
    (x, _), (y, _) = heads(ones, layout), heads(ones, layout)
    seen = cost(function, x, y, ones(WIDTH))
    assert seen.names == launches
    assert expected <= passes(seen, x) < expected + 0.05
    assert strided(seen) == 0


def test_add_rms_norm_is_one_launch_in_fp32(ones, cost):
    x = ones(TOKENS, WIDTH, dtype=FP32)
    assert cost(kitchen.add_rms_norm, x, x, x[0]).names == ["npu_add_rms_norm"]


@pytest.mark.parametrize(("limit", "name"), [(None, "npu_swiglu"), (7.0, "npu_clipped_swiglu")])
def test_packed_swiglu_is_one_launch(ones, cost, limit, name):
    gate, up = ones(2, TOKENS, 2 * WIDTH).chunk(2, -1)
    seen = cost(kitchen.swiglu, gate, up, limit=limit)
    assert seen.launches == [(name, 2 * gate.nbytes, gate.nbytes, 0)]


def test_an_lm_head_reads_its_weight_once(ones, cost):
    x, weight = ones(2, TOKENS, WIDTH), ones(512, WIDTH)
    seen = cost(kitchen.linear, x, weight, out_dtype=FP32)
    assert seen.names == ["mm.dtype"]
    assert seen.bytes_moved == x.nbytes + weight.nbytes + 2 * TOKENS * 512 * 4


def backward(function, *inputs):
    """Return a function that runs the backward pass alone."""
    leaves = [tensor.requires_grad_() for tensor in inputs]
    with kitchen.use(*KERNELS):
        result = function(*leaves)
    upstream = torch.ones_like(result)
    return lambda: torch.autograd.grad(result, leaves, upstream, retain_graph=True)


def test_the_backward_passes_of_norms_and_activations(ones, cost):
    x, y = ones(4 * TOKENS, 1024), ones(4 * TOKENS, 1024)
    for run, launches, expected in [
        (backward(kitchen.gelu, x), ["npu_gelu_backward"], 3),
        (backward(kitchen.rms_norm, x, ones(1024)), [NORM, f"{NORM}_backward", "copy_"], 5),
        (backward(kitchen.swiglu, x, y), ["cat", "npu_swiglu_backward", "copy_", "copy_"], 13),
    ]:
        seen = cost(run)
        assert seen.names == launches
        assert expected <= passes(seen, x) < expected + 0.2


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 4}])
def test_attention_is_one_launch(ones, cost, layout, options):
    (q, _), (k, _) = heads(ones, layout, 8), heads(ones, layout, 2)
    seen = cost(kitchen.attention, q, k, k, **options)
    assert seen.names == ["npu_fusion_attention"]
    assert strided(seen) == 0
    with_lse = cost(kitchen.attention, q, k, k, return_lse=True, **options)
    assert with_lse.names == ["npu_fusion_attention", "log", "add_"]


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize(("padded", "launches"), [(False, (3, 12)), (True, (14, 24))])
def test_attention_in_training_never_waits_or_changes_layouts(ones, cost, layout, padded, launches):
    inputs = [heads(ones, layout, count)[0] for count in (8, 2, 2)]
    padding = ones(1, TOKENS, dtype=torch.bool) if padded else None

    def attention(q, k, v):
        return kitchen.attention(q, k, v, causal=True, key_padding_mask=padding)

    run = backward(attention, *inputs)
    both = cost(attention, *inputs), cost(run)
    assert tuple(len(seen.launches) for seen in both) == launches, [s.names for s in both]
    for seen in both:
        assert strided(seen) == 0
        assert max(launch.strided for launch in seen.launches) < inputs[1].nbytes


def test_a_long_cache_is_not_copied_for_a_few_queries_in_another_layout(ones, cost):
    q, cache = heads(ones, "BNSD, transposed", 2)[0], ones(1, 2, 8 * TOKENS, WIDTH)
    assert strided(cost(kitchen.attention, q, cache, cache)) == q.nbytes


def test_the_causal_mask_is_made_once_until_it_is_cleared(ones, record):
    q = ones(1, 1, 2, 8)

    def launches():
        with kitchen.use(*KERNELS), record() as seen:
            kitchen.attention(q, q, q, causal=True)
        return len(seen.launches)

    operators.clear_caches()
    assert [launches(), launches()] == [2, 1]
