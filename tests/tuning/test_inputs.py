"""The tuner makes valid tensors for every op, with the layout that was traced."""

import json
import math

import pytest
import torch

import kitchen
from kitchen.backend import Op, TensorMeta, ops
from kitchen.dispatch import plan, registry
from kitchen.dispatch.explain import describe_call
from kitchen.testing import samples_of
from kitchen.tuning import agreement, calls, entrants, inputs, traces
from kitchen.tuning.values import UnknownDataError

OWN = [op for op in ops if op.samples and op.reference.__module__.startswith("kitchen.ops.")]


def tensors_for(call, *, full=True):
    return inputs.Inputs(call, inputs.Pool(), full=full).results(lambda *tensors: tensors)


def traced(op, most_elements):
    """Return the calls of an op's samples, forward and backward."""
    with kitchen.trace() as records:
        for sample in samples_of(op).valid:
            sizes = [[getattr(a, "size", a) for a in made.shape] for made in sample.inputs.values()]
            if max(map(math.prod, sizes)) > most_elements:
                continue
            arguments = sample.build(sample.dtypes[-1])
            floats = [arguments[n] for n in sample.inputs if arguments[n].is_floating_point()]
            leaves = [tensor.requires_grad_() for tensor in floats if op.backward]
            results = sample.function(**arguments)
            if leaves:
                first = results[0] if isinstance(results, tuple) else results
                torch.autograd.grad(first, leaves, torch.ones_like(first), allow_unused=True)
    return traces.count("records", records)


@pytest.mark.parametrize("op", OWN, ids=lambda op: op.name)
@pytest.mark.parametrize("most_calls", [4, pytest.param(None, marks=pytest.mark.slow)])
def test_every_op_is_saved_and_its_kernels_agree_on_the_tuners_data(op, most_calls):
    counted = traced(op, most_elements=30_000 if most_calls else 300_000)
    for call, _ in counted:
        again = calls.from_json(json.loads(json.dumps(calls.to_json(call))), call.device)
        assert (again.op, again.tensors, again.scalars) == (call.op, call.tensors, call.scalars)
    for heat in entrants.heats(counted)[:most_calls]:
        for full in (True, False):
            made = inputs.Inputs(heat.call, inputs.Pool(), full=full)
            due, *others = (made.results(plan.bind(heat.call, k)) for k in heat.kernels)
            assert not agreement.has_nan(due), heat.call
            assert not any(agreement.fault(heat.call, found, due) for found in others), heat.call


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(6, 8),
        torch.ones(8, 6).T,
        torch.ones(6, 24).half()[:, 3:11],
        torch.ones(8).expand(6, 8),
        torch.ones(20).unfold(0, 8, 2),
        torch.ones(()),
    ],
)
def test_a_tensor_has_the_strides_and_the_alignment_of_the_call(x):
    (made,) = tensors_for(describe_call(kitchen.silu, x))
    assert TensorMeta.of(made) == TensorMeta.of(x)
    assert len(made.unique()) >= min(x.numel(), 8)


@pytest.mark.parametrize("full", [True, False])
def test_a_paged_cache_is_scattered_and_as_full_as_asked(full):
    cache, indices = torch.ones(40, 4, 2, 8), torch.zeros(3, 8, dtype=torch.int32)
    call = describe_call(
        kitchen.paged_attention,
        *(torch.ones(12, 2, 8), cache, cache, indices, indices[:, 0].contiguous()),
        cu_q_lens=torch.zeros(4, dtype=torch.int32),
        max_q_len=5,
    )
    *_, table, lengths, offsets = tensors_for(call, full=full)
    assert len(table.unique()) == 24
    assert lengths.tolist() == [32 if full else 4] * 3
    assert offsets.tolist() == ([0, 4, 8, 12] if full else [0, 5, 9, 12])


def test_a_backward_op_gets_what_its_forward_op_saves():
    q = torch.ones(1, 2, 6, 8, requires_grad=True)
    with kitchen.trace() as records:
        kitchen.attention(q, q, q).sum().backward()
    _, _, out, lse, q, k, v, *_ = tensors_for(records[-1].call)
    scores = q @ k.mT / math.sqrt(8)
    torch.testing.assert_close(lse, scores.logsumexp(-1))
    torch.testing.assert_close(out, scores.softmax(-1) @ v)


def test_each_call_of_a_thin_product_reads_another_copy_of_its_weight(monkeypatch):
    monkeypatch.setattr(inputs, "beyond_the_caches", lambda device: 2 << 20)
    weight = torch.ones(256, 512).T
    made = inputs.Inputs(
        describe_call(kitchen.linear, torch.ones(1, 256), weight), inputs.Pool(), full=True
    )
    run = made.run(lambda x, weight, bias: weight)
    copies = [run() for _ in range(4)]
    assert len({copy.data_ptr() for copy in copies}) == 3
    assert {TensorMeta.of(copy) for copy in copies} == {TensorMeta.of(weight)}
    assert torch.equal(copies[0], copies[2])


def test_indices_of_a_plugins_op_are_not_guessed():
    def reference(x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return x[ids]

    op = Op("tuning_test_gather", family="test", reference=reference, check=lambda x, i: x.dense())
    try:
        call = describe_call(op, torch.ones(4), torch.arange(4))
        with pytest.raises(UnknownDataError, match="which values `ids` may have"):
            tensors_for(call)
    finally:
        del registry.ops[op.name]
        for plugin in registry.plugins():
            plugin._table = None
