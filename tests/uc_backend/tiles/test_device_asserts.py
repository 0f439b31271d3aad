"""A bad index trips a device assert. A chip that goes on after one reaches no other memory."""

import pytest
import torch

from devices.bad_indices import FAULTS, INFERENCE_FAULTS, PAGES, paged, run
from kitchen.dispatch.explain import describe_call
from kitchen.testing.memory import NAN, Memory
from kitchen_uc.tiles import kernels
from uc_backend.tiles.interpreter import Builder, interpreted

KERNELS = {kernel.op: kernel for kernel in kernels.table(("cpu",))}
NONE = torch.zeros(0, dtype=torch.int64)
EMPTY = {
    "must rise from 0": [paged(NONE.view(0, 2), NONE, torch.tensor([0]))],
    "`kv_lengths` must be": [(*paged()[:2], PAGES[:0], PAGES[:0], *paged()[4:])],
}
CASES = [
    (text, call)
    for faults in (FAULTS, INFERENCE_FAULTS, EMPTY)
    for text, calls in faults.items()
    for call in calls
    if call[0] in KERNELS
]


def test_bad_data_trips_an_assert():
    assert len({message for message, _ in CASES}) == 6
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
        results = results or tensors[2:4]  # The caches of a store.
        # The memory round the inputs is NaN. So is the log-probability of an unknown target.
        spoiled = torch.cat([result.flatten() for result in results]).isnan()
        assert spoiled.sum() == (op.name in ("logp", "linear_logp"))
