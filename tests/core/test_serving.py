"""The serving ops as a server uses them, on the reference and on the default backend."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kitchen
from kitchen.backend import ops

HEADS, KEY_HEADS, SIZE = 4, 2, 8


@pytest.fixture(params=["reference", "default"])
def each_backend(request, default_backend):
    with kitchen.use(default_backend if request.param == "default" else "reference"):
        yield


on_each_backend = pytest.mark.usefixtures("each_backend")


def nan_caches(blocks, block_size, dtype=torch.float32):
    return torch.full((2, blocks, block_size, KEY_HEADS, SIZE), math.nan, dtype=dtype).unbind()


def tokens(count, dtype=torch.float32):
    """q, k and v as a fused projection leaves them."""
    packed = torch.randn(count, HEADS + 2 * KEY_HEADS, SIZE).to(dtype)
    return packed.split([HEADS, KEY_HEADS, KEY_HEADS], 1)


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])


def exact(q, k, v, mask=None):
    """SDPA in float64, on tokens `(T, H, D)`."""
    heads = (tensor.double().transpose(0, 1)[None] for tensor in (q, k, v))
    return sdpa(*heads, mask, enable_gqa=True)[0].transpose(0, 1)


# The store


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_store_copies_any_bits_to_their_slots_alone(dtype):
    k, v, k_cache, v_cache = (
        torch.randint(256, (*leading, KEY_HEADS, 64), dtype=torch.uint8).view(dtype)
        for leading in [(5,), (5,), (4, 3), (4, 3)]
    )
    bits(k)[0, 0, 0] = -1  # A NaN that is not the canonical one.
    slots = [11, -1, 0, 4, -7]
    expected = [bits(cache).clone() for cache in (k_cache, v_cache)]
    for (token, slot), (new, cache) in itertools.product(
        enumerate(slots), zip((k, v), expected, strict=True)
    ):
        if slot >= 0:
            cache[divmod(slot, 3)] = bits(new)[token]
    returned = kitchen.store_kv_(k, v, k_cache, v_cache, torch.tensor(slots))
    assert returned[0] is k_cache
    assert returned[1] is v_cache
    assert all(map(torch.equal, map(bits, returned), expected))


@on_each_backend
@pytest.mark.parametrize("blocks", [0, 2])
def test_a_slot_of_minus_one_changes_nothing(blocks):
    caches = torch.randn(2, blocks, 4, KEY_HEADS, SIZE)
    before = caches.clone()
    kitchen.store_kv_(*tokens(3)[1:], *caches, torch.tensor([-1, -1, -1]))
    assert torch.equal(caches, before)


@on_each_backend
@pytest.mark.parametrize(
    ("last", "error", "message"),
    [(2**32, IndexError, r"is 4294967296 at \[2\]"), (0, ValueError, r"at both \[0\] and \[2\]")],
)
def test_a_bad_slot_is_refused_before_the_good_ones_are_written(last, error, message):
    caches = nan_caches(2, 4)
    with pytest.raises(error, match=message):
        kitchen.store_kv_(*tokens(3)[1:], *caches, torch.tensor([0, 1, last]))
    assert all(cache.isnan().all() for cache in caches)


# Attention over a cache


@on_each_backend
@pytest.mark.parametrize("block_size", [1, 16, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_token_in_a_cache_full_of_nan_is_the_result(dtype, block_size):
    (q, k, v), caches = tokens(1, dtype), nan_caches(3, block_size, dtype)
    kitchen.store_kv_(k, v, *caches, torch.tensor([2 * block_size]))
    value, one = v.repeat_interleave(HEADS // KEY_HEADS, 1), torch.tensor([1])
    paged = kitchen.paged_attention(q, *caches, torch.tensor([[2, -1, 99]]), one)
    rows = (cache[2:].transpose(1, 2) for cache in caches)
    decoded = kitchen.decode_attention(q[:, :, None], *rows, one)[:, :, 0]
    # The result is `weight * value / weight`, which in fp32 may be off by an ulp.
    for result in (paged, decoded):
        torch.testing.assert_close(result, value, rtol=2**-23, atol=0)


@on_each_backend
@pytest.mark.parametrize("window", [None, 6])
def test_a_server_that_mixes_chunks_and_decoding_gets_causal_attention(window):
    block_size, table = 5, torch.randperm(12).view(3, 4)
    prompts, caches = [tokens(19) for _ in table], nan_caches(12, block_size)
    results, done = [[] for _ in table], torch.zeros(3, dtype=torch.int64)
    for counts in torch.tensor([[7, 0, 0], [11, 1, 0], [1, 17, 2], [0, 1, 17]]):
        spans = [slice(*edges) for edges in zip(done, done + counts, strict=True)]
        q, k, v = (
            torch.cat([tensor[span] for tensor, span in zip(column, spans, strict=True)])
            for column in zip(*prompts, strict=True)
        )
        done, offsets = done + counts, torch.tensor([0, *counts.cumsum(0)])
        positions = kitchen.varlen_positions(offsets, done, total=len(q))
        blocks = table[torch.arange(3).repeat_interleave(counts), positions // block_size]
        kitchen.store_kv_(k, v, *caches, blocks * block_size + positions % block_size)
        out = kitchen.paged_attention(
            q, *caches, table, done, cu_q_lens=offsets, causal=True, window=window
        )
        for parts, part in zip(results, out.split(counts.tolist()), strict=True):
            parts.append(part)
    seen = torch.ones(19, 19, dtype=torch.bool).tril().triu(1 - (window or 19))
    for prompt, parts in zip(prompts, results, strict=True):
        torch.testing.assert_close(torch.cat(parts), exact(*prompt, seen).float())


@on_each_backend
@pytest.mark.parametrize("causal", [False, True])
def test_decode_attention_counts_only_the_first_keys(causal):
    q, (k, v) = torch.randn(2, HEADS, 3, SIZE), torch.randn(2, 2, KEY_HEADS, 9, SIZE)
    k[0, :, 4:], v[0, :, 4:] = math.nan, math.inf
    out = kitchen.decode_attention(q, k, v, torch.tensor([4, 9]), causal=causal)
    for sequence, length in enumerate([4, 9]):
        seen = torch.ones(3, length, dtype=torch.bool).tril(length - 3) if causal else None
        own = (t[sequence].transpose(0, 1) for t in (q, k[:, :, :length], v[:, :, :length]))
        torch.testing.assert_close(out[sequence].transpose(0, 1), exact(*own, seen).float())


@on_each_backend
@pytest.mark.parametrize(("queries", "blocks"), [((), 2), ((0, 0), 2), ((1, 2), 0)], ids=str)
def test_a_step_without_sequences_queries_or_blocks(queries, blocks):
    table, offsets = torch.full((len(queries), 3), -1), [0, *itertools.accumulate(queries)]
    q, lengths = tokens(sum(queries))[0], torch.zeros(len(queries), dtype=torch.int32)
    out, lse = kitchen.paged_attention(
        q, *nan_caches(blocks, 4), table, lengths, cu_q_lens=torch.tensor(offsets), return_lse=True
    )
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full(q.shape[:2], -math.inf))


@pytest.mark.parametrize("unused", [0, -1, 2**31 - 1])
@pytest.mark.parametrize(("sequences", "used"), [(2, 3), (2, 40), (5, 100)])
def test_only_the_used_entries_of_a_table_are_checked(sequences, used, unused):
    """Tables of these sizes take each of the check's ways."""
    lengths = torch.tensor([1] * (sequences - 1) + [2 * used - 1])
    table = torch.full((sequences, 2 * used), unused, dtype=torch.int32)
    table[:, 0], table[-1, :used] = 1, 2
    q, caches = tokens(sequences)[0], torch.randn(2, 3, 2, KEY_HEADS, SIZE)
    assert kitchen.paged_attention(q, *caches, table, lengths).isfinite().all()
    for wrong in (3, -1):
        table[-1, used - 1] = wrong
        with pytest.raises(IndexError, match=rf"is {wrong} at \[{sequences - 1}, {used - 1}\]"):
            kitchen.paged_attention(q, *caches, table, lengths)


def test_a_paged_cache_without_blocks_has_no_block_zero():
    table, lengths = torch.zeros(5, 100, dtype=torch.int32), torch.full((5,), 100)
    with pytest.raises(IndexError, match=r"is 0 at \[0, 0\], but must be at least 0 and below 0"):
        kitchen.paged_attention(tokens(5)[0], *nan_caches(0, 1), table, lengths)


@pytest.mark.parametrize(
    ("table", "length", "offsets", "longest"),
    [
        (2, 4, [0, 2], 2),
        (-1, 4, [0, 2], 2),
        (0, 5, [0, 2], 2),
        (0, 4, [0, 1], 2),
        (0, 4, [0, 2], 1),
    ],
)
def test_the_reference_asserts_where_no_check_has_read_the_data(table, length, offsets, longest):
    indices = map(torch.tensor, ([[table]], [length], offsets))
    options = (False, None, None, None, None, False)
    with pytest.raises(RuntimeError, match="out of range"):
        ops.paged_attention.reference(tokens(2)[0], *nan_caches(2, 4), *indices, longest, *options)


# int8 attention


def on_the_grid(rows):
    step = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / step).round() * step


@pytest.mark.parametrize("additive", [False, True])
def test_int8_attention_is_attention_on_the_values_of_the_codes(additive):
    q, k, v = tokens(12, torch.float64)
    seen = torch.rand(HEADS, 12, 12) < 0.6
    seen[:, :, 0], seen[:2, :, 3], seen[1:, :, 7] = True, False, False
    # Only the first head of keys does without key 3, and only the second without key 7.
    means = [k[torch.arange(12) != unused, head].mean(0) for head, unused in enumerate((3, 7))]
    mask = torch.randn(seen.shape).double().where(seen, -math.inf) if additive else seen
    expected = exact(on_the_grid(q), on_the_grid(k - torch.stack(means)), v, mask)
    k[3, 0] = v[3, 0] = k[7, 1] = v[7, 1] = math.nan
    found = kitchen.int8_attention(*(t.transpose(0, 1)[None] for t in (q, k, v)), attn_mask=mask)
    torch.testing.assert_close(found[0].transpose(0, 1), expected, rtol=1e-12, atol=1e-13)


@on_each_backend
def test_an_offset_of_the_keys_costs_int8_attention_no_accuracy():
    q, k, v = torch.randn(3, 1, 2, 100, 64)
    expected = sdpa(q.double(), k.double(), v.double())
    found = kitchen.int8_attention(q, k + 50 * torch.randn(64), v)
    assert (found - expected).norm() < 0.015 * expected.norm()


# PyTorch


def step(q, k, v, k_cache, v_cache, table, lengths):
    """One step of decoding, through each op."""
    last = lengths - 1
    slots = table.gather(1, last[:, None] // 4)[:, 0] * 4 + last % 4
    kitchen.store_kv_(k, v, k_cache, v_cache, slots)
    rows = [cache[table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache)]
    return (
        kitchen.paged_attention(q, k_cache, v_cache, table, lengths, causal=True),
        kitchen.decode_attention(q[:, :, None], *rows, lengths),
        kitchen.int8_attention(q[:, :, None], *rows),
    )


@pytest.mark.parametrize(
    ("compiler", "dynamic"),
    [
        ("aot_eager", False),
        ("aot_eager", True),
        pytest.param("inductor", False, marks=pytest.mark.slow),
    ],
)
def test_a_compiled_step_has_the_bits_of_eager_and_writes_its_caches(compiled, compiler, dynamic):
    function = compiled(step, backend=compiler, dynamic=dynamic)
    table, ours = torch.randperm(9).view(3, 3), [torch.randn(9, 4, KEY_HEADS, SIZE) for _ in "kv"]
    theirs = [cache.clone() for cache in ours]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in torch.tensor([[1, 4, 11], [2, 5, 12]]):
            new = [tensor.contiguous() for tensor in tokens(3)]
            found, expected = (
                function(*new, *ours, table, lengths),
                step(*new, *theirs, table, lengths),
            )
            torch.testing.assert_close((found, ours), (expected, theirs), rtol=0, atol=0)


def test_the_references_read_no_data_on_the_host():
    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, new, cache, rows = meta(5, 4, 8), meta(5, 2, 8), meta(6, 3, 2, 8), meta(2, 2, 9, 8)
    slots, table, lengths, offsets = (meta(*s, dtype=torch.int32) for s in [[5], [2, 3], [2], [3]])
    options = (True, None, 4, None, None, True)
    ops.store_kv_.reference(new, new, cache, cache, slots)
    paged = ops.paged_attention.reference(q, cache, cache, table, lengths, offsets, None, *options)
    assert paged[0].shape == q.shape
    assert (
        ops.decode_attention.reference(rows, rows, rows, lengths, *options)[0].shape == rows.shape
    )
    assert ops.int8_attention.reference(rows, rows, rows, meta(9), None).shape == rows.shape


def test_a_gradient_is_refused():
    q, k, v = torch.randn(3, 1, 2, 4, SIZE, requires_grad=True)
    lengths, table = torch.tensor([2]), torch.tensor([[0]])
    for result in (
        kitchen.int8_attention(q, k, v),
        kitchen.decode_attention(q, k, v, lengths),
        kitchen.paged_attention(q[0, :1], k, v, table, lengths),
    ):
        with pytest.raises(NotImplementedError, match="no backward"):
            result.sum().backward()


def test_autocast_lowers_int8_attention_and_never_copies_a_cache():
    q, k, v = torch.randn(3, 1, 2, 4, SIZE)
    with torch.autocast("cpu", torch.bfloat16):
        assert kitchen.int8_attention(q, k, v).dtype == torch.bfloat16
        assert kitchen.decode_attention(q, k, v, torch.tensor([2])).dtype == torch.float32
