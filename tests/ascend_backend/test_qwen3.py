"""A patched Qwen3 on the device, in deterministic mode, wholly on the Ascend C kernels."""

import copy

import pytest
import torch
import transformers

import kitchen
from integrations.conftest import LLAMA_CALLS, build, error  # noqa: F401 (a fixture)

# Past two blocks of keys.
LENGTH = 140


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def stock(request, build):  # noqa: F811
    return build("qwen3", hidden_size=64, intermediate_size=136, head_dim=16).to(request.param)


@pytest.fixture
def model(stock, ascend_c, npu):
    patched = copy.deepcopy(stock).to(npu)
    kitchen.patch(patched, deterministic=True)
    with kitchen.trace() as trace:
        yield patched
    assert {record.kernel for record in trace if record.call.device.type == "npu"} == {"ascend.c"}


def tokens(*shape, seed=0):
    return torch.randint(3, 96, shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def log_probabilities(model, ids, mask=None, chunks=None):
    """Of each token after the one before it, with the first after the last."""
    ids, mask = ids.to(model.device), mask if mask is None else mask.to(model.device)
    cache, logits, end = transformers.DynamicCache(config=model.config), [], 0
    for chunk in ids.split(chunks or ids.shape[1], 1):
        end += chunk.shape[1]
        seen = mask if mask is None else mask[:, :end]
        logits += [model(chunk, attention_mask=seen, cache=cache).logits]
    with kitchen.deterministic():
        return kitchen.logp(torch.cat(logits, 1), ids.roll(-1, 1)).cpu().view(torch.int32)


def test_the_bits_do_not_depend_on_batch_padding_or_chunks(model):
    ids = tokens(1, LENGTH)
    alone = log_probabilities(model, ids)[0, :-1]
    assert alone.view(torch.float32).isfinite().all() and len(alone.unique()) > LENGTH // 2
    batched = log_probabilities(model, torch.cat([tokens(2, LENGTH, seed=1), ids]))
    assert torch.equal(batched[2, :-1], alone)
    chunks = [1, 1, 2, 59, 1, 1, 1, 71, 1, 1, 1]
    assert torch.equal(log_probabilities(model, ids, chunks=chunks)[0, :-1], alone)

    pads = (0, 1, 63, 65)
    batch = tokens(len(pads), LENGTH + 65, seed=2)
    mask = torch.zeros_like(batch)
    for row, pad in enumerate(pads):
        batch[row, pad : pad + LENGTH], mask[row, pad : pad + LENGTH] = ids[0], 1
    for chunks in (None, [70, 1, 1, 133]):
        for row, real in zip(
            log_probabilities(model, batch, mask, chunks), mask.bool(), strict=True
        ):
            assert torch.equal(row[real][:-1], alone)


def test_a_step_of_training(model, stock):
    ids = tokens(2, 70)
    mask = torch.ones_like(ids)
    mask[1, 61:] = 0
    labels = ids.masked_fill(mask == 0, -100)

    def step(own):
        given = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        own.zero_grad()
        loss = own(**{name: x.to(own.device) for name, x in given.items()}, use_cache=False).loss
        loss.backward()
        return [x.detach().cpu() for x in (loss, *(p.grad for p in own.parameters()))]

    with kitchen.trace() as trace:
        found = step(model)
    backward = {"attention_backward", "rms_norm_backward", "embedding_backward", "swiglu_backward"}
    assert {record.op for record in trace} > {*LLAMA_CALLS, *backward, "linear_weight_backward"}
    assert all(map(torch.equal, step(model), found))
    unpatched, exact = step(stock), step(copy.deepcopy(stock).double())
    for own, other, right in zip(found, unpatched, exact, strict=True):
        assert error(own, right) <= max(2 * error(other, right), 1e-5)
