"""In deterministic mode a token's logits, and a step of training, always have the same bits."""

import copy
import hashlib
import os
import subprocess
import sys

import pytest
import torch

import kitchen
from integrations.conftest import enable_checkpointing, error

pytest.importorskip("kitchen_cpu")
transformers = pytest.importorskip("transformers")

from cpu import native  # noqa: E402

# Past two blocks of keys, and with a window whose cache drops more than one.
LENGTH = 150
WIDE = {"hidden_size": 64, "intermediate_size": 136, "head_dim": 16}
SMALL_MODELS = {
    "llama": ("llama", WIDE, torch.bfloat16),
    "qwen3": ("qwen3", WIDE, torch.bfloat16),
    "gpt2": ("gpt2", WIDE, torch.bfloat16),
    "llama-fp32": ("llama", WIDE, torch.float32),
    "window-fp32": ("mistral", WIDE | {"sliding_window": 70}, torch.float32),
}
SMOLLM2 = pytest.param("smollm2", marks=[pytest.mark.slow, pytest.mark.network])


@pytest.fixture(params=[*SMALL_MODELS, SMOLLM2])
def stock(request, build):
    if request.param != "smollm2":
        family, options, dtype = SMALL_MODELS[request.param]
        return build(family, **options).to(dtype)
    from kitchen.integrations import demo, loading

    try:
        return demo.load(demo.DEFAULT_MODEL).model
    except loading.HubUnreachableError as problem:
        pytest.skip(str(problem))


@pytest.fixture
def model(stock):
    kitchen.patch(stock, deterministic="portable")
    return stock


def tokens(*shape, seed=0):
    return torch.randint(3, 96, shape, generator=torch.Generator().manual_seed(seed))


@torch.inference_mode()
def logits(model, ids, **options):
    return model(ids, **options).logits


def in_chunks(model, ids, sizes, cache, mask=None):
    parts, end = [], 0
    for chunk in ids.split(sizes, 1):
        end += chunk.shape[1]
        seen = None if mask is None else mask[:, :end]
        parts.append(logits(model, chunk, cache=cache, attention_mask=seen))
    return torch.cat(parts, 1)


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype and expected.isfinite().all()
    assert torch.equal(
        found.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8)
    )


def test_alone_and_in_a_padded_batch(model):
    ids = tokens(1, LENGTH)
    alone = logits(model, ids)[0]
    assert alone.dtype == torch.float32 and not torch.equal(alone, alone.bfloat16().float())
    assert_same_bits(logits(model, torch.cat([tokens(2, LENGTH, seed=1), ids]))[2], alone)

    pads = (0, 1, 63, 65)
    batch = tokens(len(pads), LENGTH + 65, seed=2)
    mask = torch.zeros_like(batch)
    for row, pad in enumerate(pads):
        batch[row, pad : pad + LENGTH], mask[row, pad : pad + LENGTH] = ids[0], 1
    for row, real in zip(logits(model, batch, attention_mask=mask), mask.bool(), strict=True):
        assert_same_bits(row[real], alone)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("pad", [0, 5])
def test_whole_in_chunks_and_token_by_token(pad, static, model):
    ids = tokens(2, LENGTH)
    whole = logits(model, ids[:1, pad:])[0]
    mask = torch.ones_like(ids)
    mask[0, :pad] = 0
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=LENGTH + 9)
    sizes = [1] * 7 + [2, 53] + [1] * 5 + [57] + [1] * 16 + [10]
    assert_same_bits(in_chunks(model, ids, sizes, cache, mask if pad else None)[0, pad:], whole)


def test_generate_and_the_prefill_of_its_text(model):
    ids = tokens(2, 60)
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    options = {"max_new_tokens": 20, "min_new_tokens": 20, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=mask, output_logits=True, **options)
    prefilled = logits(model, output.sequences[1:, 9:-1])[0, -20:]
    assert_same_bits(torch.stack(output.logits)[:, 1], prefilled)


def test_alone_and_packed(model):
    ids, lengths = tokens(1, LENGTH), [3, 81, 66]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    alone = torch.cat([logits(model, part) for part in ids.split(lengths, 1)], 1)
    assert_same_bits(logits(model, ids, position_ids=positions, use_cache=False), alone)


def step(model, ids):
    """Return the logits, the loss and the gradients as one row of bytes."""
    model.zero_grad()
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    results = [output.logits, output.loss, *(parameter.grad for parameter in model.parameters())]
    return torch.cat([result.detach().flatten().view(torch.uint8) for result in results])


def test_at_any_thread_count(model):
    results = []
    for count in (1, 2, 5):
        with native.threads(count):
            results.append(step(model, tokens(2, 70)))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", native.INSTRUCTION_SETS)
def test_on_every_instruction_set(name, model):
    # The generic kernels are slow, so a real model does little.
    small = model.config.hidden_size < 100
    run, ids = (step, tokens(2, 9)) if small else (logits, tokens(1, 3))
    expected = run(model, ids)
    with native.instruction_set(name), kitchen.use(name), kitchen.trace() as calls:
        assert torch.equal(run(model, ids), expected)
    assert {call.backend for call in calls} == {name}


def digest(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    kitchen.patch(model, deterministic="portable")
    return hashlib.sha256(bytes(step(model, tokens(3, 33)).tolist())).hexdigest()


def test_with_pytorchs_own_vector_code_turned_off(build, tmp_path):
    """What PyTorch still computes, RoPE's frequencies included, must not matter either."""
    paths = []
    for family in ("llama", "qwen3", "gpt2"):
        paths.append(str(tmp_path / family))
        build(family, head_dim=96).save_pretrained(paths[-1])
    code = "import sys, integrations.test_same_bits as t; print(*map(t.digest, sys.argv[1:]))"
    environment = {"ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, *paths]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    assert output.split() == [digest(path) for path in paths]


LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize("rope", [None, SCALED | LLAMA3, SCALED | {"rope_type": "yarn"}])
def test_the_last_bit_of_the_frequencies_does_not_count_but_a_real_change_does(rope, build):
    model, ids = build(rope_parameters=rope), tokens(1, 40)
    expected = logits(model, ids)
    kitchen.patch(model, deterministic="portable")
    before, frequencies = logits(model, ids), model.model.rotary_emb.inv_freq
    assert error(before, expected) < 1e-5
    frequencies.copy_(frequencies.nextafter(torch.tensor(9.0)))
    assert_same_bits(logits(model, ids), before)
    frequencies *= 1.001
    changed = logits(model, ids)
    kitchen.unpatch(model)
    assert error(changed, logits(model, ids)) < 1e-5 < error(changed, before)


@pytest.mark.parametrize(
    "casts", ["bfloat16", "half", "bfloat16 float", "half bfloat16", "bfloat16 half"]
)
def test_a_model_that_was_cast_has_the_bits_of_its_checkpoint(casts, build, tmp_path):
    model, ids = build(head_dim=64, rope_parameters={"rope_theta": 1e7}), tokens(1, 40)
    kitchen.patch(model, deterministic="portable")
    for cast in casts.split():
        getattr(model, cast)()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    kitchen.patch(loaded, deterministic="portable")
    assert_same_bits(logits(model, ids), logits(loaded, ids))
    model.model.rotary_emb.inv_freq *= 1.02
    assert not torch.equal(logits(model, ids), logits(loaded, ids))


def test_the_error_is_no_worse_than_stock_bf16s(stock, tmp_path):
    stock.save_pretrained(tmp_path)  # Unlike a cast, loading leaves RoPE's frequencies in fp32.
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    ids = tokens(1, 48)
    stock_logits = logits(stock, ids)
    exact = logits(copy.deepcopy(stock).double(), ids)
    kitchen.patch(stock, deterministic="portable")
    assert error(logits(stock, ids), exact) <= error(stock_logits, exact)


def test_a_block_gives_the_bits_of_a_bound_mode(build):
    model, ids = build("gpt2").bfloat16(), tokens(2, 9)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    kitchen.patch(model)
    with kitchen.deterministic("portable"):
        in_block = logits(model, ids, attention_mask=mask)
    assert logits(model, ids, attention_mask=mask).dtype == torch.bfloat16
    kitchen.patch(model, deterministic="portable")
    assert_same_bits(logits(model, ids, attention_mask=mask), in_block)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_reward_model(family, build):
    config, ids = build(family, num_labels=1).config, tokens(2, 9)
    torch.manual_seed(0)
    stock = transformers.AutoModelForSequenceClassification.from_config(config)
    model = copy.deepcopy(stock)
    kitchen.patch(model, deterministic="portable")
    ids[0, 5:] = config.pad_token_id
    for each in (model, stock.double()):
        each(ids, attention_mask=ids != config.pad_token_id).logits.sum().backward()
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock)]
    assert error(*gradients) < 1e-5
    left = ids.roll(4, 1)
    padded = logits(model, left, attention_mask=left != config.pad_token_id)
    assert_same_bits(padded[:1], logits(model, ids[:1, :5]))


def test_under_autocast(build):
    model, ids = build(), tokens(1, 20)
    kitchen.patch(model, deterministic="portable")
    with torch.autocast("cpu", torch.bfloat16):
        whole = logits(model, ids)
        assert_same_bits(in_chunks(model, ids, 1, transformers.DynamicCache()), whole)
    assert 1e-4 < error(whole, logits(model, ids)) < 0.05


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("family", [pytest.param("gemma3_text", marks=pytest.mark.slow), "gpt2"])
def test_compiled_as_one_graph(family, build):
    model, ids = build(family, num_hidden_layers=1), tokens(2, 6)
    kitchen.patch(model, deterministic="portable")
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    mask, positions = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6]), torch.tensor([[0, 1, 2] * 2])
    for options in ({"labels": ids}, {"attention_mask": mask}, {"position_ids": positions}):
        assert_same_bits(*(logits(m, ids, use_cache=False, **options) for m in (compiled, model)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("bound", [False, True])
def test_gradient_checkpointing_changes_no_bit(bound, reentrant, build):
    model, ids = build().bfloat16().train(), tokens(2, 9)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    kitchen.patch(model, deterministic=bound)
    gradients = []
    for _ in range(2):
        with kitchen.deterministic(not bound):
            loss = model(ids, attention_mask=mask, labels=ids, use_cache=False).loss
        model.zero_grad()
        loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        enable_checkpointing(model, use_reentrant=reentrant)
    assert_same_bits(*gradients)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_items_in_batch": 29}, {"shift_labels": tokens(2, 7)}, {"ignore_index": 7}],
)
def test_the_loss_takes_the_stock_options(options, build, ids):
    model, labels = build(), ids.clone()
    labels[0, :4] = options.get("ignore_index", -100)
    expected = model(ids, labels=labels, **options).loss
    kitchen.patch(model, deterministic="portable")
    torch.testing.assert_close(model(ids, labels=labels, **options).loss, expected)


def train(model):
    """Return the losses of 50 steps on sequences that count upwards, and the last weights."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-2)
    losses = []
    for index in range(50):
        ids = (tokens(4, 1, seed=index) + torch.arange(16)) % 96
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
    return torch.stack(losses).detach(), weights.detach()


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_training_tracks_the_stock_loss_and_repeats(family, build):
    expected, _ = train(build(family))
    runs = []
    for count in (1, 2):
        model = build(family)
        kitchen.patch(model, deterministic="portable")
        with native.threads(count):
            runs.append(train(model))
    assert expected[-5:].mean() < 0.8 * expected[0]
    torch.testing.assert_close(runs[0][0], expected, rtol=1e-4, atol=0)
    for first, second in zip(*runs, strict=True):
        assert_same_bits(first, second)
