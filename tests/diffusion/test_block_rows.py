"""The benchmark's rows for a block, with two heads and a few tokens."""

import dataclasses
import sys

import pytest
import torch

from kitchen.integrations import block_rows, model_rows
from kitchen.testing import benchmark

pytest.importorskip("diffusers")
pytest.importorskip("kitchen_cpu")

BRIEF = benchmark.Settings(threads=1, rounds=2, seconds=0)
ROWS = {row.name: row for row in block_rows.ROWS}


def measure(row):
    small = dataclasses.replace(row, tokens=9, block=row.block._replace(heads=2))
    (result,) = benchmark.run([small], BRIEF).results
    return result


@pytest.mark.parametrize(("name", "width"), [("Wan block", 13824), ("Z-Image block", 10240)])
def test_a_block_has_the_feed_forward_width_of_its_model(name, width):
    block = ROWS[name].block
    with torch.device("meta"):
        shapes = {parameter.shape for parameter in block.build(block.heads).parameters()}
    assert (width, block.heads * 128) in shapes


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow if "int8" in n else ()) for n in ROWS]
)
def test_each_row_is_judged(name):
    result = measure(ROWS[name])
    assert result.status in ("met", "missed")
    assert "fp32" in result.peers
    assert result.notes == {}


@pytest.mark.parametrize("name", ["Wan block", "Z-Image block"])
def test_a_block_whose_attention_computes_something_else_fails(name, monkeypatch):
    def spoil(block, **_):
        attention = block.attn1 if name == "Wan block" else block.attention
        attention.to_v.weight.data.mul_(-20)

    monkeypatch.setattr(model_rows, "patch", spoil)
    assert measure(ROWS[name]).status == "failed"


def test_without_diffusers_a_row_is_not_judged(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    result = measure(ROWS["Wan block"])
    assert result.status == "not judged"
    assert result.notes == {"Kitchen": "diffusers is not installed"}
