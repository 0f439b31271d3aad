"""`kitchen demo`, against a hub on the loopback interface or none at all."""

import dataclasses
import http.server
import json
import logging
import socket
import sys
import threading
import time

import pytest

from integrations.conftest import LLAMA_CALLS
from kitchen.cli import main
from kitchen.integrations import demo, loading
from kitchen.testing import benchmark

QUICK = ["demo", "--tokens", "3", "--no-bench"]


@pytest.fixture
def hub_at(monkeypatch, tmp_path):
    """Points the hub's client at a local port, with an empty cache."""
    pytest.importorskip("transformers")
    from huggingface_hub import constants

    def hub_at(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**6)

    return hub_at


@pytest.fixture
def no_hub(hub_at):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub_at(closed.getsockname()[1])
        yield closed


@pytest.mark.usefixtures("no_hub")
def test_without_a_network_a_small_model_stands_in(capsys, monkeypatch):
    one_row = benchmark.select(headline=True)[-1:]
    monkeypatch.setattr(
        benchmark, "quick", lambda progress: benchmark.run(one_row, benchmark.QUICK)
    )
    assert main(["demo", "--tokens", "3", "--prompt", "[bold]Hi\x1b[2J"]) == 0
    out, err = capsys.readouterr()
    assert "the hub cannot be reached" in err
    assert "> [bold]Hi\\x1b[2J" in out
    parts = ["reference", "random weights", "Replaced 50 modules, bound to portable", "swiglu"]
    parts += ["tokens/s", "stock", "patched", "0 of 3", "Target:"]
    for part in parts:
        assert part in out
        out = out[out.index(part) :]


def test_a_hub_that_never_answers_is_given_up_on(no_hub, monkeypatch):
    no_hub.listen()
    monkeypatch.setattr(loading, "_HUB_SECONDS", 0.2)
    start = time.monotonic()
    with pytest.raises(loading.HubUnreachableError, match="Timeout"):
        demo.load(demo.DEFAULT_MODEL)
    assert time.monotonic() - start < 60


@pytest.mark.usefixtures("no_hub")
def test_json_for_a_model_in_a_folder(build, tmp_path, capsys):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w3")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(tmp_path / "model")
    build(eos_token_id=None).save_pretrained(tmp_path / "model")
    command = [*QUICK, str(tmp_path / "model"), "--prompt", "w7"]

    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["format_version"] == 1 and result["notice"] is None
    assert result["answer"] == demo.load(str(tmp_path / "model")).answer("w7", 3) != ""
    calls = {row["op"]: row["calls"] for row in result["served"]}
    assert calls == {op: 3 * count for op, count in LLAMA_CALLS.items()}
    assert len(result["patch"]["replaced"]) == 28 and result["refusal"] is None
    stock, patched = result["decode_and_prefill"].values()
    assert patched["differing"] == patched["largest_difference"] == 0
    assert 0 <= stock["largest_difference"] < 1e-4
    speeds = ("decode_tokens_per_second", "prefill_tokens_per_second")
    assert min(run[speed] for run in (stock, patched) for speed in speeds) > 0

    assert main([*command, "--tokens", "99999"]) == 2
    assert "takes at most 2048" in capsys.readouterr().err


def test_a_model_that_portable_mode_refuses_is_patched_without_it(build, monkeypatch, capsys):
    chat = dataclasses.replace(demo.small_random_chat(), model=build(hidden_act="mish"))
    monkeypatch.setattr(demo, "load", lambda name: chat)
    assert main(QUICK) == 0
    out = capsys.readouterr().out
    assert "portable mode was refused" in out and "`mish`" in out and "bound to" not in out


def test_the_comparison_sees_a_difference_between_decode_and_prefill():
    chat = demo.small_random_chat()
    chat.model.lm_head.register_forward_hook(lambda _, x, logits: logits * logits.shape[1])
    for run in demo.compare(chat, "Hi", 4, "portable", lambda form: None).values():
        assert run.differing == run.tokens == 4 and run.largest_difference > 0.1


def test_a_mistyped_name_is_a_usage_error(hub_at, capsys):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        try:
            assert main([*QUICK, "someone/mistyped"]) == 2
        finally:
            server.shutdown()
    assert "'someone/mistyped' is not a folder, and the hub has no" in capsys.readouterr().err


@pytest.mark.usefixtures("no_hub")
def test_other_mistakes(tmp_path, capsys):
    for options, message in [
        (["./no/such/folder"], "neither a folder nor a name"),
        ([str(tmp_path)], "cannot be loaded as a causal language model"),
        (["--prompt", " "], "--prompt is empty"),
        (["--tokens", "0"], "whole number from 1"),
    ]:
        assert main([*QUICK, *options]) == 2
        assert message in capsys.readouterr().err


def test_without_transformers_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(QUICK) == 2
    assert 'pip install "transformers>=5.27.1"' in capsys.readouterr().err


def test_loading_leaves_the_logging_of_transformers_as_it_was(tmp_path, caplog):
    transformers = pytest.importorskip("transformers")
    with caplog.at_level(logging.INFO, "transformers"):
        with pytest.raises(loading.LoadingError):
            loading.load(str(tmp_path))
        assert transformers.logging.get_verbosity() == logging.INFO
