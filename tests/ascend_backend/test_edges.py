"""The Ascend C kernels at the ends of their ranges, and with bugs planted in them."""

import pytest
import torch

import kitchen
from ascend_backend.model.build import Fault
from cpu import test_large_offsets as on_the_cpu
from cpu.bits import same_bits
from devices import bad_indices, calls, far_apart
from kitchen.backend import Call, TensorMeta, ops
from kitchen_ascend import kernels
from kitchen_ascend.families import linear_logp, product

pytestmark = pytest.mark.stand_in


@pytest.fixture
def emulator(emulated):
    with emulated.Emulator(vector_cores=4, cube_cores=2).used() as found:
        yield found


@pytest.mark.parametrize("fault", bad_indices.FAULTS)
def test_a_bad_index_trips_a_device_assert(fault, emulator):
    for call in bad_indices.FAULTS[fault]:
        with pytest.raises(Fault, match="device assert"):
            bad_indices.run(kernels.table(lambda _: emulator), *call)


@pytest.mark.parametrize("name", far_apart.CALLS)
def test_each_axis_of_each_input_may_reach_past_32_bits(name, emulator):
    function, *shapes = far_apart.CALLS[name]
    on_the_cpu.check_every_axis(function, shapes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_chunks_change_no_bit_of_a_product(dtype, emulator, monkeypatch):
    make = calls.Maker(0, dtype, even=False)
    hidden, targets = make(2, 150, 9), make.below(301, 2, 150)
    hidden[0, 1], targets[0, 1] = torch.nan, -100
    cases = [
        (kitchen.linear_logp, (hidden, make(301, 9), targets, make(301))),
        (kitchen.linear, (make(2, 140, 70), make(300, 70), make(300))),
        (kitchen.gemm, (make(2, 1, 140, 30), make(3, 30, 270), make(140, 1))),
    ]
    whole = [calls.run(*case) for case in cases]
    launches = len(emulator.launches)
    monkeypatch.setattr(linear_logp, "LOGITS_AT_A_TIME", 1)
    monkeypatch.setattr(product, "AT_A_TIME", 1)
    for op in ops:
        op.plans.clear()
    for case, expected in zip(cases, whole, strict=True):
        assert all(map(torch.equal, calls.run(*case), expected))
    assert len(emulator.launches) > 4 * launches


def test_a_large_batch_of_products_keeps_its_scratch_small(emulator):
    a, b = (TensorMeta.contiguous((64, 32, *m), torch.bfloat16) for m in ((128, 64), (64, 128)))
    (kernel,) = [k for k in kernels.table(lambda _: emulator) if k.op is ops.gemm]
    program = kernel.prepare(Call(ops.gemm, (a, b, None), (1.0, 1.0, None)))
    assert program._sizes == {"parts": 64 << 20}


def test_a_shifted_slice_of_short_sequences_passes_over_the_head_once(emulator):
    make = calls.Maker(0, torch.bfloat16, even=True)
    hidden, weight, targets = make(20, 6, 16)[:, :-1], make(40, 16), make.below(40, 20, 6)[:, 1:]
    found = kitchen.linear_logp(hidden, weight, targets)
    assert [launch.function for launch in emulator.launches].count("multiply_parts") == 1
    assert same_bits(found, kitchen.linear_logp(hidden.contiguous(), weight, targets.contiguous()))


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_that_share_k_give_the_bits_of_one(ranks, emulator):
    make = calls.Maker(0, torch.bfloat16, even=True)
    x, weight = make(5, 2664), make(40, 2664)
    shards = zip(x.chunk(ranks, 1), weight.chunk(ranks, 1), strict=True)
    sums = [ops.linear.call(*shard, None, torch.float32, 8 // ranks) for shard in shards]
    while len(sums) > 1:
        sums = [left + right for left, right in zip(sums[::2], sums[1::2], strict=True)]
    assert same_bits(sums[0], kitchen.linear(x, weight, out_dtype=torch.float32))


def test_the_longest_det_gemm_fits_the_registers_and_a_longer_one_is_declined(emulator):
    make = calls.Maker(0, torch.bfloat16, even=True)
    a, b = make(9, 2**17), make(2**17, 8)
    with kitchen.use("cpu"):
        expected = kitchen.det_gemm(a, b)
    assert same_bits(kitchen.det_gemm(a, b), expected)
    row = a[:1, :1].expand(1, 2**17 + 1)
    with pytest.raises(kitchen.NoKernelError, match=r"K is 131073, more than 2\^17"):
        kitchen.det_gemm(row, row.T)


def test_positions_beyond_32_bits(emulator):
    starts, totals = torch.tensor([0, 300, 305]), torch.tensor([2**31 + 9, 2**40 + 2])
    expected = torch.cat([torch.arange(-300, 0) + totals[0], torch.arange(-5, 0) + totals[1]])
    assert torch.equal(kitchen.varlen_positions(starts, totals, total=305), expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("core.h", "{ ac::PipeBarrier<PIPE_V>(); }", "{}"), "PipeBarrier"),
        (("core.h", "InitBuffer(incoming, 2,", "InitBuffer(incoming, 4,"), "buffer holds 196608"),
        (("transfers.h", "  core.incoming.FreeTensor(arrived);\n", ""), "FreeTensor"),
    ],
    ids=["no barrier", "too many buffers", "no FreeTensor"],
)
def test_the_model_catches_a_bug_in_our_own_sources(edit, message, emulated):
    ids, weight = torch.tensor([0, 1, 1, 0]), torch.ones(2, 8, requires_grad=True)
    with (
        emulated.Emulator(vector_cores=1, edits=(edit,)).used(),
        pytest.raises(Fault, match=message),
    ):
        kitchen.embedding(ids, weight).sum().backward()
