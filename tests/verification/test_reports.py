"""The command, the stored report, the comparison with another, and the page."""

import copy
import hashlib
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch

import kitchen
from kitchen.integrations import demo
from verification import planted
from verification.conftest import PROMPTS, QUICK, qwen3, red

#: An early report of version 1. Every later Kitchen must read it, and give its bits.
STORED = Path(__file__).with_name("version_1.json")


def stored_model():
    """Its weights come from integers, and so are the same wherever they are made."""
    model = qwen3(num_hidden_layers=1)
    for offset, parameter in enumerate(model.parameters()):
        steps = (torch.arange(parameter.numel()) + 101 * offset) ** 2 % 257 - 128
        parameter.data = (steps / 512 + (parameter.ndim == 1)).to(parameter).view_as(parameter)
    return model


@pytest.fixture(scope="module")
def report():
    return kitchen.verify(stored_model(), deterministic="portable", cells="decode", **QUICK)


def sha256(tensor):
    return hashlib.sha256(bytes(tensor.detach().flatten().view(torch.uint8).tolist())).hexdigest()


def shape(value):
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items() if key not in ("config", "served")}
    return shape(value[-1]) if isinstance(value, list) and value else None


def test_the_stored_report_still_verifies_and_has_the_same_keys(report):
    assert kitchen.verify(stored_model(), against=STORED, cells=[]).passed
    ours, stored = report.to_json(), json.loads(STORED.read_text())
    assert ours["canonical"]["modules"].pop("").keys() == {"output"}  # It was added since.
    assert ours["canonical"] == stored["canonical"]
    for each in (ours, stored):
        each["machine"]["backends"] = each["machine"]["backends"]["cpu"]
    assert shape(ours) == shape(stored)


def test_the_digests_are_those_that_the_docs_describe(report):
    model, data, rows = stored_model(), report.to_json(), []
    lines = sorted(f"{name} {sha256(value)}\n" for name, value in model.named_parameters())
    assert data["model"]["weights"] == hashlib.sha256("".join(lines).encode()).hexdigest()
    kitchen.patch(model, deterministic=True)
    with kitchen.deterministic(), kitchen.invariant_gradients(model):
        for sequence, prompt in zip(data["canonical"]["sequences"], PROMPTS, strict=True):
            ids, start = torch.tensor([sequence["token_ids"]]), sum(map(len, rows))
            rows.append(kitchen.logp(model(ids[:, :-1]).logits, ids[:, 1:])[0])
            assert rows[-1].tolist() == sequence["logprobs"]
            assert sequence["token_ids"][: sequence["prompt_tokens"]] == prompt
            weights = (torch.arange(start, start + len(rows[-1])) * 7 % 16 - 7.5) / 512
            (rows[-1] * weights).sum().backward()
    assert data["canonical"]["logprobs"] == sha256(torch.cat(rows))
    assert data["canonical"]["gradients"] == {
        name: sha256(parameter.grad) for name, parameter in model.named_parameters()
    }


def test_another_report_that_differs_is_red(report):
    model = stored_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, x: x * 1.25)
    found = kitchen.verify(model, against=report, cells=[])
    assert red(found) == {"against"} and found.cells["against"].drift.module == "model.layers.0.mlp"
    assert "only that the run repeats" in found.notes[0]

    model = stored_model()
    model.model.embed_tokens.weight.data[95, 0] += 1
    found = kitchen.verify(model, against=report, cells=[])
    assert found.cells["against"].problems == ("the other report was made with other weights",)

    data = report.to_json()
    data["machine"]["cpu"] = "another"
    assert not kitchen.verify(stored_model(), against=data, cells=[]).notes
    data["canonical"]["gradients"]["model.norm.weight"] = "0" * 64
    cell = kitchen.verify(stored_model(), against=data, cells=[]).cells["against"]
    assert not cell.passed and (cell.gradients.differing, cell.drift.module) == (1, "model.norm")


def test_a_report_that_cannot_be_compared_is_refused(report, model):
    data = report.to_json()
    damaged = copy.deepcopy(data)
    damaged["canonical"]["sequences"][0]["logprobs"].pop()
    for against, options, message in (
        ({"format_version": 1}, {}, "not a report"),
        (data | {"format_version": 2}, {}, "this Kitchen reads 1"),
        (data | {"model": None}, {}, "damaged"),
        (damaged, {}, "damaged"),
        (data, {"dtype": torch.float32}, "was made in bf16"),
        (data, {"stock": True}, "made without `stock`"),
        (data, QUICK, "brings its own sequences"),
    ):
        with pytest.raises(ValueError, match=message):
            kitchen.verify(model, against=against, **options)


def test_the_command(command, folder, tmp_path):
    files = {name: str(tmp_path / name) for name in ("prompts.jsonl", "a.json", "a.html")}
    Path(files["prompts.jsonl"]).write_text("\n".join(map(json.dumps, PROMPTS)))
    quick = ["verify", folder, "--prompts", files["prompts.jsonl"], "--tokens", "2", "--cells"]
    outcome = command(*quick, "batch", "--report", files["a.json"], "--html", files["a.html"])
    assert outcome.code == 0 and "verify 9/9 batch" in outcome.err
    assert outcome.line("batch") == "batch green same bits same bits 0 0 0.0%"
    assert "Green: all 2 cells" in Path(files["a.html"]).read_text()

    outcome = command("verify", folder, "--against", files["a.json"], "--cells", "none", "--json")
    assert outcome.code == 0 and outcome.json["passed"] and outcome.json["format_version"] == 1
    assert [cell["name"] for cell in outcome.json["cells"]] == ["canonical", "against"]

    outcome = command(*quick, "single", "--stock", "--dtype", "fp32")
    assert outcome.code == 1 and "fp32 on cpu, stock" in outcome.out
    outcome = command(*quick, "single", "--backend", "vendor")
    assert outcome.code == 1 and "the backend vendor is not installed" in outcome.out


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs /dev/full")
def test_a_full_disk_loses_only_its_own_file(command, folder, tmp_path):
    quick = ["verify", folder, "--tokens", "1", "--cells", "batch", "--backend", "vendor"]
    outcome = command(*quick, "--report", "/dev/full", "--html", str(tmp_path / "a.html"))
    assert outcome.code == 2 and "No space left" in outcome.err
    assert "Red: 2 of 2" in outcome.out and "Red: 2 of 2" in (tmp_path / "a.html").read_text()


def test_mistakes_in_the_command(command, folder, tmp_path):
    qwen3().model.save_pretrained(tmp_path / "headless")
    for argv, message in (
        ([folder, "--tp", "2,x"], "each value of --tp must be a whole number"),
        ([folder, "--dtype", "half-ish"], "must be bf16, fp16 or fp32"),
        ([folder, "--prompts", str(tmp_path / "absent")], "cannot be read: No such file"),
        ([folder, "--prompt", "Hi"], "has no tokenizer"),
        ([folder, "--html", str(tmp_path / "absent" / "a.html")], "a file that can be written"),
        ([folder, "--against", str(STORED), "--report", str(STORED)], "so is --against"),
        ([str(tmp_path)], "cannot be loaded"),
        ([str(tmp_path / "headless")], "such as lm_head.weight"),
    ):
        outcome = command("verify", *argv)
        assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


def test_prompts_in_text_go_through_the_chat_template(model):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for m in messages %}w1 {{ m.content }} {% endfor %}w2"
    texts = ["w7 w8", [{"role": "system", "content": "w4"}, {"role": "user", "content": "w5"}]]
    report = kitchen.verify(model, tokenizer=tokenizer, prompts=texts, tokens=1, cells="decode")
    found = [each["token_ids"][:-1] for each in report.canonical["sequences"]]
    assert report.passed and found == [[1, 7, 8, 2], [1, 4, 1, 5, 2]]


@pytest.mark.slow
def test_a_report_made_with_one_instruction_set_verifies_under_another(start, folder, tmp_path):
    def run(*argv, **environment):
        process = start("verify", folder, *argv, "--json", **environment)
        out, err = process.communicate(timeout=600)
        assert process.returncode == 0, out + err
        return json.loads(out)["machine"]["backends"]["cpu"]["description"]

    best = run("--deterministic", "portable", "--report", "a.json")
    plain = run("--against", "a.json", KITCHEN_CPU_ISA="generic", ATEN_CPU_CAPABILITY="default")
    assert "generic" in plain and "generic" not in best


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_is_green_and_red_as_stock(command):
    outcome = command("verify", demo.DEFAULT_MODEL)
    if "the hub cannot be reached" in outcome.err:
        pytest.skip(outcome.err)
    assert outcome.code == 0, outcome.out
    outcome = command("verify", demo.DEFAULT_MODEL, "--stock", "--cells", "decode", "--json")
    assert outcome.code == 1 and outcome.json["cells"][1]["logprobs"]["kl"] > 0


@pytest.fixture(scope="module")
def page():
    """That of a red report, in which all text from the user looks like markup."""
    markup = "<script>document.title='run'</script>"

    def fails(x):
        if x.shape[1] == 1:
            raise ValueError(markup)
        return planted.by_batch_size(x)

    model = qwen3()
    model.config.name_or_path = markup
    model.get_submodule(planted.plant(model, 1, fails)).__class__ = type(
        markup, (planted.Fault,), {}
    )
    return kitchen.verify(model, cells=["batch", "decode", "single", "accuracy"], **QUICK).to_html()


def check_page(text):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(text)
    names = [tag for tag, _ in tags]
    assert "script" not in names and "<title>kitchen verify &lt;script&gt;" in text
    assert {a[key] for _, a in tags for key in ("src", "href") if key in a} == {"data:,"}
    assert (names.count("tr"), names.count("polyline"), names.count("circle")) == (6, 2, 4)
    batch = next(attributes["points"] for tag, attributes in tags if tag == "polyline")
    (_, first), (_, second) = (map(float, point.split(",")) for point in batch.split())
    assert first > second and re.search(r"No layer drifts in single\b", text)


def test_the_page(page):
    check_page(page)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs chromium")
def test_the_page_in_a_browser(page, tmp_path):
    (tmp_path / "a.html").write_text(page)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path / 'profile'}", *["no-sandbox"] * (os.geteuid() == 0)]
    argv = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "a.html").as_uri()]
    check_page(subprocess.run(argv, capture_output=True, text=True, check=True, timeout=120).stdout)
