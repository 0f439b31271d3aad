"""What users of diffusers do to a model, before and after it is patched."""

import copy
import io

import pytest
import torch
from torch.nn import functional

import kitchen
from diffusion.models import (
    HEAD,
    HEADS,
    build,
    counts,
    error,
    exact,
    flat,
    gradients,
    inputs,
    randomised,
    run,
)

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("kitchen_cpu")
pytestmark = pytest.mark.slow

each_family = pytest.mark.parametrize("family", ["flux", "wan", "z-image"])
before_and_after = pytest.mark.parametrize("first", ["patch", "change"])


def traced(model, family, **changes):
    with kitchen.trace() as calls:
        return run(model, family, **changes), counts(calls)


def changed_and_patched(family, change, first, **changes):
    """Return the model and its ops, if it agrees with a stock one that has the same change."""
    model, stock = build(family), build(family)
    for step in (kitchen.patch, change)[:: 1 if first == "patch" else -1]:
        step(model)
    change(stock)
    found, calls = traced(model, family, **copy.deepcopy(changes))
    assert error(found, run(stock, family, **changes)) < 2e-6
    return model, calls


@each_family
def test_copies_are_patched_and_use_their_own_weights(family):
    model = build(family)
    kitchen.patch(model)
    expected, calls = traced(model, family)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    for each in copies:
        found, own_calls = traced(each, family)
        assert torch.equal(found, expected)
        assert own_calls == calls


@each_family
def test_a_model_can_be_patched_before_it_is_loaded(family):
    with torch.device("meta"):
        empty = build(family)
    assert kitchen.patch(empty) == kitchen.patch(build(family))


@each_family
def test_gradient_checkpointing(family):
    model = build(family).train()
    kitchen.patch(model)
    result, calls = traced(model, family)
    expected = gradients(model, result)
    model.enable_gradient_checkpointing()
    with kitchen.trace() as records:
        found = gradients(model, run(model, family))
    assert counts(records)["rms_rope"] == 2 * calls["rms_rope"] > 0
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@each_family
def test_compiling_breaks_no_graph(family, checkpointing):
    model = build(family)
    kitchen.patch(model)
    expected, calls = traced(model, family)
    expected_gradients = gradients(model, expected)
    torch.compiler.reset()
    if checkpointing:
        model.enable_gradient_checkpointing()
    if family == "z-image":  # Its own packing of sequences is not for a whole graph.
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    else:
        model.compile(fullgraph=True, backend="aot_eager")
    found, compiled_calls = traced(model, family)
    del calls["silu"], compiled_calls["silu"]  # The compiler merges those of one embedding.
    assert compiled_calls == calls
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(model, found), expected_gradients, rtol=1e-4, atol=1e-4)
    torch.compiler.reset()


def test_one_compiled_graph_serves_all_sizes():
    model = build("wan").requires_grad_(False)
    kitchen.patch(model)
    stock = exact(model)
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, width in (("default", 14), ("fail_on_recompile", 10)):
        video = torch.randn(2, 4, 2, 4, width)
        with torch.compiler.set_stance(stance):
            found, calls = traced(model, "wan", hidden_states=video)
        assert calls["rms_rope"] == 1
        assert error(found, run(stock, "wan", torch.float64, hidden_states=video.double())) < 1e-6
    torch.compiler.reset()


def test_a_pipeline_gives_the_same_latents():
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, transformer=build("flux"), **absent)
    given = inputs("flux")

    def generate():
        return pipeline(
            prompt_embeds=given["encoder_hidden_states"],
            pooled_prompt_embeds=given["pooled_projections"],
            height=32,
            width=48,
            num_inference_steps=3,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
        ).images

    expected = generate()
    kitchen.patch(pipeline.transformer)
    with kitchen.trace() as calls:
        assert error(generate(), expected) < 2e-6
    assert counts(calls)["rms_rope"] == 3 * 3


def test_export():
    model = build("flux")
    kitchen.patch(model)
    arguments = inputs("flux") | {"return_dict": False}
    program = torch.export.export(model, (), arguments)
    targets = {str(node.target) for node in program.graph.nodes}
    assert {f"kitchen.{op}.default" for op in ("rms_rope", "adaln", "attention")} <= targets
    torch.testing.assert_close(flat(program.module()(**arguments)), run(model, "flux"))


@before_and_after
@pytest.mark.parametrize(("family", "fused"), [("flux", 3), ("wan", 1), ("wan-image", 1)])
def test_fused_projections(family, fused, first):
    model, calls = changed_and_patched(family, lambda model: model.fuse_qkv_projections(), first)
    assert calls["rms_rope"] == fused
    assert any(name.endswith("to_qkv") for name, _ in model.named_modules())


@before_and_after
def test_ip_adapter(first):
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    def adapt(model):
        adapter = randomised(FluxIPAdapterAttnProcessor(HEADS * HEAD, 8, scale=0.7))
        name = "transformer_blocks.0.attn.processor"
        model.set_attn_processor(model.attn_processors | {name: adapter})

    options = {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, 8)]}}
    _, calls = changed_and_patched("flux", adapt, first, **options)
    assert calls["attention"] == 3


class Doubling:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, attn, hidden_states, context, mask, tables):
        return 2 * self.inner(attn, hidden_states, context, mask, tables)


@before_and_after
def test_a_users_processor_runs_as_it_is(first):
    def wrap(model):
        model.set_attn_processor({name: Doubling(p) for name, p in model.attn_processors.items()})

    model, calls = changed_and_patched("wan", wrap, first)
    assert not calls["attention"]
    reasons = {entry.detail for entry in kitchen.patch(model).left}
    assert "Doubling computes attention in a way of its own" in reasons


def test_a_processors_class_may_be_changed_afterwards(monkeypatch):
    model, stock = build("wan"), build("wan")
    kitchen.patch(model)
    kind = type(model.blocks[0].attn1.processor)
    monkeypatch.setattr(kind, "__call__", lambda self, attn, x, *others: -x)
    assert error(run(model, "wan"), run(stock, "wan")) < 2e-6


@each_family
def test_a_chosen_attention_backend_runs(family):
    model = build(family)
    kitchen.patch(model)
    expected, calls = traced(model, family)
    with diffusers.attention_backend("_native_math"):
        within = traced(model, family)
    model.set_attention_backend("_native_math")
    chosen = traced(model, family)
    model.set_attention_backend("native")
    for found, own_calls in (within, chosen):
        assert (own_calls["attention"], own_calls["rms_rope"]) == (0, calls["rms_rope"])
        assert error(found, expected) < 2e-6
    assert traced(model, family)[1] == calls


def test_a_function_in_place_of_pytorchs_attention_runs(monkeypatch):
    model, stock = build("flux"), build("flux")
    kitchen.patch(model)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda value, **_: value)
    assert error(run(model, "flux"), run(stock, "flux")) < 2e-6


@before_and_after
def test_skip_layer_guidance_still_skips_the_scores(first):
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    def skip(model):
        options = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
        model.single_transformer_blocks[0].attn.is_cross_attention = False  # diffusers reads it.
        apply_layer_skip(model, LayerSkipConfig([0], "single_transformer_blocks", **options))

    _, calls = changed_and_patched("flux", skip, first)
    assert (calls["attention"], calls["rms_rope"]) == (1, 3)


@pytest.mark.parametrize("shape", [(2, 11), (2, 1, 1, 11), (1, 1, 1, 11), (2, 1, 11, 11), (11, 11)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_masks(shape, dtype):
    mask = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    options = {"attention_mask": mask > 0 if dtype == torch.bool else mask}
    _, calls = changed_and_patched("flux", id, "patch", joint_attention_kwargs=options)
    assert calls["attention"] == 2


def test_a_sample_that_sees_no_key():
    options = {"attention_mask": torch.tensor([[True], [False]]).expand(2, 11)}
    _, calls = changed_and_patched("flux", id, "patch", joint_attention_kwargs=options)
    assert calls["attention"] == 2


def test_z_images_modulation_for_each_token():
    block = build("z-image").layers[0]
    x, (noisy, clean) = torch.randn(2, 5, HEADS * HEAD), torch.randn(2, 2, HEADS * HEAD)
    table = torch.randn(2, 5, HEAD // 2, dtype=torch.complex64)
    options = {"noise_mask": torch.eye(2, 5), "adaln_noisy": noisy, "adaln_clean": clean}
    expected = block(x, None, table, **options)
    kitchen.patch(block)
    with kitchen.trace() as calls:
        assert error(block(x, None, table, **options), expected) < 2e-6
    assert counts(calls)["rms_rope"] == 1


@before_and_after
@each_family
def test_lora(family, first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_out.0"]))
        randomised(model)

    name = "attention_kwargs" if family == "wan" else "joint_attention_kwargs"
    model, calls = changed_and_patched(family, adapt, first, **{name: {"scale": 0.5}})
    assert calls["rms_rope"]
    oracle = exact(model)
    expected = gradients(oracle, run(oracle, family, torch.float64))
    found = gradients(model, run(model, family))
    assert expected
    assert all(error(found[name], wanted) < 2e-5 for name, wanted in expected.items())


@before_and_after
def test_a_hook_on_a_norm_acts(first):
    def hook(model):
        for norm in (model.blocks[0].norm1, model.blocks[0].attn1.norm_q):
            norm.register_forward_hook(lambda module, args, result: result.flip(1))

    _, calls = changed_and_patched("wan", hook, first)
    assert (calls["adaln"], calls["rms_rope"], calls["rope"]) == (2, 1, 1)


def offload_groups(model):
    model.enable_group_offload("cpu", offload_type="block_level", num_blocks_per_group=1)


def offload_leaves(model):
    model.enable_group_offload("cpu", offload_type="leaf_level")


def cast_layers(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def offload_with_accelerate(model):
    pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


@before_and_after
@pytest.mark.parametrize(
    "change", [offload_groups, offload_leaves, cast_layers, offload_with_accelerate]
)
@pytest.mark.parametrize("family", ["flux", "wan"])
@torch.no_grad()
def test_offloading_and_casting(family, change, first):
    model, calls = changed_and_patched(family, change, first)
    assert calls["adaln"] == {"flux": 6, "wan": 3}[family]
    assert calls["attention"] == 2
    assert calls["linear"] == {"flux": 28, "wan": 16}[family]
    kitchen.patch(model)
    assert traced(model, family)[1] == calls
    kitchen.unpatch(model)
    assert not traced(model, family)[1]


@before_and_after
@torch.no_grad()
def test_the_patch_outlives_a_cache(first):
    model = build("flux")
    steps = [kitchen.patch, lambda model: model.enable_cache(diffusers.FirstBlockCacheConfig())]
    for step in steps[:: 1 if first == "patch" else -1]:
        step(model)
    with model.cache_context("one"):
        assert [traced(model, "flux")[1]["attention"] for _ in range(2)] == [2, 1]
    model.disable_cache()
    assert traced(model, "flux")[1]["adaln"] == 6
    kitchen.unpatch(model)
    assert not traced(model, "flux")[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_family
@torch.no_grad()
def test_int8(family, dtype):
    model = torch.nn.Module.to(build(family), dtype)
    expected = run(exact(model), family, torch.float64)
    kitchen.patch(model, quantize="int8")
    with kitchen.trace() as calls:
        found = run(model, family, dtype)
    assert found.dtype == model.dtype == dtype
    assert counts(calls)["rms_rope"]
    assert sum(count for op, count in counts(calls).items() if "int8" in op) >= 16
    assert error(found, expected) < 0.05


@torch.no_grad()
def test_an_int8_checkpoint_is_never_taken_for_floats(tmp_path):
    from safetensors.torch import load_model

    model = build("wan")
    kitchen.patch(model, quantize="int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        type(model).from_pretrained(tmp_path)
    loaded = type(model).from_config(type(model).load_config(tmp_path)).eval()
    kitchen.patch(loaded, quantize="int8")
    load_model(loaded, tmp_path / "diffusion_pytorch_model.safetensors")
    assert torch.equal(run(loaded, "wan"), run(model, "wan"))


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_int8_projections_cannot_be_fused(family):
    model = build(family)
    kitchen.patch(model, quantize="int8")
    with pytest.raises(RuntimeError, match="floating point"):
        model.fuse_qkv_projections()


@pytest.mark.parametrize("change", [offload_groups, offload_leaves, cast_layers])
@torch.no_grad()
def test_int8_layers_may_be_offloaded_afterwards(change):
    model = build("flux")
    kitchen.patch(model, quantize="int8")
    expected = run(model, "flux")
    change(model)
    assert torch.equal(run(model, "flux"), expected)


def test_int8_leaves_layers_that_a_hook_casts():
    model = build("flux")
    cast_layers(model)
    left = {entry.name for entry in kitchen.patch(model, quantize="int8").left}
    assert "transformer_blocks.0.attn.to_q" in left


@pytest.mark.parametrize("change", [offload_groups, offload_leaves])
def test_an_offloaded_model_is_not_quantized(change):
    model = build("flux")
    change(model)
    with pytest.raises(ValueError, match="hook of diffusers"):
        kitchen.patch(model, quantize="int8")


@each_family
def test_deterministic_mode_is_refused(family):
    model = build(family)
    with pytest.raises(kitchen.NoKernelError, match="timestep embedding"):
        kitchen.patch(model, deterministic=True)
    assert not traced(model, family)[1]
    kitchen.patch(model)
    with kitchen.deterministic(), pytest.raises(kitchen.NoKernelError, match="`cos`"):
        run(model, family)
