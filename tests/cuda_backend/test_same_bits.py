"""Every kernel gives kitchen-cpu's bits, on seeded shapes and layouts and in a whole model."""

import copy
import functools

import pytest
import torch

import kitchen
from cpu.bits import FLOATS, same_bits
from devices import calls, inference_calls
from integrations.conftest import LLAMA_CALLS, build  # noqa: F401 (a fixture)
from kitchen.gradients.sums import Sums
from kitchen.ops import vocabulary as steps
from kitchen_cuda.families import convrot, linear_logp


def in_shards(logits, targets, ranks):
    """The steps that so many ranks would take."""
    options = (logits.shape[-1], 0.7, 1)
    shards = [(x, rank * x.shape[-1]) for rank, x in enumerate(logits.detach().chunk(ranks, -1))]
    summaries = torch.stack([steps.logp_shard(x, targets, at, *options) for x, at in shards], -2)
    logp, entropy, statistics = steps.logp_join(summaries, targets, *options)
    gradients = [
        steps.logp_shard_gradient(logp, entropy, x, targets, entropy, statistics, at, *options)
        for x, at in shards
    ]
    return summaries, logp, entropy, statistics, *gradients


def shards(make):
    for ranks, width in ((2, make.size(4100, 4400)), (3, make.size(1, 300))):
        targets = torch.tensor([[0, 1], [ranks * width - 1, width]])
        yield functools.partial(in_shards, ranks=ranks), make(2, 2, ranks * width), targets


def in_bins(addends):
    """The powers raise the bins of some sums as the addends come."""
    powers = 2.0 ** (torch.arange(addends.numel()).view(addends.shape) * 37 % 200 - 100)
    sums = Sums.zeros(1, addends.shape[1], addends.device)
    for some in (addends.detach().float() * powers.to(addends.device)).split(2):
        sums.add(some)
    return *sums, sums.total(addends.dtype)


def binned(make):
    yield in_bins, make(5, make.size(300, 700))


FAMILIES = [*calls.FAMILIES, *inference_calls.FAMILIES, shards, binned]


@pytest.fixture
def agree(target, on_the_cpu):
    def check(function, *inputs):
        with on_the_cpu():
            expected = calls.run(function, inputs)
        with kitchen.use(target.backend), kitchen.trace() as trace:
            found = calls.run(function, inputs, target.device)
        same = [torch.equal(*pair) for pair in zip(found, expected, strict=True)]
        assert all(same), (trace[0].call, same)
        assert {record.backend for record in trace} == {target.backend}

    return check


def test_every_variant_of_every_kernel(target, agree):
    reverse = bool(target.emulator and target.emulator.reverse)
    for index, (dtype, even) in enumerate((d, e) for d in FLOATS for e in (True, False)):
        for family in FAMILIES:
            for call in family(calls.Maker(2 * index + reverse, dtype, even)):
                agree(*call)
    if reverse:  # With one multiprocessor, even the largest tile runs.
        assert target.emulator.never_launched() == []


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_more_seeds(family, agree):
    for seed in range(100, 112):
        for call in family(calls.Maker(seed, FLOATS[seed % 3], even=seed % 2 == 0)):
            agree(*call)


def test_scalars_beyond_fp32(agree):
    make = calls.Maker(0, torch.float32, even=True)
    agree(lambda gate, up: kitchen.swiglu(gate, up, limit=1e300), make(2, 8), make(2, 8))
    agree(lambda x: kitchen.rms_norm(x, eps=1e300), make(2, 8))


@pytest.mark.parametrize(("tokens", "vocabulary"), [(130, 301), (3, 4203)])
def test_linear_logp_in_several_chunks(tokens, vocabulary, agree, monkeypatch):
    monkeypatch.setattr(linear_logp, "LOGITS_AT_A_TIME", 1)
    make = calls.Maker(0, torch.bfloat16, even=False)
    hidden, targets = make(tokens, 9), make.below(vocabulary, tokens)
    hidden[1], targets[1] = torch.nan, -100
    agree(kitchen.linear_logp, hidden, make(vocabulary, 9), targets, make(vocabulary))


@pytest.mark.parametrize("group", [64, 1024, pytest.param(65536, marks=pytest.mark.slow)])
def test_rows_that_shared_memory_cannot_hold_take_turns(group, agree, monkeypatch):
    width = max(group, 2**14)
    monkeypatch.setattr(convrot, "WORK_BYTES", 2 * 4 * width)
    for call in inference_calls.rotations(calls.Maker(0, torch.float16, True), 3, width, group):
        agree(*call)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_patched_llama(dtype, target, on_the_cpu, build):  # noqa: F811
    stock = build("llama", hidden_size=64, intermediate_size=136, head_dim=16).to(dtype)
    ids = calls.Maker(0, dtype, even=True).below(93, 2, 70) + 3
    mask = torch.ones_like(ids)
    mask[1, :9] = 0

    def step(device):
        model = copy.deepcopy(stock).to(device)
        kitchen.patch(model, deterministic="portable")
        given = {"attention_mask": mask.to(device), "labels": ids.to(device), "use_cache": False}
        with kitchen.trace() as trace:
            output = model(ids.to(device), **given)
            output.loss.backward()
        results = [output.logits, output.loss, *(p.grad for p in model.parameters())]
        return [result.cpu() for result in results], trace

    with on_the_cpu():
        expected, _ = step("cpu")
    with kitchen.use(target.backend):
        found, trace = step(target.device)
    assert {record.backend for record in trace} == {target.backend}
    assert {record.op for record in trace} > {*LLAMA_CALLS, "attention_backward", "logp_backward"}
    assert all(result.isfinite().all() and result.any() for result in expected)
    assert all(map(same_bits, found, expected))
