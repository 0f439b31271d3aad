"""Wherever the keys of a sequence are cut, paged attention has the bits of `attention`."""

import pytest
import torch

import kitchen
from cpu.bits import same_bits
from devices import calls
from devices.inference_calls import shuffled
from kitchen_cuda.families import attention_cached
from kitchen_cuda.runtime.program import Program

LENGTHS = [1200, 0, 1, 64, 65, 300]
#: The blocks of 64 keys that follow the first of each sequence.
LATER = [18, 0, 0, 0, 1, 4]
SLOT_BYTES = 3 * (8 + 2) * 4


@pytest.fixture
def scratch(monkeypatch):
    """The scratch tensors of all calls. They start as NaN, or as -1."""
    found, made = [], Program.made

    def kept(program, make, *metas):
        def spoiled(tensors):
            found.extend(results := make(tensors))
            return [x.fill_(torch.nan if x.is_floating_point() else -1) for x in results]

        return made(program, spoiled, *metas)

    monkeypatch.setattr(Program, "made", kept)
    return found


def check(emulator, lengths, page, **options):
    """All that the call must not read is NaN, or names no block."""
    make, width = calls.Maker(page, torch.bfloat16, even=True), -(-max(lengths) // page)
    q, (k, v) = 4 * make(len(lengths), 3, 8), make(2, len(lengths), width * page, 8)
    table = shuffled(make, len(lengths) * width).view(-1, width)
    caches = torch.full((2, table.numel(), page, 1, 8), torch.nan, dtype=q.dtype)
    expected = []
    for index, length in enumerate(lengths):
        places = torch.arange(length)
        own = torch.stack([k[index, :length], v[index, :length]])
        caches[:, table[index, places // page], places % page, 0] = own
        table[index, -(-length // page) :] = -(2**40)
        with kitchen.use("cpu"):
            query = q[None, index, :, None]
            expected.append(
                kitchen.attention(query, *own[:, None, None], return_lse=True, **options)
            )
    with emulator.used():
        found = kitchen.paged_attention(
            q, *caches, table, torch.tensor(lengths), return_lse=True, **options
        )
    for result, parts in zip(found, zip(*expected, strict=True), strict=True):
        assert same_bits(result, torch.cat(parts).squeeze(2))


def later_blocks(scratch):
    (ends,) = [x for x in scratch if x.dtype == torch.int32]
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


@pytest.mark.parametrize("page", [1, 16, 100])
def test_a_small_batch_is_cut_at_every_block(page, emulated, scratch):
    check(emulated.Emulator(reverse=page == 16), LENGTHS, page)
    assert later_blocks(scratch) == LATER


def test_blocks_before_a_window_cost_nothing(emulated, scratch):
    check(emulated.Emulator(), LENGTHS, 16, causal=True, window=130, softcap=3.0)
    assert later_blocks(scratch) == [2, 0, 0, 0, 1, 2]


def test_a_batch_that_fills_the_gpu_has_only_its_long_sequences_cut(emulated, scratch):
    check(emulated.Emulator(multiprocessors=1), [130] * 35 + [1200], 16)
    assert later_blocks(scratch) == [0] * 35 + [19 - (35 * 3 + 19) // 12]


@pytest.mark.parametrize(("room", "later"), [(0, [0] * 6), (12, [9, 0, 0, 0, 0, 2])])
def test_scratch_is_bounded(room, later, emulated, scratch, monkeypatch):
    monkeypatch.setattr(attention_cached, "STATE_BYTES", room * SLOT_BYTES)
    check(emulated.Emulator(), LENGTHS, 16)
    assert later_blocks(scratch) == later
    assert sum(x.nbytes for x in scratch[1:]) == (len(LENGTHS) + room) * SLOT_BYTES
