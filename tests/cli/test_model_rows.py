"""The rows of a whole model, on a small one. No test asks the hub for anything."""

import dataclasses
import sys

import pytest
import torch

import kitchen
from kitchen.integrations import demo, loading, model_rows
from kitchen.testing import benchmark
from kitchen.testing.benchmark import Result, matrix_units

pytest.importorskip("transformers")

BRIEF = benchmark.Settings(threads=1, rounds=2, seconds=0)
SMALL = {"vocab_size": 99, "hidden_size": 144, "intermediate_size": 64, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def load(name):
        raise loading.HubUnreachableError("the hub cannot be reached")

    monkeypatch.setattr(demo, "load", load)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(model_rows, "_ARCHITECTURE", {**model_rows._ARCHITECTURE, **SMALL})


def measure(row):
    (result,) = benchmark.run([dataclasses.replace(row, tokens=9)], BRIEF).results
    return result


def test_the_stand_in_has_the_parameters_of_smollm2():
    with torch.device("meta"):
        model = model_rows._load(Result("", None, benchmark.targets.MODEL))
    assert model.num_parameters() == 134_515_008


@pytest.mark.parametrize("row", model_rows.ROWS, ids=lambda row: row.label)
def test_each_row_is_judged(small, row):
    result = measure(row)
    assert result.status in ("met", "missed")
    # In the default mode, a CPU with matrix instructions leaves a prefill's attention to PyTorch.
    q = torch.empty(1, 9, 1 if "decode" in row.label else 9, 64, dtype=torch.bfloat16)
    with kitchen.deterministic(row.target.deterministic):
        attends = kitchen.explain(kitchen.attention, q, q, q, causal=True).backend
    assert {name.partition(".")[0] for name in result.kernels} == {"cpu", attends}
    assert result.notes == {
        "Kitchen": "the model has random weights, since the hub cannot be reached"
    }


def test_each_step_of_decoding_does_the_same_work(small):
    model = model_rows._load(Result("", None, benchmark.targets.MODEL)).float()
    ids = torch.arange(9)[None]
    step = model_rows._decode(model, ids)
    for _ in range(3):
        torch.testing.assert_close(step()[0, 0], model(ids).logits[0, -1])


def test_a_patched_model_that_computes_something_else_fails(small, monkeypatch):
    monkeypatch.setattr(model_rows, "patch", lambda model, **_: model.model.norm.weight.data.neg_())
    assert measure(model_rows.ROWS[0]).status == "failed"


def test_matrix_instructions_add_a_peer_and_rows_in_the_default_mode(small, monkeypatch):
    monkeypatch.setattr(matrix_units, "_dtypes", lambda: {torch.bfloat16})
    rows = {row.name: row for row in benchmark.rows(model_rows.ROWS)}
    assert set(measure(rows["SmolLM2 decode 128"]).peers) == {"stock", "fp32", "matrix"}
    assert set(measure(rows["SmolLM2 decode 128 default"]).peers) == {"matrix"}


def test_without_transformers_a_row_is_not_judged(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    result = measure(model_rows.ROWS[0])
    assert (result.status, result.notes) == (
        "not judged",
        {"Kitchen": "transformers is not installed"},
    )
