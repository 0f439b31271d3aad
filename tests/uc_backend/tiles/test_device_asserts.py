"""A bad index trips a device assert. A chip that goes on after one reaches no other memory."""

import pytest
import torch

from devices.bad_indices import FAULTS, run
from kitchen.dispatch.explain import describe_call
from kitchen.testing.memory import NAN, Memory
from kitchen_uc.tiles import kernels
from uc_backend.tiles.interpreter import Builder, interpreted

KERNELS = {kernel.op: kernel for kernel in kernels.table(("cpu",))}
CASES = [(text, call) for text, calls in FAULTS.items() for call in calls if call[0] in KERNELS]


def test_bad_data_trips_an_assert():
    assert len({message for message, _ in CASES}) == 3
    with interpreted():
        for message, call in CASES:
            with pytest.raises(AssertionError, match=message):
                run(KERNELS.values(), *call)


def test_bad_data_reaches_no_other_memory(monkeypatch):
    monkeypatch.setattr(Builder, "create_assert", lambda *ignored: None)
    for _, (op, *arguments) in CASES:
        call, memory = describe_call(op, *arguments), Memory("cpu", NAN, margins=True)
        tensors = [
            meta and memory.allocate(str(slot), meta.shape, meta.strides, meta.dtype).zero_()
            for slot, meta in enumerate(call.tensors + call.outputs)
        ]
        for tensor, given in zip(tensors[: len(call.tensors)], arguments, strict=False):
            if given is not None:
                tensor.copy_(given)
        memory.remember()
        with interpreted():
            KERNELS[op].prepare(call)(*tensors)
        assert not any(region.changed(outside_only=True) for region in memory.regions.values())
        results = [tensor for tensor in tensors[len(call.tensors) :] if tensor is not None]
        # The memory round the inputs is NaN. So is the log-probability of an unknown target.
        spoiled = torch.cat([result.flatten() for result in results]).isnan()
        assert spoiled.sum() == (op.name in ("logp", "linear_logp"))
