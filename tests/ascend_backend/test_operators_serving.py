"""The cache and attention over it on torch_npu: any batch, limits, bad data and costs."""

import itertools
import math
import random

import pytest
import torch

import kitchen
from ascend_backend.test_operators_limits import KERNELS, reasons
from ascend_backend.test_operators_quant import DIRECT, STAGED, moved, run
from kitchen.backend import TensorMeta

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
STORE, ATTEND = "npu_scatter_pa_kv_cache", "npu_fused_infer_attention_score"
LAYOUTS = ("token-major", "head-major", "interleaved")


def caches(layout, blocks, block_size, heads, width, dtype=BF16, device="cpu"):
    """Return both caches, full of NaN. Interleaved ones have their blocks by turns in a buffer."""
    order = {"token-major": "cbth", "head-major": "cbht", "interleaved": "bcth"}[layout]
    sizes = {"c": 2, "b": blocks, "t": block_size, "h": heads}
    both = torch.full([*map(sizes.get, order), width], math.nan, dtype=dtype, device=device)
    return both.permute(*map(order.index, "cbth"), 4).unbind()


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def exact(q, k, v, causal=False, window=None):
    """Attention of one sequence in float64, with tokens first."""
    k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.double(), k) / math.sqrt(q.shape[2])
    if causal:
        age = torch.arange(len(k) - len(q), len(k))[:, None, None] - torch.arange(len(k))
        scores = scores.masked_fill((age < 0) | (age >= (window or math.inf)), -math.inf)
    weights = scores.softmax(-1).nan_to_num()
    return torch.einsum("qhk,khd->qhd", weights, v), scores.logsumexp(-1)


def assert_attends(found, sequences, options):
    out, lse = map(torch.cat, zip(*(exact(*each, **options) for each in sequences), strict=True))
    # The weights and the result are each rounded to bf16, and no value is above 1.
    torch.testing.assert_close(found[0].cpu().double(), out, rtol=0, atol=2**-7)
    torch.testing.assert_close(found[1].cpu().double(), lse, rtol=0, atol=1e-5)


def random_sequences(draw, counts):
    def rows(count, heads):
        return (2 * torch.rand(count, heads, 16) - 1).to(BF16)

    lengths = [draw.choice([0, 1, 2, 17, 128, 150]) for _ in counts]
    masks = [{}, {"causal": True}, {"causal": True, "window": draw.choice([1, 5, 140, 2**40])}]
    pairs = zip(counts, lengths, strict=True)
    return [(rows(n, 4), rows(m, 2), rows(m, 2)) for n, m in pairs], lengths, draw.choice(masks)


def test_any_batch_is_stored_and_attended_to_in_a_cache_full_of_nan(npu):
    draw, served = random.Random(0), set()
    torch.manual_seed(0)
    for _ in range(80):
        packed, size = draw.random() < 0.6, draw.choice([1, 16, 100, 128, 128])
        counts = [draw.choice([0, 1, 3, 20]) if packed else 1 for _ in range(draw.randint(0, 3))]
        sequences, lengths, options = random_sequences(draw, [*counts, 1])
        width = 150 // size + 1
        table = torch.randperm(len(lengths) * width).view(-1, width)
        keys = torch.arange(width * size)
        slots = (table[:, keys // size] * size + keys % size)[keys < integers(lengths)[:, None]]
        table[torch.arange(width) * size >= integers(lengths)[:, None]] = -7
        pages = caches(draw.choice(LAYOUTS), table.numel(), size, 2, 16, device=npu)
        q, k, v = (torch.cat(parts).to(npu) for parts in zip(*sequences, strict=True))
        indices = {"block_table": table, "kv_lengths": integers(lengths)}
        if packed:
            indices["cu_q_lens"] = integers([0, *itertools.accumulate([*counts, 1])])
        with kitchen.use(*KERNELS), kitchen.trace() as calls:
            kitchen.store_kv_(k, v, *pages, slots.to(npu))
            found = kitchen.paged_attention(
                q, *pages, **moved(npu, indices), **options, return_lse=True
            )
        assert_attends(found, sequences, options)
        served.add((packed, calls[1].kernel))
    assert served == set(itertools.product((False, True), KERNELS))


def test_any_batch_is_decoded_from_rows_that_end_in_nan(npu):
    draw, served = random.Random(0), set()
    torch.manual_seed(0)
    for _ in range(60):
        counts = [draw.choice([1, 1, 4])] * draw.randint(1, 3)
        sequences, lengths, options = random_sequences(draw, counts)
        k, v = caches(draw.choice(LAYOUTS), len(counts), 160, 2, 16, device=npu)
        for index, (_, keys, values) in enumerate(sequences):
            k[index, : len(keys)], v[index, : len(keys)] = keys, values
        q = torch.stack([queries for queries, _, _ in sequences]).to(npu)
        tensors = *(t.transpose(1, 2) for t in (q, k, v)), integers(lengths).to(npu)
        with kitchen.use(*KERNELS), kitchen.trace() as calls:
            found = kitchen.decode_attention(*tensors, **options, return_lse=True)
        assert_attends([t.transpose(1, 2).flatten(0, 1) for t in found], sequences, options)
        served.add(calls[0].kernel)
    assert served == set(KERNELS)


def paged(block_size=16, heads=(2, 1), width=16, dtype=BF16, packed=False, **changes):
    """Two sequences, which use three blocks."""
    generator = torch.Generator().manual_seed(0)
    k, v = torch.rand(2, 3, block_size, heads[1], width, generator=generator).to(dtype)
    arguments = {
        "q": torch.rand(2, heads[0], width, generator=generator).to(dtype),
        "k_cache": k,
        "v_cache": v,
        "block_table": integers([[2, 0], [1, -1]]),
        "kv_lengths": integers([block_size + 1, 1]),
        "cu_q_lens": integers([0, 1, 2]) if packed else None,
    }
    return {**arguments, **changes}


def prefill(**changes):
    return paged(**{"block_size": 128, "packed": True, "causal": True, **changes})


def assert_like_the_reference(npu, arguments):
    """Return the kernel that served."""
    with kitchen.use("reference"):
        expected = kitchen.paged_attention(**arguments)
    served, (found,) = run(npu, kitchen.paged_attention, arguments)
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-7)
    return served


# Each has a call at a limit, one just past it, what serves that, and a part of the reason.
LIMITS = [
    (paged(dtype=FP16), paged(dtype=FP32), "reference", "q is fp32, not fp16/bf16"),
    (paged(), paged(softcap=2.0), "reference", "has no softcap"),
    (paged(), paged(out_dtype=FP32), "reference", "its result in the dtype of q"),
    (paged(width=32), paged(width=24), "reference", "a multiple of 16 for the head size, not 24"),
    (paged(width=512), paged(width=528), "reference", "head size from 1 to 512, not 528"),
    (paged(heads=(256, 4)), paged(heads=(260, 5)), "reference", "heads from 1 to 256, not 260"),
    (paged(heads=(1, 1)), paged(heads=(0, 0)), "reference", "heads from 1 to 256, not 0"),
    (paged(heads=(64, 1)), paged(heads=(65, 1)), "reference", "KV head from 1 to 64, not 65"),
    (paged(32), paged(24), STAGED, "a multiple of 16 up to 512 for the block size, not 24"),
    (paged(512), paged(528), STAGED, "up to 512 for the block size, not 528"),
    (prefill(), prefill(block_size=256), STAGED, "row-major blocks of 128 tokens"),
    (paged(packed=True, max_q_len=1), paged(packed=True), STAGED, "blocks of 128"),
    (paged(causal=True, window=32), paged(causal=True, window=16), STAGED, "beyond a step"),
    (prefill(width=256), prefill(width=272), "reference", "up to 256 but 192, not 272"),
    (prefill(width=176), prefill(width=192), "reference", "up to 256 but 192, not 192"),
    (prefill(dtype=FP16), prefill(dtype=FP16, heads=(1, 1)), "reference", "only with grouped"),
    (prefill(window=9), prefill(dtype=FP16, window=9), "reference", "and no window"),
]


@pytest.mark.parametrize(("within", "past", "kernel", "reason"), LIMITS, ids=[x[3] for x in LIMITS])
def test_a_call_just_past_a_limit_is_declined_and_still_right(npu, within, past, kernel, reason):
    assert assert_like_the_reference(npu, within) == DIRECT
    assert assert_like_the_reference(npu, past) == kernel
    assert reason in reasons(kitchen.paged_attention, **moved(npu, past))[0]


def test_what_is_too_large_to_run_here_is_declined(npu):
    def metas(floats, indices):
        typed = [(shape, BF16) for shape in floats] + [(shape, torch.int32) for shape in indices]
        return [TensorMeta.contiguous(shape, dtype, npu) for shape, dtype in typed]

    def of_rows(batch=1, keys=1):
        shapes = [(batch, 1, 1, 16), *[(batch, 1, keys, 16)] * 2]
        return reasons(kitchen.decode_attention, *metas(shapes, [(batch,)]))

    def of_pages(heads=1, keys=16):
        shapes = [(1, heads, 512), *[(1, 16, heads, 512)] * 2]
        return reasons(kitchen.paged_attention, *metas(shapes, [(1, keys // 16), (1,)]))

    assert of_rows(65536, 20 << 20) == of_pages(127, 1 << 18) == []
    assert "a batch from 1 to 65536" in of_rows(batch=65537)[0]
    assert "keys from 1 to 20971520" in of_rows(keys=(20 << 20) + 1)[0]
    assert "together from 1 to 65535, not 65536" in of_pages(heads=128)[0]
    assert "beyond a step" in of_pages(keys=(1 << 18) + 16)[0]


@pytest.mark.parametrize("make", [paged, prefill])
@pytest.mark.parametrize(
    ("table", "launches"),
    [
        ([[2, 0], [2, 0], [2, 1]], 3),
        ([[0, 1, 0, 1], [2, 0, 0, 0], [1, 2, 0, 1]], 3),
        ([[1]] * 3, 1),
    ],
)
def test_sequences_may_share_more_blocks_than_the_cache_has(npu, record, make, table, launches):
    arguments = make()
    length = len(table[0]) * arguments["k_cache"].shape[1] - 3
    arguments |= {"block_table": integers(table), "kv_lengths": integers([length] * 3)}
    arguments["q"] = arguments["q"][[0, 1, 0]]
    if make is prefill:
        arguments["cu_q_lens"] = integers(range(4))
    with record() as seen:
        assert assert_like_the_reference(npu, arguments) == DIRECT
    assert seen.names.count(ATTEND) == launches


@pytest.mark.slow
def test_more_sequences_than_one_launch_takes(npu, record):
    cache = torch.rand(4097, 128, 1, 16).to(BF16)
    numbers = torch.arange(4098, dtype=torch.int32)
    arguments = prefill(k_cache=cache, v_cache=cache, q=cache[:, 1], cu_q_lens=numbers)
    arguments |= {"block_table": numbers[:-1, None], "kv_lengths": numbers.diff()}
    with record() as seen:
        _, (found,) = run(npu, kitchen.paged_attention, arguments)
    assert torch.equal(found, cache[:, 0])
    assert seen.names.count(ATTEND) == 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"block_table": integers([[2, 3], [1, 0]])}, IndexError, r"is 3 at \[0, 1\]"),
        ({"kv_lengths": integers([1, 17])}, IndexError, r"is -1 at \[1, 1\]"),
        ({"kv_lengths": integers([33, 1])}, ValueError, r"`kv_lengths` is 33 at \[0\]"),
        ({"kv_lengths": integers([1, -1])}, ValueError, r"`kv_lengths` is -1 at \[1\]"),
        ({"cu_q_lens": integers([0, 3, 2])}, ValueError, "`cu_q_lens` falls from 3 to 2"),
        ({"cu_q_lens": integers([0, 2, 2]), "max_q_len": 1}, ValueError, "`max_q_len` is 1"),
    ],
)
def test_bad_pages_get_the_errors_of_the_cpu(npu, changes, error, message):
    with kitchen.use(*KERNELS), pytest.raises(error, match=message):
        kitchen.paged_attention(**moved(npu, paged(**changes)))


@pytest.mark.parametrize("length", [-1, 6])
def test_a_bad_length_gets_the_error_of_the_cpu(npu, length):
    k = torch.ones(1, 1, 5, 16, dtype=BF16, device=npu)
    with kitchen.use(*KERNELS), pytest.raises(ValueError, match=f"`kv_lengths` is {length} at"):
        kitchen.decode_attention(k, k, k, integers([length]).to(npu))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 3}])
@pytest.mark.parametrize("make", [paged, prefill])
def test_paged_attention_waits_once_and_copies_no_cache(npu, record, make, options):
    arguments = moved(npu, make(block_size=128, **options))
    with kitchen.use(DIRECT):
        kitchen.paged_attention(**arguments)
        with record() as seen:
            kitchen.paged_attention(**arguments, return_lse=True)
    assert seen.names == ["cat", "copy_", "copy_", ATTEND]
    assert seen.synchronisations == ["copy to the CPU"]


def test_other_blocks_cost_a_copy_of_the_used_keys_alone(npu, record):
    k, v = caches("interleaved", 500, 5, 1, 16, device=npu)
    arguments = moved(npu, paged(5, k_cache=k, v_cache=v))
    with kitchen.use(STAGED), record() as seen:
        kitchen.paged_attention(**arguments)
    gathers = [launch for launch in seen.launches if launch.name == "index_select"]
    assert [(launch.written, launch.strided) for launch in gathers] == [(2 * 128 * 32, 0)] * 2
    assert (len(seen.launches), len(seen.synchronisations)) == (11, 1)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_decoding_waits_once_and_copies_no_cache(npu, record, layout):
    k, v = (cache.transpose(1, 2) for cache in caches(layout, 2, 9, 2, 16, device=npu))
    q, lengths = k[:, :, :1].contiguous(), integers([9, 4]).to(npu)
    with kitchen.use(DIRECT), record() as seen:
        kitchen.decode_attention(q, k, v, lengths, causal=True, return_lse=True)
    assert (seen.names, seen.synchronisations) == (["copy_", ATTEND], ["copy to the CPU"])


# store_kv_


def store(npu, layout, slots, dtype=BF16):
    k, v = torch.rand(2, len(slots), 3, 8, device=npu).to(dtype)
    return k, v, *caches(layout, 2, 4, 3, 8, dtype, npu), torch.tensor(slots).to(npu)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("layout", "launches"), list(zip(LAYOUTS, (6, 14, 14), strict=True)))
def test_a_store_never_waits_and_copies_no_cache(npu, record, layout, launches, dtype):
    arguments = k, v, k_cache, v_cache, _ = store(npu, layout, [7, -1, 0, -(2**40)], dtype)
    with kitchen.use(*KERNELS), record() as seen:
        kitchen.store_kv_(*arguments)
    assert (len(seen.launches), seen.names[-1], seen.synchronisations) == (launches, STORE, [])
    for new, cache in ((k, k_cache), (v, v_cache)):
        stored = cache.cpu().flatten(0, 1)
        assert torch.equal(stored[[7, 0]], new.cpu()[[0, 2]])
        assert stored[1:7].isnan().all()


@pytest.mark.parametrize("stride", [0, 3])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_an_axis_of_one_may_have_any_stride(npu, dtype, stride):
    k, v, k_cache, v_cache = (
        torch.full([1], value, dtype=dtype, device=npu).as_strided([1] * axes, [stride] * axes)
        for value, axes in [(1, 3), (2, 3), (0, 4), (0, 4)]
    )
    with kitchen.use(DIRECT):
        kitchen.store_kv_(k, v, k_cache, v_cache, integers([0]).to(npu))
    assert (k_cache.item(), v_cache.item()) == (1, 2)


@pytest.mark.stand_in
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("slot", [8, 2**32, 2**63 - 1])
def test_a_slot_out_of_range_is_reported_and_written_nowhere(npu, faults, layout, slot):
    arguments = store(npu, layout, [-1, slot])
    with kitchen.use(*KERNELS), faults(IndexError, "`slots` must be below 8"):
        kitchen.store_kv_(*arguments)
    assert all(cache.isnan().all() for cache in arguments[2:4])


def test_stores_that_the_operator_cannot_take_are_declined(npu):
    assert not reasons(kitchen.store_kv_, *store(npu, LAYOUTS[0], [-1] * 8))
    crowded = store(npu, LAYOUTS[0], [-1] * 9)
    assert "than the 8 slots, not 9" in reasons(kitchen.store_kv_, *crowded)[1]
    k, v, k_cache, _, slots = store(npu, LAYOUTS[0], [0])
    for v_cache, reason in [
        (caches(LAYOUTS[1], 2, 4, 3, 8, device=npu)[1], "k_cache and v_cache lie differently"),
        (caches(LAYOUTS[0], 2, 4, 3, 9, device=npu)[1][..., :8], "are not whole heads"),
    ]:
        assert reason in reasons(kitchen.store_kv_, k, v, k_cache, v_cache, slots)[1]
