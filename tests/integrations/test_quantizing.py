"""`patch(quantize="int8")`: which layers it takes, and what can be done with the model after."""

import collections
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import kitchen
from integrations.conftest import LLAMA_CALLS, error
from kitchen.nn import Int8Linear

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def quantized(model):
    return [name for name, module in model.named_modules() if isinstance(module, Int8Linear)]


def reasons(report):
    return {entry.name: entry.detail.removeprefix("not quantized: ") for entry in report.left}


@pytest.fixture
def tied(build):
    model = build(tie_word_embeddings=True)
    kitchen.patch(model, quantize="int8")
    return model


@pytest.mark.parametrize(("family", "count"), [("llama", 15), ("gpt2", 9), ("phi3", 9)])
def test_every_projection_is_int8_and_the_logits_stay_close(build, ids, family, count):
    model = build(family, **WIDE)
    expected = copy.deepcopy(model).double()(ids, labels=ids)
    report = kitchen.patch(model, quantize="int8")
    with kitchen.trace() as calls:
        logits = model(ids).logits
    ops = collections.Counter(call.op for call in calls)
    assert (len(quantized(model)), ops["int8_linear"], ops["linear"]) == (count, count, 0)
    assert [e.name for e in report.replaced if e.type == "Int8Linear"] == quantized(model)
    assert "int8_linear, ConvRot in groups of 64, for the logits" in str(report)
    assert error(logits, expected.logits) < 0.04
    assert model(ids, labels=ids).loss.item() == pytest.approx(expected.loss.item(), rel=0.01)


def test_the_other_modules_are_patched_as_ever(tied, ids):
    with kitchen.use("reference"), kitchen.trace() as calls:
        tied(ids)
    expected = {"int8_linear" if op == "linear" else op: n for op, n in LLAMA_CALLS.items()}
    assert collections.Counter(call.op for call in calls) == expected
    assert tied.generate(ids, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (2, 9)


@pytest.mark.parametrize(
    ("exclude", "count"),
    [("lm_head", 1), (["layers.0"], 7), (("mlp.*_proj", "model.layers.1.self_attn.q_proj"), 7)],
)
def test_exclude_keeps_layers_in_floats(build, exclude, count):
    model = build()
    report = kitchen.patch(model, quantize="int8", exclude=exclude)
    assert list(reasons(report).values()) == ["it is excluded"] * count
    assert len(quantized(model)) == 15 - count
    assert set(reasons(report)) <= {e.name for e in report.replaced if e.type == "Linear"}


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.plain, self.odd = nn.Linear(8, 8), nn.Linear(8, 6), nn.Linear(6, 8)
        self.experts = nn.ModuleList([nn.Linear(8, 8)])
        self.attention = nn.MultiheadAttention(8, 2)
        self.pruned = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.double_ = nn.Linear(8, 8, dtype=torch.float64)

    def scores(self, x):
        return x @ self.gate.weight.float() @ self.experts[0].weight.float()

    def forward(self, x):
        x = self.odd(self.plain(self.scores(x).to(self.plain.weight.device)))
        return self.attention(x, x, self.pruned(x))[0]


def test_layers_that_would_be_wrong_in_int8_are_left():
    torch.manual_seed(0)
    model, x = Router(), torch.randn(3, 8)
    expected = model(x).double()
    left = reasons(kitchen.patch(model, quantize="int8"))
    assert quantized(model) == ["plain", "odd"]
    assert (model.plain.convrot_groupsize, model.odd.convrot_groupsize) == (4, None)
    assert left["gate"] == left["experts.0"] == "Router reads its weight"
    assert left["attention.out_proj"] == "MultiheadAttention reads its weight"
    assert "more than the parameters" in left["pruned"]
    assert "float64" in left["double_"]
    assert error(model(x), expected) < 0.02


def values_of(layer):
    return layer.weight.float()


def in_a_loop(self, x):
    for each in self.experts:
        x = x @ each.weight.float()
    return x


def by_an_alias(self, x):
    last = self.experts[-1]
    return x @ last.weight.float()


READERS = {
    "loop": in_a_loop,
    "alias": by_an_alias,
    "comprehension": lambda self, x: x @ sum(each.weight.float() for each in self.experts),
    "computed index": lambda self, x: x @ self.experts[x.ndim - 2].weight.float(),
    "getattr": lambda self, x: x @ getattr(self.experts, str(0)).weight.float(),
    "function": lambda self, x: x @ values_of(self.experts[0]),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_weight_that_is_read_under_another_name_stays_in_floats(read):
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.router = nn.ModuleList([nn.Linear(8, 8)]), Router()

        forward = read

    model, x = Mixer(), torch.randn(3, 8)
    expected = model(x)
    assert reasons(kitchen.patch(model, quantize="int8"))["experts.0"] == "Mixer reads its weight"
    assert quantized(model) == ["router.plain", "router.odd"]
    assert torch.equal(model(x), expected)


def test_shared_layers_and_weights_stay_shared_and_hooks_stay_on(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def make():
        first, second = nn.Linear(8, 8), nn.Linear(8, 8)
        second.weight, second.bias = first.weight, first.bias
        return nn.Sequential(first, second, first)

    model, other, x, seen = make(), make(), torch.ones(8), []
    handle = model[1].register_forward_hook(lambda module, *_: seen.append(type(module)))
    for each in (model, other):
        kitchen.patch(each, quantize="int8")
    assert model[0] is model[2]
    assert model[0].weight is model[1].weight
    assert model[0].bias is model[1].bias
    safetensors.save_model(model, tmp_path / "model")
    safetensors.load_model(other, tmp_path / "model")
    assert torch.equal(model(x), other(x))
    handle.remove()
    model(x)
    assert seen == [Int8Linear]


@pytest.mark.parametrize(("family", "patched"), [("llama", True), ("gpt2", False)])
def test_each_float_weight_is_freed_before_the_next_is_converted(
    build, ids, monkeypatch, family, patched
):
    model = build(family, tie_word_embeddings=False)
    if patched:
        kitchen.patch(model, deterministic=True)
        model(ids)
    kinds = ("Linear", "Conv1D")
    weights = [weakref.ref(m.weight) for m in model.modules() if type(m).__name__ in kinds]
    alive, quantize = [], kitchen.nn.int8_linear.quantized

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize(*arguments)

    monkeypatch.setattr("kitchen.integrations.patching.quantizing.conversion.quantized", counting)
    gc.disable()
    try:
        kitchen.patch(model, quantize="int8", deterministic=True)
        assert alive == list(range(len(quantized(model)), 0, -1))
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_tied_head_has_its_own_codes_and_keeps_them(tied, ids):
    expected = tied(ids).logits
    tied.tie_weights()
    assert tied.model.embed_tokens.weight.dtype == torch.float32
    assert torch.equal(tied(ids).logits, expected)


@pytest.mark.parametrize("way", ["file", "model", "pretrained"])
def test_the_state_round_trips_through_safetensors(tied, ids, tmp_path, way):
    import transformers
    from safetensors.torch import load_file, load_model, save_file, save_model

    path, config = tmp_path / "model.safetensors", tied.config
    if way == "pretrained":
        tied.save_pretrained(tmp_path, save_original_format=False)
        config = transformers.AutoConfig.from_pretrained(tmp_path)
    elif way == "model":
        save_model(tied, path)
    else:
        save_file(tied.state_dict(), path)
    other = transformers.AutoModelForCausalLM.from_config(config).eval()
    kitchen.patch(other, quantize="int8")
    if way == "file":
        other.load_state_dict(load_file(path))
    else:
        load_model(other, path)
    assert torch.equal(other(ids).logits, tied(ids).logits)


@pytest.mark.parametrize("part", ["", "model", "model.layers.1"])
def test_from_pretrained_never_takes_the_codes_for_floats(build, tmp_path, part):
    model = build()
    kitchen.patch(model.get_submodule(part), quantize="int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quantization config"):
        type(model).from_pretrained(tmp_path)


def test_a_checkpoint_of_another_kind_is_refused(build, tied):
    with pytest.raises(RuntimeError, match=r"q_proj\.weight` is fp32, but must be int8"):
        tied.load_state_dict(build().state_dict(), strict=False)
    plain = build()
    kitchen.patch(plain, quantize="int8", convrot=False)
    with pytest.raises(RuntimeError, match="is rotated with `convrot_groupsize=16`"):
        plain.load_state_dict(tied.state_dict(), strict=False)


def test_codes_never_load_into_a_layer_that_was_kept_in_floats(build, tied):
    model = build()
    for _ in range(2):
        kitchen.patch(model, quantize="int8", exclude="lm_head")
    assert len(model.lm_head._load_state_dict_pre_hooks) == 1
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        before = each.lm_head.weight.clone()
        with pytest.raises(RuntimeError, match=r"`lm_head\.weight` is int8, but that layer was"):
            each.load_state_dict(tied.state_dict(), strict=False)
        assert torch.equal(each.lm_head.weight, before)
        each.load_state_dict(model.state_dict())


@pytest.mark.parametrize("exclude", ["lm_head", "layers.1"])
def test_it_is_too_late_to_exclude_an_int8_layer(tied, exclude):
    with pytest.raises(ValueError, match="is int8 already"):
        kitchen.patch(tied, quantize="int8", exclude=exclude)


def test_a_conversion_that_fails_binds_no_mode_and_can_be_finished(build, ids, monkeypatch):
    model = build()
    whole, done, quantize = copy.deepcopy(model), [], kitchen.nn.int8_linear.quantized

    def failing(*arguments):
        done.append(None)
        if len(done) == 4:
            raise MemoryError
        return quantize(*arguments)

    monkeypatch.setattr("kitchen.integrations.patching.quantizing.conversion.quantized", failing)
    with pytest.raises(MemoryError):
        kitchen.patch(model, quantize="int8", deterministic=True)
    with kitchen.trace() as calls:
        model(ids)
    assert [call.op for call in calls] == ["int8_linear"] * 3
    for each in (model, whole):
        kitchen.patch(each, quantize="int8", deterministic=True)
    assert torch.equal(model(ids).logits, whole(ids).logits)


def test_a_model_on_the_meta_device_gets_the_same_entries(build, tied):
    with torch.device("meta"):
        model = build(tie_word_embeddings=True)
        kitchen.patch(model, quantize="int8")
    assert model.lm_head.weight.is_meta
    model.load_state_dict(tied.state_dict(), assign=True)
    assert torch.equal(model.lm_head(torch.ones(32)), tied.lm_head(torch.ones(32)))


def test_copies_and_a_second_patch_give_the_same_bits(tied, ids):
    expected = tied(ids).logits
    for model in (copy.deepcopy(tied), pickle.loads(pickle.dumps(tied))):
        assert torch.equal(model(ids).logits, expected)
    for options in ({}, {"quantize": "int8"}):
        kitchen.patch(tied, **options)
        assert torch.equal(tied(ids).logits, expected)


def test_unpatch_says_that_the_layers_stay(tied, ids):
    with pytest.warns(UserWarning, match="int8 layers stay"):
        kitchen.unpatch(tied)
    with kitchen.trace() as calls:
        tied(ids)
    assert {call.op for call in calls} == {"int8_linear"}


def test_training_is_an_error(tied, ids):
    with pytest.raises(RuntimeError, match="no backward pass for int8_linear"):
        tied.train()(ids, labels=ids).loss.backward()


def test_autocast_lowers_the_logits(tied, ids):
    expected = tied(ids).logits.double()
    with torch.autocast("cpu", torch.bfloat16):
        logits = tied(ids).logits
    assert logits.dtype == torch.bfloat16
    assert error(logits, expected) < 0.05


def test_it_compiles_to_one_graph_and_exports(tied, ids, fresh_dynamo):
    mlp, x = tied.model.layers[0].mlp, torch.ones(2, 32)
    with torch.no_grad():
        compiled = torch.compile(tied, backend="eager", fullgraph=True)
        assert torch.equal(compiled(ids, use_cache=False).logits, tied(ids).logits)
        assert torch.equal(torch.export.export(mlp, (x,)).module()(x), mlp(x))


@pytest.mark.slow
def test_inductor_keeps_the_bits(build, ids, fresh_dynamo):
    pytest.importorskip("kitchen_cpu")
    model = build(num_hidden_layers=1)
    kitchen.patch(model, quantize="int8", deterministic="portable")
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True)
        assert torch.equal(compiled(ids, use_cache=False).logits, model(ids).logits)


def test_decoding_has_the_bits_of_a_prefill_in_portable_mode(build, ids):
    pytest.importorskip("kitchen_cpu")
    model = build().bfloat16()
    kitchen.patch(model, quantize="int8", deterministic="portable")
    whole = model(ids).logits
    assert whole.dtype == torch.float32
    cache = model(ids[:1, :-1]).cache
    assert torch.equal(model(ids[:1, -1:], cache=cache).logits, whole[:1, -1:])
    with kitchen.use("reference"), pytest.raises(kitchen.NoKernelError):
        model.model.layers[0].mlp.up_proj(torch.ones(32))


def test_a_model_that_is_refused_keeps_its_floats(build, ids):
    model = build(hidden_act="mish")
    expected = model(ids).logits
    with pytest.raises(kitchen.NoKernelError, match="mish"):
        kitchen.patch(model, quantize="int8", deterministic=True)
    assert torch.equal(model(ids).logits, expected)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"quantize": "int4"}, ValueError, "`quantize` must be 'int8' or None, but is 'int4'"),
        ({"quantize": True}, ValueError, "`quantize` must be"),
        ({"exclude": "0"}, ValueError, "`exclude` is given, but needs `quantize`"),
        ({"convrot": False}, ValueError, "`convrot` is given, but needs `quantize`"),
        ({"quantize": "int8", "convrot": 64}, TypeError, "`convrot` must be a bool"),
        ({"quantize": "int8", "exclude": [0]}, TypeError, "`exclude` must be the names"),
        ({"quantize": "int8", "exclude": "head"}, ValueError, "no module of `model` has such"),
        ({"quantize": "int8", "exclude": ""}, ValueError, "no module of `model` has such"),
        ({"quantize": "int8", "exclude": "0"}, ValueError, r"no linear layer.*0: it is excluded"),
    ],
)
def test_bad_arguments_change_nothing(options, kind, message):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(kind, match=message):
        kitchen.patch(model, **options)
    assert type(model[0]) is nn.Linear
    assert "forward" not in vars(model[0])


def test_a_layer_alone_is_sent_to_from_float():
    with pytest.raises(ValueError, match="from_float"):
        kitchen.patch(nn.Linear(8, 8), quantize="int8")
