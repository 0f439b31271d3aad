"""`kitchen tune`, and the arguments of `kitchen.tune`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import kitchen
from kitchen.backend import ops

TRACE, TUNING = (Path(__file__).with_name(f"{n}_version_1.json") for n in ("trace", "tuning"))


@pytest.fixture
def rivals(contest):
    contest.add("usual", 4e-3)
    contest.add("quick", 2e-3)


def test_tune_show_explain_and_clear(rivals, command, file):
    row = "silu fp32[32,16] usual 4 ms quick 2 ms 2.00x"
    code, out, _ = command("tune", TRACE, "--op", "silu")
    assert code == 0
    assert {row, "The measured calls take 50.0% less time.", f"Stored in {file}"} <= {
        *out.splitlines()
    }
    assert row in command("tune", "--show")[1]
    # `bench` and `verify` copy this list into reports that are passed on.
    listed = command("list", "--json")[1]
    assert ('"tuning"' in listed, str(file.parent) in listed) == (True, False)
    assert "tuned: 2.00x as fast as usual" in command("explain", "silu", "fp32[32,16]")[1]
    assert json.loads(command("explain", "silu", "fp32[32,16]", "--json")[1])["tuned"] is True
    assert command("tune", "--clear")[:2] == (0, f"Removed {file}")
    assert not file.exists()
    assert command("tune", "--clear")[:2] == (0, f"{file} does not exist")
    assert command("tune", "--show")[:2] == (0, f"{file} has no results")


def test_a_dry_run_stores_nothing_and_needs_no_file(rivals, command, file, monkeypatch):
    monkeypatch.setenv("KITCHEN_TUNING", "off")
    code, out, _ = command("tune", TRACE, "--dry-run", "--json")
    report = json.loads(out)
    assert (code, report["file"], file.exists()) == (0, None, False)
    assert len(report["results"]) + report["uncontested"] == 4
    first = report["results"][0]
    assert (first["op"], first["count"], first["winner"]) == ("silu", 3, "quick")

    code, _, err = command("tune", TRACE)
    assert code == 2
    assert "KITCHEN_TUNING switches tuning off" in err


def test_threads_are_set_for_the_run_alone(rivals, command, file):
    before = torch.get_num_threads()
    assert command("tune", TRACE, "--op", "silu", "--threads", before + 1)[0] == 0
    (section,) = json.loads(command("tune", "--show", "--json")[1])["sections"]
    assert (section["identity"]["threads"], section["ignored"]) == (str(before + 1), None)
    assert torch.get_num_threads() == before


def test_a_wrong_kernel_fails_the_run_but_the_rest_is_stored(rivals, contest, command, served):
    contest.add("wrong", 1e-3, function=lambda x: x)
    code, out, _ = command("tune", TRACE, "--op", "silu")
    assert code == 1
    assert "wrong does not agree with usual" in out
    assert served(32, 16) == "quick"


def test_show_says_why_results_are_ignored(command, file):
    file.parent.mkdir()
    shutil.copy(TUNING, file)
    code, out, _ = command("tune", "--show")
    assert code == 0
    assert "Ignored here" in out
    file.write_text("{")
    code, _, err = command("tune", "--show")
    assert code == 2
    assert "it is damaged" in err
    assert command("tune", "--clear")[0] == 0


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "give one of"),
        ([TRACE, "--clear"], "give one of"),
        (["--clear", "--op", "silu"], "--op needs a model or a trace"),
        (["missing.json"], "missing.json cannot be used as a trace: it does not exist"),
        ([TRACE, "--tokens", "8"], "only for a model"),
        ([TRACE, "--tokens", "8,x"], "each value of --tokens must be a whole number"),
        ([TRACE, "--op", "sillu"], "did you mean silu"),
        ([TRACE, "--op", "rms_norm"], "leaves no call to measure; the source calls"),
        ([TRACE, "--device", "cuda:99"], "this machine has only"),
        ([TRACE, "--threads", "99999"], "must be at most"),
        ([TRACE, "--dtype", "int8"], "must be bf16, fp16 or fp32"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(command, file, argv, message):
    code, out, err = command("tune", *argv)
    assert (code, out, file.exists()) == (2, "", False)
    assert message in err


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ([], {}, ValueError, "`source` is empty"),
        ([3], {}, TypeError, "`source` holds a int"),
        (None, {}, TypeError, "`source` must be the list of a kitchen.trace"),
        (torch.nn.SiLU(), {}, TypeError, "`source` is a module"),
        ("model", {"tokens": 0}, ValueError, "`tokens` is 0"),
        ("model", {"batch_sizes": "2"}, ValueError, "`batch_sizes` is '2'"),
        (TRACE, {"device": "meta"}, ValueError, "`device` is 'meta'"),
        (TRACE, {"ops": torch.relu}, ValueError, "not a Kitchen op"),
    ],
)
def test_a_bad_argument_is_named(source, options, error, message):
    with pytest.raises(error, match=message):
        kitchen.tune(source, **options)


@pytest.mark.parametrize("block", [kitchen.deterministic(), kitchen.use("reference")])
def test_tuning_needs_the_default_mode(block):
    with block, pytest.raises(ValueError, match="tuning is for the default mode"):
        kitchen.tune(TRACE)


@pytest.mark.slow
def test_a_model_is_tuned_for_prefill_decoding_and_training(contest, command, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=40,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "model")
    for op in (ops.swiglu, ops.swiglu_backward):
        contest.add(f"usual_{op.name}", 4e-3, op=op)
        contest.add(f"quick_{op.name}", 2e-3, op=op)

    def winners(*options):
        code, out, _ = command("tune", tmp_path / "model", "--json", *options)
        assert code == 0
        changed = [r for r in json.loads(out)["results"] if r["winner"] != r["default"]]
        return sorted((r["op"], *r["arguments"]["gate"]["shape"][:2]) for r in changed)

    assert winners("--no-backward", "--batch-size", "3", "--tokens", "8", "--dry-run") == [
        ("swiglu", 3, 1),
        ("swiglu", 3, 8),
    ]
    assert winners() == [
        *[("swiglu", 1, tokens) for tokens in (1, 8, 39)],
        *[("swiglu_backward", 1, tokens) for tokens in (8, 39)],
    ]
    kitchen.patch(model)
    ids = torch.zeros(2, 6, dtype=torch.int64)
    with kitchen.trace() as calls:
        model(ids, labels=ids).loss.backward()
    assert {c.kernel for c in calls if "swiglu" in c.op} == {
        "quick_swiglu",
        "quick_swiglu_backward",
    }

    code, _, err = command("tune", tmp_path / "model", "--tokens", "64")
    assert code == 2
    assert "the model has 40 positions" in err
    assert "cannot be loaded" in command("tune", tmp_path)[2]
