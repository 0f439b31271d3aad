"""What people do with a model must work as well after `patch` as before."""

import copy
import functools
import gc
import inspect
import io
import pickle
import subprocess
import sys
import types
import weakref
from collections import Counter

import pytest
import torch
from torch import nn

import kitchen
from integrations.conftest import LLAMA_CALLS as CALLS
from integrations.conftest import enable_checkpointing

ONE_LAYER = dict.fromkeys(CALLS, 1) | {"rms_norm": 3, "linear": 8}


def run(model, ids):
    """Return the logits, and how often each op was called."""
    with kitchen.trace() as calls, torch.no_grad():
        logits = model(ids, use_cache=False).logits
    return logits, Counter(call.op for call in calls)


def assert_served(model, ids, expected):
    logits, calls = run(model, ids)
    assert calls == CALLS
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)


def assert_stock(model, ids, expected):
    logits, calls = run(model, ids)
    assert not calls
    assert torch.equal(logits, expected)


@pytest.fixture
def model(build):
    return build()


@pytest.fixture
def stock(model, ids):
    return run(model, ids)[0]


def test_importing_kitchen_loads_neither_patching_nor_transformers():
    code = (
        "import sys, kitchen\n"
        "assert 'kitchen.integrations' not in sys.modules\n"
        "assert {'patch', 'unpatch'} <= set(dir(kitchen)) & set(kitchen.__all__)\n"
        "assert kitchen.patch(kitchen.nn.RMSNorm(8)).left\n"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_the_instance_changes(build, model, ids, stock):
    other = type(model)(model.config).eval()  # The two share their config.
    other.load_state_dict(model.state_dict())
    source = sys.modules[type(model).__module__]
    classes = {type(module) for module in model.modules()}

    def snapshot():
        return (
            dict(vars(source)),
            copy.deepcopy(vars(model.config)),
            [dict(vars(each)) for each in classes],
            [(name, id(module), type(module)) for name, module in model.named_modules()],
            [(name, id(p), p._version) for name, p in model.state_dict(keep_vars=True).items()],
            inspect.signature(model.model.layers[0].self_attn.forward),
        )

    before = snapshot()
    kitchen.patch(model)
    assert snapshot() == before
    assert_served(model, ids, stock)
    assert_stock(other, ids, stock)


def test_patching_twice_is_harmless_and_unpatch_restores_everything(model, ids, stock):
    attributes = [set(vars(module)) for module in model.modules()]
    assert kitchen.patch(model) == kitchen.patch(model)
    assert_served(model, ids, stock)
    for _ in range(2):
        kitchen.unpatch(model)
        assert_stock(model, ids, stock)
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize("level", [None, "portable"])
def test_probing_leaves_no_mark(level, model):
    fired = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *arguments: fired.append(arguments))
    random_state = torch.get_rng_state()
    hook = nn.modules.module.register_module_forward_hook(lambda *arguments: fired.append(1))
    with hook, kitchen.trace() as calls:
        assert len(kitchen.patch(model, deterministic=level).replaced) == 28
    assert not fired and not calls
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: kitchen.use("torch"),
    ],
)
def test_the_callers_context_does_not_change_the_verdicts(context, model):
    expected = kitchen.patch(model, deterministic=True)
    with context():
        assert kitchen.patch(model, deterministic=True) == expected


def test_a_model_is_patched_on_the_meta_device_and_loaded_later(build, model, ids, stock):
    with torch.device("meta"):
        empty = build()
    kitchen.patch(empty)
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq
    assert_served(empty, ids, stock)


def test_a_model_of_eight_billion_parameters_needs_no_weights(build):
    widths = {"hidden_size": 4096, "intermediate_size": 12288, "head_dim": 128}
    with torch.device("meta"):
        model = build("qwen3", num_hidden_layers=36, num_attention_heads=32, **widths)
    report = kitchen.patch(model, deterministic="portable")
    ops = Counter(entry.detail.partition(",")[0] for entry in report.replaced)
    assert [ops[op] for op in ("rms_norm", "rotary", "swiglu", "linear")] == [145, 36, 36, 253]
    assert not report.left and len(str(report).splitlines()) < 16


def test_save_pretrained_gives_a_stock_model(model, ids, stock, tmp_path):
    kitchen.patch(model)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_stock(loaded, ids, stock)


@pytest.mark.parametrize("level", [None, "portable"])
def test_a_loaded_model_stays_patched_through_train_and_eval(level, model, ids, stock, tmp_path):
    """With the `kernels` package, transformers resets some forwards on each change."""
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    before = getattr(loaded, "use_kernels", None)
    for _ in range(2):
        kitchen.patch(loaded, deterministic=level)
        assert_served(loaded.train(), ids, stock)
        assert_served(loaded.eval(), ids, stock)
    kitchen.unpatch(loaded)
    assert getattr(loaded, "use_kernels", None) is before


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate, build, ids):
    model = build()
    kitchen.patch(model)
    other = duplicate(model)
    stock = run(build(), ids)[0]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    kitchen.unpatch(model)
    assert_served(other, ids, stock)
    kitchen.unpatch(other)
    assert_stock(other, ids, stock)


def test_a_deleted_model_is_freed_at_once():
    norm = nn.LayerNorm(8)
    assert kitchen.patch(norm).replaced
    weight = weakref.ref(norm.weight)
    gc.disable()
    try:
        del norm
        assert weight() is None
    finally:
        gc.enable()


def test_the_dtype_may_change_afterwards(model, ids):
    expected = run(copy.deepcopy(model).double(), ids)[0]
    kitchen.patch(model)
    logits, calls = run(model.double(), ids)
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)
    assert not calls["linear"] and not calls["attention"]  # No kernel takes fp64.
    logits, calls = run(model.bfloat16(), ids)
    assert logits.dtype == torch.bfloat16 and calls == CALLS


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_with_left_padding(options, model, ids):
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    generate = functools.partial(
        model.generate, ids, attention_mask=mask, max_new_tokens=5, do_sample=False, **options
    )
    expected = generate()
    kitchen.patch(model)
    with kitchen.trace() as calls:
        assert torch.equal(generate(), expected)
    assert Counter(call.op for call in calls) == {op: 5 * count for op, count in CALLS.items()}


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, model, ids):
    expected = copy.deepcopy(model).train()
    expected(ids, labels=ids).loss.backward()
    kitchen.patch(model)
    enable_checkpointing(model.train(), use_reentrant=reentrant)
    loss = model(ids, labels=ids, use_cache=False).loss
    with kitchen.trace() as calls:
        loss.backward()
    assert {"swiglu", "swiglu_backward"} <= {call.op for call in calls}
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-6)


def test_hidden_states_and_attentions_are_recorded(build, ids):
    outputs = []
    for prepare in (lambda model: None, kitchen.patch):
        model = build(attn_implementation="eager")
        prepare(model)
        output = model(ids, output_hidden_states=True, output_attentions=True)
        outputs.append((*output.hidden_states, *output.attentions))
    assert len(outputs[1]) == 5
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-5)


class Adapter(nn.Module):
    """A low-rank update round a projection, as LoRA makes."""

    def __init__(self, base):
        super().__init__()
        self.base, self.in_features, self.out_features = base, base.in_features, base.out_features
        self.update = nn.Sequential(nn.Linear(self.in_features, 2), nn.Linear(2, self.out_features))

    def forward(self, x):
        return self.base(x) + self.update(x)


@pytest.mark.parametrize("patch_first", [False, True])
def test_adapters_and_hooks_on_projections_still_act(patch_first, model, ids, stock):
    if patch_first:
        kitchen.patch(model)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj = Adapter(mlp.gate_proj)
    mlp.down_proj.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2)
    if not patch_first:
        kitchen.patch(model)
    logits, calls = run(model, ids)
    kitchen.unpatch(model)
    assert calls == CALLS | {"linear": 15 if patch_first else 17}
    assert not torch.allclose(logits, stock, atol=1e-3)
    torch.testing.assert_close(logits, run(model, ids)[0], rtol=1e-4, atol=1e-5)


def test_later_changes_to_an_activation_or_an_epsilon_take_effect(model, ids):
    kitchen.patch(model)
    first, second = model.model.layers
    first.mlp.act_fn.register_forward_hook(lambda module, inputs, output: output + 1)
    second.mlp.act_fn = nn.ReLU()
    model.model.norm.variance_epsilon = 0.5
    logits, calls = run(model, ids)
    assert calls == Counter(CALLS | {"swiglu": 0, "silu": 1})
    kitchen.unpatch(model)
    torch.testing.assert_close(logits, run(model, ids)[0], rtol=1e-4, atol=1e-5)


def test_the_input_may_be_given_by_keyword(model):
    norm, x = model.model.norm, torch.randn(2, 32)
    kitchen.patch(model)
    assert torch.equal(norm(hidden_states=x), norm(x))


def wrap_as_accelerate_does(model, log):
    def wrapper(module, *args, **kwargs):
        log.append(module)
        return module._old_forward(*args, **kwargs)

    for module in model.modules():
        module._old_forward = module.forward
        module.forward = functools.update_wrapper(
            functools.partial(wrapper, module), module._old_forward
        )


@pytest.mark.parametrize("patch_first", [False, True])
def test_accelerates_wrapper_stays_outside(patch_first, model, ids, stock):
    log = []
    if patch_first:
        kitchen.patch(model)
    wrap_as_accelerate_does(model, log)
    if not patch_first:
        kitchen.patch(model)
    assert_served(model, ids, stock)
    kitchen.unpatch(model)
    assert_stock(model, ids, stock)
    assert log.count(model.model.norm) == log.count(model.model.layers[0].self_attn) == 2


def test_the_function_of_a_forward_can_be_bound_again(model, ids, stock):
    """accelerate's mixed precision does so."""
    signature = inspect.signature(model.forward)
    kitchen.patch(model, deterministic=True)
    model.forward = types.MethodType(model.forward.__func__, model)
    assert inspect.signature(model.forward) == signature
    other = copy.deepcopy(model)
    kitchen.unpatch(model)
    assert_stock(model, ids, stock)
    assert_served(other, ids, stock)


def test_unpatch_reaches_under_a_foreign_wrapper_and_patch_leaves_it(model, ids, stock):
    kitchen.patch(model)
    inner = model.model.norm.forward
    wrapper = model.model.norm.forward = lambda x: inner(x)
    kitchen.unpatch(model)
    assert_stock(model, ids, stock)
    left = {entry.name: entry.detail for entry in kitchen.patch(model).left}
    assert left["model.norm"] == "something else has replaced its forward"
    assert model.model.norm.forward is wrapper


@pytest.mark.usefixtures("fresh_dynamo")
def test_compile_makes_one_graph_and_follows_patch_and_unpatch(build, ids):
    model = build("mistral", num_hidden_layers=1)
    stock = run(model, ids)[0]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert not run(compiled, ids)[1]
    kitchen.patch(model)
    logits, calls = run(compiled, ids)
    assert calls == ONE_LAYER
    torch.testing.assert_close(logits, stock, rtol=1e-4, atol=1e-5)
    kitchen.unpatch(model)
    assert not run(compiled, ids)[1]


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_graph_break_inside_attention_keeps_the_patch(build, ids):
    model = build("phi3", num_hidden_layers=1)
    stock = run(model, ids)[0]
    kitchen.patch(model)
    projection = model.model.layers[0].self_attn.qkv_proj
    projection.register_forward_hook(lambda *arguments: torch._dynamo.graph_break())
    logits, calls = run(torch.compile(model, backend="eager"), ids)
    assert calls == ONE_LAYER | {"linear": 5}
    torch.testing.assert_close(logits, stock, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("level", [None, "portable"])
def test_export_holds_kitchens_ops(level, model, ids, stock):
    kitchen.patch(model, deterministic=level)
    exported = torch.export.export(model, (ids,), {"use_cache": False})
    assert_served(exported.module(), ids, stock)
    assert "kitchen.rms_norm" in str(torch.export.export(model.model.norm, (torch.ones(2, 32),)))


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled", "pickled"])
def test_the_bound_mode_holds_in_backward(way, build, ids):
    pytest.importorskip("kitchen_cpu")
    model = build("gpt_neox", num_hidden_layers=1).train()
    report = kitchen.patch(model, deterministic="portable")
    assert report.deterministic == "portable"
    if way == "checkpointed":
        enable_checkpointing(model, use_reentrant=False)
    elif way == "compiled":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif way == "pickled":
        model = pickle.loads(pickle.dumps(model))
    # Without the mode, this preference would win every call.
    with kitchen.use("reference", fallback=True), kitchen.trace() as calls:
        model(ids, use_cache=False).logits.sum().backward()
        kitchen.silu(torch.ones(1))
    assert {"rotary", "layer_norm_backward", "gelu_backward"} <= {call.op for call in calls}
    assert {call.backend for call in calls[:-1]} == {"cpu"}
    assert calls[-1].backend == "reference"


def test_a_bound_mode_that_no_kernel_honours_is_an_error_until_patched_again(model, ids, stock):
    with kitchen.use("reference"):
        kitchen.patch(model, deterministic=True)
        with pytest.raises(kitchen.NoKernelError, match="not invariant"):
            model(ids)
        kitchen.patch(model)
        assert_served(model, ids, stock)


def test_bad_arguments_change_nothing(model, ids, stock):
    with pytest.raises(ValueError, match=r"`deterministic` must be .* but is 'always'"):
        kitchen.patch(model, deterministic="always")
    for function in (kitchen.patch, kitchen.unpatch):
        with pytest.raises(TypeError, match=r"`model` must be a torch\.nn\.Module, but is str"):
            function("gpt2")
    assert_stock(model, ids, stock)


def test_a_device_without_a_backend_runs_the_stock_code(build, ids):
    """The references would be slower than that code."""
    with torch.device("meta"):
        model = build()
    kitchen.patch(model)
    ids = ids.to("meta")

    def operators():
        with torch.profiler.profile() as profile:
            model(ids, labels=ids)
        return [event.name for event in profile.events()]

    patched = operators()
    with kitchen.use("reference"):
        assert "kitchen::linear" in operators()
    kitchen.unpatch(model)
    assert patched == operators()


def test_a_forward_that_outlives_its_module_says_so():
    module = torch.nn.LayerNorm(8)
    kitchen.patch(module)
    forward = module.forward
    del module
    gc.collect()
    with pytest.raises(ReferenceError, match="keep the module itself"):
        forward(torch.ones(8))
