"""A sound model is green, and each fault makes just the cells red that should see it."""

import contextlib
import copy
import math
import weakref

import pytest
import torch

import kitchen
from integrations.conftest import LLAMA_CALLS
from kitchen.integrations.verification import comparison, digests, judge, layouts, passes
from kitchen.integrations.verification.settings import Settings
from kitchen.integrations.verification.tokens import Sequence, Tokens
from verification import planted
from verification.conftest import QUICK, qwen3, red

BATCHED = {"batch", "left-padded", "right-padded", "permuted", "decode"}


def test_a_sound_model_is_green_and_is_left_as_it_was(model):
    before, labels = copy.deepcopy(model.state_dict()), []

    def progress(total):
        labels.append(total)
        return contextlib.nullcontext(labels.append)

    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        report = kitchen.verify(model, threads=[1, 3], progress=progress, **QUICK)
    assert report.passed, report
    assert set(report.cells) == BATCHED | {
        *("canonical", "single", "chunked", "packed", "threads=1", "threads=3", "accuracy")
    }
    parameters = len(list(model.parameters()))
    for name in set(report.cells) - {"canonical", "accuracy"}:
        cell = report.cells[name]
        assert (cell.logprobs.tokens, cell.logprobs.differing) == (13 + 3 * 2, 0)
        if name != "decode":
            assert (cell.gradients.parameters, cell.gradients.differing) == (parameters, 0)
    assert {kernel.partition(".")[0] for kernel in report.served()} == {"cpu"}
    assert set(report.cells["batch"].served) > {*LLAMA_CALLS, "logp", "attention_backward"}
    assert "attention_varlen" in report.cells["packed"].served
    assert labels[0] == len(labels) - 1 and set(labels) > set(report.cells)

    assert not any(m.training or "forward" in vars(m) or m._forward_hooks for m in model.modules())
    assert all(p.grad is None for p in model.parameters())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_the_layouts_are_what_their_names_say():
    tokens = Tokens([Sequence((1,) * 9, 3), Sequence((1,) * 4, 1), Sequence((1,) * 3, 1)])
    first, second, third, pad = [*range(8)], [8, 9, 10], [11, 12], [-1]
    found = {
        name: [(batch.slots.tolist(), batch.cuts) for batch in layout(tokens, 2)]
        for name, layout in layouts.BY_CELL.items()
    }
    assert found == {
        "batch": [([first, second + pad * 5], ()), ([third], ())],
        "single": [([third], ()), ([second], ()), ([first], ())],
        "chunked": [([first], (2, 1, 5)), ([second], (1, 1, 1)), ([third], (1, 1))],
        "left-padded": [([pad * 7 + first, pad * 12 + second], ()), ([pad * 7 + third], ())],
        "right-padded": [([first + pad * 7, second + pad * 12], ()), ([third + pad * 7], ())],
        "permuted": [([second + pad * 5, first], ()), ([third], ())],
        "packed": [([first + second], ()), ([third], ())],
        "decode": [([first, pad * 5 + second], (6, 1, 1)), ([third], (1, 1))],
    }


def test_a_batch_dependent_module_in_layer_3_is_named():
    model = qwen3(num_hidden_layers=5)
    name = planted.plant(model, 3, planted.by_batch_size)
    report = kitchen.verify(model, cells=[*BATCHED, "single", "packed"], **QUICK)
    assert red(report) == BATCHED
    for cell in map(report.cells.get, BATCHED):
        assert (cell.drift.module, cell.drift.type, cell.drift.kind) == (name, "Fault", "output")
        assert [layer.error > 0 for layer in cell.layers] == [False] * 3 + [True] * 2
    assert f"the output of {name} (Fault) drifts first" in str(report)


@pytest.mark.parametrize(
    ("fault", "cells"),
    [
        (planted.in_one_token_calls, {"chunked", "decode"}),
        pytest.param(planted.by_thread_count, {"threads=7"}, marks=pytest.mark.slow),
    ],
)
def test_other_faults_are_named(fault, cells, model):
    name = planted.plant(model, 1, fault)
    wanted = ["batch", "chunked", "decode", "threads"]
    threads = torch.get_num_threads()
    report = kitchen.verify(model, cells=wanted, threads=[threads, 7], **QUICK)
    assert red(report) == cells and torch.get_num_threads() == threads
    assert f"threads={threads} repeats it" in report.notes[0]
    assert {report.cells[cell].drift.module for cell in cells} == {name}
    if "chunked" in cells:  # The first sequence has 9 inputs, so its fourth goes alone.
        found = report.cells["chunked"].drift
        assert (found.sequence, found.position) == (0, 3)


def test_a_module_that_differs_in_training_is_named(model):
    name = planted.plant(model, 0, None)
    fault = type("Moody", (planted.Fault,), {"forward": lambda self, x: x * (1 + self.training)})
    model.get_submodule(name).__class__ = fault
    report = kitchen.verify(model, cells=["batch", "decode"], **QUICK)
    assert red(report) == {"decode"} and report.cells["decode"].drift.module == name


def test_a_model_that_is_refused_is_red_and_its_drift_is_still_found(model):
    name = planted.plant(model, 1, planted.by_batch_mean)
    report = kitchen.verify(model, cells=["batch", "single"], **QUICK)
    assert red(report) == {"canonical", "batch", "single"}
    assert f"Fault at {name} uses `mean`" in report.cells["canonical"].problems[0]
    assert report.cells["batch"].drift.module == name and report.cells["single"].drift is None


def test_drift_between_two_modules_is_laid_to_their_caller(model):
    attention = model.model.layers[1].self_attn
    attention.o_proj.register_forward_pre_hook(lambda _, args: planted.by_batch_size(args[0]))
    found = kitchen.verify(model, cells="batch", **QUICK).cells["batch"].drift
    assert (found.module, found.kind) == ("model.layers.1.self_attn", "inside")
    assert found.before == "model.layers.1.self_attn.o_proj"


def test_drift_after_the_last_module_is_laid_to_the_model(model):
    def scales(_, args, output):
        output.logits = planted.by_batch_size(output.logits)

    model.register_forward_hook(scales)
    found = kitchen.verify(model, cells="batch", **QUICK).cells["batch"].drift
    assert (found.module, found.type, found.kind) == ("", "Qwen3ForCausalLM", "output")


def test_a_forward_that_uses_the_users_own_parameters_is_red_and_leaves_them(model):
    kitchen.patch(model, deterministic=True)
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x, inner=mlp.forward: inner(x)
    report = kitchen.verify(model, cells=["batch", "accuracy"], **QUICK)
    assert red(report) == set(report.cells)
    assert "holds on to a parameter" in report.cells["batch"].problems[0]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_lora_model_whatever_the_caller_has_set(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    with torch.device("meta"), kitchen.deterministic("portable"):
        report = kitchen.verify(model, cells=["packed", "accuracy"], **QUICK)
        with pytest.raises(ValueError, match="has asked for 'portable'"):
            kitchen.verify(model, deterministic="invariant")
    assert report.passed and report.cells["packed"].gradients.parameters == 4, report
    assert report.provenance["settings"]["deterministic"] == "portable"


def test_a_fault_in_the_backward_pass_alone(model):
    planted.plant(model, 0, planted.in_the_gradient_of_a_batch)
    cell = kitchen.verify(model, cells="batch", **QUICK).cells["batch"]
    assert not cell.passed and cell.logprobs.passed and not cell.gradients.passed
    assert (cell.drift.module, cell.drift.kind) == ("model.layers.0.mlp.0.down_proj", "gradient")
    assert 0.2 < cell.gradients.error < 1


@pytest.mark.parametrize(("factor", "passes"), [(1 + 2**-20, True), (1.01, False)])
def test_the_report_says_if_chunks_hold_only_within_tolerance(factor, passes):
    def in_a_chunk(x):
        if x.requires_grad and x.shape[1] == 1:
            x = x.clone()
            x.register_hook(lambda gradient: gradient * factor)
        return x

    model = qwen3(torch.float32)
    planted.plant(model, 1, in_a_chunk)
    report = kitchen.verify(model, cells="chunked", **QUICK)
    assert report.passed == passes and report.cells["chunked"].gradients.differing
    assert ("only within tolerance" in "".join(report.notes)) == passes


def test_a_nan_is_red_although_every_cell_has_the_same(model):
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = math.nan
    report = kitchen.verify(model, cells=["batch", "decode", "accuracy"], **QUICK)
    assert red(report) == set(report.cells)
    assert report.cells["batch"].logprobs.differing == 0
    assert report.cells["decode"].drift.module == "model.layers.1.mlp.up_proj"
    assert report.to_json()["cells"][1]["logprobs"]["largest"] is None
    assert "Red: 4 of 4" in report.to_html()


def test_a_cell_that_cannot_run_is_red_and_the_others_go_on(model):
    def fails(x):
        if x.shape[1] == 1:
            raise OverflowError("one token")
        return x

    planted.plant(model, 0, fails)
    report = kitchen.verify(model, cells=["decode", "packed"], **QUICK)
    assert red(report) == {"decode"}
    assert report.cells["decode"].problems == ("it could not run: OverflowError: one token",)
    assert "The answers repeat the prompts" in report.notes[0]


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        ("vendor", "the backend vendor is not installed"),
        (["cpu", "absent"], "the backend absent is unavailable: no driver"),
        ("elsewhere", "the backend elsewhere does not serve cpu tensors"),
        ("cpu.typo", "no backend is named 'cpu.typo'"),
        ("reference", "no kernel can serve"),
    ],
)
def test_a_missing_backend_is_red(backends, message, model, add_backend):
    add_backend("absent", probe=lambda: "no driver")
    add_backend("elsewhere", devices=("cuda",))
    report = kitchen.verify(model, backends=backends, cells=["batch", "accuracy"], **QUICK)
    assert red(report) == {"canonical", "batch", "accuracy"}
    assert message in report.cells["batch"].problems[0]


def test_a_fallback_is_red(model):
    def through_the_reference(x):
        state = kitchen.dispatch.modes.state
        mode, state.mode = state.mode, "use=reference;"
        try:
            kitchen.silu(x.detach())
        finally:
            state.mode = mode
        return x

    model.model.norm.register_forward_hook(lambda _, args, x: through_the_reference(x))
    for backends in ((), "cpu"):
        report = kitchen.verify(model, backends=backends, cells="single", **QUICK)
        assert report.cells["single"].problems == ("a fallback: reference served silu",)


def test_the_stock_model_is_red(model):
    kitchen.patch(model, deterministic=True)
    planted.plant(model, 1, planted.by_batch_size)
    report = kitchen.verify(model, stock=True, cells=["single", "packed", "decode"], **QUICK)
    assert red(report) == {"single", "packed", "decode"} and report.served() == {}
    assert report.cells["single"].logprobs.passed  # Only the order of `.grad +=` has changed.
    assert report.cells["packed"].logprobs.largest < 0.05
    assert report.cells["decode"].logprobs.kl > 0


def test_the_figures_of_a_difference():
    trainer = torch.tensor([0.5, 0.5, 0.3, 0.1, 0.2]).log()
    engine = torch.tensor([0.05, 0.5, 0.2, 0.2, 0.18]).log()
    found = comparison.logprobs(engine, trainer, torch.tensor([False, True, True, True, True]))
    kl = sum(ratio - 1 - math.log(ratio) for ratio in (1, 1.5, 0.5, 1 / 0.9)) / 4
    assert (found.passed, found.tokens, found.differing, found.clipped) == (False, 5, 4, 0.5)
    assert (found.largest, found.kl) == pytest.approx((math.log(10), kl), rel=1e-5)


def test_accuracy_sees_a_fault_that_all_cells_share(model):
    def when_patched(x):
        return x * 2 if x.dtype == torch.bfloat16 else x

    planted.plant(model, 1, when_patched)
    report = kitchen.verify(model, cells=["batch", "accuracy"], **QUICK)
    assert red(report) == {"accuracy"}
    assert report.cells["accuracy"].drift.module == "model.layers.1"
    assert "the stock model's log-probabilities in bf16" in report.notes[0]
    assert kitchen.verify(model, cells="accuracy", tolerance=10, **QUICK).passed


def test_accuracy_sees_a_wrong_gradient_that_all_cells_share(model):
    def when_patched(x):
        if x.requires_grad and x.dtype == torch.bfloat16:
            x = x.clone()
            x.register_hook(lambda gradient: gradient * 2)
        return x

    planted.plant(model, 0, when_patched)
    cell = kitchen.verify(model, cells="accuracy", **QUICK).cells["accuracy"]
    assert not cell.passed and cell.logprobs.passed and 0.9 < cell.gradients.error < 1.5
    assert cell.drift.module == "model.layers.0.mlp.0.down_proj"


@pytest.mark.parametrize(
    "family", ["qwen2", pytest.param("gemma3_text", marks=pytest.mark.slow), "gpt2"]
)
def test_the_judge_is_the_stock_model_in_fp32_and_holds_little_of_it(family, monkeypatch):
    fetched, held, wide = weakref.WeakSet(), [], judge._Weight.wide

    def counted(weight, rows):
        result = wide(weight, rows)
        fetched.add(result.untyped_storage())
        held.append(sum(storage.nbytes() // 4 for storage in fetched))
        return result

    monkeypatch.setattr(digests, "PIECE", 500)
    monkeypatch.setattr(judge._Weight, "wide", counted)
    source, ids = qwen3(torch.float32, family), torch.tensor([5, 0, 42, 5, 11, 80, 3])
    settings = Settings(torch.device("cpu"), (), "invariant", False)
    tokens = Tokens([Sequence(tuple(ids.tolist()), 1)])
    found = judge.run(source, torch.bfloat16, settings, tokens, True, lambda count: None)
    assert max(held) < (5000 if family == "gpt2" else 1000)  # Only `F.linear` is cut into pieces.

    for parameter in source.parameters():
        parameter.data = parameter.bfloat16().double()
    expected = source(ids[None]).logits[0].double().log_softmax(-1)[range(6), ids[1:]]
    torch.testing.assert_close(found.logprobs.double(), expected, atol=1e-5, rtol=0)
    (expected * tokens.weights[:6]).sum().backward()
    torch.testing.assert_close(
        {name: summary.sketch for name, summary in found.gradients.items()},
        {
            name: digests.summary(digests.pieces(p.grad)).sketch
            for name, p in source.named_parameters()
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("gpt2", torch.float32, {}),
        ("llama", torch.float16, {"tie_word_embeddings": True}),
        ("qwen2", torch.bfloat16, {}),
        ("mistral", torch.bfloat16, {"sliding_window": 20}),
        ("gemma3_text", torch.bfloat16, {"sliding_window": 20}),
    ],
)
def test_other_families_with_the_built_in_prompts(family, dtype, options):
    report = kitchen.verify(qwen3(dtype, family, **options), batch_size=3)
    assert report.passed, report
    assert any("dropout" in note for note in report.notes) == (family == "gpt2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": "bach"}, "`cells` has 'bach', but must be among batch"),
        ({"cells": []}, "nothing else is asked for"),
        ({"tp": [2, 0]}, "`tp` must be a whole number from 1 to 64, but is 0"),
        ({"prompts": [[1, 2], [3]], "tokens": 1}, "needs 3 to be cut into chunks"),
        ({"batch_size": 1}, "from 2"),
        ({"threads": 2, "cells": "batch"}, "needs the cell threads"),
        ({"tolerance": math.nan}, "finite"),
        ({"dtype": torch.int8}, "but is torch.int8"),
        ({"device": "toaster"}, "must be a device that is here"),
        ({"deterministic": "yes"}, "'invariant' or 'portable'"),
        ({"stock": True, "backends": "cpu"}, "not `stock`"),
        ({"prompts": ["Hello"]}, r"`prompts\[0\]`: the model has no tokenizer"),
        ({"prompts": [[1], [96]]}, r"`prompts\[1\]`: it has the token id 96"),
        ({"tokens": 10**6}, "reads at most"),
    ],
)
def test_bad_options(options, message, model):
    with pytest.raises(ValueError, match=message):
        kitchen.verify(model, **options)


def test_bad_models(model):
    odd = copy.deepcopy(model)
    odd.config.extra = object()
    for bad, message in (
        (torch.nn.Linear(2, 2), "but is a Linear"),
        (model.model, "but is a Qwen3Model"),
        (copy.deepcopy(model).double(), "but is torch.float64"),
        (copy.deepcopy(model).to("meta"), "on the meta device"),
        (torch.compile(model, backend="eager"), "wrapped by torch.compile"),
        (odd, "must be plain data"),
    ):
        with pytest.raises(ValueError, match=message):
            kitchen.verify(bad)


def test_long_prompts_train_in_several_passes_with_the_same_bits(model, monkeypatch):
    options = {**QUICK, "cells": ["chunked", "packed"]}
    whole = kitchen.verify(model, **options)
    monkeypatch.setattr(passes, "_LEAST_BYTES", 0)
    monkeypatch.setattr(passes, "_MULTIPLE", 0.5)
    groups = passes.groups(model, sum(len(prompt) + 2 for prompt in QUICK["prompts"]))
    assert len(groups) > 1
    assert [name for group in groups for name in group] == list(dict(model.named_parameters()))
    report = kitchen.verify(model, cells=options["cells"], against=whole)
    assert report.passed and report.cells["chunked"].gradients.differing == 0
    assert report.cells["packed"].gradients.parameters == sum(map(len, groups))
