"""Patched models across ranks: tensor parallelism, data parallelism, DDP and FSDP2."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import kitchen
from gradients import batchings
from gradients.batchings import differing, gradients, samples, single
from integrations.conftest import error, small_model
from kitchen import distributed

pytest.importorskip("transformers")

WIDE = {"num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 56}
IDS = torch.arange(3, 93, 5).view(2, 9)


def model_of(family="qwen3", dtype=torch.bfloat16, level="portable", **options):
    model = small_model(family, **WIDE | options).to(dtype)
    kitchen.patch(model, deterministic=level)
    return model


def mesh_of(group):
    return DeviceMesh.from_group(group, "cpu")


def sharded(model, group):
    return parallelize_module(model, mesh_of(group), distributed.plan(model, group.size()))


def parallel_head(model, ids, targets, weights, **arguments):
    hidden, head = model.model(ids, **arguments).last_hidden_state, model.lm_head.weight
    group = head.device_mesh.get_group()
    logps = distributed.vocabulary_parallel_linear_logp(
        hidden, head.to_local(), targets, group=group
    )
    return (logps * weights).sum()


def tensor_parallel(group, family, options):
    model, some = model_of(family, **options), samples()
    logits, expected = model(IDS).logits, gradients(model, single, some)
    batchings.right_padded(model, some)
    by_autograd = batchings.taken(model)
    text = model.generate(IDS, max_new_tokens=2, do_sample=False)

    held = sum(parameter.numel() for parameter in model.parameters())
    sharded(model, group)
    own = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters())
    assert own < 1.2 * held / group.size()
    assert torch.equal(model(IDS).logits, logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=2, do_sample=False), text)
    assert differing(gradients(model, batchings.packed, some), expected) == []
    assert differing(gradients(model, batchings.left_padded, some, parallel_head), expected) == []
    batchings.right_padded(model, some)
    found = batchings.taken(model)
    for name in differing(found, by_autograd):  # Only a sum over the heads has another order.
        assert name.split(".")[-2] in ("q_norm", "k_norm")
        assert error(found[name], by_autograd[name].double()) < 0.01


@pytest.mark.parametrize(
    ("size", "family", "options"),
    [
        (1, "llama", {}),
        (2, "qwen3", {"tie_word_embeddings": True}),
        (2, "gemma3_text", {}),
        (4, "qwen2", {"dtype": torch.float32}),
        pytest.param(8, "qwen3", {}, marks=pytest.mark.slow),
    ],
)
def test_a_sharded_model_has_the_bits_of_one_rank(ranks, size, family, options):
    ranks.run(size, tensor_parallel, family, options)


def optimized(group):
    whole, model = model_of(dtype=torch.float32), sharded(model_of(dtype=torch.float32), group)
    for each in (whole, model):
        optimizer = torch.optim.AdamW(each.parameters(), fused=True)
        with kitchen.invariant_gradients(each):
            single(each, samples()[:1])
        nn.utils.clip_grad_norm_(each.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(copy.deepcopy(model)(IDS).logits, whole(IDS).logits)


def test_a_sharded_model_is_clipped_optimized_and_copied(ranks):
    ranks.run(2, optimized)


def data_parallel(group):
    model, some = model_of(tie_word_embeddings=True), samples()
    expected = gradients(model, single, some)
    own = [some[:3], some[3:], []][group.rank()]
    batching = [batchings.packed, batchings.chunked, single][group.rank()]
    assert differing(gradients(model, batching, own, group=group), expected) == []

    model.model.norm.weight.requires_grad_(group.rank() == 1)
    with pytest.raises(ValueError, match="trained parameters"):
        gradients(model, single, [], group=group)
    with pytest.raises(RuntimeError, match=r"another rank|became trainable"):
        model.model.norm.weight.requires_grad_(False)
        with kitchen.invariant_gradients(model, group=group):
            model.model.norm.weight.requires_grad_(group.rank() == 1)


def test_ranks_that_split_a_batch_have_its_bits(ranks):
    ranks.run(3, data_parallel)


def both_ways(group):
    mesh = DeviceMesh("cpu", torch.arange(8).view(4, 2), mesh_dim_names=("data", "tensor"))
    model, some = model_of(), samples()
    expected = gradients(model, single, some)
    parallelize_module(model, mesh["tensor"], distributed.plan(model, 2))
    own = [[some[0]], some[1:3], [], [some[3]]][mesh["data"].get_local_rank()]
    assert differing(gradients(model, single, own, group=mesh["data"].get_group()), expected) == []


def test_data_and_tensor_parallelism_together(ranks):
    ranks.run(8, both_ways)


def train_wrapped(group, wrapper):
    some = samples()
    stock = small_model("qwen3", **WIDE, tie_word_embeddings=True)
    if wrapper == "ddp":
        model = model_of(dtype=torch.float32, tie_word_embeddings=True)
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        with torch.device("meta"):
            model = model_of(dtype=torch.float32, tie_word_embeddings=True)
        model.load_state_dict(
            small_model("qwen3", **WIDE, tie_word_embeddings=True).state_dict(), assign=True
        )
        model.tie_weights()
        for name, buffer in stock.model.rotary_emb.named_buffers():
            setattr(model.model.rotary_emb, name, buffer)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh_of(group))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (stock, model)]
    for _ in range(2):
        with kitchen.trace() as calls:
            batchings.right_padded(model, some[2 * group.rank() :][:2])
        assert sum(call.op == "linear_weight_backward" for call in calls) == 15
        assert {call.backend for call in calls} == {"cpu"}
        single(stock, [(ids, targets, weights / 2) for ids, targets, weights in some])
        for optimizer in optimizers:
            optimizer.step()
        found, expected = batchings.taken(model), batchings.taken(stock)
        pairs = zip(found.values(), expected.values(), strict=True)
        assert max(error(ours, theirs.double()) for ours, theirs in pairs) < 1e-4
    refused = pytest.raises(TypeError, match="sums in its own order")
    with refused, kitchen.invariant_gradients(model):
        pass
    if wrapper == "ddp":
        refused = pytest.raises(RuntimeError, match="would never see the gradients")
        with refused, kitchen.invariant_gradients(model.module):
            model(IDS)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_patched_model_trains_as_the_stock_one(ranks, wrapper):
    ranks.run(2, train_wrapped, wrapper)


def with_stock_styles(group):
    styles = {"model.layers.*.mlp.down_proj": RowwiseParallel()}
    styles |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    model, some = model_of(dtype=torch.float32, level=None), samples()
    single(model, some)
    logits, expected = model(IDS).logits, batchings.taken(model)
    parallelize_module(model, mesh_of(group), styles)
    torch.testing.assert_close(model(IDS).logits, logits)
    single(model, some)
    torch.testing.assert_close(batchings.taken(model), expected, rtol=1e-3, atol=1e-4)
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="in its own order"):
        model(IDS)


def test_stock_styles_work_but_not_in_deterministic_mode(ranks):
    ranks.run(2, with_stock_styles)


def patched_late(group):
    model = model_of()
    logits = model(IDS).logits
    kitchen.unpatch(sharded(model, group))
    assert error(model(IDS).logits, logits.double()) < 0.05
    kitchen.patch(model, deterministic="portable")
    assert torch.equal(model(IDS).logits, logits)
    assert torch.equal(torch.compile(model, backend="eager")(IDS).logits, logits)


@pytest.mark.slow
def test_a_sharded_model_can_be_unpatched_patched_and_compiled(ranks):
    ranks.run(2, patched_late)


def misuse(group):
    mesh, tied = mesh_of(group), nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    tied[1].weight = tied[0].weight
    with pytest.raises(TypeError, match="is a Embedding, but RowParallel needs"):
        parallelize_module(tied[0], mesh, distributed.RowParallel())
    with pytest.raises(TypeError, match="is a Linear, but HeadNormParallel needs a norm"):
        parallelize_module(tied[1], mesh, distributed.HeadNormParallel())
    with pytest.raises(ValueError, match=r"shape \[3, 4\], but axis 0 must be a multiple of the 2"):
        parallelize_module(nn.Linear(4, 3), mesh, distributed.ColumnParallel())
    styles = {"0": distributed.VocabularyParallel(), "1": distributed.RowParallel()}
    with pytest.raises(ValueError, match="is tied to a parameter that became"):
        parallelize_module(tied, mesh, styles)
    with pytest.raises(IndexError, match="`ids` is 96 at"):
        sharded(model_of(), group)(torch.tensor([[1, 96]]))


def test_what_cannot_be_sharded_is_named(ranks):
    ranks.run(2, misuse)
    with pytest.raises(ValueError, match=r"`size` is 4, but must divide the 2 heads of .*k_proj"):
        distributed.plan(small_model(), 4)
    with pytest.raises(ValueError, match="is a GPT2LMHeadModel, but must have"):
        distributed.plan(small_model("gpt2"), 2)
    styles = distributed.plan(small_model("olmo2"), 2)  # Its norms span the heads.
    assert isinstance(styles["model.layers.0.self_attn.q_proj"], distributed.Replicated)
    assert isinstance(styles["model.layers.0.mlp.up_proj"], distributed.ColumnParallel)


def lora(group):
    import peft

    def adapted():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = peft.get_peft_model(small_model("qwen3", num_hidden_layers=1), config)
        kitchen.patch(model, deterministic="portable")
        return model

    some = samples()[:2]
    expected = gradients(adapted(), single, some)
    for model in (
        nn.parallel.DistributedDataParallel(adapted(), process_group=group),
        fully_shard(adapted(), mesh=mesh_of(group)),
    ):
        single(model, [some[group.rank()]])
        for ours, theirs in zip(batchings.taken(model).values(), expected.values(), strict=True):
            assert error(2 * ours, theirs.double()) < 1e-5


@pytest.mark.slow
def test_lora_trains_under_ddp_and_fsdp2(ranks):
    pytest.importorskip("peft")
    ranks.run(2, lora)


def test_an_mlp_that_mixes_its_channels_is_not_sharded():
    from transformers.models.gemma3n import modeling_gemma3n as gemma

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    config = gemma.Gemma3nTextConfig(**sizes, activation_sparsity_pattern=[0.95, 0.0])
    mlps = nn.ModuleList(gemma.Gemma3nTextMLP(config, layer) for layer in range(2))
    styles = distributed.plan(mlps, 2)
    whole = {name for name, style in styles.items() if isinstance(style, distributed.Replicated)}
    assert whole == {"0.gate_proj", "0.up_proj", "0.down_proj"} and len(styles) == 6
