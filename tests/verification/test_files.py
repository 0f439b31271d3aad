"""Prompts and rollouts are read as people save them, or refused with the place and the cause."""

import json

import pytest
import torch

import kitchen
from kitchen.dispatch.inputs import InputError
from kitchen.integrations.verification import prompts, rollouts
from verification.conftest import QUICK, red

CHAT = [{"role": "user", "content": "Hi"}]
ROLLOUT = {"prompt_token_ids": [5, 6], "token_ids": [7, 8], "logprobs": [-1.5, -2]}


@pytest.fixture
def saved(tmp_path):
    def save(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "Café?\r\n\r\n  [INST] a\u2028b \r\n", ["Café?", "[INST] a\u2028b"]),
        ("a.txt", '"Quoted", he said\r{name}\r42', ['"Quoted", he said', "{name}", "42"]),
        ("a.txt", '{"prompt": "a"}\n{"Question": "b", "answer": "c"}\n', ["a", "b"]),
        ("a.jsonl", '"a"\n\n[1, 2.0]\n{"input_ids": [3], "text": "b"}', ["a", (1, 2), (3,)]),
        ("a.jsonl", '{"prompt": null, "text": "a"},\n{\n "text": "b"\n}', ["a", "b"]),
        ("a.JSON", json.dumps([{"prompt": CHAT}, {"messages": CHAT}], indent=2), [CHAT, CHAT]),
        ("a.json", json.dumps(CHAT), [CHAT]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.json", '[{"role": "cook", "prompt": "a", "PROMPT": "b"}]', ["a"]),
        ("a.json", "[1.0, 2.0]", [(1, 2)]),
        ("a.txt", "[1, 2]\n[3]\n", [(1, 2), (3,)]),
        ("a.txt", "[1] says so", ["[1] says so"]),
    ],
)
def test_prompts(name, content, expected, encoding, saved):
    assert [each.value for each in prompts.read(saved(name, content, encoding))] == expected


def test_a_key_of_ones_own(saved):
    file = saved("a.jsonl", '{"prompt": "a", "query": "b"}')
    assert [each.value for each in prompts.read(file, "query")] == ["b"]
    with pytest.raises(InputError, match=r"line 1: it has the keys .* needs a value for 'task'"):
        prompts.read(file, "task")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no prompt"),
        ("a.json", "[]", "holds no prompt"),
        ("a.txt", "a\nCafé", "line 2: this is not UTF-8"),
        ("a.csv", "prompt\na", "must be text or JSON lines"),
        ("a.txt", '{"prompt": "a"}\n{"prompt": "b', "line 2: this is not JSON"),
        ("a.jsonl", '"a"\n\n{"query": "b"}', "line 3: it has the keys .* --prompt-key"),
        ("a.json", '["a", ""]', "item 2: a prompt must be some text"),
        ("a.jsonl", '{"input_ids": "1 2"}', "must be a list of token ids"),
        ("a.jsonl", "[1, -100]", "but has -100"),
        ("a.jsonl", "[" * 10**5, "cannot be read"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_prompts(name, content, message, saved):
    with pytest.raises(InputError, match=message):
        prompts.read(saved(name, content, "cp1252"))


def test_a_lone_prompt_gets_company():
    found = prompts.encoded(prompts.read([torch.tensor([4, 5])]), None, 96)
    assert len(found) == 2 and found[0].value == (4, 5)


@pytest.mark.parametrize(
    "record",
    [
        ROLLOUT | {"format_version": 1, "reward": 0.5},
        {"prompt_ids": [5, 6], "completion_ids": [7, 8], "log_probs": [-1.5, -2]},
        {"token_ids": [5, 6, 7, 8], "logprobs": [None, None, -1.5, -2]},
        {"token_ids": [5, 6, 7, 8], "logprobs": [None, -1.5, -2]},
    ],
)
def test_the_spellings_of_a_rollout(record, saved):
    (found,) = rollouts.read(saved("a.jsonl", json.dumps(record)))
    assert (found.sequence.ids, found.logprobs) == ((5, 6, 7, 8), [None, -1.5, -2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "this Kitchen reads 1"),
        ({"logprobs": None}, "needs a value for logprobs"),
        ({"logprobs": [-1]}, "2 token_ids and 1 logprobs"),
        ({"logprobs": [None, None]}, "holds no log-probability"),
        ({"logprobs": [0.4, 0.2]}, "at most 0"),
        ({"logprobs": [{"7": -1}, {"8": -1}]}, "one number or null for each token"),
        ({"prompt_token_ids": None}, "the first token of a sequence has no log-probability"),
        ({"prompt_token_ids": [], "token_ids": None, "output_ids": [7]}, "needs prompt_token_ids"),
        ({"temperature": 0}, "must be above 0"),
        ({"temperature": 10**400}, "must be above 0"),
        ({"logprobs": [-1, -(10**400)]}, "one number or null for each token"),
    ],
)
def test_bad_rollouts(change, message):
    with pytest.raises(InputError, match=message):
        rollouts.read([ROLLOUT | change])


def test_a_rollout_is_held_to_training_and_its_nulls_are_counted(model):
    own = kitchen.verify(model, cells="decode", **QUICK).canonical["sequences"][0]
    own["logprobs"][:2], own["logprobs"][4] = [None, None], None
    options = {"rollout": [own, ROLLOUT | {"logprobs": [None, None]}], "cells": [], **QUICK}
    report = kitchen.verify(model, **options)
    assert report.passed and "null for 3 of its answers' tokens" in report.notes[0]
    model.model.norm.register_forward_hook(lambda norm, args, y: y * (1 + norm.training))
    assert red(kitchen.verify(model, **options)) == {"rollout"}


def test_the_rollout_of_generate_is_green_and_one_bit_makes_it_red(model, saved):
    kitchen.patch(model, deterministic=True)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([[5, 17, 42]]), output_logits=True, **options)
    answer = output.sequences[0, 3:]
    with kitchen.deterministic():
        logprobs = kitchen.logp(torch.cat(output.logits), answer, temperature=0.7)
    record = {"prompt_token_ids": [5, 17, 42], "token_ids": answer.tolist(), "temperature": 0.7}

    def judge(values, **options):
        file = saved("a.jsonl", json.dumps(record | {"logprobs": values.tolist()}))
        return kitchen.verify(model, rollout=file, cells=[], **QUICK, **options)

    report = judge(logprobs)
    assert report.passed and report.cells["rollout"].logprobs.tokens == 5
    logprobs[2] = logprobs[2].nextafter(torch.tensor(0.0))
    report = judge(logprobs)
    assert red(report) == {"rollout"} and "a.jsonl, line 1, at token 5" in str(report)
    assert judge(logprobs, rollout_tolerance=1e-5).passed
    logprobs[2] = torch.nan
    assert not judge(logprobs, rollout_tolerance=1e-5).passed
