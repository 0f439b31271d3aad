"""A bad index trips a device assert, and reaches no memory."""

import pytest
import torch

import kitchen
from devices.bad_indices import FAULTS, INFERENCE_FAULTS, TABLE, run, targets
from kitchen.backend import ops
from kitchen.dispatch.explain import describe_call
from kitchen.testing.memory import NAN, Memory
from kitchen_cuda import kernels


@pytest.mark.parametrize("message", FAULTS)
def test_bad_data(message, emulated):
    emulator = emulated.Emulator()
    for call in FAULTS[message]:
        with pytest.raises(RuntimeError, match=f"device-side assert: .*{message}"):
            run(kernels.table(lambda _: emulator, untested=False), *call)
    with emulator.used():  # Unlike a GPU, it goes on.
        assert torch.equal(kitchen.embedding(torch.tensor([4]), TABLE), TABLE[4:])


def test_a_shard_refuses_a_target_that_no_shard_has(emulated):
    emulator, bad = emulated.Emulator(), targets(16)
    for call in (
        (ops.logp_shard, TABLE, bad, 0),
        (ops.logp_join, TABLE.view(5, 2, 4), bad),
        (ops.logp_shard_gradient, TABLE[:, 0], None, TABLE, bad, None, TABLE[:, :2], 8),
    ):
        with pytest.raises(RuntimeError, match=r"device-side assert: .*`targets` must lie within"):
            run(kernels.table(lambda _: emulator, untested=False), *call, 16, 1.0, -100)


@pytest.mark.parametrize("reverse", [False, True], ids=["in order", "in reverse"])
@pytest.mark.parametrize("message", INFERENCE_FAULTS)
def test_bad_data_in_inference_writes_nothing_outside_a_tensor(message, reverse, emulated):
    emulator = emulated.Emulator(reverse=reverse)
    table = {kernel.op: kernel for kernel in kernels.table(lambda _: emulator, untested=False)}
    for op, *arguments in INFERENCE_FAULTS[message]:
        call, memory = describe_call(op, *arguments), Memory("cpu", NAN, margins=True)
        tensors = [
            meta and memory.allocate(str(slot), meta.shape, meta.strides, meta.dtype).zero_()
            for slot, meta in enumerate(call.tensors + call.outputs)
        ]
        for tensor, given in zip(tensors[: len(call.tensors)], arguments, strict=False):
            if given is not None:
                tensor.copy_(given)
        memory.remember()
        with pytest.raises(RuntimeError, match=f"device-side assert: .*{message}"):
            table[op].prepare(call)(*tensors)
        # The store may have served other tokens by then. The others check before they write.
        partly = op.name == "store_kv_"
        assert not any(region.changed(outside_only=partly) for region in memory.regions.values())
        # Without margins, a sanitizer sees a stray read.
        with pytest.raises(RuntimeError, match=f"device-side assert: .*{message}"):
            run(table.values(), op, *arguments)
